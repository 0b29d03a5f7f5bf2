/* The commands, and what their handlers share. */
#ifndef RKV_SERVER_RESP_COMMANDS_H
#define RKV_SERVER_RESP_COMMANDS_H

#include "server/frontend/redis/route.h"

/* The release of Redis whose replies these are. */
#define RKV_REDIS_VERSION "7.0.15"

#define RKV_SYNTAX_ERROR "ERR syntax error"
#define RKV_NO_INTEGER "ERR value is not an integer or out of range"
#define RKV_CROSSSLOT "CROSSSLOT Keys in request don't hash to the same slot"

/* For "%.*s", in an error that quotes a client. */
#define RKV_QUOTED(word) (int)rkv_min((word).size, 128), (const char *)(word).data

enum rkv_verb_flag {
    RKV_VERB_WRITES = 1 << 0,
    RKV_VERB_READS = 1 << 1,
    RKV_VERB_OPEN = 1 << 2,     /* to clients that have not authenticated */
    RKV_VERB_UNQUEUED = 1 << 3, /* runs at once after MULTI */
    RKV_VERB_ALONE = 1 << 4,    /* cannot be part of a transaction */
};

/* With keys, it runs within a transaction, perhaps more than once. */
typedef void rkv_run_fn(struct rkv_command *command);

/* A shorter way for a command by itself. Returns false, having done nothing, if there is none. */
typedef bool rkv_quick_fn(struct rkv_command *command);

struct rkv_verb {
    char name[20]; /* "client|id" for a subcommand */
    int arity;     /* with the name; if negative, at least that many */
    unsigned flags;
    rkv_run_fn *run;
    rkv_quick_fn *quick;
    int first_key, last_key, key_step; /* 0 for none; the last is -1 for all */
    int first_made_key;                /* from here on, it may create its keys */
    enum rkv_need need;
    const struct rkv_verb *subcommands;
};

/* Ends with an empty name, as do the lists of subcommands. */
extern const struct rkv_verb rkv_verbs[];

const struct rkv_verb *rkv_verb_find(struct rkv_bytes name);
const struct rkv_verb *rkv_verb_find_within(const struct rkv_verb *verb, struct rkv_bytes name);

static inline bool rkv_verb_takes(const struct rkv_verb *verb, size_t count)
{
    return verb->arity > 0 ? count == (size_t)verb->arity : count >= (size_t)-verb->arity;
}

/* Runs the body with `i` at each of the keys among `count` words. */
#define RKV_KEYS_EACH(i, verb, count)                                                              \
    for (size_t i = (size_t)(verb)->first_key;                                                     \
         (i) && (i) < ((verb)->last_key < 0 ? (count) : (size_t)(verb)->last_key + 1);             \
         (i) += (size_t)(verb)->key_step)

/* ---- transact.c, for handlers */

/* The key that word `index` names. NULL if no key can have that name. */
struct rkv_transaction_key *rkv_command_key(struct rkv_command *command, size_t index);

/* The same, but NULL unless it exists. */
struct rkv_transaction_key *rkv_command_find(struct rkv_command *command, size_t index);

void rkv_key_set(struct rkv_transaction_key *key, struct rkv_value value, uint64_t expiry_ms);
void rkv_key_delete(struct rkv_transaction_key *key);

/* Makes the key exist with a writable value of `size`. NULL fails the transaction. */
uint8_t *rkv_command_edit(struct rkv_command *command, struct rkv_transaction_key *key,
                          uint64_t size);

/* 0 is never, and a time that has passed deletes it. */
void rkv_command_expire(struct rkv_command *command, struct rkv_transaction_key *key,
                        uint64_t expiry_ms);

/* Replies with the key's value, or with null for NULL. */
void rkv_command_reply_value(struct rkv_command *command, const struct rkv_transaction_key *key);

/* The time of its transaction, or the present. */
uint64_t rkv_command_now_ms(const struct rkv_command *command);

/* ---- dispatch.c: each returns false once it has replied with the error */

bool rkv_command_integer(struct rkv_command *command, size_t index, int64_t *number);
bool rkv_command_keys_fit(struct rkv_command *command);
void rkv_command_fail_arity(struct rkv_command *command);

/* ---- The handlers */

/* set.c */
rkv_run_fn rkv_run_set, rkv_run_getex;
rkv_quick_fn rkv_quick_set;
bool rkv_set_returns_value(const struct rkv_command *command);

/* strings.c */
rkv_run_fn rkv_run_get, rkv_run_getset, rkv_run_getdel, rkv_run_mget, rkv_run_mset, rkv_run_append,
    rkv_run_strlen, rkv_run_getrange, rkv_run_setrange, rkv_run_incr, rkv_run_incrbyfloat;
rkv_quick_fn rkv_quick_get, rkv_quick_incr;

/* keys.c */
rkv_run_fn rkv_run_del, rkv_run_exists, rkv_run_type, rkv_run_rename, rkv_run_copy, rkv_run_flush;
rkv_quick_fn rkv_quick_del, rkv_quick_flush;

/* expiry.c */
rkv_run_fn rkv_run_expire, rkv_run_ttl, rkv_run_persist;

/* listing.c */
rkv_run_fn rkv_run_keys, rkv_run_scan, rkv_run_dbsize, rkv_run_randomkey;
struct rkv_cursors *rkv_cursors_open(uint64_t seed);
void rkv_cursors_close(struct rkv_cursors *cursors);

/* multi.c */
rkv_run_fn rkv_run_multi, rkv_run_exec, rkv_run_discard, rkv_run_watch, rkv_run_unwatch;
rkv_quick_fn rkv_quick_watch;
void rkv_multi_discard(struct rkv_resp_client *client);

/* session.c */
rkv_run_fn rkv_run_hello, rkv_run_auth, rkv_run_ping, rkv_run_echo, rkv_run_quit, rkv_run_reset,
    rkv_run_select, rkv_run_time, rkv_run_http;
enum rkv_access rkv_first_access(const struct rkv_resp *resp);
/* Whether word `index` names database 0. If not, it has replied. */
bool rkv_command_database(struct rkv_command *command, size_t index);

/* clients.c */
rkv_run_fn rkv_run_client_id, rkv_run_client_getname, rkv_run_client_setname,
    rkv_run_client_setinfo, rkv_run_client_info, rkv_run_client_list, rkv_run_client_kill;
bool rkv_command_set_label(struct rkv_command *command, enum rkv_label label,
                           struct rkv_bytes text);

/* about.c */
rkv_run_fn rkv_run_info, rkv_run_config_get, rkv_run_command, rkv_run_command_count,
    rkv_run_command_list, rkv_run_command_docs, rkv_run_command_getkeys, rkv_run_help;

/* cluster.c */
rkv_run_fn rkv_run_cluster_slots, rkv_run_cluster_shards, rkv_run_cluster_nodes,
    rkv_run_cluster_info, rkv_run_cluster_myid, rkv_run_cluster_keyslot, rkv_run_cluster_mode;

#endif
