#include "server/frontend/redis/transact.h"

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
                                .call = call};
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

static enum rkv_status decide(struct rkv_transaction *transaction)
{
    struct rkv_resp_call *call = RKV_CONTAINER(transaction, struct rkv_resp_call, transaction);
    rkv_output_clear(&call->reply);
    call->reply.resp3 = call->resp3;
    call->hits = call->misses = 0;
    if (!watched_keys_stand(call)) {
        rkv_reply_null_array(&call->reply);
        return RKV_OK;
    }
    if (call->is_exec)
        rkv_reply_array(&call->reply, call->queue.count);
    for (const struct rkv_queued *queued = call->queue.first; queued && !call->reply.failed;
         queued = queued->next) {
        struct rkv_command command = command_of(call, queued);
        if (queued->spec->flags & RKV_COMMAND_READS)
            count_reads(&command);
        if (rkv_command_keys_fit(&command))
            queued->spec->run(&command);
        if (command.status != RKV_OK)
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
    if (queue->copies_values &&
        (queue->writes || queue->keys * RKV_INLINE_BYTES_MAX > RKV_RESP_OWN_BYTES))
        return true;
    return queue->keys > MANY_KEYS || queue->count > MANY_KEYS;
}

static enum rkv_step step(struct rkv_resp_call *call)
{
    if (rkv_resp_call_awaits_slot(call) ||
        (may_be_large(&call->queue) && rkv_resp_call_awaits_heap(call)))
        return RKV_STEP_BUSY;
    return rkv_transaction_step(&call->transaction);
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

static void start(struct rkv_resp_call *call)
{
    struct rkv_transaction *transaction = &call->transaction;
    const struct rkv_command_queue *queue = &call->queue;
    uint64_t allowance = rkv_client_allowance(call->client);
    if (queue->keys > BULK_KEYS)
        rkv_meter_note_bulk(&call->client->timing);
    call->is_transaction = true;
    call->writes = queue->writes;
    call->step = step;
    call->answer = answer;
    call->reply.heap_bytes_max = allowance;
    enum rkv_status status =
        rkv_transaction_begin(transaction, queue->keys + queue->watched.count, allowance);
    if (status != RKV_OK) {
        rkv_resp_call_fail(call, status);
        return;
    }
    transaction->may_write = queue->writes;
    transaction->decide = decide;
    rkv_watched_join(&queue->watched, transaction);
    for (const struct rkv_queued *queued = queue->first; queued; queued = queued->next) {
        struct rkv_command command = command_of(call, queued);
        RKV_KEYS_EACH (i, queued)
            if (rkv_key_fits(queued->words[i]))
                rkv_transaction_add(transaction, queued->words[i],
                                    queued->spec->need_of ? queued->spec->need_of(&command, i)
                                                          : queued->spec->need);
    }
    rkv_resp_call_start(call);
}

void rkv_transact_command(struct rkv_command *command, struct rkv_pin *upload)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_resp_call *call = rkv_resp_call_open(client, RKV_REQUEST_GET, (struct rkv_bytes){0});
    if (!call)
        return;
    if (!rkv_queue_add(&call->queue, command)) {
        rkv_resp_call_fail(call, rkv_fail_no_memory(&call->transaction.request.error));
        return;
    }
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
