#include <stdlib.h>

#include "common/base/clock.h"
#include "server/command/internal.h"

#define RETRY_NS RKV_NS_PER_MS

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
    return rkv_store_poll(desk->service->options.store) || worked;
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
    if (disk && desk == desk->service->desks)
        opening->status =
            rkv_loop_watch(rkv_worker_loop(desk->worker), rkv_disk_descriptor(disk), POLLIN,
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

static bool drain_desk(void *context, unsigned worker, bool patient)
{
    struct rkv_desk *desk = &((struct rkv_service *)context)->desks[worker];
    RKV_LIST_EACH (node, &desk->connections) {
        struct rkv_connection *connection = RKV_CONTAINER(node, struct rkv_connection, node);
        bool answering = connection->calls > (connection->upload.call ? 1U : 0U);
        if (connection->peer && !(answering && patient))
            rkv_connection_close(connection, RKV_UNAVAILABLE, "the server is shutting down");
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
