/* This server's shard, in the terms of a plain Redis with replicas. */
#ifndef RKV_SERVER_RESP_REPLICAS_H
#define RKV_SERVER_RESP_REPLICAS_H

#include "server/frontend/redis/client.h"

/* A copy from the map. */
struct rkv_own_shard {
    uint32_t epoch;
    bool is_primary; /* or else a replica; or a spare, in a cluster of one shard */
    struct rkv_shard primary;
    struct rkv_replicas replicas;
};

/* False outside an etcd cluster, before there is a map, and on a spare among several shards. */
bool rkv_own_shard_find(const struct rkv_service *service, struct rkv_own_shard *shard);

/* Only the primary, and the replica itself, can know that it is not; the others say true. */
bool rkv_replica_is_in_sync(const struct rkv_service *service, const struct rkv_own_shard *shard,
                            const struct rkv_shard *replica);

/* The fields of INFO's section on replication. */
void rkv_print_replication(const struct rkv_service *service, struct rkv_output *lines);

/* A number under 2^63, as a string. */
void rkv_reply_digits(struct rkv_output *out, uint64_t number);

#endif
