/* A command's spec, the command as it runs, and the checks of its arguments. */
#ifndef RKV_SERVER_RESP_COMMAND_H
#define RKV_SERVER_RESP_COMMAND_H

#include "server/engine/engine.h"
#include "server/frontend/redis/protocol/output.h"

#define RKV_SYNTAX_ERROR "ERR syntax error"
#define RKV_NO_INTEGER "ERR value is not an integer or out of range"
#define RKV_WRONGTYPE "WRONGTYPE Operation against a key holding the wrong kind of value"
#define RKV_NO_DATABASE "ERR DB index is out of range"
#define RKV_BAD_EXPIRY "ERR invalid expire time in '%s' command"
#define RKV_CROSSSLOT "CROSSSLOT Keys in request don't hash to the same slot"

/* For "%.*s", in an error that quotes a client. */
#define RKV_QUOTED(word) (int)rkv_min((word).size, 128), (const char *)(word).data

/* A command as it runs. */
struct rkv_command {
    struct rkv_resp_client *client;
    const struct rkv_command_spec *spec;
    const struct rkv_bytes *words; /* the first is its name */
    size_t count;
    struct rkv_output *out;
    uint64_t hash;              /* of its second word, or 0 if that is yet to be worked out */
    struct rkv_resp_call *call; /* of its transaction; or of its value, if that was uploaded */
    /* For a read that runs with no transaction: its key's value, or an empty hash. */
    const struct rkv_value *peeked;
    enum rkv_status status; /* a failure undoes the whole transaction */
    unsigned database;
};

enum rkv_command_flag {
    RKV_COMMAND_WRITES = 1 << 0,
    RKV_COMMAND_READS = 1 << 1,
    RKV_COMMAND_OPEN = 1 << 2,       /* to clients that have not authenticated */
    RKV_COMMAND_UNQUEUED = 1 << 3,   /* runs at once after MULTI */
    RKV_COMMAND_ALONE = 1 << 4,      /* cannot be part of a transaction */
    RKV_COMMAND_ENDS_MULTI = 1 << 5, /* even if it is refused */
    RKV_COMMAND_UPLOADS = 1 << 6,    /* a long value goes from the socket straight into the arena */

    /* What tells apart the commands that share a handler. */
    RKV_COMMAND_MS = 1 << 7,        /* its time is in milliseconds, not seconds */
    RKV_COMMAND_ABSOLUTE = 1 << 8,  /* its time counts from 1970, not from now */
    RKV_COMMAND_TTL_FIRST = 1 << 9, /* a TTL comes before its value */
    RKV_COMMAND_IF_NEW = 1 << 10,   /* it overwrites nothing, and answers 1 or 0 */
    RKV_COMMAND_SUBTRACTS = 1 << 11,

    RKV_COMMAND_COUNTS_KEYS = 1 << 12, /* the word before its first key says how many there are */
};

/* With keys, it runs within a transaction, perhaps more than once. */
typedef void rkv_run_fn(struct rkv_command *command);

/* A shorter way for a command by itself. Returns false, having done nothing, if there is none. */
typedef bool rkv_quick_fn(struct rkv_command *command);

/* What it needs of the key that word `index` names. */
typedef enum rkv_need rkv_need_fn(const struct rkv_command *command, size_t index);

/* See databases.h. */
struct rkv_stored_words;
typedef bool rkv_store_keys_fn(struct rkv_command *command, struct rkv_stored_words *stored);

#define RKV_COMMAND_NAME_BYTES 20 /* with its zero, unless it is a subcommand's */

struct rkv_command_spec {
    char name[40]; /* "client|id" for a subcommand */
    int arity;     /* with the name; if negative, at least that many */
    unsigned flags;
    rkv_run_fn *run;
    rkv_quick_fn *quick;
    int first_key, last_key, key_step; /* 0 for none; the last is -1 for all */
    int first_made_key;                /* from here on, it may create its keys */
    enum rkv_need need;
    rkv_need_fn *need_of;          /* in place of `need`, if that depends on the words */
    rkv_store_keys_fn *store_keys; /* if a key may be in another database than the client's */
    const struct rkv_command_spec *subcommands;
};

static inline bool rkv_spec_takes(const struct rkv_command_spec *spec, size_t count)
{
    return spec->arity > 0 ? count == (size_t)spec->arity : count >= (size_t)-spec->arity;
}

/* The index after a command's last key. A count of keys that is wrong stands for none. */
static inline size_t rkv_keys_end(const struct rkv_command_spec *spec,
                                  const struct rkv_bytes *words, size_t count)
{
    size_t first = (size_t)spec->first_key;
    int64_t keys;
    if (!(spec->flags & RKV_COMMAND_COUNTS_KEYS))
        return spec->last_key < 0 ? count : (size_t)spec->last_key + (first != 0);
    return rkv_parse_integer(words[first - 1], &keys) && (uint64_t)keys <= count - first
               ? first + (size_t)keys
               : first;
}

/* Runs the body with `i` at each key of anything that has a `spec`, `words` and their `count`. */
#define RKV_KEYS_EACH(i, command)                                                                  \
    for (size_t i = (size_t)(command)->spec->first_key,                                            \
                i##_end = rkv_keys_end((command)->spec, (command)->words, (command)->count);       \
         (i) < i##_end; (i) += (size_t)(command)->spec->key_step)

/* Of a command that sets one key: which word is the value. */
static inline size_t rkv_spec_value_index(const struct rkv_command_spec *spec)
{
    return spec->flags & RKV_COMMAND_TTL_FIRST ? 3 : 2;
}

/* Of a key as it is stored. */
static inline bool rkv_key_fits(struct rkv_bytes key)
{
    return key.size > RKV_NAMESPACE_PREFIX_BYTES ? key.size <= RKV_KEY_BYTES_MAX
                                                 : key.size && !rkv_key_is_marked(key);
}

/* Leaves *database alone unless the word is the number of one. */
bool rkv_parse_database(struct rkv_bytes word, unsigned *database);

/* ---- Each returns false once it has replied with the error */

bool rkv_command_integer(struct rkv_command *command, size_t index, int64_t *number);
bool rkv_command_keys_fit(struct rkv_command *command);
bool rkv_command_read_database(struct rkv_command *command, size_t index, unsigned *database);

/* Turns *time into milliseconds on the server's clock. `flags` give its unit and its origin. */
bool rkv_command_expiry(struct rkv_command *command, unsigned flags, uint64_t now_ms,
                        int64_t *time);

/* Whether the key is NULL, does not exist, or holds this type. */
static inline bool rkv_command_expects(struct rkv_command *command,
                                       const struct rkv_transaction_key *key, enum rkv_type type)
{
    bool fits = !key || !key->exists || key->value.type == type;
    if (!fits)
        rkv_reply_error(command->out, RKV_WRONGTYPE);
    return fits;
}

void rkv_command_fail_arity(struct rkv_command *command);

/* Says why word `index` does not fit. */
void rkv_command_refuse_key(struct rkv_command *command, size_t index);

#endif
