#include "server/frontend/native/call.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "server/cluster/member.h"
#include "server/frontend/route.h"
#include "server/replication/sender.h"

/* A busy call holds up its connection's pings too. After 5 s without a word a client takes a member
 * for dead, and the write's outcome for unknown. */
#define MEMBER_BUSY_TICKS_MAX (3000 / RKV_TICK_MS)

void rkv_native_reap(struct rkv_native_connection *connection)
{
    if (!connection->base.closed || connection->calls)
        return;
    rkv_connection_remove(&connection->base);
    rkv_sender_close(connection->sender);
    free(connection);
}

static void notify(struct rkv_request *request)
{
    struct rkv_call *call = RKV_CONTAINER(request, struct rkv_call, request);
    rkv_worker_post(call->context->worker, &call->task);
}

struct rkv_call *rkv_call_open(struct rkv_native_connection *connection,
                               const struct rkv_frame *frame)
{
    struct rkv_worker_context *context = connection->base.context;
    struct rkv_call *call =
        rkv_spare_calls_take(&context->spare_calls[RKV_PORT_NATIVE], sizeof *call);
    if (!call)
        return NULL;
    rkv_zero(call, offsetof(struct rkv_call, request));
    call->task.run = rkv_call_resume;
    call->context = context;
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
    rkv_context_begin_request(call->context, &call->request, kind, key, notify);
    call->has_request = true;
    return &call->request;
}

void rkv_call_close(struct rkv_call *call)
{
    struct rkv_native_connection *connection = call->connection;
    if (call->has_request)
        rkv_request_finish(&call->request);
    free(call->memory);
    free(call->more_memory);
    connection->calls--;
    connection->gets -= call->reply.type == RKV_FRAME_GET;
    connection->streams -= call->is_stream;
    connection->stream_bytes -= call->is_stream ? call->reply.size : 0;
    rkv_spare_calls_give(&call->context->spare_calls[RKV_PORT_NATIVE], call);
}

static struct rkv_call *call_of(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct rkv_call, node);
}

/* Before the streams; or for a stream, before those that have far more left to send, which are put
 * off only so long. */
static struct rkv_list *place_of(const struct rkv_call *call)
{
    struct rkv_list *replies = &call->connection->replies, *later = replies;
    for (; later->previous != replies; later = later->previous) {
        struct rkv_call *other = call_of(later->previous);
        uint64_t bytes = call->is_stream ? call->end - call->offset : 0;
        if (!other->is_stream || (bytes && ((other->end - other->offset) / 4 <= bytes ||
                                            other->overtaken_bytes > other->end)))
            break;
        other->overtaken_bytes += bytes;
    }
    return later;
}

__attribute__((cold, noinline)) static void note_slow(const struct rkv_call *call,
                                                      uint64_t duration_ns)
{
    /* A replica's fetch waits for the next write. */
    if (call->reply.type == RKV_FRAME_FETCH || call->connection->base.closed)
        return;
    const char *name = call->timing.row->name;
    struct rkv_bytes words[] = {{name, strlen(name)},
                                call->has_request ? rkv_key_shown(call->request.key)
                                                  : (struct rkv_bytes){0}};
    const char *space = call->connection->namespace_name.text;
    char peer[RKV_SLOW_PEER_BYTES];
    rkv_format(peer, sizeof peer, "%s%s%s", call->connection->peer->name,
               *space ? "?namespace=" : "", space);
    rkv_slowlog_add(call->context->service->slowlog,
                    &(struct rkv_slow_request){.duration_ns = duration_ns,
                                               .peer = peer,
                                               .client_name = "",
                                               .words = words,
                                               .count = words[1].size ? 2 : 1});
}

static void queue_reply(struct rkv_call *call, const void *text, uint64_t offset, uint64_t end)
{
    struct rkv_native_connection *connection = call->connection;
    uint64_t slow_ns = rkv_meter_end(&call->context->meter, &call->timing, call->context->worker);
    if (slow_ns)
        note_slow(call, slow_ns);
    call->text = text;
    call->offset = offset;
    call->end = end;
    call->is_stream = !text && end > offset &&
                      (end - offset > connection->link->frame_bytes_max - sizeof call->reply ||
                       end > rkv_request_value_end(&call->request));
    connection->streams += call->is_stream;
    connection->stream_bytes += call->is_stream ? call->reply.size : 0;
    rkv_list_append(connection->streams ? place_of(call) : &connection->replies, &call->node);
}

