/* This server's place in a sharded cluster, from its settings. */
#ifndef RKV_SERVER_CONFIG_SHARDS_H
#define RKV_SERVER_CONFIG_SHARDS_H

#include "common/cluster/map.h"
#include "server/config/config.h"

/* For a configuration that has `shards`. */
enum rkv_status rkv_config_membership(const struct rkv_config *config,
                                      struct rkv_membership *membership, struct rkv_error *error);

/* HOST:PORT, as an etcd cluster is to name this server. */
enum rkv_status rkv_config_advertised(const struct rkv_config *config,
                                      char address[RKV_SHARD_NAME_BYTES], struct rkv_error *error);

#endif
