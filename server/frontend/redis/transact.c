#include "server/frontend/redis/transact.h"

#include "server/frontend/redis/databases.h"
#include "server/frontend/route.h"

/* With more keys or commands than this, a transaction takes much heap whatever they are. */
#define MANY_KEYS 1024

#define BULK_KEYS 64 /* with more, a transaction is always timed */

static bool watched_keys_stand(struct rkv_resp_call *call)
{
    /* Under another map, another server may have taken writes that no observer here saw. */
    const struct rkv_command_queue *queue = &call->queue;
    if (queue->watched.count && queue->watched_epoch != rkv_route_epoch(call->client->base.service))
        return false;
    return rkv_watched_are_unchanged(&queue->watched, &call->transaction);
}

static struct rkv_command command_of(struct rkv_resp_call *call, const struct rkv_queued *queued)
{
    return (struct rkv_command){.client = call->client,
                                .spec = queued->spec,
                                .words = queued->words,
                                .count = queued->count,
                                .out = &call->reply,
                                .call = call,
                                .database = queued->database};
}

static void count_read(struct rkv_resp_call *call, bool hit)
{
    call->hits += hit;
    call->misses += !hit;
}

static void count_reads(struct rkv_command *command)
{
    RKV_KEYS_EACH (i, command)
        count_read(command->call, rkv_command_find(command, i));
}

void rkv_command_run_within(struct rkv_command *command)
{
    const struct rkv_command_spec *spec = command->spec;
    if ((spec->flags & RKV_COMMAND_READS) && !rkv_spec_runs_script(spec))
        count_reads(command);
    if (rkv_command_keys_fit(command))
        spec->run(command);
}

/* Returns the first command to run, if any. */
static const struct rkv_queued *begin_try(struct rkv_resp_call *call)
{
    rkv_output_clear(&call->reply);
    if (call->reply_room)
        rkv_output_lend(&call->reply, call->reply_room);
    call->reply.resp3 = call->resp3;
    call->hits = call->misses = 0;
    call->selects = false;
    if (call->is_exec && !watched_keys_stand(call)) {
        rkv_reply_null_array(&call->reply);
        return NULL;
    }
    if (call->is_exec)
        rkv_reply_array(&call->reply, call->queue.count);
    return call->queue.first;
}

static enum rkv_status decide(struct rkv_transaction *transaction)
{
    struct rkv_resp_call *call = RKV_CONTAINER(transaction, struct rkv_resp_call, transaction);
    for (const struct rkv_queued *queued = call->paused_at ? call->paused_at : begin_try(call);
         queued && (call->paused_at || !call->reply.failed); queued = queued->next) {
        struct rkv_command command = command_of(call, queued);
        rkv_command_run_within(&command);
        call->paused_at = rkv_transaction_is_paused(transaction) ? queued : NULL;
        if (command.status != RKV_OK || call->paused_at)
            return command.status;
    }
    if (!call->reply.failed || !transaction->may_write)
        return RKV_OK;
    return rkv_fail(&transaction->request.error, RKV_TOO_LARGE, "the reply is over %s",
                    rkv_resp_request_limit(&call->client->resp->memory).text);
}

static bool may_be_large(const struct rkv_command_queue *queue)
{
    /* A read copies only the values that are short. */
    if (queue->copies_values && (queue->writes || queue->has_scripts ||
                                 queue->keys * RKV_INLINE_BYTES_MAX > RKV_RESP_OWN_BYTES))
        return true;
    return queue->keys > MANY_KEYS || queue->count > MANY_KEYS;
}

static enum rkv_step step(struct rkv_resp_call *call)
{
    if (rkv_resp_call_awaits_slot(call) ||
        (may_be_large(&call->queue) && rkv_resp_call_awaits_heap(call)))
        return RKV_STEP_BUSY;
    enum rkv_step step = rkv_transaction_step(&call->transaction);
    if (call->selects && (step == RKV_STEP_DONE || step == RKV_STEP_ORDERED) &&
        call->transaction.request.status == RKV_OK)
        rkv_client_select(call->client, call->database);
    return step;
}

