/* A cluster's keys in etcd: its cluster config, and a presence for each running server. Every call
 * waits for etcd, for at most `timeout_ms`, and every read is linearizable. One thread owns a
 * registry. RKV_UNAVAILABLE means that no endpoint answered; a write may then still take effect
 * later. RKV_DENIED means that etcd refused the user, and RKV_FULL that it is out of space. */
#ifndef RKV_SERVER_CLUSTER_ETCD_REGISTRY_H
#define RKV_SERVER_CLUSTER_ETCD_REGISTRY_H

#include "server/cluster/config.h"

#define RKV_PRESENCES_MAX 1024

#define RKV_ETCD_IS_FULL                                                                           \
    "it is out of space; run `etcdctl compact REVISION`, `defrag` and `alarm disarm`"

struct rkv_registry;

/* Empty strings for what is not used. They outlive the registry. */
struct rkv_registry_options {
    const char *endpoints; /* URLs, with commas between */
    const char *name;      /* of the cluster; its keys begin with /rdmakv/NAME/ */
    const char *ca_file, *cert_file, *key_file;
    const char *user, *password_file;
};

/* What rkv_registry_open() would refuse in the options themselves. It reads no file, and does not
 * call etcd. */
enum rkv_status rkv_registry_check(const struct rkv_registry_options *options,
                                   struct rkv_error *error);

/* It checks the options and reads their files, but does not call etcd. */
enum rkv_status rkv_registry_open(const struct rkv_registry_options *options,
                                  struct rkv_registry **registry, struct rkv_error *error);

/* Accepts NULL. */
void rkv_registry_close(struct rkv_registry *registry);

/* One moment of etcd. It starts as zeros. */
struct rkv_cluster_view {
    uint64_t asked_ns; /* before the request that was answered went out */
    int64_t revision;  /* of the cluster config's last change; 0 while there is no cluster */
    struct rkv_cluster_config config;
    unsigned count;
    struct rkv_presence presences[RKV_PRESENCES_MAX];
};

/* Reads the cluster config, unless the view has its revision already, and at the same moment the
 * presences of these addresses, or with NULL of all. A failure leaves the view as it was. */
enum rkv_status rkv_registry_read(struct rkv_registry *registry, const char *const *addresses,
                                  unsigned count, unsigned timeout_ms,
                                  struct rkv_cluster_view *view, struct rkv_error *error);

/* Whether etcd says that it has raised an alarm, and so takes no writes; if so, *alarm has the
 * cause and the remedy. */
bool rkv_registry_has_alarm(struct rkv_registry *registry, unsigned timeout_ms,
                            struct rkv_error *alarm);

/* NULL if the view has none. */
const struct rkv_presence *rkv_cluster_presence(const struct rkv_cluster_view *view,
                                                const char *address);

/* Settles `after` against the view's cluster config, and stores it if that is still etcd's; if not,
 * RKV_CONDITION_FAILED, and this call stored nothing. It always makes a new revision. */
enum rkv_status rkv_registry_swap(struct rkv_registry *registry,
                                  const struct rkv_cluster_view *view,
                                  struct rkv_cluster_config *after, unsigned timeout_ms,
                                  struct rkv_error *error);

/* Stores this server's presence under an etcd lease of `ttl_s`, which it takes if it has none, or
 * one of another length. */
enum rkv_status rkv_registry_announce(struct rkv_registry *registry,
                                      const struct rkv_presence *presence, unsigned ttl_s,
                                      unsigned timeout_ms, struct rkv_error *error);

/* Renews that lease. RKV_NOT_FOUND if it has ended, or there is none. */
enum rkv_status rkv_registry_renew(struct rkv_registry *registry, unsigned timeout_ms,
                                   struct rkv_error *error);

/* Revokes it, if there is one. */
enum rkv_status rkv_registry_withdraw(struct rkv_registry *registry, unsigned timeout_ms,
                                      struct rkv_error *error);

#endif
