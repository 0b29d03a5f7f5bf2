/* Frames from another server of the shard, which has found a value damaged. */
#include <stdlib.h>

#include "server/cluster/member.h"
#include "server/frontend/native/handlers.h"
#include "server/replication/value_read.h"

struct repair_call {
    struct rkv_call *call;
    struct rkv_value_read read;
    struct rkv_repair repair;
};

/* Gives the call its memory, and a copy of the key in its request. */
static enum rkv_status begin(struct rkv_call *call, const struct rkv_frame *frame,
                             struct rkv_shard_identity *shard)
{
    const struct rkv_native_connection *connection = call->connection;
    struct rkv_error *error = &call->request.error;
    if (connection->calls > 1 || frame->data.size != sizeof *shard || !frame->header.version ||
        rkv_check_key(frame->key.size, NULL) != RKV_OK)
        return rkv_fail(error, RKV_PROTOCOL,
                        "a request for a repair came out of turn, or is malformed");
    if (!call->context->service->member)
        return rkv_fail(error, RKV_UNSUPPORTED, RKV_NO_ETCD);
    struct repair_call *own = call->memory = calloc(1, sizeof *own);
    if (!own)
        return rkv_fail_no_memory(error);
    own->call = call;
    rkv_copy(shard, frame->data);
    rkv_call_begin_request(call, RKV_REQUEST_GET, frame->key);
    return RKV_OK;
}

static struct rkv_repairer *repairer_of(const struct rkv_call *call)
{
    return rkv_member_repairer(call->context->service->member);
}

/* ---- COPY, on a replica */

static void reply_with_copy(struct rkv_task *task)
{
    struct rkv_call *call = RKV_CONTAINER(task, struct rkv_call, task);
    const struct rkv_value_read *read = &((struct repair_call *)call->memory)->read;
    struct rkv_bytes value = {read->value.iov_base, read->value.iov_len};
    call->more_memory = read->value.iov_base;
    if (read->status == RKV_OK)
        rkv_send_summed_value(call, value, read->digest);
    else
        rkv_call_reply_late(call, read->status, value, &read->error);
}

static void end_read(struct rkv_value_read *read)
{
    struct rkv_call *call = RKV_CONTAINER(read, struct repair_call, read)->call;
    rkv_worker_post(call->context->worker, &call->task);
}

enum rkv_status rkv_handle_copy(struct rkv_call *call, const struct rkv_frame *frame)
{
    struct rkv_shard_identity shard = {0};
    enum rkv_status status = begin(call, frame, &shard);
    if (status == RKV_OK)
        status = rkv_repairer_check_replica(repairer_of(call), shard, &call->request.error);
    if (status != RKV_OK)
        return status;
    struct rkv_value_read *read = &((struct repair_call *)call->memory)->read;
    *read = (struct rkv_value_read){.disk = call->context->service->disk,
                                    .key = call->request.key,
                                    .version = frame->header.version,
                                    .done = end_read};
    call->task.run = reply_with_copy;
    rkv_value_read_start(read);
    return RKV_OK;
}

/* ---- REPAIR, on a primary */

static void reply_with_outcome(struct rkv_task *task)
{
    struct rkv_call *call = RKV_CONTAINER(task, struct rkv_call, task);
    const struct rkv_repair *repair = &((struct repair_call *)call->memory)->repair;
    rkv_call_reply_late(call, repair->status, (struct rkv_bytes){0}, &repair->error);
}

static void end_repair(struct rkv_repair *repair)
{
    struct rkv_call *call = RKV_CONTAINER(repair, struct repair_call, repair)->call;
    rkv_worker_post(call->context->worker, &call->task);
}

enum rkv_status rkv_handle_repair(struct rkv_call *call, const struct rkv_frame *frame)
{
    struct rkv_shard_identity shard = {0};
    enum rkv_status status = begin(call, frame, &shard);
    if (status != RKV_OK)
        return status;
    struct rkv_repair *repair = &((struct repair_call *)call->memory)->repair;
    *repair = (struct rkv_repair){
        .key = call->request.key, .version = frame->header.version, .done = end_repair};
    call->task.run = reply_with_outcome;
    return rkv_repairer_rewrite(repairer_of(call), shard, repair, &call->request.error);
}
