/* Which spare suits a shard best, so that one failure takes as few of its copies as can be. */
#ifndef RKV_SERVER_CLUSTER_SPARES_H
#define RKV_SERVER_CLUSTER_SPARES_H

#include "server/cluster/config.h"

/* The index of one of `spares`, of which there is at least one: on a host that the group lacks,
 * then in a zone that it lacks, and then from where the most spares are left. For a group with no
 * server yet, hosts and zones count that have a primary of the groups before it. */
unsigned rkv_spares_choose(const struct rkv_cluster_view *view,
                           const struct rkv_cluster_config *config,
                           const struct rkv_replica_group *group,
                           const struct rkv_presence *const *spares, unsigned count);

#endif
