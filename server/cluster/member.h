/* A server's part in an etcd cluster. docs/replication.md gives the rules, and why they hold. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_H
#define RKV_SERVER_CLUSTER_MEMBER_H

#include "server/cluster/admin.h"
#include "server/store/authority.h"

struct rkv_member;

/* These are for any thread. */

const struct rkv_authority *rkv_member_authority(const struct rkv_member *member);

/* Locks the present map, and gives it; NULL while there is no cluster. Unlock it soon, in either
 * case. It is never older than the authority's slots. */
const struct rkv_membership *rkv_member_lock_map(struct rkv_member *member);
void rkv_member_unlock_map(struct rkv_member *member);

/* HOST:PORT, as the map names this server. */
const char *rkv_member_address(const struct rkv_member *member);

#endif
