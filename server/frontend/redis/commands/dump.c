/* DUMP and RESTORE, in Redis's format, so that a key can go either way between the two. */
#include "common/rdb/payload.h"
#include "server/engine/hash.h"
#include "server/frontend/redis/commands/spec_words.h"

#define FREQUENCY_MAX 255

/* ---- DUMP */

struct dumping {
    struct rkv_rdb_writer writer;
    const struct rkv_value *value;
    struct rkv_hash hash;
};

static void write_range(struct dumping *dumping, uint64_t start, uint64_t end)
{
    const struct rkv_value *value = dumping->value;
    uint64_t pinned = rkv_value_pinned_bytes(value);
    while (start < end) {
        struct rkv_bytes run =
            start < pinned ? rkv_pin_bytes_at(value->pin, start)
                           : (struct rkv_bytes){value->bytes + (start - pinned), end - start};
        run.size = rkv_min(run.size, end - start);
        rkv_rdb_write(&dumping->writer, run);
        start += run.size;
    }
}

static enum rkv_status write_field(void *context, const struct rkv_hash_entry *entry,
                                   uint64_t position)
{
    (void)position;
    struct dumping *dumping = context;
    rkv_rdb_write_length(&dumping->writer, entry->value - entry->name);
    write_range(dumping, entry->name, entry->value);
    rkv_rdb_write_length(&dumping->writer, entry->end - entry->value);
    write_range(dumping, entry->value, entry->end);
    return RKV_OK;
}

static enum rkv_status write_payload(struct dumping *dumping)
{
    enum rkv_status status = RKV_OK;
    if (dumping->value->type == RKV_TYPE_STRING) {
        rkv_rdb_write_string_head(&dumping->writer, (uint32_t)dumping->value->size);
        write_range(dumping, 0, dumping->value->size);
    } else if ((status = rkv_hash_open(&dumping->hash, rkv_value_source(dumping->value))) ==
               RKV_OK) {
        rkv_rdb_write_hash_head(&dumping->writer, dumping->hash.top.count);
        status = rkv_hash_walk(&dumping->hash, 0, write_field, dumping);
    }
    rkv_rdb_write_footer(&dumping->writer);
    return status;
}

static void emit(void *out, struct rkv_bytes bytes)
{
    rkv_reply_raw(out, bytes);
}

static void run_dump(struct rkv_command *command)
{
    const struct rkv_transaction_key *key = rkv_command_find(command, 1);
    if (!key) {
        rkv_reply_null(command->out);
        return;
    }
    /* A dry run gives the length, which comes first. */
    struct dumping dumping = {.value = &key->value};
    if (write_payload(&dumping) != RKV_OK) {
        rkv_reply_error(command->out, "ERR " RKV_HASH_MALFORMED);
        return;
    }
    rkv_reply_bulk_head(command->out, dumping.writer.bytes);
    dumping.writer = (struct rkv_rdb_writer){.emit = emit, .context = command->out};
    RKV_ASSERT(write_payload(&dumping) == RKV_OK);
    rkv_reply_raw(command->out, rkv_word("\r\n"));
}

/* ---- RESTORE */

struct restoring {
    bool replaces, absolute;
    bool has_idle_time, has_frequency;
};

/* IDLETIME and FREQ are checked, but eviction here has no use for them. */
static bool read_option(struct rkv_command *command, size_t *index, struct restoring *options)
{
    struct rkv_bytes word = command->words[*index];
    bool has_next = *index + 1 < command->count;
    const char *error = NULL;
    int64_t number;
    if (rkv_word_is(word, "replace")) {
        options->replaces = true;
    } else if (rkv_word_is(word, "absttl")) {
        options->absolute = true;
    } else if (rkv_word_is(word, "idletime") && has_next && !options->has_frequency) {
        if (!(options->has_idle_time = rkv_command_integer(command, ++*index, &number)))
            return false;
        error = number < 0 ? "ERR Invalid IDLETIME value, must be >= 0" : NULL;
    } else if (rkv_word_is(word, "freq") && has_next && !options->has_idle_time) {
        if (!(options->has_frequency = rkv_command_integer(command, ++*index, &number)))
            return false;
        if (number < 0 || number > FREQUENCY_MAX)
            error = "ERR Invalid FREQ value, must be >= 0 and <= 255";
    } else {
        error = RKV_SYNTAX_ERROR;
    }
    if (error)
        rkv_reply_error(command->out, "%s", error);
    return !error;
}

static void store(struct rkv_command *command, struct rkv_transaction_key *key,
                  struct rkv_rdb_value value, uint64_t expiry_ms)
{
    struct rkv_transaction *transaction = &command->call->transaction;
    if (expiry_ms && expiry_ms <= transaction->now_ms) {
        if (key->exists)
            rkv_key_delete(key);
    } else {
        rkv_key_delete(key); /* so that its old value is not gathered */
        command->status = rkv_key_replace(transaction, key, value.bytes);
        key->value.type = value.kind == RKV_RDB_IS_HASH ? RKV_TYPE_HASH : RKV_TYPE_STRING;
        key->expiry_ms = expiry_ms;
    }
    rkv_reply_ok(command->out);
}

static void restore(struct rkv_command *command, struct rkv_transaction_key *key,
                    uint64_t expiry_ms)
{
    struct rkv_transaction *transaction = &command->call->transaction;
    struct rkv_rdb_decoder decoder;
    struct rkv_rdb_value value;
    enum rkv_status status = rkv_rdb_payload_decode(
        command->words[3], transaction->bytes_max - transaction->bytes, &decoder, &value, NULL);
    if (status == RKV_NO_RESOURCES)
        command->status = rkv_fail_no_memory(&transaction->request.error);
    else if (status != RKV_OK)
        rkv_reply_error(command->out, "ERR Bad data format");
    else if (value.kind != RKV_RDB_IS_STRING && value.kind != RKV_RDB_IS_HASH)
        rkv_reply_error(command->out, "ERR the payload holds %s, which rdmakv cannot store",
                        rkv_rdb_kind_text(value.kind));
    else
        store(command, key, value, expiry_ms);
    rkv_rdb_decoder_free(&decoder);
}

static void run_restore(struct rkv_command *command)
{
    struct restoring options = {0};
    for (size_t i = 4; i < command->count; i++)
        if (!read_option(command, &i, &options))
            return;
    struct rkv_transaction_key *key = rkv_command_key(command, 1);
    if (key->exists && !options.replaces) {
        rkv_reply_error(command->out, "BUSYKEY Target key name already exists.");
        return;
    }
    int64_t time;
    if (!rkv_command_integer(command, 2, &time))
        return;
    if (time < 0)
        rkv_reply_error(command->out, "ERR Invalid TTL value, must be >= 0");
    else if (!rkv_rdb_payload_is_sealed(command->words[3]))
        rkv_reply_error(command->out, "ERR DUMP payload version or checksum are wrong");
    else if (!time ||
             rkv_command_expiry(command, RKV_COMMAND_MS | (options.absolute ? ABSOLUTE : 0),
                                rkv_command_now_ms(command), &time))
        restore(command, key, (uint64_t)time);
}

const struct rkv_command_spec rkv_dump_specs[] = {
    {"dump", 2, R, run_dump, KEY(VALUE)},
    {"restore", -4, W, run_restore, NEW_KEY(STATE)},
    {.name = ""},
};
