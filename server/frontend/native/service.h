/* The command layer: turns the frames of every connection into requests of the store. */
#ifndef RKV_SERVER_SERVICE_H
#define RKV_SERVER_SERVICE_H

#include "common/cluster/map.h"
#include "server/auth/authenticator.h"
#include "server/engine/engine.h"
#include "server/frontend/meter.h"
#include "server/net/peer.h"

#define RKV_STATS_BYTES_MAX (16 * RKV_KIB + RKV_MAP_TEXT_BYTES)

struct rkv_member;
struct rkv_rdma_listener;
struct rkv_service;
struct rkv_shard_check;

struct rkv_service_options {
    struct rkv_engine *engine;
    struct rkv_disk *disk;             /* or NULL */
    struct rkv_worker *const *workers; /* running; the store has a lane for each */
    unsigned worker_count;
    struct rkv_authenticator *authenticator; /* NULL if clients need no secret */
    unsigned connections_max;
    unsigned stall_ticks; /* how long a peer, or a lack of room, may hold a request up */
    const char *socket_path;
    const char *durability;
    const struct rkv_membership *cluster; /* NULL unless this server is a static shard */
    struct rkv_member *member;            /* NULL outside an etcd cluster */
    struct rkv_shard_check *shard_check;  /* NULL unless this server is a static shard */
    uint64_t resp_memory_bytes;           /* of heap, for all Redis clients together */
};

/* All of these run on a thread that is no worker. What the options point to outlives the service.
 */
enum rkv_status rkv_service_open(const struct rkv_service_options *options,
                                 struct rkv_service **service, struct rkv_error *error);

struct rkv_frontend rkv_native_frontend(struct rkv_service *service);

/* For the greeting and the stats. */
void rkv_service_set_rdma(struct rkv_service *service, const struct rkv_rdma_listener *listener);

/* Random, and in every greeting. */
uint64_t rkv_service_boot_id(const struct rkv_service *service);

/* From any thread. A worker's number is that of its meter. */
struct rkv_meter *rkv_service_meter(struct rkv_service *service, unsigned worker);

/* Counts a connection of another protocol against the limit, which gives RKV_BUSY. On `worker`. */
enum rkv_status rkv_service_admit(struct rkv_service *service, struct rkv_worker *worker,
                                  struct rkv_error *error);
void rkv_service_leave(struct rkv_service *service);

/* From any thread: adds what every worker has counted of one command to *total. */
void rkv_service_add_requests(const struct rkv_service *service, enum rkv_meter_protocol protocol,
                              unsigned command, struct rkv_meter_row *total);

struct rkv_read_totals {
    uint64_t hits, misses; /* by request on any port, and one-sided */
    uint64_t one_sided_hits, one_sided_misses, one_sided_retries;
};

/* From any thread. */
struct rkv_read_totals rkv_service_reads(struct rkv_service *service);

/* From any thread: writes lines of "name value", and returns their length. */
size_t rkv_service_stats(struct rkv_service *service, char out[RKV_STATS_BYTES_MAX]);

/* From any thread. Each gives RKV_OK, or RKV_UNAVAILABLE and the cause. A server that is not alive
 * needs a restart; one that is not ready should get no traffic for now. */
enum rkv_status rkv_service_check_alive(const struct rkv_service *service, struct rkv_error *why);
enum rkv_status rkv_service_check_ready(const struct rkv_service *service, struct rkv_error *why);

/* Takes no more connections or requests, answers those that have begun, and closes every
 * connection, telling its client that the rest may be sent again. Accepts NULL. */
void rkv_service_drain(struct rkv_service *service);

/* After draining, while the workers still run. Accepts NULL. */
void rkv_service_close(struct rkv_service *service);

#endif
