#include "server/frontend/redis/call.h"

#include <stdlib.h>

#include "server/frontend/redis/redirect.h"
#include "server/frontend/redis/slow.h"

#define STOPPING_TICKS_MAX (RKV_STOPPING_PATIENCE_MS / RKV_TICK_MS)

static struct rkv_resp_call *call_of(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct rkv_resp_call, node);
}

static void notify(struct rkv_request *request)
{
    struct rkv_resp_call *call = RKV_CONTAINER(request, struct rkv_resp_call, transaction.request);
    rkv_worker_post(call->client->base.context->worker, &call->task);
}

static void notified(struct rkv_task *task)
{
    struct rkv_resp_call *call = RKV_CONTAINER(task, struct rkv_resp_call, task);
    struct rkv_resp_client *client = call->client;
    call->state = call == client->blocker || call->in_line ? RKV_CALL_READY : RKV_CALL_ENDED;
    if (client->base.closed)
        rkv_client_reap(client);
    else
        rkv_connection_wake(&client->base);
}

bool rkv_resp_call_awaits_slot(struct rkv_resp_call *call)
{
    if (call->in_engine || !rkv_slot_is_in_transit(call->client->base.service, call->slot) ||
        rkv_client_is_draining(call->client))
        return false;
    rkv_fail(&call->transaction.request.error, RKV_BUSY, "slot %d is changing hands", call->slot);
    return true;
}

bool rkv_resp_call_awaits_heap(struct rkv_resp_call *call)
{
    const struct rkv_resp_client *client = call->client;
    if (call->in_engine || !rkv_resp_memory_is_spent(&client->resp->memory, client->counted_bytes))
        return false;
    rkv_fail(&call->transaction.request.error, RKV_BUSY,
             "other clients hold all of the memory for replies (raise --resp-memory)");
    return true;
}

static enum rkv_step step_request(struct rkv_resp_call *call)
{
    if (rkv_resp_call_awaits_slot(call))
        return RKV_STEP_BUSY;
    return rkv_request_step(&call->transaction.request);
}

struct rkv_resp_call *rkv_resp_call_open(struct rkv_resp_client *client, enum rkv_request_kind kind,
                                         struct rkv_bytes key)
{
    struct rkv_worker_context *context = client->base.context;
    struct rkv_resp_call *call =
        rkv_spare_calls_take(&context->spare_calls[RKV_PORT_RESP], sizeof *call);
    if (!call) {
        client->out.failed = client->leaving = true;
        return NULL;
    }
    rkv_zero(call, offsetof(struct rkv_resp_call, transaction));
    call->task.run = notified;
    call->client = client;
    call->step = step_request;
    call->resp3 = client->resp3;
    rkv_context_begin_request(context, &call->transaction.request, kind, key, notify);
    if (client->from_replica && kind == RKV_REQUEST_GET)
        call->transaction.request.flags = RKV_FRAME_FROM_REPLICA;
    return call;
}

void rkv_resp_call_renew(struct rkv_resp_call *call, enum rkv_request_kind kind)
{
    rkv_request_finish(&call->transaction.request);
    rkv_context_begin_request(call->client->base.context, &call->transaction.request, kind,
                              (struct rkv_bytes){0}, notify);
}

void rkv_resp_call_close(struct rkv_resp_call *call)
{
    struct rkv_worker_context *context = call->client->base.context;
    if (call->is_transaction) {
        rkv_transaction_finish(&call->transaction);
        if (call->is_exec)
            rkv_queue_clear(&call->queue, context->engine);
        else
            rkv_transaction_free(&call->transaction, call->queue.first);
        if (call->upload)
            rkv_pin_release(call->upload);
        if (call->script.slow_run)
            free(call->script.slow_run);
    } else {
        rkv_request_finish(&call->transaction.request);
    }
    if (call->memory)
        call->release(call->memory);
    if (call->reply.first || call->after.first) {
        rkv_output_clear(&call->reply);
        rkv_output_clear(&call->after);
    }
    call->client->call_bytes -= call->bytes;
    rkv_spare_calls_give(&context->spare_calls[RKV_PORT_RESP], call);
}

/* For one that has waited. Any other is counted where it was dispatched. */
static void end_timing(struct rkv_resp_call *call, struct rkv_output *out)
{
    struct rkv_worker_context *context = call->client->base.context;
    if (out->has_error)
        rkv_bump(&call->timing.row->failed, 1);
    out->has_error = false;
    uint64_t slow_ns = rkv_meter_end(&context->meter, &call->timing, context->worker);
    if (!slow_ns)
        return;
    const struct rkv_queued *queued = call->queue.first;
    struct rkv_bytes words[] = {rkv_word(call->timing.row->name), call->transaction.request.key};
    if (queued && !call->is_exec)
        rkv_slow_note(call->client, queued->spec, queued->words, queued->count, slow_ns);
    else
        rkv_slow_note(call->client, NULL, words, words[1].size && !call->is_exec ? 2 : 1, slow_ns);
}

