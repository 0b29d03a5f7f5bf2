#include <stdlib.h>

#include "common/base/clock.h"
#include "common/link/ring_link.h"
#include "server/cluster/member.h"
#include "server/frontend/native/internal.h"
#include "server/shards/check.h"

#define RETRY_NS RKV_NS_PER_MS
#define STUCK_TICKS_MIN (2000 / RKV_TICK_MS)

static struct rkv_desk *desk_of(struct rkv_poller *poller)
{
    return RKV_CONTAINER(poller, struct rkv_desk, poller);
}

static bool has_retries(const struct rkv_desk *desk)
{
    return !rkv_list_empty(&desk->busy_calls) || !rkv_list_empty(&desk->parked);
}

static void retry_calls(struct rkv_desk *desk)
{
    struct rkv_list calls;
    rkv_list_init(&calls);
    rkv_list_splice(&calls, &desk->busy_calls);
    for (struct rkv_list *node; (node = rkv_list_take(&calls));)
        rkv_call_resume(RKV_CONTAINER(node, struct rkv_call, node));
}

/* Serves those in the list now; one that wants another turn goes to the back of its queue. */
static void serve(struct rkv_list *queue)
{
    struct rkv_list turns;
    rkv_list_init(&turns);
    rkv_list_splice(&turns, queue);
    for (struct rkv_list *node; (node = rkv_list_take(&turns));)
        rkv_connection_serve(RKV_CONTAINER(node, struct rkv_connection, turn));
}

static bool poll_desk(struct rkv_poller *poller)
{
    struct rkv_desk *desk = desk_of(poller);
    if (has_retries(desk) && rkv_now_ns() >= desk->retry_ns) {
        retry_calls(desk);
        serve(&desk->parked);
        desk->retry_ns = rkv_now_ns() + RETRY_NS;
    }
    bool worked = !rkv_list_empty(&desk->woken);
    serve(&desk->woken);
    /* After all of them, so that their writes share a sync. */
    return rkv_engine_poll(desk->service->options.engine, rkv_worker_number(desk->worker)) ||
           worked;
}

static bool arm_desk(struct rkv_poller *poller)
{
    struct rkv_desk *desk = desk_of(poller);
    if (has_retries(desk))
        rkv_worker_wake_within(desk->worker, RETRY_NS);
    return !rkv_list_empty(&desk->woken);
}

static void tick_desk(struct rkv_poller *poller)
{
    struct rkv_desk *desk = desk_of(poller);
    desk->ticks++;
    rkv_meter_tick(&desk->meter);
    RKV_LIST_EACH (node, &desk->connections)
        rkv_connection_tick(RKV_CONTAINER(node, struct rkv_connection, node));
}

static void disk_signalled(void *context, uint32_t events)
{
    /* Waking the worker is enough: its next turn polls. */
    (void)context, (void)events;
}

struct opening {
    struct rkv_desk *desk;
    enum rkv_status status;
    struct rkv_error *error;
};

static void open_desk(void *context)
{
    struct opening *opening = context;
    struct rkv_desk *desk = opening->desk;
    struct rkv_disk *disk = desk->service->options.disk;
    rkv_worker_add_poller(desk->worker, &desk->poller);
    if (disk)
        opening->status =
            rkv_loop_watch(rkv_worker_loop(desk->worker),
                           rkv_disk_descriptor(disk, rkv_worker_number(desk->worker)), POLLIN,
                           disk_signalled, desk, &desk->disk_watch, opening->error);
}

enum rkv_status rkv_service_open(const struct rkv_service_options *options,
                                 struct rkv_service **service, struct rkv_error *error)
{
    struct rkv_service *made = calloc(1, sizeof *made);
    struct rkv_desk *desks =
        aligned_alloc(_Alignof(struct rkv_desk), options->worker_count * sizeof *desks);
    if (!made || !desks) {
        free(desks);
        free(made);
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the command layer");
    }
    made->options = *options;
    made->desks = desks;
    made->local_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    rkv_list_init(&made->local_connections);
    made->started_ns = rkv_now_ns();
    struct opening opening = {.status = rkv_random(&made->boot_id, sizeof made->boot_id, error),
                              .error = error};
    for (unsigned i = 0; i < options->worker_count; i++) {
        struct rkv_desk *desk = opening.desk = &desks[i];
        *desk = (struct rkv_desk){.service = made,
                                  .worker = options->workers[i],
                                  .poller = {.poll = poll_desk, .arm = arm_desk, .tick = tick_desk},
                                  .ticks = 1};
        /* So that these show from the start, with a count of 0. */
        for (unsigned type = 0; type < RKV_METER_COMMANDS_MAX; type++)
            if (type != RKV_FRAME_PIECE)
                desk->meter.rows[RKV_METER_NATIVE][type].name = rkv_frame_name(type);
        rkv_list_init(&desk->connections);
        rkv_list_init(&desk->woken);
        rkv_list_init(&desk->busy_calls);
        rkv_list_init(&desk->parked);
        rkv_list_init(&desk->spare_calls);
        rkv_worker_call(desk->worker, open_desk, &opening);
    }
    if (opening.status == RKV_OK)
        *service = made;
    else
        rkv_service_close(made);
    return opening.status;
}

void rkv_service_set_rdma(struct rkv_service *service, const struct rkv_rdma_listener *listener)
{
    service->rdma = listener;
}

uint64_t rkv_service_boot_id(const struct rkv_service *service)
{
    return service->boot_id;
}

struct rkv_meter *rkv_service_meter(struct rkv_service *service, unsigned worker)
{
    return &service->desks[worker].meter;
}

