/* OBJECT and MEMORY, which say how a key is stored. */
#include "server/engine/hash.h"
#include "server/frontend/redis/commands/spec_words.h"

/* Redis's defaults, up to which it keeps a value in its compact encodings. */
#define EMBEDDED_BYTES_MAX 44
#define LISTPACK_FIELDS_MAX 512
#define LISTPACK_PART_BYTES_MAX 64

#define KEY_OF_SUBCOMMAND(what)                                                                    \
    .first_key = 2, .last_key = 2, .key_step = 1, .need = RKV_NEED_##what

/* NULL once it has replied that there is none. */
static const struct rkv_transaction_key *key_of(struct rkv_command *command)
{
    const struct rkv_transaction_key *key = rkv_command_find(command, 2);
    if (!key)
        rkv_reply_null(command->out);
    return key;
}

static enum rkv_status check_short(void *context, const struct rkv_hash_entry *entry,
                                   uint64_t position)
{
    (void)context, (void)position;
    return rkv_max(entry->value - entry->name, entry->end - entry->value) <= LISTPACK_PART_BYTES_MAX
               ? RKV_OK
               : RKV_TOO_LARGE;
}

/* Redis's name for how it would store the value, if it were given it anew. */
static const char *encoding_of(const struct rkv_value *value)
{
    struct rkv_hash hash;
    int64_t number;
    if (value->type == RKV_TYPE_HASH)
        return rkv_hash_open(&hash, rkv_value_source(value)) == RKV_OK &&
                       hash.top.count <= LISTPACK_FIELDS_MAX &&
                       rkv_hash_walk(&hash, 0, check_short, NULL) == RKV_OK
                   ? "listpack"
                   : "hashtable";
    if (value->size > EMBEDDED_BYTES_MAX)
        return "raw";
    return rkv_parse_integer((struct rkv_bytes){value->bytes, value->size}, &number) ? "int"
                                                                                     : "embstr";
}

static void run_encoding(struct rkv_command *command)
{
    const struct rkv_transaction_key *key = key_of(command);
    if (key)
        rkv_reply_text(command->out, encoding_of(&key->value));
}

static void run_refcount(struct rkv_command *command)
{
    if (key_of(command))
        rkv_reply_integer(command->out, 1);
}

static void run_untracked(struct rkv_command *command)
{
    if (key_of(command))
        rkv_reply_error(command->out,
                        "ERR rdmakv keeps no idle time or access frequency for a key");
}

/* What the key takes of the arena while it is in memory, with its entry in the index. */
static uint64_t arena_bytes(const struct rkv_transaction_key *key)
{
    uint64_t size = key->value.size;
    struct rkv_key_state state = {.expiry_ms = key->expiry_ms, .value_bytes = size};
    state.body.size = rkv_is_long(size) ? rkv_chunked_body_bytes(size) : size;
    return sizeof(struct rkv_entry) + rkv_record_bytes_for(key->name, &state) +
           (rkv_is_long(size) ? size + (uint64_t)rkv_chunk_count(size) * RKV_CHUNK_HEADER_BYTES
                              : 0);
}

static void run_usage(struct rkv_command *command)
{
    for (size_t i = 3; i < command->count; i += 2) {
        int64_t samples = -1;
        if (rkv_word_is(command->words[i], "samples") && i + 1 < command->count &&
            !rkv_command_integer(command, i + 1, &samples))
            return;
        if (samples < 0) {
            rkv_reply_error(command->out, RKV_SYNTAX_ERROR);
            return;
        }
    }
    const struct rkv_transaction_key *key = key_of(command);
    if (key)
        rkv_reply_integer(command->out, (int64_t)arena_bytes(key));
}

static const struct rkv_command_spec object_specs[] = {
    {"object|encoding", 3, R, run_encoding, KEY_OF_SUBCOMMAND(VALUE)},
    {"object|freq", 3, R, run_untracked, KEY_OF_SUBCOMMAND(STATE)},
    {"object|help", 2, 0, .run = rkv_run_help},
    {"object|idletime", 3, R, run_untracked, KEY_OF_SUBCOMMAND(STATE)},
    {"object|refcount", 3, R, run_refcount, KEY_OF_SUBCOMMAND(STATE)},
    {.name = ""},
};

static const struct rkv_command_spec memory_specs[] = {
    {"memory|help", 2, 0, .run = rkv_run_help},
    {"memory|usage", -3, R, run_usage, KEY_OF_SUBCOMMAND(STATE)},
    {.name = ""},
};

const struct rkv_command_spec rkv_object_specs[] = {
    {"memory", -2, 0, .subcommands = memory_specs},
    {"object", -2, 0, .subcommands = object_specs},
    {.name = ""},
};
