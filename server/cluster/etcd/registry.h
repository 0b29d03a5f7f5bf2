/* A cluster's keys in etcd: its cluster config, and a presence for each running server. Every call
 * waits for etcd, for at most `timeout_ms`, and every read is linearizable. One thread owns a
 * registry. RKV_UNAVAILABLE means that no endpoint answered; a write may then still take effect
 * later. RKV_DENIED means that etcd refused the user, and RKV_FULL that it is out of space. */
#ifndef RKV_SERVER_CLUSTER_ETCD_REGISTRY_H
#define RKV_SERVER_CLUSTER_ETCD_REGISTRY_H

#include "server/cluster/config.h"
#include "server/cluster/etcd/options.h"

struct rkv_registry;

/* What rkv_registry_open() would refuse in the options themselves. It reads no file, and does not
 * call etcd. */
enum rkv_status rkv_registry_check(const struct rkv_registry_options *options,
                                   struct rkv_error *error);

/* It checks the options and reads their files, but does not call etcd. */
enum rkv_status rkv_registry_open(const struct rkv_registry_options *options,
                                  struct rkv_registry **registry, struct rkv_error *error);

/* Accepts NULL. */
void rkv_registry_close(struct rkv_registry *registry);

/* Reads the cluster config, unless the view has its revision already, and at the same moment the
 * presences of these addresses, or with NULL of all. A failure leaves the view as it was. */
enum rkv_status rkv_registry_read(struct rkv_registry *registry, const char *const *addresses,
                                  unsigned count, unsigned timeout_ms,
                                  struct rkv_cluster_view *view, struct rkv_error *error);

/* Whether etcd says that it has raised an alarm, and so takes no writes; if so, *alarm has the
 * cause and the remedy. */
bool rkv_registry_has_alarm(struct rkv_registry *registry, unsigned timeout_ms,
                            struct rkv_error *alarm);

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
