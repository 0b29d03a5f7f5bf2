#include "server/frontend/redis/dispatch.h"

#include <ctype.h>

#include "common/base/text.h"
#include "server/frontend/redis/absent.h"
#include "server/frontend/redis/commands/commands.h"
#include "server/frontend/redis/databases.h"
#include "server/frontend/redis/slow.h"

#define QUOTED_BYTES_MAX 128

static void describe_unknown(const struct rkv_command *command, struct rkv_error *error)
{
    if (rkv_describe_absent(command->words[0], error))
        return;
    char quoted[2 * QUOTED_BYTES_MAX] = "";
    size_t used = 0;
    for (size_t i = 1; i < command->count && used < QUOTED_BYTES_MAX; i++)
        used += rkv_format(quoted + used, sizeof quoted - used, "'%.*s' ",
                           (int)rkv_min(command->words[i].size, QUOTED_BYTES_MAX - used),
                           (const char *)command->words[i].data);
    rkv_fail(error, RKV_INVALID, "ERR unknown command '%.*s', with args beginning with: %s",
             RKV_QUOTED(command->words[0]), quoted);
}

/* A web page can make a browser send a request here, with commands as the lines of its body. */
static bool is_http(struct rkv_bytes name)
{
    return rkv_word_is(name, "post") || rkv_word_is(name, "host:");
}

static bool find_spec(struct rkv_command *command, struct rkv_error *error)
{
    unsigned number;
    const struct rkv_command_spec *spec = command->spec =
        rkv_spec_find_numbered(command->words[0], &number);
    if (!spec) {
        command->client->timing.row = NULL;
        describe_unknown(command, error);
        return false;
    }
    command->client->timing =
        rkv_meter_begin(&command->client->base.context->meter, RKV_PORT_RESP, number, spec->name);
    if (spec->subcommands && command->count > 1)
        command->spec = rkv_spec_find_within(spec, command->words[1]);
    if (!command->spec) {
        char name[sizeof spec->name];
        for (size_t i = 0; i < sizeof name; i++)
            name[i] = (char)toupper(spec->name[i]);
        rkv_fail(error, RKV_INVALID, "ERR unknown subcommand '%.*s'. Try %s HELP.",
                 RKV_QUOTED(command->words[1]), name);
        return false;
    }
    if (rkv_spec_takes(command->spec, command->count))
        return true;
    rkv_fail(error, RKV_INVALID, "ERR wrong number of arguments for '%s' command",
             command->spec->name);
    return false;
}

/* NULL if it may go on. */
static const char *check_rights(const struct rkv_command *command)
{
    const struct rkv_resp_client *client = command->client;
    unsigned flags = command->spec->flags;
    if (client->access == RKV_ACCESS_NONE && !(flags & RKV_COMMAND_OPEN))
        return "NOAUTH Authentication required.";
    if (client->access == RKV_ACCESS_READ && (flags & RKV_COMMAND_WRITES))
        return "NOPERM this client gave the read-only secret, and may not write";
    if (client->in_multi && (flags & RKV_COMMAND_ALONE))
        return "ERR Command not allowed inside a transaction";
    return NULL;
}

/* The error is empty if the connection is to end in place of a reply. */
static bool check_shard(const struct rkv_command *command, struct rkv_error *error)
{
    struct rkv_resp_client *client = command->client;
    const struct rkv_service *service = client->base.service;
    unsigned flags = command->spec->flags;
    bool spans_slots = false;
    client->met_primary |= rkv_is_serving_member(service);
    client->slot = RKV_NO_SLOT;
    RKV_KEYS_EACH (i, command) {
        int slot = (int)rkv_slot_of(command->words[i]);
        spans_slots = client->slot != RKV_NO_SLOT && slot != client->slot;
        if (spans_slots)
            break;
        client->slot = slot;
    }
    if (spans_slots && rkv_shard_count(service) > 1) {
        rkv_fail(error, RKV_INVALID, RKV_CROSSSLOT);
        return false;
    }
    if (client->slot == RKV_NO_SLOT)
        return true;
    bool is_served = rkv_slot_is_served(client->resp, client->slot, error);
    client->from_replica = !is_served && rkv_replica_answers(command);
    if (!is_served && !client->from_replica) {
        rkv_redirect_plainly(client, rkv_spec_may_write(command->spec), true, error);
        return false;
    }
    if (!client->in_multi || (flags & RKV_COMMAND_UNQUEUED) || client->slot == client->multi_slot)
        return true;
    if (client->multi_slot == RKV_NO_SLOT)
        client->multi_slot = client->slot;
    else if (rkv_shard_count(service) > 1)
        client->multi_slot = RKV_SEVERAL_SLOTS;
    return true;
}