static void answer(struct rkv_resp_call *call)
{
    const struct rkv_request *request = &call->transaction.request;
    struct rkv_output *out = &call->client->out;
    enum rkv_status status = request->status;
    out->resp3 = call->resp3;
    if (status <= RKV_UNCHANGED || status == RKV_NOT_A_NUMBER)
        call->answer(call, out);
    else if (status == RKV_WRONG_TYPE)
        rkv_reply_error(out, RKV_WRONGTYPE);
    else if (call->mid_reply)
        rkv_client_report_closing(call->client, request->error.text);
    else if (status == RKV_OUTCOME_UNKNOWN)
        rkv_reply_error(out, "ERR the write may or may not have been stored: %s",
                        request->error.text);
    else if (!rkv_reply_rerouted(call->client, request, call->slot, call->writes,
                                 !call->client->call_count && !call->after.first))
        rkv_reply_error(out, "%s%s %s",
                        call->is_exec ? "EXECABORT Transaction discarded because of: " : "",
                        status == RKV_FULL ? "OOM" : "ERR", request->error.text);
    call->client->leaving |= call->mid_reply;
    out->has_error |= call->reply.has_error && !call->is_exec;
    if (call->timing.row)
        end_timing(call, out);
    if (call->after.first || call->after.failed)
        rkv_output_take(out, &call->after);
    rkv_resp_call_close(call);
}

bool rkv_resp_call_gives_up(struct rkv_resp_call *call)
{
    return rkv_context_gives_up(call->client->base.context, &call->busy_since_tick,
                                rkv_client_is_draining(call->client) ? STOPPING_TICKS_MAX
                                                                     : UINT64_MAX);
}

static void weigh(struct rkv_resp_call *call)
{
    const struct rkv_request *request = &call->transaction.request;
    uint64_t bytes = sizeof *call + rkv_queue_heap_bytes(&call->queue) + call->reply.heap_bytes;
    if (call->is_transaction)
        bytes += call->transaction.bytes + call->reply.bytes;
    else if (call->state == RKV_CALL_ENDED && request->wants_value)
        bytes += request->pin ? request->pin->value_bytes : 2 * request->value.size;
    call->client->call_bytes += bytes - call->bytes;
    call->bytes = bytes;
}

static bool stores_long_value(const struct rkv_resp_call *call)
{
    const struct rkv_request *request = &call->transaction.request;
    return request->kind == RKV_REQUEST_PUT && request->pin && call->client->base.service->disk;
}

static void step(struct rkv_resp_call *call)
{
    struct rkv_resp_client *client = call->client;
    enum rkv_step step = call->step(call);
    if (step == RKV_STEP_BUSY && rkv_resp_call_gives_up(call)) {
        call->transaction.request.status = RKV_BUSY;
        step = RKV_STEP_DONE;
    }
    call->in_engine = step != RKV_STEP_BUSY;
    call->state = step == RKV_STEP_DONE   ? RKV_CALL_ENDED
                  : step == RKV_STEP_BUSY ? RKV_CALL_READY
                                          : RKV_CALL_NOTIFIED_LATER;
    struct rkv_resp_call *blocker = step == RKV_STEP_DONE || step == RKV_STEP_ORDERED ? NULL : call;
    if (!blocker && client->lined_up) {
        for (blocker = call; !blocker->in_line;)
            blocker = call_of(blocker->node.next);
        blocker->in_line = false;
        client->lined_up--;
    }
    client->blocker = blocker;
    client->takes_long_sets = blocker && stores_long_value(blocker);
    client->parking |= step == RKV_STEP_BUSY;
}

static void enter(struct rkv_resp_call *call)
{
    struct rkv_resp_client *client = call->client;
    if (call->state == RKV_CALL_ENDED && !client->call_count) {
        answer(call);
        return;
    }
    call->timing = client->timing;
    client->timing = (struct rkv_timing){0};
    rkv_meter_note_wait(&call->timing, client->base.context->worker);
    rkv_list_append(&client->calls, &call->node);
    client->call_count++;
    weigh(call);
}

void rkv_resp_call_start(struct rkv_resp_call *call)
{
    call->slot = call->client->slot;
    call->in_line = call->client->blocker;
    call->client->lined_up += call->in_line;
    if (!call->in_line)
        step(call);
    else if (stores_long_value(call) && rkv_upload_store_ahead(&call->transaction.request))
        call->state = RKV_CALL_NOTIFIED_LATER;
    enter(call);
}

void rkv_resp_call_fail(struct rkv_resp_call *call, enum rkv_status status)
{
    call->slot = call->client->slot;
    call->transaction.request.status = status;
    call->state = RKV_CALL_ENDED;
    enter(call);
}

static void answer_ended(struct rkv_resp_client *client)
{
    while (client->call_count && call_of(client->calls.next)->state == RKV_CALL_ENDED) {
        client->call_count--;
        answer(call_of(rkv_list_take(&client->calls)));
    }
}

void rkv_resp_calls_advance(struct rkv_resp_client *client)
{
    answer_ended(client);
    for (bool moved = true; moved && client->blocker && client->blocker->state == RKV_CALL_READY;) {
        struct rkv_resp_call *blocker = client->blocker;
        step(blocker);
        weigh(blocker);
        moved = client->blocker != blocker;
        answer_ended(client);
    }
}

struct rkv_output *rkv_client_output(struct rkv_resp_client *client)
{
    struct rkv_output *out = &client->out;
    if (client->call_count)
        out = &call_of(client->calls.previous)->after;
    out->resp3 = client->resp3;
    return out;
}

void rkv_client_reap(struct rkv_resp_client *client)
{
    RKV_LIST_EACH (node, &client->calls) {
        if (call_of(node)->state == RKV_CALL_NOTIFIED_LATER)
            continue;
        rkv_list_remove(node);
        client->call_count--;
        rkv_resp_call_close(call_of(node));
    }
    rkv_client_count_heap(client);
    if (client->call_count)
        return;
    rkv_connection_remove(&client->base);
    for (int i = 0; i < RKV_LABELS; i++)
        free(client->labels[i]);
    free(client);
}
