/* Frames from another server, which copies from this one. */
#include "server/cluster/member.h"
#include "server/frontend/native/internal.h"

struct fetch {
    struct rkv_fetch fetch;
    struct rkv_call *call;
    uint8_t key[RKV_KEY_BYTES_MAX];
};

enum rkv_status rkv_handle_follow(struct rkv_call *call, const struct rkv_frame *frame,
                                  struct rkv_error *error)
{
    struct rkv_connection *connection = call->connection;
    if (connection->sender)
        return rkv_fail(error, RKV_PROTOCOL, "a connection may follow only once");
    struct rkv_member *member = rkv_call_need_member(call);
    if (!member)
        return RKV_OK;
    enum rkv_status status =
        rkv_sender_open(rkv_member_progress(member), connection->desk->service->options.disk,
                        frame->data, &connection->sender, &call->request.error);
    call->reply.number = (int64_t)rkv_server_ms();
    if (status == RKV_OK)
        rkv_call_reply(call, (struct rkv_bytes){0});
    else
        rkv_call_fail(call, status);
    return RKV_OK;
}

static void step(struct rkv_task *task)
{
    struct rkv_call *call = RKV_CONTAINER(task, struct rkv_call, task);
    struct rkv_connection *connection = call->connection;
    struct rkv_fetch *fetch = &((struct fetch *)call->memory)->fetch;
    if (!rkv_sender_step(connection->sender, fetch))
        return;
    connection->fetching = false;
    call->more_memory = fetch->memory;
    if (rkv_call_close_if_orphaned(call))
        return;
    call->reply.version = fetch->sum;
    if (fetch->status == RKV_OK)
        rkv_call_reply(call, (struct rkv_bytes){fetch->memory, fetch->bytes});
    else
        rkv_call_fail(call, rkv_fail(&call->request.error, fetch->status, "%s", fetch->error.text));
    rkv_connection_wake(connection);
}

static void notify(struct rkv_fetch *fetch)
{
    struct rkv_call *call = RKV_CONTAINER(fetch, struct fetch, fetch)->call;
    rkv_worker_post(call->connection->desk->worker, &call->task);
}

enum rkv_status rkv_handle_fetch(struct rkv_call *call, const struct rkv_frame *frame,
                                 struct rkv_error *error)
{
    struct rkv_connection *connection = call->connection;
    if (!connection->sender || connection->fetching || frame->key.size > RKV_KEY_BYTES_MAX)
        return rkv_fail(error, RKV_PROTOCOL, "a fetch came out of turn, or with too long a key");
    if (!rkv_call_allocate(call, sizeof(struct fetch)))
        return RKV_OK;
    struct fetch *fetch = call->memory;
    rkv_copy(fetch->key, frame->key);
    fetch->call = call;
    fetch->fetch.key = (struct rkv_bytes){fetch->key, frame->key.size};
    fetch->fetch.blob_id = frame->header.version;
    fetch->fetch.value_bytes = frame->header.size;
    fetch->fetch.notify = notify;
    connection->fetching = true;
    call->task.run = step;
    step(&call->task);
    return RKV_OK;
}

enum rkv_status rkv_take_ack(struct rkv_connection *connection, const struct rkv_frame *frame,
                             struct rkv_error *error)
{
    if (!connection->sender)
        return rkv_fail(error, RKV_PROTOCOL, "an acknowledgement came from no follower");
    return rkv_sender_acknowledge(connection->sender, frame->header.version, error);
}
