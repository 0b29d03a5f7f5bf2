/* The port's life, and its part in each worker's loop. */
#include <stdlib.h>

#include "common/base/clock.h"
#include "server/frontend/redis/commands/commands.h"

#define RETRY_NS RKV_NS_PER_MS

static struct rkv_resp_desk *desk_of(struct rkv_poller *poller)
{
    return RKV_CONTAINER(poller, struct rkv_resp_desk, poller);
}

/* Serves those in the list now; one that wants another turn goes to the back of its queue. */
static void serve(struct rkv_list *queue)
{
    struct rkv_list turns;
    rkv_list_init(&turns);
    rkv_list_splice(&turns, queue);
    for (struct rkv_list *node; (node = rkv_list_take(&turns));)
        rkv_client_serve(RKV_CONTAINER(node, struct rkv_resp_client, turn));
}

/* The command layer's poller comes after this one, and gives all these writes one sync. */
static bool poll_desk(struct rkv_poller *poller)
{
    struct rkv_resp_desk *desk = desk_of(poller);
    if (!rkv_list_empty(&desk->parked) && rkv_now_ns() >= desk->retry_ns) {
        serve(&desk->parked);
        desk->retry_ns = rkv_now_ns() + RETRY_NS;
    }
    if (rkv_list_empty(&desk->woken))
        return false;
    serve(&desk->woken);
    return true;
}

static bool arm_desk(struct rkv_poller *poller)
{
    struct rkv_resp_desk *desk = desk_of(poller);
    if (!rkv_list_empty(&desk->parked))
        rkv_worker_wake_within(desk->worker, RETRY_NS);
    return !rkv_list_empty(&desk->woken);
}

static void tick_desk(struct rkv_poller *poller)
{
    struct rkv_resp_desk *desk = desk_of(poller);
    desk->ticks++;
    rkv_resp_memory_tick(&desk->resp->memory);
    RKV_LIST_EACH (node, &desk->clients)
        rkv_client_tick(RKV_CONTAINER(node, struct rkv_resp_client, node));
}

static void open_desk(void *context)
{
    struct rkv_resp_desk *desk = context;
    rkv_worker_add_poller(desk->worker, &desk->poller);
}

enum rkv_status rkv_resp_open(struct rkv_service *service,
                              const struct rkv_service_options *options, unsigned port,
                              struct rkv_resp **resp, struct rkv_error *error)
{
    uint64_t run_id;
    enum rkv_status status = rkv_random(&run_id, sizeof run_id, error);
    if (status != RKV_OK)
        return status;
    struct rkv_resp *made = malloc(sizeof *made);
    struct rkv_resp_desk *desks =
        aligned_alloc(_Alignof(struct rkv_resp_desk), options->worker_count * sizeof *desks);
    struct rkv_cursors *cursors = rkv_cursors_open(run_id);
    if (!made || !desks || !cursors) {
        rkv_cursors_close(cursors);
        free(desks);
        free(made);
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the Redis port");
    }
    *made = (struct rkv_resp){.service = service,
                              .options = *options,
                              .port = port,
                              .started_ms = rkv_server_ms(),
                              .run_id = run_id,
                              .cursors = cursors,
                              .desks = desks};
    rkv_resp_memory_init(&made->memory, options->resp_memory_bytes,
                         rkv_engine_arena(options->engine)->geometry.arena_bytes);
    for (unsigned i = 0; i < options->worker_count; i++) {
        struct rkv_resp_desk *desk = &desks[i];
        *desk = (struct rkv_resp_desk){
            .resp = made,
            .worker = options->workers[i],
            .engine = options->engine,
            .meter = rkv_service_meter(service, i),
            .poller = {.poll = poll_desk, .arm = arm_desk, .tick = tick_desk},
            .ticks = 1,
            .mutex = PTHREAD_MUTEX_INITIALIZER};
        rkv_list_init(&desk->woken);
        rkv_list_init(&desk->parked);
        rkv_list_init(&desk->spare_calls);
        rkv_list_init(&desk->clients);
        rkv_worker_call(desk->worker, open_desk, desk);
    }
    *resp = made;
    return RKV_OK;
}

uint64_t rkv_resp_total(const struct rkv_resp *resp, enum rkv_resp_counter counter)
{
    uint64_t total = 0;
    for (unsigned i = 0; i < resp->options.worker_count; i++)
        total += resp->desks[i].counters[counter];
    return total;
}

static bool drain_desk(void *context, unsigned worker, bool patient)
{
    (void)patient; /* each client has its own deadlines */
    struct rkv_resp_desk *desk = &((struct rkv_resp *)context)->desks[worker];
    RKV_LIST_EACH (node, &desk->clients) {
        struct rkv_resp_client *client = RKV_CONTAINER(node, struct rkv_resp_client, node);
        if (client->fd >= 0 && !client->leaving) {
            rkv_client_dismiss(client);
            rkv_client_wake(client);
        } else if (client->fd >= 0 && rkv_client_has_left(client)) {
            rkv_client_close(client, NULL);
        }
    }
    return rkv_list_empty(&desk->clients);
}

void rkv_resp_drain(struct rkv_resp *resp)
{
    if (!resp)
        return;
    resp->draining = true;
    rkv_workers_drain(resp->options.workers, resp->options.worker_count, drain_desk, resp);
}

static void close_desk(void *context)
{
    struct rkv_resp_desk *desk = context;
    rkv_worker_remove_poller(&desk->poller);
    for (struct rkv_list *node; (node = rkv_list_take(&desk->spare_calls));)
        free(RKV_CONTAINER(node, struct rkv_resp_call, node));
    free(desk->read_buffer);
    free(desk->spare_part);
}

void rkv_resp_close(struct rkv_resp *resp)
{
    if (!resp)
        return;
    for (unsigned i = 0; i < resp->options.worker_count; i++)
        rkv_worker_call(resp->desks[i].worker, close_desk, &resp->desks[i]);
    rkv_cursors_close(resp->cursors);
    free(resp->desks);
    free(resp);
}
