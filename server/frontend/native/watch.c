#include "server/frontend/native/watch.h"

#include <stdlib.h>

#include "server/cluster/member.h"
#include "server/engine/events.h"
#include "server/frontend/native/namespaces.h"
#include "server/frontend/route.h"

#define HOLD_TICKS (RKV_WATCH_HOLD_MS / RKV_TICK_MS)

/* A member's events follow on from each other only while neither of these changes. */
struct tenure {
    uint32_t epoch, revocations;
};

struct rkv_native_watch {
    struct rkv_subscriber subscriber;
    struct rkv_worker_context *context;
    struct rkv_native_connection *connection; /* NULL if it only waits for its task, to be freed */
    struct rkv_subscription *subscription;    /* NULL after a refusal */
    struct tenure tenure;
    uint64_t pages;
    bool is_behind; /* the last page was full */

    struct rkv_call *call; /* that waits, or NULL. Its `memory` is the page. */
    size_t page_bytes;
    unsigned ticks;

    struct rkv_task task;
    enum {
        TASK_IDLE,
        TASK_PARKED,
        TASK_ARMED,  /* a writer will post it */
        TASK_POSTED, /* or is about to be; nothing can take it back */
    } task_state;

    size_t prefix_bytes;
    uint8_t prefix[RKV_KEY_BYTES_MAX];
};

static void notify(struct rkv_subscriber *subscriber)
{
    struct rkv_native_watch *watch = RKV_CONTAINER(subscriber, struct rkv_native_watch, subscriber);
    rkv_worker_post(watch->context->worker, &watch->task);
}

static bool add_event(struct rkv_subscriber *subscriber, const struct rkv_key_event *event)
{
    struct rkv_native_watch *watch = RKV_CONTAINER(subscriber, struct rkv_native_watch, subscriber);
    struct rkv_bytes key = rkv_key_shown(event->key);
    struct rkv_watch_item item = {.version = event->version,
                                  .ttl_ms = rkv_ttl_left_ms(event->expiry_ms),
                                  .value_bytes = (uint32_t)event->value_bytes,
                                  .key_bytes = (uint16_t)key.size,
                                  .kind = (uint8_t)event->kind};
    if (watch->page_bytes + sizeof item + key.size > RKV_WATCH_PAGE_BYTES_MAX)
        return false;
    uint8_t *out = (uint8_t *)watch->call->memory + watch->page_bytes;
    memcpy(out, &item, sizeof item);
    rkv_copy(out + sizeof item, key);
    watch->page_bytes += sizeof item + key.size;
    return true;
}

/* ---- The task */

static void recall_task(struct rkv_native_watch *watch)
{
    if (watch->task_state == TASK_PARKED)
        rkv_list_remove(&watch->task.node);
    if (watch->task_state == TASK_ARMED && !rkv_subscription_disarm(watch->subscription))
        watch->task_state = TASK_POSTED;
    if (watch->task_state != TASK_POSTED)
        watch->task_state = TASK_IDLE;
}

/* Looks again in a millisecond; or with `arms`, at the next event. */
static void schedule_task(struct rkv_native_watch *watch, bool arms)
{
    if (watch->task_state != TASK_IDLE)
        return;
    watch->task_state =
        arms && rkv_subscription_arm(watch->subscription) ? TASK_ARMED : TASK_PARKED;
    if (watch->task_state == TASK_PARKED)
        rkv_context_park(watch->context, &watch->task);
}

/* ---- Answering */

static void unsubscribe(struct rkv_native_watch *watch)
{
    recall_task(watch);
    if (watch->subscription && rkv_subscription_has_overflowed(watch->subscription))
        watch->context->service->watch_overflows++;
    rkv_subscription_close(watch->subscription);
    watch->subscription = NULL;
}

static void send_page(struct rkv_native_watch *watch)
{
    struct rkv_call *call = watch->call;
    recall_task(watch);
    watch->call = NULL;
    call->reply.version = ++watch->pages;
    rkv_call_reply(call, (struct rkv_bytes){call->memory, watch->page_bytes});
}

static void refuse(struct rkv_native_watch *watch, enum rkv_status status)
{
    unsubscribe(watch);
    rkv_call_fail(watch->call, status);
    watch->call = NULL;
}

static void begin_anew(struct rkv_native_watch *watch, struct tenure tenure)
{
    unsubscribe(watch);
    watch->subscription = rkv_subscription_open(
        watch->context->engine, (struct rkv_bytes){watch->prefix, watch->prefix_bytes},
        &watch->subscriber);
    watch->tenure = tenure;
    watch->pages = 0;
    watch->is_behind = false;
    if (watch->subscription)
        send_page(watch);
    else
        refuse(watch, rkv_fail_no_memory(&watch->call->request.error));
}

static struct tenure tenure_of(const struct rkv_service *service)
{
    if (!service->member)
        return (struct tenure){0};
    return (struct tenure){rkv_route_epoch(service),
                           rkv_member_authority(service->member)->revocations};
}

