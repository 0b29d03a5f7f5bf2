/* A primary gives the place of a replica that stays away to a spare. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_REPLACEMENT_H
#define RKV_SERVER_CLUSTER_MEMBER_REPLACEMENT_H

#include "server/cluster/member/turn.h"

/* It starts each term as zeros, and times one replica at a time. */
struct rkv_replacement {
    char address[RKV_SHARD_NAME_BYTES]; /* of one that is out of sync and has no presence */
    uint64_t due_ns;                    /* when to look for a spare next */
};

/* For a primary that serves. Returns whether it has edited `draft`, its group in the turn's draft.
 */
bool rkv_replacement_step(struct rkv_replacement *replacement, struct rkv_turn *turn,
                          struct rkv_replica_group *draft);

#endif
