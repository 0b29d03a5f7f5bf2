/* Frames from another server, which copies from this one. */
#include <stdlib.h>

#include "server/cluster/member.h"
#include "server/engine/copies.h"
#include "server/frontend/native/handlers.h"

/* Of the arena. A follower that is behind pins no more of it, and is sent the rest from disk. */
#define PINNED_PARTS 8

struct fetch {
    struct rkv_fetch fetch;
    struct rkv_call *call;
    uint8_t key[RKV_KEY_BYTES_MAX];
};

enum rkv_status rkv_handle_follow(struct rkv_call *call, const struct rkv_frame *frame)
{
    struct rkv_native_connection *connection = call->connection;
    if (connection->sender)
        return rkv_fail(&call->request.error, RKV_PROTOCOL, "a connection may follow only once");
    struct rkv_member *member = call->context->service->member;
    if (!member)
        return rkv_fail(&call->request.error, RKV_UNSUPPORTED, RKV_NO_ETCD);
    enum rkv_status status =
        rkv_sender_open(rkv_member_progress(member), connection->base.service->disk, frame->data,
                        &connection->sender, &call->request.error);
    call->reply.number = (int64_t)rkv_server_ms();
    if (status == RKV_OK)
        rkv_call_reply(call, (struct rkv_bytes){0});
    else
        rkv_call_fail(call, status);
    return RKV_OK;
}

/* The call's request has ended with a long value. That goes as a get's does, so that pings and
 * acknowledgements pass between its frames. */
static void send_value(struct rkv_call *call)
{
    call->end = call->request.value_bytes;
    rkv_call_resume(&call->task);
}

void rkv_send_summed_value(struct rkv_call *call, struct rkv_bytes value, uint64_t digest)
{
    call->request.value = value;
    call->request.value_bytes = value.size;
    call->request.version = digest;
    rkv_request_end(&call->request, RKV_OK);
    send_value(call);
}

static void step(struct rkv_task *task)
{
    struct rkv_call *call = RKV_CONTAINER(task, struct rkv_call, task);
    struct rkv_native_connection *connection = call->connection;
    struct rkv_fetch *fetch = &((struct fetch *)call->memory)->fetch;
    if (!rkv_sender_step(connection->sender, fetch))
        return;
    call->more_memory = fetch->memory;
    struct rkv_bytes answer = {fetch->memory, fetch->bytes};
    if (!fetch->key.size)
        connection->fetching = false;
    if (fetch->key.size && fetch->status == RKV_OK)
        rkv_send_summed_value(call, answer, fetch->digest);
    else
        rkv_call_reply_late(call, fetch->status, answer, &fetch->error);
}

static void notify(struct rkv_fetch *fetch)
{
    struct rkv_call *call = RKV_CONTAINER(fetch, struct fetch, fetch)->call;
    rkv_worker_post(call->context->worker, &call->task);
}

static enum rkv_status fetch_value(struct rkv_call *call, const struct rkv_frame_header *header,
                                   const struct rkv_fetch *fetch)
{
    struct rkv_native_connection *connection = call->connection;
    struct rkv_request *request = rkv_call_begin_request(call, RKV_REQUEST_GET, fetch->key);
    enum rkv_status status = rkv_sender_admit_value(connection->sender, fetch, connection->streams,
                                                    connection->stream_bytes, &request->error);
    if (status != RKV_OK)
        return status;
    rkv_sender_allow_for(connection->sender, header->size);
    uint64_t bytes = fetch->reference.bytes;
    bool may_pin = connection->stream_bytes + bytes <=
                   rkv_engine_arena(request->engine)->geometry.arena_bytes / PINNED_PARTS;
    if (rkv_request_take_version(request, header->version, bytes, may_pin))
        send_value(call);
    else
        step(&call->task);
    return RKV_OK;
}

enum rkv_status rkv_handle_fetch(struct rkv_call *call, const struct rkv_frame *frame)
{
    struct rkv_native_connection *connection = call->connection;
    if (!connection->sender || (connection->fetching && !frame->key.size) ||
        frame->key.size > RKV_KEY_BYTES_MAX ||
        frame->data.size != (frame->key.size ? sizeof(struct rkv_reference) : 0))
        return rkv_fail(&call->request.error, RKV_PROTOCOL,
                        "a fetch came out of turn, or is malformed");
    if (!(call->memory = calloc(1, sizeof(struct fetch))))
        return rkv_fail_no_memory(&call->request.error);
    struct fetch *fetch = call->memory;
    rkv_copy(fetch->key, frame->key);
    fetch->call = call;
    fetch->fetch.key = (struct rkv_bytes){fetch->key, frame->key.size};
    rkv_copy(&fetch->fetch.reference, frame->data);
    fetch->fetch.notify = notify;
    call->task.run = step;
    if (frame->key.size)
        return fetch_value(call, &frame->header, &fetch->fetch);
    connection->fetching = true;
    step(&call->task);
    return RKV_OK;
}

enum rkv_status rkv_take_ack(struct rkv_native_connection *connection,
                             const struct rkv_frame *frame, struct rkv_error *error)
{
    if (!connection->sender)
        return rkv_fail(error, RKV_PROTOCOL, "an acknowledgement came from no follower");
    if (frame->header.version == RKV_ACK_PROMISE)
        return rkv_sender_take_promise(connection->sender, (uint64_t)frame->header.number, error);
    if (frame->header.version != RKV_ACK_STOPPING)
        rkv_sender_allow_for(connection->sender, frame->header.size);
    return rkv_sender_acknowledge(connection->sender, frame->header.version, error);
}
