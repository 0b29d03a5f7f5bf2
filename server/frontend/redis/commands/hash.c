/* The commands of hashes that name their fields, or take them all. */
#include "server/frontend/redis/commands/hash.h"

#include <math.h>
#include <stdlib.h>

#include "server/engine/read.h"
#include "server/frontend/redis/commands/spec_words.h"

/* A read with no transaction has no limit on its reply, so its words and value must bound it. */
#define QUICK_REPLY_BYTES_MAX RKV_MIB

/* ---- Reading */

static void reply_value_of(struct rkv_command *command, struct rkv_hash_view *view, size_t index)
{
    struct rkv_hash_entry entry;
    if (rkv_view_find(command, view, index, &entry))
        rkv_reply_part(command, view, entry.value, entry.end);
    else
        rkv_reply_null(command->out);
}

/* For a command that searches for many names: points the view at an indexed copy, if that pays.
 * The caller frees copy->bytes. */
static void index_view(const struct rkv_command *command, struct rkv_hash_view *view,
                       struct rkv_value *copy)
{
    struct rkv_buffer packed;
    *copy = (struct rkv_value){0};
    if (!rkv_hash_wants_index(&view->hash, command->count - 2) ||
        rkv_hash_repack(&view->hash, true, &packed, NULL) != RKV_OK)
        return;
    *copy = (struct rkv_value){packed.size, packed.data, .type = RKV_TYPE_HASH};
    view->value = copy;
    RKV_ASSERT(rkv_hash_open(&view->hash, rkv_value_source(copy)) == RKV_OK);
}

static void run_hget(struct rkv_command *command)
{
    struct rkv_hash_view view;
    if (rkv_view_open(command, &view))
        reply_value_of(command, &view, 2);
}

static void run_hmget(struct rkv_command *command)
{
    struct rkv_hash_view view;
    if (!rkv_view_open(command, &view))
        return;
    struct rkv_value copy;
    index_view(command, &view, &copy);
    rkv_reply_array(command->out, command->count - 2);
    for (size_t i = 2; i < command->count && !command->out->failed; i++)
        reply_value_of(command, &view, i);
    free((void *)copy.bytes);
}

static void run_hlen(struct rkv_command *command)
{
    struct rkv_hash_view view;
    if (rkv_view_open(command, &view))
        rkv_reply_integer(command->out, view.hash.top.count);
}

static void run_hexists(struct rkv_command *command)
{
    struct rkv_hash_view view;
    struct rkv_hash_entry entry;
    if (rkv_view_open(command, &view))
        rkv_reply_integer(command->out, rkv_view_find(command, &view, 2, &entry));
}

static void run_hstrlen(struct rkv_command *command)
{
    struct rkv_hash_view view;
    struct rkv_hash_entry entry;
    if (rkv_view_open(command, &view))
        rkv_reply_integer(command->out,
                          rkv_view_find(command, &view, 2, &entry) ? entry.end - entry.value : 0);
}

struct hash_listing {
    struct rkv_command *command;
    struct rkv_hash_view view;
    bool names, values;
};

static enum rkv_status list_field(void *context, const struct rkv_hash_entry *entry,
                                  uint64_t position)
{
    struct hash_listing *listing = context;
    (void)position;
    if (listing->names)
        rkv_reply_part(listing->command, &listing->view, entry->name, entry->value);
    if (listing->values)
        rkv_reply_part(listing->command, &listing->view, entry->value, entry->end);
    return listing->command->out->failed ? RKV_TOO_LARGE : RKV_OK;
}

static void list_all(struct rkv_command *command, bool names, bool values)
{
    struct hash_listing listing = {.command = command, .names = names, .values = values};
    const struct rkv_hash *hash = &listing.view.hash;
    if (!rkv_view_open(command, &listing.view))
        return;
    (names && values ? rkv_reply_map : rkv_reply_array)(command->out, hash->top.count);
    command->out->failed |= rkv_hash_walk(hash, 0, list_field, &listing) != RKV_OK;
}

static void run_hgetall(struct rkv_command *command)
{
    list_all(command, true, true);
}

static void run_hkeys(struct rkv_command *command)
{
    list_all(command, true, false);
}

static void run_hvals(struct rkv_command *command)
{
    list_all(command, false, true);
}

