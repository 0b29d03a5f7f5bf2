/* A put that arrives in pieces. While the engine has no room, the connection is parked with the
 * frame unconsumed, which holds the client back. */
#include "server/frontend/native/handlers.h"
#include "server/frontend/native/order.h"

void rkv_upload_open(struct rkv_native_connection *connection, struct rkv_call *call,
                     const struct rkv_frame *frame)
{
    connection->upload = (struct rkv_upload){.active = true,
                                             .call = call,
                                             .id = frame->header.id,
                                             .next_type = RKV_FRAME_PUT,
                                             .bytes_left = frame->header.size};
}

void rkv_upload_refuse(struct rkv_native_connection *connection, enum rkv_status status)
{
    struct rkv_call *call = connection->upload.call;
    /* Its memory goes back now, however long the reply may wait. */
    rkv_request_finish(&call->request);
    call->has_request = false;
    rkv_call_fail(call, status);
    connection->upload.call = NULL;
}

/* Returns false if the frame must be offered again. */
static bool store_piece(struct rkv_native_connection *connection, struct rkv_bytes data)
{
    struct rkv_upload *upload = &connection->upload;
    struct rkv_call *call = upload->call;
    enum rkv_status status =
        upload->begun ? RKV_OK : rkv_upload_begin(&call->request, upload->bytes_left);
    if (status == RKV_OK) {
        upload->begun = true;
        struct rkv_bytes rest = {(const uint8_t *)data.data + upload->frame_bytes_taken,
                                 data.size - upload->frame_bytes_taken};
        status = rkv_upload_add(&call->request, &rest);
        upload->frame_bytes_taken = data.size - rest.size;
    }
    if (status == RKV_BUSY && !rkv_call_gives_up(call))
        return false;
    call->busy_since_tick = 0;
    if (status != RKV_OK)
        rkv_upload_refuse(connection, status);
    return true;
}

enum rkv_status rkv_upload_take(struct rkv_native_connection *connection,
                                const struct rkv_frame *frame, struct rkv_error *error)
{
    struct rkv_upload *upload = &connection->upload;
    bool aborted = frame->header.flags & RKV_FRAME_ABORT;
    bool last = aborted || !(frame->header.flags & RKV_FRAME_MORE);
    if (frame->data.size > upload->bytes_left)
        return rkv_fail(error, RKV_PROTOCOL, "a value is longer than its put said");
    if (upload->call && aborted)
        rkv_upload_refuse(connection, rkv_fail(&upload->call->request.error, RKV_CANCELLED,
                                               "the client gave the put up"));
    if (upload->call && !store_piece(connection, frame->data)) {
        connection->parked = true;
        return RKV_OK;
    }
    upload->next_type = RKV_FRAME_PIECE;
    upload->frame_bytes_taken = 0;
    upload->bytes_left -= frame->data.size;
    connection->uploaded_bytes += frame->data.size;
    if (!last) {
        rkv_worker_expect_more(connection->base.context->worker);
        return RKV_OK;
    }
    struct rkv_call *call = upload->call;
    if (call && upload->bytes_left)
        return rkv_fail(error, RKV_PROTOCOL, "a value is shorter than its put said");
    *upload = (struct rkv_upload){0};
    connection->upload_stalled_ticks = 0;
    if (call)
        rkv_order_start(call);
    return RKV_OK;
}
