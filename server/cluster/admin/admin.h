/* The commands of `kvctl cluster`. They edit the cluster config, and the members act on it. A
 * thread of their own runs them, so that they delay no lease. */
#ifndef RKV_SERVER_CLUSTER_ADMIN_ADMIN_H
#define RKV_SERVER_CLUSTER_ADMIN_ADMIN_H

#include "common/base/list.h"
#include "server/cluster/admin/command.h"
#include "server/cluster/etcd/registry.h"

struct rkv_admin;

struct rkv_admin_request {
    struct rkv_list node; /* the admin's */
    char command[RKV_ADMIN_COMMAND_BYTES_MAX + 1];
    bool may_change;             /* false for a read-only client */
    struct rkv_error etcd_fault; /* for the answer: why etcd takes no writes, if that is known */

    enum rkv_status status;
    char *answer; /* with RKV_OK: JSON, for the caller to free */
    struct rkv_error error;
    void (*done)(struct rkv_admin_request
                     *request); /* on the admin's thread; its last touch of the request */
};

enum rkv_status rkv_admin_open(const struct rkv_registry_options *options, struct rkv_admin **admin,
                               struct rkv_error *error);

/* From any thread. RKV_BUSY if too many requests wait; then done() is not called. */
enum rkv_status rkv_admin_start(struct rkv_admin *admin, struct rkv_admin_request *request,
                                struct rkv_error *error);

/* Accepts NULL. No request may be outstanding. */
void rkv_admin_close(struct rkv_admin *admin);

#endif
