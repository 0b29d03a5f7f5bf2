/* The servers of a live source: one, or each primary of a Redis Cluster. */
#ifndef RKV_KVCTL_IMPORT_SOURCE_H
#define RKV_KVCTL_IMPORT_SOURCE_H

#include "client/tools/kvctl/import/link.h"
#include "common/cluster/slot.h"

#define RKV_REDIS_SERVERS_MAX 1000

/* One that has keys. */
struct rkv_redis_database {
    uint64_t number, keys;
    bool has_field_ttls;
};

struct rkv_redis_server {
    struct rkv_redis_endpoint endpoint;
    struct rkv_redis_link link;
    uint64_t selected; /* the link's database */
    bool hides_sizes;  /* it refuses MEMORY USAGE */

    /* As of rkv_redis_refresh(). */
    char history[96]; /* which changes whenever it may have lost keys with no command to do so */
    bool is_replica;
    uint64_t replica_offset;
    uint64_t swaps; /* how often SWAPDB has run */
    struct rkv_redis_database *databases;
    size_t database_count;

    /* Of notices.h. */
    struct rkv_redis_link notices;
    struct rkv_import_keys changed;
};

struct rkv_redis_source {
    bool is_cluster;
    size_t count;
    struct rkv_redis_server *servers;
    uint16_t owners[RKV_SLOTS]; /* indices of servers, plus one */
};

/* Connects to them all, but does not refresh them. Close it even after a failure. */
enum rkv_status rkv_redis_source_open(struct rkv_redis_source *source,
                                      const struct rkv_redis_address *address,
                                      struct rkv_error *error);
void rkv_redis_source_close(struct rkv_redis_source *source);

/* Asks a server what it holds. RKV_UNAVAILABLE if a scan of it could miss keys: it is a replica
 * that has lost its primary, its history has changed, or its slots are moving or have moved. */
enum rkv_status rkv_redis_refresh(struct rkv_redis_source *source, struct rkv_redis_server *server);

/* NULL if that database is empty. It lasts until the next refresh. */
const struct rkv_redis_database *rkv_redis_database(const struct rkv_redis_server *server,
                                                    uint64_t number);

/* Finds the first database from *number on that has keys. */
bool rkv_redis_next_database(const struct rkv_redis_server *server, uint64_t *number);

/* RKV_UNSUPPORTED, which leaves the link usable, if it has no such database. */
enum rkv_status rkv_redis_select(struct rkv_redis_server *server, uint64_t database);

struct rkv_redis_server *rkv_redis_owner(struct rkv_redis_source *source, struct rkv_bytes key);

#endif
