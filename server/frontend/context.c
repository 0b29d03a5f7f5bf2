#include "server/frontend/context.h"

#include <stdlib.h>

#include "common/base/clock.h"

#define RETRY_NS RKV_NS_PER_MS
#define SPARE_CALLS_MAX 1024

/* ---- The worker's loop */

static struct rkv_worker_context *context_of(struct rkv_poller *poller)
{
    return RKV_CONTAINER(poller, struct rkv_worker_context, poller);
}

/* Runs those in the queue now; one that wants to run again goes to the back. */
static void run_tasks(struct rkv_list *queue)
{
    struct rkv_list tasks;
    rkv_list_init(&tasks);
    rkv_list_splice(&tasks, queue);
    for (struct rkv_list *node; (node = rkv_list_take(&tasks));) {
        struct rkv_task *task = RKV_CONTAINER(node, struct rkv_task, node);
        task->run(task);
    }
}

static bool poll_context(struct rkv_poller *poller)
{
    struct rkv_worker_context *context = context_of(poller);
    if (!rkv_list_empty(&context->parked) && rkv_now_ns() >= context->retry_ns) {
        run_tasks(&context->parked);
        context->retry_ns = rkv_now_ns() + RETRY_NS;
    }
    bool worked = !rkv_list_empty(&context->woken);
    run_tasks(&context->woken);
    /* After all of them, so that their writes share a sync. */
    return rkv_engine_poll(context->engine, context->lane) || worked;
}

static bool arm_context(struct rkv_poller *poller)
{
    struct rkv_worker_context *context = context_of(poller);
    if (!rkv_list_empty(&context->parked))
        rkv_worker_wake_within(context->worker, RETRY_NS);
    return !rkv_list_empty(&context->woken);
}

static void tick_context(struct rkv_poller *poller)
{
    struct rkv_worker_context *context = context_of(poller);
    context->ticks++;
    rkv_meter_tick(&context->meter);
    for (unsigned port = 0; port < RKV_PORTS; port++)
        RKV_LIST_EACH (node, &context->connections[port]) {
            struct rkv_connection *connection = RKV_CONTAINER(node, struct rkv_connection, node);
            if (!connection->closed)
                connection->ops->tick(connection);
        }
}

static void disk_signalled(void *argument, uint32_t events)
{
    /* Waking the worker is enough: its next turn polls. */
    (void)argument, (void)events;
}

/* ---- Hits of local clients */

/* The context's mutex is held. */
static void take_hits(struct rkv_connection *connection, bool only_idle)
{
    if (connection->read_counts)
        rkv_local_hits_take(&connection->local_hits, connection->context->engine,
                            connection->read_counts->hits, only_idle);
}

static void gather_hits(void *argument, bool only_idle)
{
    struct rkv_service *service = argument;
    for (unsigned i = 0; i < service->worker_count; i++) {
        struct rkv_worker_context *context = &service->contexts[i];
        rkv_lock(&context->mutex);
        RKV_LIST_EACH (node, &context->connections[RKV_PORT_NATIVE])
            take_hits(RKV_CONTAINER(node, struct rkv_connection, node), only_idle);
        rkv_unlock(&context->mutex);
    }
}

/* ---- Starting and stopping */

struct context_call {
    struct rkv_worker_context *context;
    enum rkv_port port;
    enum rkv_status status;
    struct rkv_error *error;
};

/* Runs `function` on each worker in turn. Returns the status that they left. */
static enum rkv_status on_each_worker(struct rkv_service *service, void (*function)(void *call),
                                      struct context_call call)
{
    for (unsigned i = 0; service->contexts && i < service->worker_count; i++) {
        call.context = &service->contexts[i];
        rkv_worker_call(service->workers[i], function, &call);
    }
    return call.status;
}

static void start_context(void *argument)
{
    struct context_call *call = argument;
    struct rkv_worker_context *context = call->context;
    struct rkv_disk *disk = context->service->disk;
    rkv_worker_add_poller(context->worker, &context->poller);
    if (disk && call->status == RKV_OK)
        call->status = rkv_loop_watch(rkv_worker_loop(context->worker),
                                      rkv_disk_descriptor(disk, context->lane), POLLIN,
                                      disk_signalled, NULL, &context->disk_watch, call->error);
}