/* Answers the call that waits, or sees to it that this runs again. */
static void look(struct rkv_native_watch *watch)
{
    const struct rkv_service *service = watch->context->service;
    struct tenure tenure = tenure_of(service);
    enum rkv_status status = rkv_call_check_epoch(watch->call);
    if (status == RKV_OK)
        status =
            rkv_route_check_serving(service, (struct rkv_bytes){0}, &watch->call->request.error);
    if (status != RKV_OK) {
        refuse(watch, status);
        return;
    }
    if (!watch->subscription || rkv_subscription_has_overflowed(watch->subscription) ||
        tenure.epoch != watch->tenure.epoch || tenure.revocations != watch->tenure.revocations) {
        begin_anew(watch, tenure);
        return;
    }
    enum rkv_events_left left = rkv_subscription_take(watch->subscription);
    watch->is_behind = left == RKV_EVENTS_READY;
    if (watch->page_bytes || watch->ticks >= HOLD_TICKS)
        send_page(watch);
    else
        schedule_task(watch, left == RKV_EVENTS_NONE);
}

static void resume(struct rkv_native_watch *watch)
{
    look(watch);
    if (!watch->call)
        rkv_connection_wake(&watch->connection->base);
}

static void run_task(struct rkv_task *task)
{
    struct rkv_native_watch *watch = RKV_CONTAINER(task, struct rkv_native_watch, task);
    watch->task_state = TASK_IDLE;
    if (!watch->connection)
        free(watch);
    else if (watch->call)
        resume(watch);
}

/* ---- The connection's side */

static enum rkv_status open_watch(struct rkv_native_connection *connection, struct rkv_error *error)
{
    struct rkv_service *service = connection->base.service;
    if (++service->watchers > RKV_WATCHERS_MAX) {
        service->watchers--;
        return rkv_fail(error, RKV_BUSY, "the server has its limit of %d watchers",
                        RKV_WATCHERS_MAX);
    }
    struct rkv_native_watch *watch = connection->watch = calloc(1, sizeof *watch);
    if (!watch) {
        service->watchers--;
        return rkv_fail_no_memory(error);
    }
    watch->subscriber = (struct rkv_subscriber){notify, add_event};
    watch->context = connection->base.context;
    watch->connection = connection;
    watch->task.run = run_task;
    return RKV_OK;
}

enum rkv_status rkv_handle_watch(struct rkv_call *call, const struct rkv_frame *frame)
{
    struct rkv_native_connection *connection = call->connection;
    struct rkv_error *error = &call->request.error;
    /* Waiting for events is no latency of the server's. */
    (void)rkv_meter_end(&call->context->meter, &call->timing, call->context->worker);
    if (frame->data.size > RKV_KEY_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "a prefix has at most %d bytes", RKV_KEY_BYTES_MAX);
    struct rkv_stored_key space;
    struct rkv_bytes prefix;
    if (rkv_store_prefix(connection, frame->data, &space, &prefix, error) != RKV_OK)
        return RKV_INVALID;
    if (!(call->memory = malloc(RKV_WATCH_PAGE_BYTES_MAX)))
        return rkv_fail_no_memory(error);
    enum rkv_status status = connection->watch ? RKV_OK : open_watch(connection, error);
    struct rkv_native_watch *watch = connection->watch;
    if (!watch)
        return status;

    if (watch->call)
        refuse(watch, rkv_fail(&watch->call->request.error, RKV_CANCELLED,
                               "a later watch has taken its place"));
    if (frame->header.version != watch->pages ||
        !rkv_bytes_equal(prefix, (struct rkv_bytes){watch->prefix, watch->prefix_bytes}))
        unsubscribe(watch);
    rkv_copy(watch->prefix, prefix);
    watch->prefix_bytes = prefix.size;
    call->epoch = frame->header.epoch;
    watch->call = call;
    watch->page_bytes = watch->ticks = 0;
    /* A pause lets events gather, so that busy writers wake no one and share a page. */
    if (watch->subscription && !watch->is_behind)
        schedule_task(watch, false);
    else
        look(watch);
    return RKV_OK;
}

void rkv_native_watch_tick(struct rkv_native_connection *connection)
{
    struct rkv_native_watch *watch = connection->watch;
    watch->ticks++;
    if (watch->call)
        resume(watch);
    else if (!watch->subscription || rkv_subscription_has_overflowed(watch->subscription))
        rkv_native_watch_close(connection); /* Its client may never ask again. */
}

void rkv_native_watch_close(struct rkv_native_connection *connection)
{
    struct rkv_native_watch *watch = connection->watch;
    unsubscribe(watch);
    if (watch->call)
        rkv_call_close(watch->call);
    connection->base.service->watchers--;
    connection->watch = NULL;
    watch->connection = NULL;
    if (watch->task_state != TASK_POSTED)
        free(watch);
}