void rkv_service_add_requests(const struct rkv_service *service, enum rkv_meter_protocol protocol,
                              unsigned command, struct rkv_meter_row *total)
{
    for (unsigned i = 0; i < service->options.worker_count; i++) {
        const struct rkv_meter_row *row = &service->desks[i].meter.rows[protocol][command];
        const char *name = row->name;
        if (!name)
            continue;
        total->name = name;
        rkv_bump(&total->requests, row->requests);
        rkv_durations_merge(&total->durations, &row->durations);
    }
}

/* ---- Hits and misses */

static void add_reads(struct rkv_read_counts *total, const struct rkv_read_counts *part)
{
    rkv_bump(&total->hits, part->hits);
    rkv_bump(&total->misses, part->misses);
    rkv_bump(&total->retries, part->retries);
}

void rkv_watch_local_reads(struct rkv_connection *connection)
{
    struct rkv_service *service = connection->desk->service;
    connection->read_counts = rkv_ring_link_read_counts(connection->link);
    rkv_lock(&service->local_mutex);
    rkv_list_append(&service->local_connections, &connection->local);
    rkv_unlock(&service->local_mutex);
}

void rkv_unwatch_local_reads(struct rkv_connection *connection)
{
    struct rkv_service *service = connection->desk->service;
    if (!connection->read_counts)
        return;
    rkv_lock(&service->local_mutex);
    add_reads(&service->local_closed, connection->read_counts);
    rkv_list_remove(&connection->local);
    rkv_unlock(&service->local_mutex);
}

struct rkv_read_totals rkv_service_reads(struct rkv_service *service)
{
    struct rkv_read_counts one_sided = {0};
    rkv_lock(&service->local_mutex);
    add_reads(&one_sided, &service->local_closed);
    RKV_LIST_EACH (node, &service->local_connections)
        add_reads(&one_sided, RKV_CONTAINER(node, struct rkv_connection, local)->read_counts);
    rkv_unlock(&service->local_mutex);

    uint64_t hits = 0, misses = 0;
    for (unsigned i = 0; i < service->options.worker_count; i++) {
        add_reads(&one_sided, &service->desks[i].reported);
        hits += service->desks[i].meter.hits;
        misses += service->desks[i].meter.misses;
    }
    return (struct rkv_read_totals){.hits = hits + one_sided.hits,
                                    .misses = misses + one_sided.misses,
                                    .one_sided_hits = one_sided.hits,
                                    .one_sided_misses = one_sided.misses,
                                    .one_sided_retries = one_sided.retries};
}

/* ---- Health */

enum rkv_status rkv_service_check_alive(const struct rkv_service *service, struct rkv_error *why)
{
    const struct rkv_service_options *options = &service->options;
    uint64_t limit_ms = rkv_max(options->stall_ticks, STUCK_TICKS_MIN) * RKV_TICK_MS;
    uint64_t now_ns = rkv_now_ns();
    for (unsigned i = 0; i < options->worker_count; i++) {
        uint64_t ticked_ns = rkv_worker_ticked_ns(options->workers[i]);
        if (now_ns > ticked_ns + limit_ms * RKV_NS_PER_MS)
            return rkv_fail(why, RKV_UNAVAILABLE, "the thread worker-%u has been stuck for %llu s",
                            i, (now_ns - ticked_ns) / RKV_NS_PER_S);
    }
    return RKV_OK;
}

enum rkv_status rkv_service_check_ready(const struct rkv_service *service, struct rkv_error *why)
{
    const struct rkv_service_options *options = &service->options;
    if (options->disk && rkv_disk_has_failed(options->disk))
        return rkv_fail(why, RKV_UNAVAILABLE, "the disk has failed");
    enum rkv_status status = rkv_service_check_alive(service, why);
    if (status == RKV_OK && options->member)
        status = rkv_member_check_ready(options->member, why);
    return status == RKV_OK ? rkv_shard_check_all(options->shard_check, why) : status;
}

/* ---- Stopping */

static bool drain_desk(void *context, unsigned worker, bool patient)
{
    (void)patient; /* Each connection has a deadline of its own. */
    struct rkv_desk *desk = &((struct rkv_service *)context)->desks[worker];
    /* These have changed nothing, so they go unanswered, and their clients send them again. */
    for (struct rkv_list *node; (node = rkv_list_take(&desk->busy_calls));) {
        struct rkv_call *call = RKV_CONTAINER(node, struct rkv_call, node);
        if (call->connection->blocker == call)
            call->connection->blocker = NULL;
        if (!rkv_call_close_if_orphaned(call))
            rkv_call_close(call);
    }
    RKV_LIST_EACH (node, &desk->connections) {
        struct rkv_connection *connection = RKV_CONTAINER(node, struct rkv_connection, node);
        if (connection->peer)
            rkv_connection_wind_down(connection);
    }
    return rkv_list_empty(&desk->connections);
}

void rkv_service_drain(struct rkv_service *service)
{
    if (!service)
        return;
    service->draining = true;
    rkv_workers_drain(service->options.workers, service->options.worker_count, drain_desk, service);
}

static void close_desk(void *context)
{
    struct rkv_desk *desk = context;
    rkv_worker_remove_poller(&desk->poller);
    rkv_loop_unwatch(rkv_worker_loop(desk->worker), desk->disk_watch);
    for (struct rkv_list *node; (node = rkv_list_take(&desk->spare_calls));)
        free(RKV_CONTAINER(node, struct rkv_call, node));
}

void rkv_service_close(struct rkv_service *service)
{
    if (!service)
        return;
    for (unsigned i = 0; i < service->options.worker_count; i++)
        rkv_worker_call(service->desks[i].worker, close_desk, &service->desks[i]);
    free(service->desks);
    free(service);
}
