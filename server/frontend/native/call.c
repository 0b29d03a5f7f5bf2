/* A call's way through the store, and its reply. */
#include <stdlib.h>

#include "server/frontend/native/internal.h"

#define SPARE_CALLS_MAX 256

/* A busy call holds up its connection's pings too. After 5 s without a word a client takes a member
 * for dead, and the write's outcome for unknown. */
#define MEMBER_BUSY_TICKS_MAX (3000 / RKV_TICK_MS)

static void run_task(struct rkv_task *task)
{
    rkv_call_resume(RKV_CONTAINER(task, struct rkv_call, task));
}

static void notify(struct rkv_request *request)
{
    struct rkv_call *call = RKV_CONTAINER(request, struct rkv_call, request);
    rkv_worker_post(call->connection->desk->worker, &call->task);
}

struct rkv_call *rkv_call_open(struct rkv_connection *connection, const struct rkv_frame *frame)
{
    struct rkv_desk *desk = connection->desk;
    struct rkv_list *spare = rkv_list_take(&desk->spare_calls);
    struct rkv_call *call =
        spare ? RKV_CONTAINER(spare, struct rkv_call, node) : malloc(sizeof *call);
    if (!call)
        return NULL;
    desk->spare_count -= spare != NULL;
    rkv_zero(call, offsetof(struct rkv_call, request));
    rkv_list_init(&call->node);
    call->task.run = run_task;
    call->connection = connection;
    call->reply.type = frame->header.type;
    call->reply.id = frame->header.id;
    connection->calls++;
    connection->gets += call->reply.type == RKV_FRAME_GET;
    return call;
}

struct rkv_request *rkv_call_begin_request(struct rkv_call *call, enum rkv_request_kind kind,
                                           struct rkv_bytes key)
{
    struct rkv_desk *desk = call->connection->desk;
    rkv_request_begin(&call->request, desk->service->options.engine, kind, key);
    call->request.lane = rkv_worker_number(desk->worker);
    call->request.notify = notify;
    call->has_request = true;
    return &call->request;
}

void rkv_call_close(struct rkv_call *call)
{
    struct rkv_connection *connection = call->connection;
    struct rkv_desk *desk = connection->desk;
    if (call->has_request)
        rkv_request_finish(&call->request);
    free(call->memory);
    free(call->more_memory);
    connection->calls--;
    connection->gets -= call->reply.type == RKV_FRAME_GET;
    if (desk->spare_count == SPARE_CALLS_MAX) {
        free(call);
        return;
    }
    /* In front, where the next call finds it still in the cache. */
    rkv_list_append(desk->spare_calls.next, &call->node);
    desk->spare_count++;
}

bool rkv_call_allocate(struct rkv_call *call, size_t bytes)
{
    call->memory = calloc(1, bytes);
    if (!call->memory)
        rkv_call_fail(
            call, rkv_fail(&call->request.error, RKV_NO_RESOURCES, "the server is out of memory"));
    return call->memory;
}

static void queue_reply(struct rkv_call *call, const void *text, uint64_t offset, uint64_t end)
{
    rkv_meter_end(&call->timing);
    call->text = text;
    call->offset = offset;
    call->end = end;
    rkv_list_append(&call->connection->replies, &call->node);
}

void rkv_call_reply(struct rkv_call *call, struct rkv_bytes text)
{
    call->reply.size = text.size;
    queue_reply(call, text.data, 0, text.size);
}

void rkv_call_fail(struct rkv_call *call, enum rkv_status status)
{
    call->reply.status = (uint8_t)status;
    if (status == RKV_WRONG_SHARD || status == RKV_UNAVAILABLE)
        rkv_call_redirect(call);
    queue_reply(call, call->request.error.text, 0, strlen(call->request.error.text));
}

