/* What every front end serves, and the limits that they share. */
#ifndef RKV_SERVER_SERVICE_H
#define RKV_SERVER_SERVICE_H

#include "common/cluster/map.h"
#include "server/auth/authenticator.h"
#include "server/auth/certificate.h"
#include "server/engine/engine.h"
#include "server/frontend/meter.h"
#include "server/frontend/slowlog.h"
#include "server/runtime/worker.h"

/* A transfer that holds much memory has stalled unless it moves this much in time. */
#define RKV_HOLDING_PROGRESS_BYTES RKV_MIB

/* The longest that a server which is stopping, or handing over, waits for one client. */
#define RKV_STOPPING_PATIENCE_MS 2000

#define RKV_SHUTTING_DOWN "the server is shutting down"

struct rkv_hit_counts {
    _Atomic uint64_t hits, misses;
};

/* Any thread may use it. */
struct rkv_service {
    /* Set by the server. What they point to outlives the service. */
    struct rkv_engine *engine;
    struct rkv_disk *disk;             /* or NULL */
    struct rkv_worker *const *workers; /* the engine has a lane for each */
    unsigned worker_count;
    struct rkv_authenticator *authenticator; /* NULL if clients need no secret */
    struct rkv_certificate *certificate;     /* NULL without TLS */
    _Atomic unsigned connections_max;
    _Atomic unsigned stall_ticks; /* how long a peer, or a lack of room, may hold a request up */
    _Atomic uint64_t script_ms_max, script_bytes_max;
    const char *socket_path;
    const char *durability;
    const char *cluster_name;
    const struct rkv_membership *cluster; /* NULL unless this server is a static shard */
    struct rkv_shard_check *shard_check;  /* likewise */
    struct rkv_member *member;            /* NULL outside an etcd cluster */
    struct rkv_deletions *deletions;
    struct rkv_tuning *tuning; /* by rkv_tuning_open() */
    struct rkv_renamer *renamer;
    struct rkv_rdma_listener *rdma; /* or NULL; before any client can connect */

    /* Set by rkv_contexts_open(). */
    struct rkv_worker_context *contexts; /* one for each worker */
    uint64_t boot_id;                    /* random, and in every greeting */
    uint64_t started_ns;
    struct rkv_slowlog *slowlog;

    /* Set before the ports drain for a take-over, and otherwise NULL. Connections that can move to
     * the next server save themselves here. */
    struct rkv_image *_Atomic successor;
    uint64_t hand_over_by_ns; /* after that, no one is waited for */

    atomic_bool draining[RKV_PORTS];
    /* A bit for each that is being swapped or dropped. Meanwhile no Redis command starts. */
    _Atomic unsigned changing_databases;
    _Atomic unsigned gradual_flushes; /* of the Redis port, that are deleting keys one by one */
    _Atomic unsigned connections;
    _Atomic uint64_t refusals;
    _Atomic unsigned watchers;
    _Atomic uint64_t watch_overflows;
    struct rkv_hit_counts earlier_reads[RKV_NAMESPACE_NUMBERS]; /* before a take-over */
};

/* Each gives RKV_OK, or RKV_UNAVAILABLE and the cause. A server that is not alive needs a restart;
 * one that is not ready should get no traffic for now. */
enum rkv_status rkv_service_check_alive(const struct rkv_service *service, struct rkv_error *why);
enum rkv_status rkv_service_check_ready(const struct rkv_service *service, struct rkv_error *why);

/* "primary" while it serves as that, as it always does outside an etcd cluster; "replica"; or words
 * for neither. */
const char *rkv_service_role(const struct rkv_service *service);

/* Whether a connection that is `ticks` old should have greeted, or authenticated, by now. */
bool rkv_handshake_is_overdue(const struct rkv_service *service, unsigned ticks);

/* Whether to give up on a transfer that has been stalled for `ticks`. One that pins part of the
 * arena has less time while others wait for room. */
bool rkv_transfer_is_overdue(const struct rkv_service *service, unsigned ticks, bool pins_arena);

#endif
