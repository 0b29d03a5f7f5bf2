/* The grammar of `kvctl cluster`. */
#ifndef RKV_SERVER_CLUSTER_ADMIN_COMMAND_H
#define RKV_SERVER_CLUSTER_ADMIN_COMMAND_H

#include "server/cluster/config.h"

#define RKV_ADMIN_COMMAND_BYTES_MAX 4000
#define RKV_SERVERS_MAX (RKV_SHARDS_MAX * RKV_COPIES_MAX)

enum rkv_admin_action {
    RKV_ADMIN_STATUS,
    RKV_ADMIN_CREATE,
    RKV_ADMIN_ADD_SHARD,
    RKV_ADMIN_ADD_REPLICA,
    RKV_ADMIN_REMOVE_SERVER,
    RKV_ADMIN_REMOVE_SHARD,
    RKV_ADMIN_REBALANCE,
    RKV_ADMIN_MOVE,
    RKV_ADMIN_CANCEL,
    RKV_ADMIN_FAILOVER,
    RKV_ADMIN_FORCE,
};

struct rkv_admin_command {
    enum rkv_admin_action action;
    bool has_replicas;
    unsigned replicas;
    uint32_t lease_ms;
    uint32_t shard;       /* of --to or --shard */
    unsigned first, last; /* of --slots */
    unsigned count;
    char addresses[RKV_SERVERS_MAX][RKV_SHARD_NAME_BYTES]; /* each with its port, and none twice */
};

/* RKV_INVALID names the mistake. */
enum rkv_status rkv_admin_command_parse(const char *text, struct rkv_admin_command *command,
                                        struct rkv_error *error);

#endif
