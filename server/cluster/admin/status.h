/* The answer to every command: the JSON of `kvctl cluster status`, which docs/reference/tools.md
 * describes.
 */
#ifndef RKV_SERVER_CLUSTER_ADMIN_STATUS_H
#define RKV_SERVER_CLUSTER_ADMIN_STATUS_H

#include "server/cluster/admin/plan.h"

/* The plan's cluster config, with the view's presences. `etcd_fault` is empty if nothing ails etcd.
 * For the caller to free; NULL when memory has run out. */
char *rkv_status_report(const struct rkv_cluster_view *view, struct rkv_plan *plan,
                        const char *etcd_fault);

#endif
