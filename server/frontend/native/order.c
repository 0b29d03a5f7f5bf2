#include "server/frontend/native/order.h"

#include <stdlib.h>

#include "server/engine/hash.h"

static struct rkv_call *first_in_line(const struct rkv_native_connection *connection)
{
    return connection->lined_up ? RKV_CONTAINER(connection->line.next, struct rkv_call, in_line)
                                : NULL;
}

static void leave_line(struct rkv_call *call)
{
    rkv_list_remove(&call->in_line);
    call->connection->lined_up--;
}

/* Steps the first in line, until one has to wait. */
static void move_line(struct rkv_native_connection *connection)
{
    for (struct rkv_call *call; (call = first_in_line(connection)) && !call->awaited;) {
        /* It has changed nothing, so it goes unanswered, and its client sends it again. */
        if (!call->in_engine && rkv_is_winding_down(connection)) {
            leave_line(call);
            rkv_call_close(call);
        } else if (!call->in_engine && connection->fenced) {
            leave_line(call);
            rkv_call_fail(call, rkv_fail(&call->request.error, RKV_UNAVAILABLE, RKV_FENCED));
        } else if (rkv_call_advance(call)) {
            leave_line(call);
            call->task.run = rkv_call_resume;
        } else {
            call->awaited = true;
        }
    }
}

static void resume(struct rkv_task *task)
{
    struct rkv_call *call = RKV_CONTAINER(task, struct rkv_call, task);
    struct rkv_native_connection *connection = call->connection;
    call->awaited = false;
    if (connection->base.closed) {
        rkv_order_close(connection);
        rkv_native_reap(connection);
        return;
    }
    move_line(connection);
    rkv_connection_wake(&connection->base);
}

void rkv_order_start(struct rkv_call *call)
{
    struct rkv_native_connection *connection = call->connection;
    struct rkv_request *request = &call->request;
    enum rkv_status status =
        request->type == RKV_TYPE_HASH ? rkv_request_check_hash(request) : RKV_OK;
    if (status != RKV_OK) {
        rkv_call_fail(call, status);
        return;
    }
    if (!connection->lined_up && !(request->pin && connection->base.service->disk)) {
        rkv_call_start(call);
        return;
    }
    /* A short value lies in the frame, which does not stay. */
    if (request->value.size && !request->buffer) {
        if (!(call->memory = malloc(request->value.size))) {
            rkv_call_fail(call, rkv_fail_no_memory(&request->error));
            return;
        }
        rkv_copy(call->memory, request->value);
        request->value.data = call->memory;
    }
    rkv_meter_note_wait(&call->timing, call->context->worker);
    call->task.run = resume;
    rkv_list_append(&connection->line, &call->in_line);
    if (connection->lined_up++)
        call->awaited = rkv_upload_store_ahead(request);
    else
        move_line(connection);
}

bool rkv_order_holds_back(const struct rkv_native_connection *connection,
                          const struct rkv_frame *frame)
{
    unsigned type = frame->header.type;
    if (type != RKV_FRAME_GET)
        return type == RKV_FRAME_SCAN || type == RKV_FRAME_FLUSH || type == RKV_FRAME_BACKUP ||
               type == RKV_FRAME_MAP || type == RKV_FRAME_DELETE_PREFIX;
    RKV_LIST_EACH (node, &connection->line)
        if (rkv_bytes_equal(RKV_CONTAINER(node, struct rkv_call, in_line)->request.key, frame->key))
            return true;
    return false;
}

void rkv_order_close(struct rkv_native_connection *connection)
{
    RKV_LIST_EACH (node, &connection->line) {
        struct rkv_call *call = RKV_CONTAINER(node, struct rkv_call, in_line);
        if (!call->awaited) {
            leave_line(call);
            rkv_call_close(call);
        }
    }
}