static void cancel_among(struct rkv_list *calls, uint32_t id)
{
    RKV_LIST_EACH (node, calls) {
        struct rkv_call *call = call_of(node);
        if (!call->is_stream || call->reply.id != id || !call->replying)
            continue;
        call->end = call->offset;
        return;
    }
}

void rkv_cancel_stream(struct rkv_native_connection *connection, uint32_t id)
{
    cancel_among(&connection->replies, id);
    cancel_among(&connection->reading, id);
}

void rkv_call_reply(struct rkv_call *call, struct rkv_bytes text)
{
    call->reply.size = text.size;
    queue_reply(call, text.data, 0, text.size);
}

void rkv_call_fail(struct rkv_call *call, enum rkv_status status)
{
    call->reply.status = (uint8_t)status;
    if (status != RKV_CANCELLED)
        rkv_bump(&call->timing.row->failed, 1);
    if (call->context->service->member &&
        (status == RKV_WRONG_SHARD || status == RKV_UNAVAILABLE)) {
        /* These tell the client whether its map is out of date. */
        call->reply.epoch = rkv_route_epoch(call->context->service);
        if (status == RKV_WRONG_SHARD && call->has_request && call->request.key.size)
            call->reply.slot = (uint16_t)rkv_slot_of(call->request.key);
        call->connection->fenced |= rkv_frame_writes(call->reply.type);
    }
    queue_reply(call, call->request.error.text, 0, strlen(call->request.error.text));
}

enum rkv_status rkv_call_check_epoch(struct rkv_call *call)
{
    if (!call->epoch || call->epoch == rkv_route_epoch(call->context->service))
        return RKV_OK;
    return rkv_fail(&call->request.error, RKV_WRONG_SHARD,
                    "the client's map of slots is not this server's");
}

static void reply_with_result(struct rkv_call *call)
{
    const struct rkv_request *request = &call->request;
    struct rkv_frame_header *reply = &call->reply;
    if (request->status > RKV_UNCHANGED) {
        rkv_call_fail(call, request->status);
        return;
    }
    if (call->answer) {
        call->answer(call);
        return;
    }
    if (call->counts_as_read) {
        struct rkv_hit_counts *own = &call->connection->base.own_reads;
        rkv_meter_count_read(&call->context->meter, request->status != RKV_NOT_FOUND);
        rkv_bump(request->status != RKV_NOT_FOUND ? &own->hits : &own->misses, 1);
    }
    reply->status = (uint8_t)request->status;
    reply->version = request->status == RKV_NOT_FOUND ? 0 : request->version;
    reply->number = reply->type == RKV_FRAME_GET ? (int64_t)request->ttl_ms : request->counter;
    reply->size = request->value_bytes;
    if (reply->type == RKV_FRAME_GET && request->status != RKV_NOT_FOUND &&
        request->type == RKV_TYPE_HASH)
        reply->flags = RKV_HASH;
    uint64_t end = request->status == RKV_OK ? rkv_min(call->end, request->value_bytes) : 0;
    queue_reply(call, NULL, rkv_min(call->offset, end), end);
}

bool rkv_call_gives_up(struct rkv_call *call)
{
    return rkv_context_gives_up(call->context, &call->busy_since_tick,
                                call->context->service->member ? MEMBER_BUSY_TICKS_MAX
                                                               : UINT64_MAX);
}

/* A request whose key is changing hands is refused as RKV_UNAVAILABLE, so that the client sends it
 * again, in order. */
static enum rkv_status status_after_waiting(const struct rkv_call *call)
{
    struct rkv_member *member = call->context->service->member;
    if (!member)
        return RKV_BUSY;
    const struct rkv_authority *authority = rkv_member_authority(member);
    bool moves = rkv_frame_writes_key(call->reply.type)
                     ? rkv_authority_check_write(authority, call->request.key, NULL) != RKV_OK
                     : authority->released;
    return moves ? RKV_UNAVAILABLE : RKV_BUSY;
}

bool rkv_call_advance(struct rkv_call *call)
{
    if (!call->in_engine && rkv_call_check_epoch(call) != RKV_OK) {
        rkv_call_fail(call, RKV_WRONG_SHARD);
        return true;
    }
    enum rkv_step step = rkv_request_step(&call->request);
    call->in_engine = step != RKV_STEP_BUSY;
    if (step == RKV_STEP_BUSY && rkv_call_gives_up(call)) {
        rkv_call_fail(call, status_after_waiting(call));
        return true;
    }
    if (step == RKV_STEP_BUSY)
        rkv_context_park(call->context, &call->task);
    if (step == RKV_STEP_DONE)
        reply_with_result(call);
    else
        rkv_meter_note_wait(&call->timing, call->context->worker);
    return step == RKV_STEP_DONE || step == RKV_STEP_ORDERED || call->reply.type == RKV_FRAME_GET;
}

