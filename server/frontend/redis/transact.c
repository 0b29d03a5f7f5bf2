/* Running commands within a transaction of the store: one by itself, or all that MULTI queued. */
#include <stdlib.h>

#include "common/base/text.h"
#include "server/frontend/redis/commands/commands.h"

/* With more keys or commands than this, a transaction takes much heap whatever they are. */
#define MANY_KEYS 1024

struct rkv_queued {
    struct rkv_queued *next;
    const struct rkv_verb *verb;
    size_t count;
    struct rkv_bytes words[]; /* and then their bytes */
};

struct rkv_watched {
    struct rkv_watched *next;
    struct rkv_observer observer;
    /* Expiry, eviction and flushes write no key, and show only as a key that is no longer there. */
    bool noted, existed;
    size_t key_bytes;
    uint8_t key[];
};

static struct rkv_bytes key_of(const struct rkv_watched *watched)
{
    return (struct rkv_bytes){watched->key, watched->key_bytes};
}

bool rkv_script_add(struct rkv_script *script, const struct rkv_command *command)
{
    size_t bytes = sizeof(struct rkv_queued) + command->count * sizeof(struct rkv_bytes);
    for (size_t i = 0; i < command->count; i++)
        bytes += command->words[i].size;
    struct rkv_queued *queued = malloc(bytes);
    if (!queued)
        return false;
    *queued = (struct rkv_queued){.verb = command->verb, .count = command->count};
    uint8_t *at = (uint8_t *)&queued->words[command->count];
    for (size_t i = 0; i < command->count; at += command->words[i++].size) {
        rkv_copy(at, command->words[i]);
        queued->words[i] = (struct rkv_bytes){at, command->words[i].size};
    }
    *(script->last ? &script->last->next : &script->first) = queued;
    script->last = queued;
    script->count++;
    script->bytes += bytes;
    script->writes |= (command->verb->flags & RKV_VERB_WRITES) != 0;
    script->copies_values |= command->verb->need == RKV_NEED_VALUE;
    RKV_KEYS_EACH (i, command->verb, command->count)
        script->keys++;
    return true;
}

bool rkv_script_watch(struct rkv_script *script, struct rkv_engine *engine, struct rkv_bytes key)
{
    struct rkv_watched *watched = malloc(sizeof *watched + key.size);
    if (!watched)
        return false;
    *watched = (struct rkv_watched){.next = script->watched, .key_bytes = key.size};
    rkv_copy(watched->key, key);
    rkv_observer_start(engine, &watched->observer, key);
    script->watched = watched;
    script->watched_count++;
    script->bytes += sizeof *watched + key.size;
    return true;
}

void rkv_script_note_watched(struct rkv_script *script, struct rkv_transaction *transaction)
{
    for (struct rkv_watched *watched = script->watched; watched && !watched->noted;
         watched = watched->next) {
        const struct rkv_transaction_key *key = rkv_transaction_find(transaction, key_of(watched));
        watched->noted = key;
        watched->existed = key && key->exists;
    }
}

void rkv_script_unwatch(struct rkv_script *script, struct rkv_engine *engine)
{
    for (struct rkv_watched *watched; (watched = script->watched);) {
        script->watched = watched->next;
        script->bytes -= sizeof *watched + watched->key_bytes;
        rkv_observer_stop(engine, &watched->observer);
        free(watched);
    }
    script->watched_count = 0;
}

void rkv_script_clear(struct rkv_script *script, struct rkv_engine *engine)
{
    rkv_script_unwatch(script, engine);
    for (struct rkv_queued *queued; (queued = script->first);) {
        script->first = queued->next;
        free(queued);
    }
    *script = (struct rkv_script){0};
}

static bool watched_keys_stand(struct rkv_resp_call *call)
{
    /* Under another map, another server may have taken writes that no observer here saw. */
    if (call->script.watched &&
        call->script.watched_epoch != rkv_resp_epoch(call->client->desk->resp))
        return false;
    for (const struct rkv_watched *watched = call->script.watched; watched; watched = watched->next)
        if (!watched->noted || watched->observer.written ||
            watched->existed != rkv_transaction_find(&call->transaction, key_of(watched))->exists)
            return false;
    return true;
}

