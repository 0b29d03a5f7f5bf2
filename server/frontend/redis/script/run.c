#include "server/frontend/redis/script/run.h"

#include "server/frontend/redis/absent.h"
#include "server/frontend/redis/databases.h"
#include "server/frontend/redis/redirect.h"
#include "server/frontend/redis/specs.h"

const struct rkv_command_spec *rkv_script_find_spec(const struct rkv_bytes *words, size_t count)
{
    const struct rkv_command_spec *spec = rkv_spec_find(words[0]);
    return spec && spec->subcommands && count > 1 ? rkv_spec_find_within(spec, words[1]) : spec;
}

bool rkv_script_is_permitted(const struct rkv_script_run *run, const struct rkv_command_spec *spec)
{
    return run->command->client->access == RKV_ACCESS_WRITE || !(spec->flags & RKV_COMMAND_WRITES);
}

/* Most commands with no keys are about the connection or the server, which no later try of the
 * transaction could undo. */
static bool is_for_scripts(const struct rkv_command_spec *spec)
{
    static const char *const keyless[] = {"time", "select",  "ping",    "echo",   "flushall",
                                          "info", "flushdb", "cluster", "command"};
    if (spec->flags & (RKV_COMMAND_ALONE | RKV_COMMAND_UNQUEUED) || rkv_spec_runs_script(spec))
        return false;
    if (spec->first_key)
        return true;
    struct rkv_bytes name = {spec->name, strcspn(spec->name, "|")};
    for (size_t i = 0; i < RKV_COUNT(keyless); i++)
        if (rkv_bytes_equal(name, rkv_word(keyless[i])))
            return true;
    return false;
}

static const char *check_slots(struct rkv_script_run *run, const struct rkv_command *command)
{
    struct rkv_error error;
    RKV_KEYS_EACH (i, command) {
        int slot = (int)rkv_slot_of(command->words[i]);
        if (slot == run->slot)
            continue;
        if (!rkv_slot_is_served(command->client->resp, slot, &error))
            return "ERR Script attempted to access a non local key in a cluster node";
        if (run->slot != RKV_NO_SLOT && !(run->flags & RKV_SCRIPT_CROSS_SLOT) &&
            rkv_shard_count(command->client->base.service) > 1)
            return "ERR Script attempted to access keys that do not hash to the same slot";
        run->slot = slot;
    }
    return NULL;
}

/* The error, or NULL if it may run. */
static const char *check(struct rkv_script_run *run, const struct rkv_command *command)
{
    const struct rkv_command_spec *spec = command->spec;
    if (!spec)
        return "ERR Unknown Redis command called from script";
    if (!rkv_spec_takes(spec, command->count))
        return "ERR Wrong number of args calling Redis command from script";
    if (!is_for_scripts(spec))
        return "ERR This Redis command is not allowed from script";
    if (run->read_only && (spec->flags & RKV_COMMAND_WRITES))
        return "ERR Write commands are not allowed from read-only scripts.";
    if (!rkv_script_is_permitted(run, spec))
        return "NOPERM this client gave the read-only secret, and may not write";
    return rkv_is_clustered(command->client->base.service) ? check_slots(run, command) : NULL;
}

static enum rkv_status join_keys(struct rkv_script_run *run, const struct rkv_command *command)
{
    struct rkv_transaction *transaction = &command->call->transaction;
    RKV_KEYS_EACH (i, command) {
        if (!rkv_key_fits(command->words[i]))
            continue;
        enum rkv_need need = rkv_command_need(command, i);
        enum rkv_status status = rkv_transaction_join(transaction, command->words[i], need);
        if (status == RKV_NOT_FOUND && run->may_wait) {
            run->waited = true;
            status = rkv_transaction_load(transaction, command->words[i], need);
        }
        if (status != RKV_OK)
            return status;
    }
    return RKV_OK;
}

/* A command such as SET leaves one of its words as a key's value. */
static enum rkv_status copy_values(struct rkv_command *command)
{
    RKV_KEYS_EACH (i, command) {
        struct rkv_transaction_key *key = rkv_command_key(command, i);
        if (key && key->value.bytes && key->value.bytes != key->buffer &&
            !rkv_transaction_edit(&command->call->transaction, key, key->value.size))
            return RKV_TOO_LARGE;
    }
    return RKV_OK;
}

static enum rkv_status run_with_keys(struct rkv_script_run *run, struct rkv_command *command)
{
    enum rkv_status status = join_keys(run, command);
    if (status != RKV_OK)
        return status;
    rkv_command_run_within(command);
    return command->status == RKV_OK && (command->spec->flags & RKV_COMMAND_WRITES)
               ? copy_values(command)
               : command->status;
}

enum rkv_status rkv_script_call(struct rkv_script_run *run, const struct rkv_bytes *words,
                                size_t count)
{
    struct rkv_command command = {.client = run->command->client,
                                  .spec = rkv_script_find_spec(words, count),
                                  .words = words,
                                  .count = count,
                                  .out = run->reply,
                                  .call = run->command->call,
                                  .database = run->database};
    struct rkv_error absent;
    const char *why = !command.spec && rkv_describe_absent(words[0], &absent)
                          ? absent.text
                          : check(run, &command);
    if (why) {
        rkv_reply_error(command.out, "%s", why);
        return RKV_OK;
    }
    if (!command.spec->first_key && strcmp(command.spec->name, "select") == 0) {
        if (rkv_command_read_database(&command, 1, &run->database))
            rkv_reply_ok(command.out);
        return RKV_OK;
    }
    struct rkv_stored_words stored;
    enum rkv_status status =
        rkv_command_store_keys(&command, &stored) ? run_with_keys(run, &command) : RKV_OK;
    rkv_stored_words_free(&stored);
    return status;
}