static void answer(struct rkv_resp_call *call, struct rkv_output *out)
{
    for (uint64_t i = 0; i < call->hits + call->misses; i++)
        rkv_meter_count_read(&call->client->base.context->meter, i < call->hits);
    if (call->reply.failed)
        rkv_reply_error(out, "ERR the reply is over %s",
                        rkv_resp_request_limit(&call->client->resp->memory).text);
    else
        rkv_output_take(out, &call->reply);
}

/* False once it has failed the call. */
static bool begin(struct rkv_resp_call *call, size_t keys)
{
    uint64_t allowance = rkv_client_allowance(call->client);
    if (keys > BULK_KEYS)
        rkv_meter_note_bulk(&call->client->timing);
    call->is_transaction = true;
    call->step = step;
    call->answer = answer;
    call->reply.heap_bytes_max = allowance;
    enum rkv_status status = rkv_transaction_begin(&call->transaction, keys, allowance);
    if (status != RKV_OK) {
        rkv_resp_call_fail(call, status);
        return false;
    }
    call->reply_room = rkv_transaction_borrow(&call->transaction, RKV_LENT_BYTES);
    return true;
}

/* Once its queue is filled. */
static void start(struct rkv_resp_call *call)
{
    struct rkv_transaction *transaction = &call->transaction;
    const struct rkv_command_queue *queue = &call->queue;
    call->writes = queue->writes;
    /* Even a script that only reads must be checked at its end, as it may meet more keys. */
    transaction->may_write = queue->writes || queue->has_scripts;
    transaction->outlasts_keys = queue->has_scripts;
    transaction->never_claims = queue->has_scripts && call->client->access != RKV_ACCESS_WRITE;
    transaction->decide = decide;
    for (const struct rkv_queued *queued = queue->first; queued; queued = queued->next) {
        struct rkv_command command = command_of(call, queued);
        RKV_KEYS_EACH (i, queued)
            if (rkv_key_fits(queued->words[i]))
                rkv_transaction_add(transaction, queued->words[i], rkv_command_need(&command, i));
    }
    rkv_resp_call_start(call);
}

void rkv_transact_command(struct rkv_command *command, struct rkv_pin *upload)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_resp_call *call = rkv_resp_call_open(client, RKV_REQUEST_GET, (struct rkv_bytes){0});
    size_t keys = 0;
    RKV_KEYS_EACH (i, command)
        keys++;
    if (!call || !begin(call, keys))
        return;
    void *copy = rkv_transaction_allocate(&call->transaction, rkv_queued_bytes(command));
    if (!copy) {
        rkv_resp_call_fail(call, rkv_fail_no_memory(&call->transaction.request.error));
        return;
    }
    rkv_queue_put(&call->queue, command, copy);
    call->upload = upload ? rkv_pin_retain(upload) : NULL;
    call->upload_bytes = upload ? command->call->upload_bytes : 0;
    start(call);
}

void rkv_transact_multi(struct rkv_resp_client *client)
{
    struct rkv_resp_call *call = rkv_resp_call_open(client, RKV_REQUEST_GET, (struct rkv_bytes){0});
    if (!call)
        return;
    call->is_exec = true;
    client->slot = client->multi_slot;
    call->queue = client->multi;
    client->multi = (struct rkv_command_queue){0};
    if (!begin(call, call->queue.keys + call->queue.watched.count))
        return;
    rkv_watched_join(&call->queue.watched, &call->transaction);
    start(call);
}

/* ---- For the handlers */

struct rkv_transaction_key *rkv_command_key(struct rkv_command *command, size_t index)
{
    struct rkv_bytes name = command->words[index];
    return rkv_key_fits(name) ? rkv_transaction_find(&command->call->transaction, name) : NULL;
}

struct rkv_transaction_key *rkv_command_find(struct rkv_command *command, size_t index)
{
    struct rkv_transaction_key *key = rkv_command_key(command, index);
    return key && key->exists ? key : NULL;
}

void rkv_command_reply_value(struct rkv_command *command, const struct rkv_transaction_key *key)
{
    if (command->spec->flags & RKV_COMMAND_WRITES)
        count_read(command->call, key);
    if (key)
        rkv_reply_value(command->out, &key->value, 0, key->value.size);
    else
        rkv_reply_null(command->out);
}

uint64_t rkv_command_now_ms(const struct rkv_command *command)
{
    const struct rkv_resp_call *call = command->call;
    return call && call->is_transaction ? call->transaction.now_ms : rkv_server_ms();
}