static void run_on_peeked(void *context, const struct rkv_key_state *state)
{
    struct rkv_command *command = context;
    if (command->count * state->body.size > QUICK_REPLY_BYTES_MAX)
        return;
    struct rkv_value value = {state->body.size, state->body.data, .type = state->type};
    command->peeked = &value;
    command->spec->run(command);
}

/* For a short hash that is in memory, or a key that is known to be absent. */
static bool quick_read(struct rkv_command *command)
{
    static const struct rkv_value absent = {.type = RKV_TYPE_HASH};
    struct rkv_worker_context *context = command->client->base.context;
    struct rkv_bytes key = command->words[1];
    if (!rkv_key_fits(key))
        return false;
    uint64_t hash = command->hash ? command->hash : rkv_engine_hash(context->engine, key);
    enum rkv_status status = rkv_engine_peek(context->engine, hash, key,
                                             command->client->call_count, run_on_peeked, command);
    if (status == RKV_NOT_FOUND) {
        command->peeked = &absent;
        command->spec->run(command);
    }
    bool done = command->peeked;
    command->peeked = NULL;
    if (done)
        rkv_meter_count_read(&context->meter, status == RKV_OK);
    return done;
}

/* ---- Writing */

static bool name_fits(struct rkv_command *command, size_t index)
{
    struct rkv_error why;
    if (command->words[index].size <= RKV_FIELD_NAME_BYTES_MAX)
        return true;
    (void)rkv_hash_check_name(command->words[index], &why);
    rkv_reply_error(command->out, "ERR %s", why.text);
    return false;
}

/* Sets word 2 and each second one after it to the word that follows, or word 2 alone to `value`. */
static int64_t set_fields(struct rkv_command *command, struct rkv_transaction_key *key,
                          const struct rkv_bytes *value)
{
    struct rkv_hash_editor editor;
    int64_t added = 0;
    enum rkv_status status =
        rkv_hash_edit_begin(&editor, &command->call->transaction, key, command->count / 2 - 1);
    for (size_t i = 2; status == RKV_OK && i < command->count; i += 2) {
        struct rkv_field field = {command->words[i], value ? *value : command->words[i + 1]};
        status = rkv_hash_set(&editor, field, &added);
    }
    command->status = status == RKV_OK ? rkv_hash_edit_end(&editor) : status;
    return added;
}

/* Returns how many fields are new, or -1 once it has replied with an error. */
static int64_t set_pairs(struct rkv_command *command)
{
    struct rkv_transaction_key *key = rkv_command_key(command, 1);
    if (command->count % 2) {
        rkv_command_fail_arity(command);
        return -1;
    }
    for (size_t i = 2; i < command->count; i += 2)
        if (!name_fits(command, i))
            return -1;
    return rkv_command_expects(command, key, RKV_TYPE_HASH) ? set_fields(command, key, NULL) : -1;
}

static void run_hset(struct rkv_command *command)
{
    int64_t added = set_pairs(command);
    if (added >= 0)
        rkv_reply_integer(command->out, added);
}

static void run_hmset(struct rkv_command *command)
{
    if (set_pairs(command) >= 0)
        rkv_reply_ok(command->out);
}

static void run_hsetnx(struct rkv_command *command)
{
    struct rkv_hash_view view;
    struct rkv_hash_entry entry;
    if (!rkv_view_open(command, &view))
        return;
    if (rkv_view_find(command, &view, 2, &entry))
        rkv_reply_integer(command->out, 0);
    else
        run_hset(command);
}

static bool has_any_field(struct rkv_command *command, struct rkv_hash_view view)
{
    struct rkv_value copy;
    struct rkv_hash_entry entry;
    bool found = false;
    index_view(command, &view, &copy);
    for (size_t i = 2; !found && i < command->count; i++)
        found = rkv_view_find(command, &view, i, &entry);
    free((void *)copy.bytes);
    return found;
}

static void run_hdel(struct rkv_command *command)
{
    struct rkv_transaction_key *key = rkv_command_find(command, 1);
    struct rkv_hash_view view;
    struct rkv_hash_editor editor;
    int64_t removed = 0;
    if (!rkv_view_open(command, &view))
        return;
    if (has_any_field(command, view)) {
        enum rkv_status status =
            rkv_hash_edit_begin(&editor, &command->call->transaction, key, command->count - 2);
        for (size_t i = 2; status == RKV_OK && i < command->count; i++)
            status = rkv_hash_remove(&editor, command->words[i], &removed);
        command->status = status == RKV_OK ? rkv_hash_edit_end(&editor) : status;
    }
    rkv_reply_integer(command->out, removed);
}

