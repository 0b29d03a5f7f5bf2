/* A worker's context: its connections on every port, the queues in which they wait for a turn, and
 * its counters. All of it belongs to that worker's thread, except where a comment says otherwise.
 */
#ifndef RKV_SERVER_CONTEXT_H
#define RKV_SERVER_CONTEXT_H

#include "server/frontend/hits.h"
#include "server/frontend/service.h"

enum rkv_counter {
    RKV_COUNT_OPENED,
    RKV_COUNT_CLOSED,
    RKV_COUNT_COMMANDS, /* on the Redis port; unknown ones too */
    RKV_COUNT_PROTOCOL_ERRORS,
    RKV_COUNT_STALLS,
    RKV_COUNT_BYTES_IN, /* on the Redis port, likewise the next */
    RKV_COUNT_BYTES_OUT,
    RKV_COUNTERS,
};

/* The memory of calls that have ended, for the next ones. Each starts with a pointer to another. */
struct rkv_spare_calls {
    void *first;
    unsigned count;
};

struct rkv_worker_context {
    _Alignas(64) struct rkv_service *service;
    struct rkv_worker *worker;
    struct rkv_engine *engine;
    unsigned lane; /* the worker's number */
    struct rkv_poller poller;
    struct rkv_watch *disk_watch;
    struct rkv_list woken, parked; /* tasks to run now, and at retry_ns */
    uint64_t retry_ns, ticks;
    struct rkv_spare_calls spare_calls[RKV_PORTS];

    /* Any thread may read these. */
    _Atomic uint64_t counters[RKV_PORTS][RKV_COUNTERS];
    struct rkv_meter meter;

    /* Others read these, and what they need of the connections, under the mutex. */
    pthread_mutex_t mutex;
    struct rkv_list connections[RKV_PORTS];
    struct rkv_read_counts reads; /* one-sided: reported by clients, or of local ones now gone */
    /* Of Redis clients and closed connections, by their namespace's number. The last has those of
     * namespaces that are gone. */
    struct rkv_hit_counts namespace_reads[RKV_NAMESPACE_NUMBERS];
};

/* The part of a connection that is the same on every port. */
struct rkv_connection {
    struct rkv_list node;
    struct rkv_task turn; /* in `woken` or `parked`, if it has one coming */
    const struct rkv_connection_ops *ops;
    struct rkv_service *service;
    struct rkv_worker_context *context;
    bool closed; /* then it only waits for its calls, and no callback runs */
    const struct rkv_read_counts *read_counts; /* a local client's, in shared memory; or NULL */
    struct rkv_local_hits local_hits;
    unsigned namespace_number; /* 0 unless it has a named one; set under the context's mutex */
    struct rkv_hit_counts own_reads; /* all but those in `read_counts` */
};

/* Each may close the connection and free it. */
struct rkv_connection_ops {
    enum rkv_port port;
    void (*serve)(struct rkv_task *turn);
    void (*tick)(struct rkv_connection *connection);
    /* While its port drains, again and again until it is closed. */
    void (*wind_down)(struct rkv_connection *connection);
    /* Whether a change of the namespaces must wait for it. A native connection whose name is about
     * to stand for another then winds down in its turns, and a Redis client finishes the commands
     * that it has begun. This one closes nothing, and is also asked of a closed connection. */
    bool (*is_renamed)(struct rkv_connection *connection);
};

/* ---- On a thread that is no worker, while the workers run */

/* Close them even after a failure. */
enum rkv_status rkv_contexts_open(struct rkv_service *service, struct rkv_error *error);

/* The port takes no more connections or requests. Returns once those that had begun are answered,
 * and its connections are gone. Both accept a service whose contexts were never opened. */
void rkv_contexts_drain(struct rkv_service *service, enum rkv_port port);
void rkv_contexts_close(struct rkv_service *service);

/* In place of draining each port, once nothing accepts connections. */
void rkv_contexts_hand_over(struct rkv_service *service, struct rkv_image *successor);

/* Waits until no connection of the port says is_renamed(). False if the time came first. */
bool rkv_contexts_await_renamed(struct rkv_service *service, enum rkv_port port, uint64_t until_ns);

/* ---- Reads by namespace, from any thread */

/* Sets `totals`, by number, for the named ones. */
void rkv_namespace_reads_count(struct rkv_service *service,
                               struct rkv_hit_counts totals[RKV_NAMESPACE_NUMBERS]);

/* For a number that a new namespace takes. */
void rkv_namespace_reads_forget(struct rkv_service *service, unsigned number);

/* ---- Connections */

/* RKV_BUSY at the limit on connections, which all ports share. */
enum rkv_status rkv_connection_admit(struct rkv_connection *connection,
                                     const struct rkv_connection_ops *ops,
                                     struct rkv_worker_context *context, struct rkv_error *error);

/* Its read_counts must last until this returns. */
void rkv_connection_mark_closed(struct rkv_connection *connection);

/* After that, and before it is freed. */
void rkv_connection_remove(struct rkv_connection *connection);

/* Gives it a turn before the worker next sleeps, unless it has one coming. */
void rkv_connection_wake(struct rkv_connection *connection);

static inline bool rkv_connection_has_turn(const struct rkv_connection *connection)
{
    return !rkv_list_empty(&connection->turn.node);
}

static inline void rkv_count(const struct rkv_connection *connection, enum rkv_counter counter)
{
    rkv_bump(&connection->context->counters[connection->ops->port][counter], 1);
}

static inline void rkv_count_bytes(const struct rkv_connection *connection,
                                   enum rkv_counter counter, uint64_t bytes)
{
    rkv_bump(&connection->context->counters[connection->ops->port][counter], bytes);
}

/* ---- Calls */

/* Runs the task in about a millisecond: for a turn or a call to which the engine said busy. */
static inline void rkv_context_park(struct rkv_worker_context *context, struct rkv_task *task)
{
    rkv_list_append(&context->parked, &task->node);
}

/* For a call that is busy again. *since_tick is 0 the first time. Returns whether it has waited for
 * longer than the stall timeout, or than `ticks_max`. */
bool rkv_context_gives_up(const struct rkv_worker_context *context, uint64_t *since_tick,
                          uint64_t ticks_max);

/* A port's calls all have the same size. NULL when memory has run out. */
void *rkv_spare_calls_take(struct rkv_spare_calls *spares, size_t bytes);
void rkv_spare_calls_give(struct rkv_spare_calls *spares, void *call);

static inline void rkv_context_begin_request(const struct rkv_worker_context *context,
                                             struct rkv_request *request,
                                             enum rkv_request_kind kind, struct rkv_bytes key,
                                             void (*notify)(struct rkv_request *request))
{
    rkv_request_begin(request, context->engine, kind, key);
    request->lane = context->lane;
    request->notify = notify;
}

/* Adds `part` to `total`, which has one writer. */
void rkv_read_counts_add(struct rkv_read_counts *total, const struct rkv_read_counts *part);

#endif
