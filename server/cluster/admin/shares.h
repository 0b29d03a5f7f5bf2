/* Which shard should own each slot. These change a cluster config's goals and nothing else. At
 * least one replica group must not be leaving. */
#ifndef RKV_SERVER_CLUSTER_ADMIN_SHARES_H
#define RKV_SERVER_CLUSTER_ADMIN_SHARES_H

#include "server/cluster/config.h"

/* One range for each replica group, in order, as a static cluster has them. */
void rkv_shares_deal(struct rkv_cluster_config *config);

/* Shares that differ by at most one, for the replica groups that stay, with the fewest slots moved.
 */
void rkv_shares_even_out(struct rkv_cluster_config *config);

/* Gives the slots of replica groups that leave to those that have the fewest, and moves no others.
 */
void rkv_shares_drain(struct rkv_cluster_config *config);

#endif
