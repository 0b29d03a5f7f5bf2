/* The grammar of `kvctl cluster`. */
#ifndef RKV_SERVER_CLUSTER_ADMIN_WORDS_H
#define RKV_SERVER_CLUSTER_ADMIN_WORDS_H

#include "server/cluster/charter.h"

#define RKV_SERVERS_MAX (RKV_SHARDS_MAX * RKV_COPIES_MAX)

enum rkv_verb {
    RKV_VERB_STATUS,
    RKV_VERB_CREATE,
    RKV_VERB_ADD_SHARD,
    RKV_VERB_ADD_REPLICA,
    RKV_VERB_REMOVE_SERVER,
    RKV_VERB_REMOVE_SHARD,
    RKV_VERB_REBALANCE,
    RKV_VERB_MOVE,
    RKV_VERB_CANCEL,
    RKV_VERB_FAILOVER,
    RKV_VERB_FORCE,
};

struct rkv_words {
    enum rkv_verb verb;
    bool has_replicas;
    unsigned replicas;
    uint32_t lease_ms;
    uint32_t shard;       /* of --to or --shard */
    unsigned first, last; /* of --slots */
    unsigned count;
    char addresses[RKV_SERVERS_MAX][RKV_SHARD_NAME_BYTES]; /* each with its port, and none twice */
};

/* RKV_INVALID names the mistake. */
enum rkv_status rkv_words_parse(const char *command, struct rkv_words *words,
                                struct rkv_error *error);

#endif