static void reply_with_result(struct rkv_call *call)
{
    const struct rkv_request *request = &call->request;
    struct rkv_frame_header *reply = &call->reply;
    if (request->status > RKV_UNCHANGED) {
        rkv_call_fail(call, request->status);
        return;
    }
    if (reply->type == RKV_FRAME_SCAN) {
        if (!rkv_call_fail_if_outdated(call))
            rkv_scan_reply(call);
        return;
    }
    if (call->counts_as_read)
        rkv_meter_count_read(&call->connection->desk->meter, request->status != RKV_NOT_FOUND);
    reply->status = (uint8_t)request->status;
    reply->version = request->status == RKV_NOT_FOUND ? 0 : request->version;
    reply->number = reply->type == RKV_FRAME_GET ? (int64_t)request->ttl_ms : request->counter;
    reply->size = request->value_bytes;
    uint64_t end = request->status == RKV_OK ? rkv_min(call->end, request->value_bytes) : 0;
    queue_reply(call, NULL, rkv_min(call->offset, end), end);
}

bool rkv_call_gives_up(struct rkv_call *call)
{
    const struct rkv_desk *desk = call->connection->desk;
    if (!call->busy_since_tick)
        call->busy_since_tick = desk->ticks;
    const struct rkv_service_options *options = &desk->service->options;
    uint64_t waited = desk->ticks - call->busy_since_tick;
    return waited > options->stall_ticks || (options->member && waited > MEMBER_BUSY_TICKS_MAX);
}

/* Returns whether later frames may be read. */
static bool advance(struct rkv_call *call)
{
    if (call->epoch && call->request.stage == RKV_STAGE_NEW && rkv_call_fail_if_outdated(call))
        return true;
    enum rkv_step step = rkv_request_step(&call->request);
    if (step == RKV_STEP_BUSY && rkv_call_gives_up(call)) {
        rkv_call_fail(call, rkv_call_awaits_new_owner(call) ? RKV_UNAVAILABLE : RKV_BUSY);
        return true;
    }
    if (step == RKV_STEP_BUSY)
        rkv_list_append(&call->connection->desk->busy_calls, &call->node);
    if (step == RKV_STEP_DONE)
        reply_with_result(call);
    return step == RKV_STEP_DONE || step == RKV_STEP_ORDERED || call->reply.type == RKV_FRAME_GET;
}

void rkv_call_start(struct rkv_call *call)
{
    if (!advance(call))
        call->connection->blocker = call;
}

bool rkv_call_close_if_orphaned(struct rkv_call *call)
{
    struct rkv_connection *connection = call->connection;
    if (connection->peer)
        return false;
    rkv_call_close(call);
    rkv_connection_reap(connection);
    return true;
}

void rkv_call_resume(struct rkv_call *call)
{
    struct rkv_connection *connection = call->connection;
    if (rkv_call_close_if_orphaned(call))
        return;
    bool unblocks = advance(call) && connection->blocker == call;
    if (unblocks) {
        connection->blocker = NULL;
        connection->link->ops->consume(connection->link);
    }
    if (unblocks || !rkv_list_empty(&connection->replies))
        rkv_connection_wake(connection);
}

size_t rkv_send_reply_frame(struct rkv_connection *connection)
{
    struct rkv_link *link = connection->link;
    struct rkv_call *call = RKV_CONTAINER(connection->replies.next, struct rkv_call, node);
    struct rkv_frame_header header = call->reply;
    if (call->replying)
        header = (struct rkv_frame_header){.type = RKV_FRAME_PIECE, .id = header.id};
    size_t bytes = rkv_min(call->end - call->offset, link->frame_bytes_max - sizeof header);
    uint64_t end = call->offset + bytes;
    header.flags = end < call->end ? RKV_FRAME_MORE : 0;
    void *frame = link->ops->append(link, sizeof header + bytes);
    if (!frame)
        return 0;

    uint8_t *data = rkv_frame_begin(frame, header, (struct rkv_bytes){0}, bytes);
    while (call->offset < end) {
        struct rkv_bytes run = call->text ? (struct rkv_bytes){call->text + call->offset, bytes}
                                          : rkv_request_value_at(&call->request, call->offset);
        run.size = rkv_min(run.size, end - call->offset);
        rkv_copy(data, run);
        data += run.size;
        call->offset += run.size;
    }
    call->replying = true;
    if (end == call->end) {
        connection->stalled_ticks = 0;
        rkv_list_remove(&call->node);
        rkv_call_close(call);
    }
    return sizeof header + bytes;
}
