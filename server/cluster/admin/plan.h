/* What a command would make of the cluster config, given one moment of etcd. There is no I/O here.
 */
#ifndef RKV_SERVER_CLUSTER_ADMIN_PLAN_H
#define RKV_SERVER_CLUSTER_ADMIN_PLAN_H

#include "server/cluster/admin/command.h"

struct rkv_plan {
    struct rkv_cluster_config config; /* not settled yet */
    bool changes;                     /* whether it differs from the view's */
    bool again;                       /* this is a first step: the command must be repeated */
    char message[RKV_ERROR_BYTES];
};

/* `random` is not 0, and becomes the id of a cluster that is created. RKV_INVALID is a refusal,
 * with the reason and the remedy. */
enum rkv_status rkv_plan_make(const struct rkv_cluster_view *view,
                              const struct rkv_admin_command *command, uint64_t random,
                              struct rkv_plan *plan, struct rkv_error *error);

#endif
