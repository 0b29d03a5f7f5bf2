/* The frame that begins a deletion by prefix, and asks how far it has come. */
#include "server/frontend/deletions.h"
#include "server/frontend/native/handlers.h"
#include "server/frontend/native/namespaces.h"
#include "server/frontend/route.h"

enum rkv_status rkv_handle_delete_prefix(struct rkv_call *call, const struct rkv_frame *frame)
{
    const struct rkv_service *service = call->context->service;
    struct rkv_error *error = &call->request.error;
    bool every_key = frame->header.flags & RKV_FRAME_EVERY_KEY;
    enum rkv_status status = every_key ? RKV_OK : rkv_check_prefix(frame->data.size, error);
    struct rkv_stored_key space;
    struct rkv_bytes prefix = {frame->data.data, every_key ? 0 : frame->data.size};
    if (status == RKV_OK)
        status = rkv_store_prefix(call->connection, prefix, &space, &prefix, error);
    if (status != RKV_OK)
        return status;
    /* Or a deletion that outlasts a swap would be begun in the other namespace too. */
    if (frame->header.size && frame->header.size != call->connection->binding.id)
        return rkv_fail(error, RKV_CANCELLED,
                        "the namespace has been swapped or dropped since the deletion began, which "
                        "leaves the one that has its name now alone");
    uint32_t epoch = 0;
    if (service->member) {
        /* A client of this server alone names no map, and gets an answer for the present one. */
        epoch = call->epoch = frame->header.epoch ? frame->header.epoch : rkv_route_epoch(service);
        if (rkv_call_check_epoch(call) != RKV_OK)
            return RKV_WRONG_SHARD;
    }
    struct rkv_deletion_report report;
    status = rkv_deletions_ask(call->context, frame->header.version, prefix, epoch, &report, error);
    if (status != RKV_OK)
        return status;
    call->reply.version = report.ended;
    call->reply.number = (int64_t)report.deleted;
    rkv_call_reply(call, (struct rkv_bytes){0});
    return RKV_OK;
}
