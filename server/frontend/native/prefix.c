/* The frame that begins a deletion by prefix, and asks how far it has come. */
#include "server/frontend/deletions.h"
#include "server/frontend/native/handlers.h"
#include "server/frontend/route.h"

enum rkv_status rkv_handle_delete_prefix(struct rkv_call *call, const struct rkv_frame *frame)
{
    const struct rkv_service *service = call->context->service;
    struct rkv_error *error = &call->request.error;
    enum rkv_status status = rkv_check_prefix(frame->data.size, error);
    if (status != RKV_OK)
        return status;
    uint32_t epoch = 0;
    if (service->member) {
        /* A client of this server alone names no map, and gets an answer for the present one. */
        epoch = call->epoch = frame->header.epoch ? frame->header.epoch : rkv_route_epoch(service);
        if (rkv_call_check_epoch(call) != RKV_OK)
            return RKV_WRONG_SHARD;
    }
    struct rkv_deletion_report report;
    status =
        rkv_deletions_ask(call->context, frame->header.version, frame->data, epoch, &report, error);
    if (status != RKV_OK)
        return status;
    call->reply.version = report.ended;
    call->reply.number = (int64_t)report.deleted;
    rkv_call_reply(call, (struct rkv_bytes){0});
    return RKV_OK;
}
