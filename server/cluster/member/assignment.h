/* Whether this server's directory may take the place that the cluster config gives its address. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_ASSIGNMENT_H
#define RKV_SERVER_CLUSTER_MEMBER_ASSIGNMENT_H

#include "server/cluster/identity.h"
#include "server/cluster/member/turn.h"

struct rkv_shard_assignment {
    struct rkv_node_identity identity; /* as the directory has it */
    bool boot_recorded;
    bool may_have_keys;
    bool stranger; /* the directory's keys are from outside this cluster */
};

/* Once the disk is open, and so the directory is locked. */
enum rkv_status rkv_assignment_load(struct rkv_shard_assignment *assignment,
                                    const struct rkv_turn *turn, struct rkv_error *error);

/* Sets the turn's `group` and `self` from its view, and keeps the identity's file up to date. */
void rkv_assignment_find(struct rkv_shard_assignment *assignment, struct rkv_turn *turn);

#endif
