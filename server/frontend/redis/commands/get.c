/* GET and GETRANGE. By itself, either can send a value that is on the disk and not in memory, part
 * by part; within a transaction the value must fit the arena. */
#include "server/frontend/redis/commands/commands.h"

static uint64_t from_either_end(int64_t index, uint64_t size)
{
    if (index < 0)
        index += (int64_t)size;
    return index < 0 ? 0 : (uint64_t)index;
}

static struct rkv_byte_range range_within(int64_t from, int64_t to, uint64_t size)
{
    uint64_t start = from_either_end(from, size),
             end = rkv_min(from_either_end(to, size) + 1, size);
    bool empty = start >= end || (from < 0 && from > to);
    return empty ? (struct rkv_byte_range){0} : (struct rkv_byte_range){start, end};
}

void rkv_run_get(struct rkv_command *command)
{
    const struct rkv_transaction_key *key = rkv_command_find(command, 1);
    if (rkv_command_expects(command, key, RKV_TYPE_STRING))
        rkv_command_reply_value(command, key);
}

void rkv_run_getrange(struct rkv_command *command)
{
    int64_t from, to;
    if (!rkv_command_integer(command, 2, &from) || !rkv_command_integer(command, 3, &to))
        return;
    const struct rkv_transaction_key *key = rkv_command_find(command, 1);
    if (!rkv_command_expects(command, key, RKV_TYPE_STRING))
        return;
    struct rkv_value value = key ? key->value : (struct rkv_value){0};
    struct rkv_byte_range range = range_within(from, to, value.size);
    rkv_reply_value(command->out, &value, range.start, range.end - range.start);
}

/* ---- By itself */

static struct rkv_byte_range range_of(const struct rkv_request *request, uint64_t value_bytes)
{
    const struct rkv_resp_call *call =
        RKV_CONTAINER(request, const struct rkv_resp_call, transaction.request);
    return range_within(call->from, call->to, value_bytes);
}

/* Adds the part of the value that the request has. */
static void send_part(struct rkv_resp_call *call, struct rkv_output *out)
{
    const struct rkv_request *request = &call->transaction.request;
    struct rkv_byte_range range = range_of(request, request->value_bytes);
    uint64_t start = rkv_max(range.start, request->value_start);
    uint64_t end = rkv_min(range.end, rkv_request_value_end(request));
    if (!call->mid_reply)
        rkv_reply_bulk_head(out, range.end - range.start);
    call->mid_reply = end < range.end;
    if (start < end && request->pin)
        rkv_reply_pinned(out, request->pin, start - request->value_start,
                         end - request->value_start);
    else if (start < end)
        rkv_reply_raw(out,
                      (struct rkv_bytes){rkv_request_value_at(request, start).data, end - start});
    if (!call->mid_reply)
        rkv_reply_raw(out, rkv_word("\r\n"));
}

static enum rkv_step step_get(struct rkv_resp_call *call)
{
    struct rkv_resp_client *client = call->client;
    struct rkv_request *request = &call->transaction.request;
    for (;;) {
        if (!call->mid_reply && rkv_resp_call_awaits_slot(call))
            return RKV_STEP_BUSY;
        enum rkv_step step = rkv_request_step(request);
        if (step != RKV_STEP_DONE || request->status != RKV_OK ||
            rkv_request_value_end(request) >= range_of(request, request->value_bytes).end)
            return step;
        /* Earlier replies go first, and the part before. A client that is slow has its own
         * deadline.
         */
        if ((client->call_count && client->calls.next != &call->node) || client->out.pins) {
            call->busy_since_tick = rkv_client_is_draining(client) ? call->busy_since_tick : 0;
            if (call->busy_since_tick)
                rkv_fail(&request->error, RKV_BUSY,
                         "the server stopped before a long reply was read");
            return RKV_STEP_BUSY;
        }
        send_part(call, &client->out);
        rkv_request_read_on(request);
    }
}

static void answer_range(struct rkv_resp_call *call, struct rkv_output *out)
{
    bool found = call->transaction.request.status == RKV_OK;
    rkv_meter_count_read(&call->client->base.context->meter, found);
    if (found)
        send_part(call, out);
    else
        rkv_reply_bulk(out, (struct rkv_bytes){0});
}

static void answer_get(struct rkv_resp_call *call, struct rkv_output *out)
{
    if (call->transaction.request.status == RKV_OK) {
        answer_range(call, out);
        return;
    }
    rkv_meter_count_read(&call->client->base.context->meter, false);
    rkv_reply_null(out);
}

/* Only a transaction sees a write of this client's that still awaits the log. */
static bool start_get(struct rkv_command *command, int64_t from, int64_t to,
                      void (*answer)(struct rkv_resp_call *, struct rkv_output *))
{
    struct rkv_resp_client *client = command->client;
    if (client->call_count &&
        rkv_engine_awaits_write(client->base.context->engine, command->words[1]))
        return false;
    struct rkv_resp_call *call = rkv_resp_call_open(client, RKV_REQUEST_GET, command->words[1]);
    if (!call)
        return true;
    call->transaction.request.wants_value = call->transaction.request.checks_type = true;
    call->transaction.request.range_of = range_of;
    call->from = from;
    call->to = to;
    call->step = step_get;
    call->answer = answer;
    rkv_resp_call_start(call);
    return true;
}

static void reply_string(void *out, const struct rkv_key_state *state)
{
    if (state->type == RKV_TYPE_STRING)
        rkv_reply_bulk(out, state->body);
    else
        rkv_reply_error(out, RKV_WRONGTYPE);
}

bool rkv_quick_get(struct rkv_command *command)
{
    struct rkv_worker_context *context = command->client->base.context;
    struct rkv_bytes key = command->words[1];
    if (!rkv_key_fits(key))
        return false;
    uint64_t hash = command->hash ? command->hash : rkv_engine_hash(context->engine, key);
    enum rkv_status status = rkv_engine_peek(
        context->engine, hash, key, command->client->call_count, reply_string, command->out);
    if (status == RKV_BUSY)
        return start_get(command, 0, -1, answer_get);
    if (status == RKV_NOT_FOUND)
        rkv_reply_null(command->out);
    rkv_meter_count_read(&context->meter, status == RKV_OK);
    return true;
}

bool rkv_quick_getrange(struct rkv_command *command)
{
    int64_t from, to;
    return rkv_key_fits(command->words[1]) && rkv_parse_integer(command->words[2], &from) &&
           rkv_parse_integer(command->words[3], &to) && start_get(command, from, to, answer_range);
}
