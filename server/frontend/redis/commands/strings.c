/* Changing values, reading several, and counters. */
#include <math.h>

#include "server/frontend/redis/commands/commands.h"

static struct rkv_value value_of(struct rkv_bytes word)
{
    return (struct rkv_value){.size = word.size, .bytes = word.data};
}

void rkv_run_getset(struct rkv_command *command)
{
    struct rkv_transaction_key *key = rkv_command_key(command, 1);
    if (!rkv_command_expects(command, key, RKV_TYPE_STRING))
        return;
    rkv_run_get(command);
    rkv_key_set(key, value_of(command->words[2]), 0);
}

void rkv_run_getdel(struct rkv_command *command)
{
    struct rkv_transaction_key *key = rkv_command_find(command, 1);
    if (!rkv_command_expects(command, key, RKV_TYPE_STRING))
        return;
    rkv_command_reply_value(command, key);
    if (key)
        rkv_key_delete(key);
}

void rkv_run_mget(struct rkv_command *command)
{
    rkv_reply_array(command->out, command->count - 1);
    for (size_t i = 1; i < command->count; i++) {
        const struct rkv_transaction_key *key = rkv_command_find(command, i);
        rkv_command_reply_value(command, key && key->value.type == RKV_TYPE_STRING ? key : NULL);
    }
}

void rkv_run_mset(struct rkv_command *command)
{
    bool only_new = command->spec->flags & RKV_COMMAND_IF_NEW, done = true;
    if (command->count % 2 == 0) {
        rkv_command_fail_arity(command);
        return;
    }
    for (size_t i = 1; only_new && done && i < command->count; i += 2)
        done = !rkv_command_find(command, i);
    for (size_t i = 1; done && i < command->count; i += 2)
        rkv_key_set(rkv_command_key(command, i), value_of(command->words[i + 1]), 0);
    if (only_new)
        rkv_reply_integer(command->out, done);
    else
        rkv_reply_ok(command->out);
}

static void write_at(struct rkv_command *command, struct rkv_transaction_key *key, uint64_t offset,
                     struct rkv_bytes bytes)
{
    if (!rkv_command_expects(command, key, RKV_TYPE_STRING))
        return;
    enum rkv_status status = rkv_key_write(&command->call->transaction, key, offset, bytes);
    if (status == RKV_OK)
        rkv_reply_integer(command->out, (int64_t)key->value.size);
    else if (status == RKV_INVALID)
        rkv_reply_error(command->out,
                        "ERR string exceeds maximum allowed size (proto-max-bulk-len)");
    else
        command->status = status;
}

void rkv_run_append(struct rkv_command *command)
{
    struct rkv_transaction_key *key = rkv_command_key(command, 1);
    write_at(command, key, key->value.size, command->words[2]);
}

void rkv_run_strlen(struct rkv_command *command)
{
    const struct rkv_transaction_key *key = rkv_command_find(command, 1);
    if (rkv_command_expects(command, key, RKV_TYPE_STRING))
        rkv_reply_integer(command->out, key ? (int64_t)key->value.size : 0);
}

void rkv_run_setrange(struct rkv_command *command)
{
    int64_t offset;
    if (!rkv_command_integer(command, 2, &offset))
        return;
    if (offset < 0)
        rkv_reply_error(command->out, "ERR offset is out of range");
    else if (command->words[3].size)
        write_at(command, rkv_command_key(command, 1), (uint64_t)offset, command->words[3]);
    else
        rkv_run_strlen(command);
}

/* Of INCR, DECR, INCRBY or DECRBY. */
static bool read_delta(struct rkv_command *command, int64_t *delta)
{
    *delta = 1;
    if (command->count == 3 && !rkv_command_integer(command, 2, delta))
        return false;
    if (!(command->spec->flags & RKV_COMMAND_SUBTRACTS) ||
        !__builtin_sub_overflow(0, *delta, delta))
        return true;
    rkv_reply_error(command->out, "ERR decrement would overflow");
    return false;
}

static void reply_sum(struct rkv_output *out, enum rkv_status status, int64_t counter)
{
    if (status == RKV_OK)
        rkv_reply_integer(out, counter);
    else
        rkv_reply_error(out, "%s",
                        counter ? "ERR increment or decrement would overflow" : RKV_NO_INTEGER);
}

void rkv_run_incr(struct rkv_command *command)
{
    int64_t counter;
    struct rkv_transaction_key *key = rkv_command_key(command, 1);
    if (!read_delta(command, &counter) || !rkv_command_expects(command, key, RKV_TYPE_STRING))
        return;
    enum rkv_status status = rkv_key_add(&command->call->transaction, key, &counter);
    if (status == RKV_TOO_LARGE)
        command->status = status;
    else
        reply_sum(command->out, status, counter);
}

static void answer_incr(struct rkv_resp_call *call, struct rkv_output *out)
{
    reply_sum(out, call->transaction.request.status, call->transaction.request.counter);
}

bool rkv_quick_incr(struct rkv_command *command)
{
    int64_t delta;
    if (!rkv_command_keys_fit(command) || !read_delta(command, &delta))
        return true;
    struct rkv_resp_call *call =
        rkv_resp_call_open(command->client, RKV_REQUEST_ADD, command->words[1]);
    if (call) {
        call->transaction.request.counter = delta;
        call->answer = answer_incr;
        rkv_resp_call_start(call);
    }
    return true;
}

void rkv_run_incrbyfloat(struct rkv_command *command)
{
    struct rkv_transaction_key *key = rkv_command_key(command, 1);
    char text[RKV_FLOAT_BYTES];
    long double sum = 0, delta;
    if (!rkv_command_expects(command, key, RKV_TYPE_STRING))
        return;
    /* A long value is no number, and neither is an empty word. */
    struct rkv_bytes old = {key->value.bytes, key->value.pin ? 0 : key->value.size};
    if ((key->exists && !rkv_word_to_float(old, &sum)) ||
        !rkv_word_to_float(command->words[2], &delta)) {
        rkv_reply_error(command->out, "ERR value is not a valid float");
    } else if (!isfinite(sum + delta)) {
        rkv_reply_error(command->out, "ERR increment would produce NaN or Infinity");
    } else {
        struct rkv_bytes digits = {text, rkv_float_to_word(sum + delta, text)};
        command->status = rkv_key_replace(&command->call->transaction, key, digits);
        rkv_reply_bulk(command->out, digits);
    }
}
