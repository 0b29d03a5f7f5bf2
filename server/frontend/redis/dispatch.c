/* What every command goes through: its name, its arity, its client's role, its shard, and MULTI. */
#include <ctype.h>

#include "common/base/text.h"
#include "server/frontend/redis/commands/commands.h"

#define QUOTED_BYTES_MAX 128

bool rkv_command_integer(struct rkv_command *command, size_t index, int64_t *number)
{
    if (rkv_word_to_integer(command->words[index], number))
        return true;
    rkv_reply_error(command->out, RKV_NO_INTEGER);
    return false;
}

bool rkv_command_keys_fit(struct rkv_command *command)
{
    const struct rkv_verb *verb = command->verb;
    RKV_KEYS_EACH (i, verb, command->count)
        if (verb->first_made_key && i >= (size_t)verb->first_made_key &&
            !rkv_key_fits(command->words[i])) {
            rkv_reply_error(command->out, "ERR a key must have 1 to %d bytes, and this one has %zu",
                            RKV_KEY_BYTES_MAX, command->words[i].size);
            return false;
        }
    return true;
}

void rkv_command_fail_arity(struct rkv_command *command)
{
    rkv_reply_error(command->out, "ERR wrong number of arguments for '%s' command",
                    command->verb->name);
}

static void describe_unknown(const struct rkv_command *command, struct rkv_error *error)
{
    char quoted[2 * QUOTED_BYTES_MAX] = "";
    size_t used = 0;
    for (size_t i = 1; i < command->count && used < QUOTED_BYTES_MAX; i++)
        used += rkv_format(quoted + used, sizeof quoted - used, "'%.*s' ",
                           (int)rkv_min(command->words[i].size, QUOTED_BYTES_MAX - used),
                           (const char *)command->words[i].data);
    rkv_fail(error, RKV_INVALID, "ERR unknown command '%.*s', with args beginning with: %s",
             RKV_QUOTED(command->words[0]), quoted);
}

static bool find_verb(struct rkv_command *command, struct rkv_error *error)
{
    const struct rkv_verb *verb = command->verb = rkv_verb_find(command->words[0]);
    if (!verb) {
        describe_unknown(command, error);
        return false;
    }
    if (verb->run != rkv_run_http)
        command->client->timing = rkv_meter_begin(command->client->desk->meter, RKV_METER_RESP,
                                                  (unsigned)(verb - rkv_verbs), verb->name);
    if (verb->subcommands && command->count > 1)
        command->verb = rkv_verb_find_within(verb, command->words[1]);
    if (!command->verb) {
        char name[sizeof verb->name];
        for (size_t i = 0; i < sizeof name; i++)
            name[i] = (char)toupper(verb->name[i]);
        rkv_fail(error, RKV_INVALID, "ERR unknown subcommand '%.*s'. Try %s HELP.",
                 RKV_QUOTED(command->words[1]), name);
        return false;
    }
    if (rkv_verb_takes(command->verb, command->count))
        return true;
    rkv_fail(error, RKV_INVALID, "ERR wrong number of arguments for '%s' command",
             command->verb->name);
    return false;
}

/* NULL if it may go on. */
static const char *check_rights(const struct rkv_command *command)
{
    const struct rkv_resp_client *client = command->client;
    unsigned flags = command->verb->flags;
    if (client->access == RKV_ACCESS_NONE && !(flags & RKV_VERB_OPEN))
        return "NOAUTH Authentication required.";
    if (client->access == RKV_ACCESS_READ && (flags & RKV_VERB_WRITES))
        return "NOPERM this client gave the read-only secret, and may not write";
    if (client->in_multi && (flags & RKV_VERB_ALONE))
        return "ERR Command not allowed inside a transaction";
    return NULL;
}

static bool check_shard(const struct rkv_command *command, struct rkv_error *error)
{
    struct rkv_resp_client *client = command->client;
    if (!rkv_route(command, &client->slot, error))
        return false;
    if (client->in_multi && client->slot != RKV_NO_SLOT && client->slot != client->multi_slot &&
        !(command->verb->flags & RKV_VERB_UNQUEUED))
        client->multi_slot = client->multi_slot == RKV_NO_SLOT ? client->slot : RKV_SEVERAL_SLOTS;
    return true;
}

static void reject(struct rkv_command *command, const char *why)
{
    struct rkv_resp_client *client = command->client;
    client->multi_failed = client->in_multi;
    if (command->verb && command->verb->run == rkv_run_exec) {
        rkv_multi_discard(client);
        rkv_reply_error(command->out, "EXECABORT Transaction discarded because of: %s",
                        why + (strncmp(why, "ERR ", 4) ? 0 : 4));
    } else {
        rkv_reply_error(command->out, "%s", why);
    }
}

static void queue(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_error error;
    if (client->multi_failed || (rkv_script_add(&client->multi, command) &&
                                 client->multi.bytes <= rkv_client_allowance(client))) {
        rkv_reply_status(command->out, "QUEUED");
        return;
    }
    rkv_script_clear(&client->multi, client->desk->engine);
    rkv_fail(&error, RKV_TOO_LARGE, "ERR the transaction is over %s",
             rkv_resp_request_limit(&client->desk->resp->memory).text);
    reject(command, error.text);
}

static void run(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_error error;
    const char *why = find_verb(command, &error) ? check_rights(command) : error.text;
    if (!why && rkv_resp_is_clustered(client->desk->resp) && !check_shard(command, &error))
        why = error.text;
    if (why) {
        reject(command, why);
        return;
    }
    const struct rkv_verb *verb = command->verb;
    if (client->in_multi && !(verb->flags & RKV_VERB_UNQUEUED))
        queue(command);
    else if (verb->quick && verb->quick(command))
        return;
    else if (verb->first_key)
        rkv_transact_command(command, NULL);
    else
        verb->run(command);
}

void rkv_resp_dispatch(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    struct rkv_resp_call *last =
        client->call_count ? RKV_CONTAINER(client->calls.previous, struct rkv_resp_call, node)
                           : NULL;
    command->out = rkv_client_output(client);
    uint64_t heap_bytes = last ? last->after.heap_bytes : 0;
    rkv_resp_count(client->desk, RKV_RESP_COMMANDS);
    run(command);
    rkv_meter_end(&client->timing);
    if (command->call)
        rkv_resp_call_close(command->call);
    if (last) {
        last->bytes += last->after.heap_bytes - heap_bytes;
        client->call_bytes += last->after.heap_bytes - heap_bytes;
    }
}

const struct rkv_bytes *rkv_resp_upload_key(const struct rkv_resp_client *client,
                                            const struct rkv_bytes *words, size_t count)
{
    const struct rkv_verb *verb = rkv_verb_find(words[0]);
    bool is_value = verb && verb->quick == rkv_quick_set && count == (verb->arity == 4 ? 3 : 2);
    return is_value && !client->in_multi && client->access == RKV_ACCESS_WRITE ? &words[1] : NULL;
}