static struct rkv_command command_of(struct rkv_resp_call *call, const struct rkv_queued *queued)
{
    return (struct rkv_command){.client = call->client,
                                .verb = queued->verb,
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
    RKV_KEYS_EACH (i, command->verb, command->count)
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
        rkv_reply_array(&call->reply, call->script.count);
    for (const struct rkv_queued *queued = call->script.first; queued && !call->reply.failed;
         queued = queued->next) {
        struct rkv_command command = command_of(call, queued);
        if (queued->verb->flags & RKV_VERB_READS)
            count_reads(&command);
        if (rkv_command_keys_fit(&command))
            queued->verb->run(&command);
        if (command.status != RKV_OK)
            return command.status;
    }
    if (!call->reply.failed || !transaction->may_write)
        return RKV_OK;
    return rkv_fail(&transaction->request.error, RKV_TOO_LARGE, "the reply is over %s",
                    rkv_resp_request_limit(&call->client->desk->resp->memory).text);
}

static bool may_be_large(const struct rkv_script *script)
{
    /* A read copies only the values that are short. */
    if (script->copies_values &&
        (script->writes || script->keys * RKV_INLINE_BYTES_MAX > RKV_RESP_OWN_BYTES))
        return true;
    return script->keys > MANY_KEYS || script->count > MANY_KEYS;
}

static enum rkv_step step(struct rkv_resp_call *call)
{
    if (rkv_resp_call_awaits_slot(call) ||
        (may_be_large(&call->script) && rkv_resp_call_awaits_heap(call)))
        return RKV_STEP_BUSY;
    return rkv_transaction_step(&call->transaction);
}

static void answer(struct rkv_resp_call *call, struct rkv_output *out)
{
    for (uint64_t i = 0; i < call->hits + call->misses; i++)
        rkv_meter_count_read(call->client->desk->meter, i < call->hits);
    if (call->reply.failed)
        rkv_reply_error(out, "ERR the reply is over %s",
                        rkv_resp_request_limit(&call->client->desk->resp->memory).text);
    else
        rkv_output_take(out, &call->reply);
}

static enum rkv_need need_of(const struct rkv_command *command, size_t index)
{
    const struct rkv_verb *verb = command->verb;
    if (verb->quick == rkv_quick_set && verb->arity < 0)
        return command->count == 3              ? RKV_NEED_NOTHING
               : rkv_set_returns_value(command) ? RKV_NEED_VALUE
                                                : RKV_NEED_STATE;
    /* The destination of a RENAME or a COPY. */
    return verb->first_made_key == 2 && index == 2 ? RKV_NEED_STATE : verb->need;
}

static void start(struct rkv_resp_call *call)
{
    struct rkv_transaction *transaction = &call->transaction;
    const struct rkv_script *script = &call->script;
    uint64_t allowance = rkv_client_allowance(call->client);
    call->is_transaction = true;
    call->step = step;
    call->answer = answer;
    call->reply.heap_bytes_max = allowance;
    enum rkv_status status =
        rkv_transaction_begin(transaction, script->keys + script->watched_count, allowance);
    if (status != RKV_OK) {
        rkv_resp_call_fail(call, status);
        return;
    }
    transaction->may_write = script->writes;
    transaction->decide = decide;
    for (const struct rkv_watched *watched = script->watched; watched; watched = watched->next)
        rkv_transaction_add(transaction, key_of(watched), RKV_NEED_STATE);
    for (const struct rkv_queued *queued = script->first; queued; queued = queued->next) {
        struct rkv_command command = command_of(call, queued);
        RKV_KEYS_EACH (i, queued->verb, queued->count)
            if (rkv_key_fits(queued->words[i]))
                rkv_transaction_add(transaction, queued->words[i], need_of(&command, i));
    }
    rkv_resp_call_start(call);
}

void rkv_transact_command(struct rkv_command *command, struct rkv_pin *upload)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_resp_call *call = rkv_resp_call_open(client, RKV_REQUEST_GET, (struct rkv_bytes){0});
    if (!call)
        return;
    if (!rkv_script_add(&call->script, command)) {
        rkv_resp_call_fail(call, rkv_fail(&call->transaction.request.error, RKV_NO_RESOURCES,
                                          "the server is out of memory"));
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
    call->script = client->multi;
    client->multi = (struct rkv_script){0};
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

void rkv_key_set(struct rkv_transaction_key *key, struct rkv_value value, uint64_t expiry_ms)
{
    key->exists = true;
    key->value = value;
    key->expiry_ms = expiry_ms;
    key->edit = RKV_EDIT_ALL;
}

void rkv_key_delete(struct rkv_transaction_key *key)
{
    rkv_key_set(key, (struct rkv_value){0}, 0);
    key->exists = false;
}

uint8_t *rkv_command_edit(struct rkv_command *command, struct rkv_transaction_key *key,
                          uint64_t size)
{
    uint8_t *bytes = rkv_transaction_edit(&command->call->transaction, key, size);
    if (bytes)
        rkv_key_set(key, key->value, key->expiry_ms);
    else
        command->status = RKV_TOO_LARGE;
    return bytes;
}

void rkv_command_expire(struct rkv_command *command, struct rkv_transaction_key *key,
                        uint64_t expiry_ms)
{
    key->expiry_ms = expiry_ms;
    if (expiry_ms && expiry_ms <= rkv_command_now_ms(command))
        rkv_key_delete(key);
    else if (key->edit == RKV_EDIT_NONE)
        key->edit = RKV_EDIT_EXPIRY;
}

void rkv_command_reply_value(struct rkv_command *command, const struct rkv_transaction_key *key)
{
    struct rkv_resp_desk *desk = command->client->desk;
    if (command->verb->flags & RKV_VERB_WRITES)
        count_read(command->call, key);
    if (key)
        rkv_reply_value(command->out, desk->engine, &key->value, 0, key->value.size);
    else
        rkv_reply_null(command->out);
}

uint64_t rkv_command_now_ms(const struct rkv_command *command)
{
    const struct rkv_resp_call *call = command->call;
    return call && call->is_transaction ? call->transaction.now_ms : rkv_server_ms();
}
