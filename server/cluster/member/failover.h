/* Following a primary, and taking its place. Presences only decide when, and who goes first. Safety
 * rests on the boots in the in-sync set, and on a new primary's wait in primary.c. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_FAILOVER_H
#define RKV_SERVER_CLUSTER_MEMBER_FAILOVER_H

#include "server/cluster/identity.h"
#include "server/cluster/member/turn.h"

/* It starts as zeros, and again whenever this server is the primary. */
struct rkv_failover_state {
    uint64_t vacant_ns; /* since when the primary has been gone, or 0 */
};

/* For a server in a group, but not its primary. etcd has had its presence since `registered_ns`, or
 * with 0 perhaps does not. */
void rkv_failover_follow_or_claim(struct rkv_failover_state *failover, struct rkv_turn *turn,
                                  const struct rkv_node_identity *identity, uint64_t registered_ns);

#endif
