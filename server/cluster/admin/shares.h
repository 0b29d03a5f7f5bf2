/* Which shard should own each slot. These change a charter's goals and nothing else. At least one
 * crew must not be leaving. */
#ifndef RKV_SERVER_CLUSTER_ADMIN_SHARES_H
#define RKV_SERVER_CLUSTER_ADMIN_SHARES_H

#include "server/cluster/charter.h"

/* One range for each crew, in order, as a static cluster has them. */
void rkv_shares_deal(struct rkv_charter *charter);

/* Shares that differ by at most one, for the crews that stay, with the fewest slots moved. */
void rkv_shares_even_out(struct rkv_charter *charter);

/* Gives the slots of crews that leave to those that have the fewest, and moves no others. */
void rkv_shares_drain(struct rkv_charter *charter);

#endif