enum rkv_status rkv_contexts_open(struct rkv_service *service, struct rkv_error *error)
{
    if (!(service->slowlog = rkv_slowlog_open()))
        return rkv_fail_no_memory(error);
    service->contexts = aligned_alloc(_Alignof(struct rkv_worker_context),
                                      service->worker_count * sizeof *service->contexts);
    if (!service->contexts)
        return rkv_fail_no_memory(error);
    for (unsigned i = 0; i < service->worker_count; i++) {
        struct rkv_worker_context *context = &service->contexts[i];
        *context = (struct rkv_worker_context){
            .service = service,
            .worker = service->workers[i],
            .engine = service->engine,
            .lane = i,
            .poller = {.poll = poll_context, .arm = arm_context, .tick = tick_context},
            .ticks = 1,
            .mutex = PTHREAD_MUTEX_INITIALIZER};
        rkv_meter_set_threshold(&context->meter, UINT64_MAX);
        rkv_list_init(&context->woken);
        rkv_list_init(&context->parked);
        for (unsigned port = 0; port < RKV_PORTS; port++)
            rkv_list_init(&context->connections[port]);
    }
    rkv_engine_gather_hits_by(service->engine, gather_hits, service);
    service->started_ns = rkv_now_ns();
    enum rkv_status status = rkv_random(&service->boot_id, sizeof service->boot_id, error);
    return on_each_worker(service, start_context,
                          (struct context_call){.status = status, .error = error});
}

static void drain_context(void *argument)
{
    struct context_call *call = argument;
    struct rkv_list *connections = &call->context->connections[call->port];
    RKV_LIST_EACH (node, connections) {
        struct rkv_connection *connection = RKV_CONTAINER(node, struct rkv_connection, node);
        if (!connection->closed)
            connection->ops->wind_down(connection);
    }
    if (!rkv_list_empty(connections))
        call->status = RKV_BUSY;
}

void rkv_contexts_drain(struct rkv_service *service, enum rkv_port port)
{
    service->draining[port] = true;
    while (on_each_worker(service, drain_context, (struct context_call){.port = port}) != RKV_OK)
        rkv_nap();
}

static void do_nothing(void *argument)
{
    (void)argument;
}

void rkv_contexts_hand_over(struct rkv_service *service, struct rkv_image *successor)
{
    /* Those that have been accepted are admitted first, so that no one is refused. */
    on_each_worker(service, do_nothing, (struct context_call){0});
    service->hand_over_by_ns = rkv_now_ns() + RKV_STOPPING_PATIENCE_MS * RKV_NS_PER_MS;
    service->successor = successor;
    for (unsigned port = 0; port < RKV_PORTS; port++)
        service->draining[port] = true;
    for (bool busy = true; busy;) {
        busy = false;
        for (unsigned port = 0; port < RKV_PORTS; port++)
            busy |= on_each_worker(service, drain_context, (struct context_call){.port = port}) !=
                    RKV_OK;
        if (busy)
            rkv_nap();
    }
}

static void wake_renamed(void *argument)
{
    struct context_call *call = argument;
    RKV_LIST_EACH (node, &call->context->connections[call->port]) {
        struct rkv_connection *connection = RKV_CONTAINER(node, struct rkv_connection, node);
        if (!connection->ops->is_renamed(connection))
            continue;
        rkv_connection_wake(connection);
        call->status = RKV_BUSY;
    }
}

bool rkv_contexts_await_renamed(struct rkv_service *service, enum rkv_port port, uint64_t until_ns)
{
    while (on_each_worker(service, wake_renamed, (struct context_call){.port = port}) != RKV_OK) {
        if (rkv_now_ns() > until_ns)
            return false;
        rkv_nap();
    }
    return true;
}

static void stop_context(void *argument)
{
    struct rkv_worker_context *context = ((struct context_call *)argument)->context;
    rkv_worker_remove_poller(&context->poller);
    rkv_loop_unwatch(rkv_worker_loop(context->worker), context->disk_watch);
    for (unsigned port = 0; port < RKV_PORTS; port++)
        while (context->spare_calls[port].first)
            free(rkv_spare_calls_take(&context->spare_calls[port], sizeof(void *)));
}

void rkv_contexts_close(struct rkv_service *service)
{
    on_each_worker(service, stop_context, (struct context_call){0});
    if (service->contexts)
        rkv_engine_gather_hits_by(service->engine, NULL, NULL);
    free(service->contexts);
    rkv_slowlog_close(service->slowlog);
}

/* ---- Reads by namespace */

static void add_hits(struct rkv_hit_counts *total, uint64_t hits, uint64_t misses)
{
    rkv_bump(&total->hits, hits);
    rkv_bump(&total->misses, misses);
}

/* The context's mutex is held. */
static void add_reads_of(const struct rkv_connection *connection, struct rkv_hit_counts *totals)
{
    if (!connection->namespace_number || connection->closed)
        return;
    struct rkv_hit_counts *total = &totals[connection->namespace_number];
    add_hits(total, connection->own_reads.hits, connection->own_reads.misses);
    if (connection->read_counts)
        add_hits(total, connection->read_counts->hits, connection->read_counts->misses);
}