void rkv_call_start(struct rkv_call *call)
{
    if (!rkv_call_advance(call))
        call->connection->blocker = call;
}

/* For a call that was waiting. Returns whether its connection had ended. */
static bool close_if_orphaned(struct rkv_call *call)
{
    struct rkv_native_connection *connection = call->connection;
    if (!connection->base.closed)
        return false;
    rkv_call_close(call);
    rkv_native_reap(connection);
    return true;
}

void rkv_call_reply_late(struct rkv_call *call, enum rkv_status status, struct rkv_bytes text,
                         const struct rkv_error *error)
{
    if (close_if_orphaned(call))
        return;
    if (status == RKV_OK)
        rkv_call_reply(call, text);
    else
        rkv_call_fail(call, rkv_fail(&call->request.error, status, "%s", error->text));
    rkv_connection_wake(&call->connection->base);
}

void rkv_call_resume(struct rkv_task *task)
{
    struct rkv_call *call = RKV_CONTAINER(task, struct rkv_call, task);
    struct rkv_native_connection *connection = call->connection;
    if (close_if_orphaned(call))
        return;
    /* It has changed nothing, so it goes unanswered, and its client sends it again. */
    if (!call->in_engine && rkv_is_winding_down(connection)) {
        if (connection->blocker == call)
            connection->blocker = NULL;
        rkv_call_close(call);
        return;
    }
    bool unblocks = rkv_call_advance(call) && connection->blocker == call;
    if (unblocks) {
        connection->blocker = NULL;
        connection->link->ops->consume(connection->link);
    }
    if (unblocks || !rkv_list_empty(&connection->replies))
        rkv_connection_wake(&connection->base);
}

/* For a stream in `reading`. A failure goes out as its last piece. */
static void read_next_part(struct rkv_task *task)
{
    struct rkv_call *call = RKV_CONTAINER(task, struct rkv_call, task);
    struct rkv_native_connection *connection = call->connection;
    struct rkv_request *request = &call->request;
    /* A client can always read again, so a server that is stopping leaves it unfinished. */
    if (connection->base.closed || rkv_is_winding_down(connection)) {
        rkv_list_remove(&call->node);
        rkv_call_close(call);
        rkv_native_reap(connection);
        return;
    }
    enum rkv_step step = call->offset < call->end ? rkv_request_step(request) : RKV_STEP_DONE;
    if (step == RKV_STEP_BUSY && !rkv_call_gives_up(call)) {
        rkv_context_park(call->context, task);
        return;
    }
    if (step == RKV_STEP_WAITING)
        return;
    call->reply.status = (uint8_t)(step == RKV_STEP_BUSY ? RKV_BUSY : request->status);
    if (call->reply.status != RKV_OK && call->offset < call->end) {
        call->text = (const uint8_t *)request->error.text;
        call->offset = 0;
        call->end = strlen(request->error.text);
    }
    rkv_list_remove(&call->node);
    rkv_list_append(&connection->replies, &call->node);
    rkv_connection_wake(&connection->base);
}

size_t rkv_send_reply_frame(struct rkv_native_connection *connection)
{
    struct rkv_link *link = connection->link;
    struct rkv_call *call = call_of(connection->replies.next);
    struct rkv_frame_header header = call->reply;
    if (call->replying)
        header =
            (struct rkv_frame_header){.type = RKV_FRAME_PIECE,
                                      .status = call->is_stream && call->text ? header.status : 0,
                                      .id = header.id};
    uint64_t at_hand = call->is_stream && !call->text && call->offset < call->end
                           ? rkv_min(call->end, rkv_request_value_end(&call->request))
                           : call->end;
    size_t bytes = rkv_min(at_hand - call->offset, link->frame_bytes_max - sizeof header);
    uint64_t end = call->offset + bytes;
    header.flags = (header.flags & RKV_HASH) | (end < call->end ? RKV_FRAME_MORE : 0);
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
    } else if (end == at_hand) {
        rkv_list_remove(&call->node);
        rkv_list_append(&connection->reading, &call->node);
        rkv_request_read_on(&call->request);
        call->busy_since_tick = 0;
        call->task.run = read_next_part;
        rkv_worker_post(call->context->worker, &call->task);
    }
    return sizeof header + bytes;
}