static void reject(struct rkv_command *command, const char *why)
{
    struct rkv_resp_client *client = command->client;
    client->multi_failed = client->in_multi;
    if (command->spec && (command->spec->flags & RKV_COMMAND_ENDS_MULTI)) {
        rkv_multi_discard(client);
        rkv_reply_error(command->out, "EXECABORT Transaction discarded because of: %s",
                        why + (strncmp(why, "ERR ", 4) ? 0 : 4));
    } else if (*why) {
        rkv_reply_error(command->out, "%s", why);
    }
    command->out->has_error = false;
    if (client->timing.row)
        rkv_bump(&client->timing.row->rejected, 1);
}

static void queue(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_error error;
    if (client->multi_failed ||
        (rkv_queue_add(&client->multi, command) &&
         rkv_queue_heap_bytes(&client->multi) <= rkv_client_allowance(client))) {
        rkv_reply_status(command->out, "QUEUED");
        return;
    }
    rkv_queue_clear(&client->multi, client->base.context->engine);
    rkv_fail(&error, RKV_TOO_LARGE, "ERR the transaction is over %s",
             rkv_resp_request_limit(&client->resp->memory).text);
    reject(command, error.text);
}

/* An upload has had its key since its first byte. */
static bool keeps_its_key(struct rkv_command *command)
{
    if (!rkv_key_fits(command->words[1]) ||
        rkv_bytes_equal(command->call->transaction.request.key, command->words[1]))
        return true;
    rkv_reply_error(command->out,
                    "TRYAGAIN the database was swapped or dropped while the value was arriving");
    return false;
}

static void run_stored(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    const struct rkv_command_spec *spec = command->spec;
    if (command->call && !keeps_its_key(command))
        return;
    if (spec->flags & RKV_COMMAND_UNQUEUED) {
        /* Of these, WATCH alone has keys. */
        if (spec->first_key)
            client->watched_databases =
                (client->multi.watched.count ? client->watched_databases : 0) |
                1U << command->database;
        if (spec->flags & RKV_COMMAND_ENDS_MULTI && !rkv_multi_store_keys(command)) {
            rkv_multi_discard(client);
            return;
        }
    }
    if (spec->quick && spec->quick(command))
        return;
    if (spec->first_key)
        rkv_transact_command(command, NULL);
    else
        spec->run(command);
}

static void run(struct rkv_command *command, struct rkv_stored_words *stored)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_error error;
    const char *why = find_spec(command, &error) ? check_rights(command) : error.text;
    if (!why && rkv_is_clustered(client->base.service) && !check_shard(command, &error))
        why = error.text;
    if (!command->spec && is_http(command->words[0])) {
        rkv_client_fail_protocol(client, "it sent an HTTP request");
        rkv_output_clear(&client->out);
        return;
    }
    if (why) {
        reject(command, why);
        return;
    }
    if (client->in_multi && !(command->spec->flags & RKV_COMMAND_UNQUEUED))
        queue(command);
    else if (rkv_command_store_keys(command, stored))
        run_stored(command);
}

static void count_failure(struct rkv_command *command)
{
    struct rkv_meter_row *row = command->client->timing.row;
    if (row)
        rkv_bump(&row->failed, 1);
    command->out->has_error = false;
}

void rkv_resp_dispatch(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_resp_call *last =
        client->call_count ? RKV_CONTAINER(client->calls.previous, struct rkv_resp_call, node)
                           : NULL;
    command->out = rkv_client_output(client);
    uint64_t heap_bytes = last ? last->after.heap_bytes : 0;
    rkv_count(&client->base, RKV_COUNT_COMMANDS);
    struct rkv_stored_words stored;
    stored.heap = NULL;
    command->database = client->database;
    run(command, &stored);
    if (command->out->has_error)
        count_failure(command);
    struct rkv_worker_context *context = client->base.context;
    uint64_t slow_ns = rkv_meter_end(&context->meter, &client->timing, context->worker);
    if (slow_ns)
        rkv_slow_note(client, command->spec, command->words, command->count, slow_ns);
    rkv_stored_words_free(&stored);
    if (command->call)
        rkv_resp_call_close(command->call);
    if (last) {
        last->bytes += last->after.heap_bytes - heap_bytes;
        client->call_bytes += last->after.heap_bytes - heap_bytes;
    }
}

bool rkv_resp_may_upload(const struct rkv_resp_client *client, const struct rkv_bytes *words,
                         size_t count)
{
    const struct rkv_command_spec *spec = rkv_spec_find(words[0]);
    bool is_value =
        spec && (spec->flags & RKV_COMMAND_UPLOADS) && count == rkv_spec_value_index(spec);
    return is_value && !client->in_multi && client->access == RKV_ACCESS_WRITE;
}