void rkv_namespace_reads_count(struct rkv_service *service,
                               struct rkv_hit_counts totals[RKV_NAMESPACE_NUMBERS])
{
    memset(totals, 0, RKV_NAMESPACE_NUMBERS * sizeof *totals);
    for (unsigned i = 0; i < service->worker_count; i++) {
        struct rkv_worker_context *context = &service->contexts[i];
        rkv_lock(&context->mutex);
        for (unsigned number = 1; number < RKV_NAMESPACE_NUMBERS; number++)
            add_hits(&totals[number], context->namespace_reads[number].hits,
                     context->namespace_reads[number].misses);
        RKV_LIST_EACH (node, &context->connections[RKV_PORT_NATIVE])
            add_reads_of(RKV_CONTAINER(node, struct rkv_connection, node), totals);
        rkv_unlock(&context->mutex);
    }
}

void rkv_namespace_reads_forget(struct rkv_service *service, unsigned number)
{
    service->earlier_reads[number].hits = service->earlier_reads[number].misses = 0;
    for (unsigned i = 0; i < service->worker_count; i++) {
        struct rkv_worker_context *context = &service->contexts[i];
        struct rkv_hit_counts *reads = &context->namespace_reads[number];
        rkv_lock(&context->mutex);
        add_hits(&context->namespace_reads[RKV_CATALOG_NUMBER], atomic_exchange(&reads->hits, 0),
                 atomic_exchange(&reads->misses, 0));
        rkv_unlock(&context->mutex);
    }
}

/* ---- Connections */

enum rkv_status rkv_connection_admit(struct rkv_connection *connection,
                                     const struct rkv_connection_ops *ops,
                                     struct rkv_worker_context *context, struct rkv_error *error)
{
    struct rkv_service *service = context->service;
    if (service->draining[ops->port])
        return rkv_fail(error, RKV_UNAVAILABLE, RKV_SHUTTING_DOWN);
    if (++service->connections > service->connections_max) {
        service->connections--;
        service->refusals++;
        return rkv_fail(error, RKV_BUSY,
                        "the server has its limit of %u connections; raise --max-connections",
                        service->connections_max);
    }
    *connection = (struct rkv_connection){
        .turn.run = ops->serve, .ops = ops, .service = service, .context = context};
    rkv_list_init(&connection->turn.node);
    rkv_count(connection, RKV_COUNT_OPENED);
    rkv_lock(&context->mutex);
    rkv_list_append(&context->connections[ops->port], &connection->node);
    rkv_unlock(&context->mutex);
    return RKV_OK;
}

void rkv_read_counts_add(struct rkv_read_counts *total, const struct rkv_read_counts *part)
{
    rkv_bump(&total->hits, part->hits);
    rkv_bump(&total->misses, part->misses);
    rkv_bump(&total->retries, part->retries);
}

void rkv_connection_mark_closed(struct rkv_connection *connection)
{
    struct rkv_worker_context *context = connection->context;
    rkv_lock(&context->mutex);
    add_reads_of(connection, context->namespace_reads);
    connection->closed = true;
    take_hits(connection, false);
    if (connection->read_counts)
        rkv_read_counts_add(&context->reads, connection->read_counts);
    connection->read_counts = NULL;
    rkv_unlock(&context->mutex);
    rkv_list_remove(&connection->turn.node);
    rkv_count(connection, RKV_COUNT_CLOSED);
    connection->service->connections--;
}

void rkv_connection_remove(struct rkv_connection *connection)
{
    rkv_lock(&connection->context->mutex);
    rkv_list_remove(&connection->node);
    rkv_unlock(&connection->context->mutex);
}

void rkv_connection_wake(struct rkv_connection *connection)
{
    if (rkv_connection_has_turn(connection) || connection->closed)
        return;
    rkv_list_append(&connection->context->woken, &connection->turn.node);
    rkv_worker_wake_within(connection->context->worker, 0);
}

/* ---- Calls */

bool rkv_context_gives_up(const struct rkv_worker_context *context, uint64_t *since_tick,
                          uint64_t ticks_max)
{
    if (!*since_tick)
        *since_tick = context->ticks;
    return context->ticks - *since_tick > rkv_min(context->service->stall_ticks, ticks_max);
}

/* The latest goes first, since it is still in the processor's cache. */
void *rkv_spare_calls_take(struct rkv_spare_calls *spares, size_t bytes)
{
    void *call = spares->first;
    if (!call)
        return malloc(bytes);
    memcpy(&spares->first, call, sizeof spares->first);
    spares->count--;
    return call;
}

void rkv_spare_calls_give(struct rkv_spare_calls *spares, void *call)
{
    if (spares->count == SPARE_CALLS_MAX) {
        free(call);
        return;
    }
    memcpy(call, &spares->first, sizeof spares->first);
    spares->first = call;
    spares->count++;
}