/* The text of the field that word 2 names: "0" if it is absent, and "" if it is too long to be a
 * number. False once it has replied with an error. */
static bool read_number(struct rkv_command *command, char spare[RKV_FLOAT_BYTES],
                        struct rkv_bytes *text)
{
    struct rkv_hash_view view;
    struct rkv_hash_entry entry;
    if (!name_fits(command, 2) || !rkv_view_open(command, &view))
        return false;
    if (!rkv_view_find(command, &view, 2, &entry))
        *text = rkv_word("0");
    else if (entry.end - entry.value > RKV_FLOAT_BYTES ||
             rkv_hash_gather(&view.hash, entry.value, entry.end, spare, text) != RKV_OK)
        *text = rkv_word("");
    return true;
}

static void run_hincrby(struct rkv_command *command)
{
    char spare[RKV_FLOAT_BYTES];
    struct rkv_bytes text;
    int64_t delta, sum;
    if (!rkv_command_integer(command, 3, &delta) || !read_number(command, spare, &text))
        return;
    if (!rkv_parse_integer(text, &sum)) {
        rkv_reply_error(command->out, "ERR hash value is not an integer");
    } else if (__builtin_add_overflow(sum, delta, &sum)) {
        rkv_reply_error(command->out, "ERR increment or decrement would overflow");
    } else {
        text = (struct rkv_bytes){spare, rkv_format_integer(sum, spare)};
        (void)set_fields(command, rkv_command_key(command, 1), &text);
        rkv_reply_integer(command->out, sum);
    }
}

static void run_hincrbyfloat(struct rkv_command *command)
{
    char spare[RKV_FLOAT_BYTES];
    struct rkv_bytes text;
    long double delta, sum;
    if (!rkv_word_to_float(command->words[3], &delta)) {
        rkv_reply_error(command->out, "ERR value is not a valid float");
    } else if (!isfinite(delta)) {
        rkv_reply_error(command->out, "ERR value is NaN or Infinity");
    } else if (!read_number(command, spare, &text)) {
        return;
    } else if (!rkv_word_to_float(text, &sum)) {
        rkv_reply_error(command->out, "ERR hash value is not a float");
    } else if (!isfinite(sum + delta)) {
        rkv_reply_error(command->out, "ERR increment would produce NaN or Infinity");
    } else {
        text = (struct rkv_bytes){spare, rkv_float_to_word(sum + delta, spare)};
        (void)set_fields(command, rkv_command_key(command, 1), &text);
        rkv_reply_bulk(command->out, text);
    }
}

const struct rkv_command_spec rkv_hash_specs[] = {
    {"hdel", -3, W, run_hdel, KEY(VALUE)},
    {"hexists", 3, R, run_hexists, quick_read, KEY(VALUE)},
    {"hget", 3, R, run_hget, quick_read, KEY(VALUE)},
    {"hgetall", 2, R, run_hgetall, quick_read, KEY(VALUE)},
    {"hincrby", 4, W, run_hincrby, NEW_KEY(VALUE)},
    {"hincrbyfloat", 4, W, run_hincrbyfloat, NEW_KEY(VALUE)},
    {"hkeys", 2, R, run_hkeys, quick_read, KEY(VALUE)},
    {"hlen", 2, R, run_hlen, quick_read, KEY(VALUE)},
    {"hmget", -3, R, run_hmget, quick_read, KEY(VALUE)},
    {"hmset", -4, W, run_hmset, NEW_KEY(VALUE)},
    {"hrandfield", -2, R, rkv_run_hrandfield, KEY(VALUE)},
    {"hscan", -3, R, rkv_run_hscan, KEY(VALUE)},
    {"hset", -4, W, run_hset, NEW_KEY(VALUE)},
    {"hsetnx", 4, W, run_hsetnx, NEW_KEY(VALUE)},
    {"hstrlen", 3, R, run_hstrlen, quick_read, KEY(VALUE)},
    {"hvals", 2, R, run_hvals, quick_read, KEY(VALUE)},
    {.name = ""},
};
