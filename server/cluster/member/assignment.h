/* Which place in the cluster config is this server's. At its start that is the one which names a
 * run of its directory, whose address it corrects if need be. Otherwise it is the one with its
 * address, if the directory may take that. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_ASSIGNMENT_H
#define RKV_SERVER_CLUSTER_MEMBER_ASSIGNMENT_H

#include "server/cluster/identity.h"
#include "server/cluster/member/turn.h"

struct rkv_shard_assignment {
    struct rkv_node_identity identity; /* as the directory has it */
    bool boot_recorded;
    bool placed; /* that too, and no place of its directory's has another address */
    bool may_have_keys;
    bool stranger; /* the directory's keys are from outside this cluster */
};

/* Once the disk is open, with what its directory has. */
void rkv_assignment_load(struct rkv_shard_assignment *assignment, const struct rkv_turn *turn,
                         const struct rkv_node_identity *identity);

/* The group that has its place in the turn's view, or NULL; and the index there. */
struct rkv_replica_group *rkv_assignment_place(const struct rkv_shard_assignment *assignment,
                                               struct rkv_turn *turn, unsigned *self);

/* Whether the directory needs a new identity under the turn's view; if so, gives that. */
bool rkv_assignment_must_save(const struct rkv_shard_assignment *assignment, struct rkv_turn *turn,
                              struct rkv_node_identity *identity);
void rkv_assignment_note_saved(struct rkv_shard_assignment *assignment,
                               const struct rkv_node_identity *identity);

/* Sets the turn's `group` and `self` from its view. It may propose an edit. */
void rkv_assignment_find(struct rkv_shard_assignment *assignment, struct rkv_turn *turn);

#endif
