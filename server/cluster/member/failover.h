/* Following a primary, and taking its place. A replica that misses its primary stores a challenge
 * in the cluster config, and stops making promises. That cuts off both sources of the primary's
 * lease. A primary that still runs removes the challenge. If that stands for a lease, the replica
 * claims the shard, and need wait no longer.
 *
 * Presences and connections only decide when, and who goes first. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_FAILOVER_H
#define RKV_SERVER_CLUSTER_MEMBER_FAILOVER_H

#include "server/cluster/identity.h"
#include "server/cluster/member/turn.h"

/* It starts as zeros, and again whenever this server is no replica. */
struct rkv_failover_state {
    uint64_t absent_ns;     /* since when every read has found no presence of the primary; or 0 */
    uint64_t challenge;     /* the group's, as last seen */
    uint64_t seen_ns;       /* when that was first seen */
    uint64_t challenged_ns; /* when this server last made one */
    int64_t claimed;        /* the revision that its last claim was made on, and may yet replace */
};

/* For a server in a group, but not its primary. `registered` is whether etcd has its presence. */
void rkv_failover_follow_or_claim(struct rkv_failover_state *failover, struct rkv_turn *turn,
                                  const struct rkv_node_identity *identity, bool registered);

/* For the same, when etcd does not answer, and so no claim can be made. */
void rkv_failover_go_on_following(struct rkv_failover_state *failover, struct rkv_turn *turn);

#endif
