/* Every command that the port knows. */
#include "server/frontend/redis/commands/commands.h"

#define R RKV_VERB_READS
#define W RKV_VERB_WRITES
#define OPEN RKV_VERB_OPEN
#define UNQUEUED RKV_VERB_UNQUEUED
#define ALONE RKV_VERB_ALONE

/* Where the keys are, which of them it may create, and what it needs of them. */
#define NO_KEYS 0, 0, 0, 0, RKV_NEED_NOTHING, NULL
#define KEY(need) 1, 1, 1, 0, RKV_NEED_##need, NULL
#define NEW_KEY(need) 1, 1, 1, 1, RKV_NEED_##need, NULL
#define KEYS(need) 1, -1, 1, 0, RKV_NEED_##need, NULL
#define PAIRS(need) 1, -1, 2, 1, RKV_NEED_##need, NULL
#define FROM_TO 1, 2, 1, 2, RKV_NEED_VALUE, NULL
#define WITHIN(list) 0, 0, 0, 0, RKV_NEED_NOTHING, list
#define END                                                                                        \
    {                                                                                              \
        "", 0, 0, NULL, NULL, NO_KEYS                                                              \
    }

static const struct rkv_verb client_verbs[] = {
    {"client|getname", 2, 0, rkv_run_client_getname, NULL, NO_KEYS},
    {"client|help", 2, 0, rkv_run_help, NULL, NO_KEYS},
    {"client|id", 2, 0, rkv_run_client_id, NULL, NO_KEYS},
    {"client|info", 2, 0, rkv_run_client_info, NULL, NO_KEYS},
    {"client|kill", -3, W | ALONE, rkv_run_client_kill, NULL, NO_KEYS},
    {"client|list", -2, 0, rkv_run_client_list, NULL, NO_KEYS},
    {"client|setinfo", 4, 0, rkv_run_client_setinfo, NULL, NO_KEYS},
    {"client|setname", 3, 0, rkv_run_client_setname, NULL, NO_KEYS},
    END,
};

static const struct rkv_verb cluster_verbs[] = {
    {"cluster|help", 2, 0, rkv_run_help, NULL, NO_KEYS},
    {"cluster|info", 2, 0, rkv_run_cluster_info, NULL, NO_KEYS},
    {"cluster|keyslot", 3, 0, rkv_run_cluster_keyslot, NULL, NO_KEYS},
    {"cluster|myid", 2, 0, rkv_run_cluster_myid, NULL, NO_KEYS},
    {"cluster|nodes", 2, 0, rkv_run_cluster_nodes, NULL, NO_KEYS},
    {"cluster|shards", 2, 0, rkv_run_cluster_shards, NULL, NO_KEYS},
    {"cluster|slots", 2, 0, rkv_run_cluster_slots, NULL, NO_KEYS},
    END,
};

static const struct rkv_verb command_verbs[] = {
    {"command|count", 2, 0, rkv_run_command_count, NULL, NO_KEYS},
    {"command|docs", -2, 0, rkv_run_command_docs, NULL, NO_KEYS},
    {"command|getkeys", -3, 0, rkv_run_command_getkeys, NULL, NO_KEYS},
    {"command|help", 2, 0, rkv_run_help, NULL, NO_KEYS},
    {"command|info", -2, 0, rkv_run_command, NULL, NO_KEYS},
    {"command|list", 2, 0, rkv_run_command_list, NULL, NO_KEYS},
    END,
};

static const struct rkv_verb config_verbs[] = {
    {"config|get", -3, 0, rkv_run_config_get, NULL, NO_KEYS},
    {"config|help", 2, 0, rkv_run_help, NULL, NO_KEYS},
    END,
};

/* Searched in order, so the commonest come first. */
const struct rkv_verb rkv_verbs[] = {
    {"get", 2, R, rkv_run_get, rkv_quick_get, KEY(VALUE)},
    {"set", -3, W, rkv_run_set, rkv_quick_set, NEW_KEY(STATE)},
    {"del", -2, W, rkv_run_del, rkv_quick_del, KEYS(STATE)},
    {"incr", 2, W, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"setex", 4, W, rkv_run_set, rkv_quick_set, NEW_KEY(NOTHING)},
    {"exists", -2, R, rkv_run_exists, NULL, KEYS(STATE)},
    {"ping", -1, 0, rkv_run_ping, NULL, NO_KEYS},
    {"mget", -2, R, rkv_run_mget, NULL, KEYS(VALUE)},
    {"mset", -3, W, rkv_run_mset, NULL, PAIRS(NOTHING)},
    {"multi", 1, UNQUEUED, rkv_run_multi, NULL, NO_KEYS},
    {"exec", 1, UNQUEUED, rkv_run_exec, NULL, NO_KEYS},

    {"append", 3, W, rkv_run_append, NULL, NEW_KEY(VALUE)},
    {"decr", 2, W, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"decrby", 3, W, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"getdel", 2, W, rkv_run_getdel, NULL, KEY(VALUE)},
    {"getex", -2, W, rkv_run_getex, NULL, KEY(VALUE)},
    {"getrange", 4, R, rkv_run_getrange, NULL, KEY(VALUE)},
    {"getset", 3, W, rkv_run_getset, NULL, NEW_KEY(VALUE)},
    {"incrby", 3, W, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"incrbyfloat", 3, W, rkv_run_incrbyfloat, NULL, NEW_KEY(VALUE)},
    {"msetnx", -3, W, rkv_run_mset, NULL, PAIRS(STATE)},
    {"psetex", 4, W, rkv_run_set, rkv_quick_set, NEW_KEY(NOTHING)},
    {"setnx", 3, W, rkv_run_set, rkv_quick_set, NEW_KEY(STATE)},
    {"setrange", 4, W, rkv_run_setrange, NULL, NEW_KEY(VALUE)},
    {"strlen", 2, R, rkv_run_strlen, NULL, KEY(STATE)},
    {"substr", 4, R, rkv_run_getrange, NULL, KEY(VALUE)},

    {"expire", -3, W, rkv_run_expire, NULL, KEY(RETIME)},
    {"expireat", -3, W, rkv_run_expire, NULL, KEY(RETIME)},
    {"expiretime", 2, R, rkv_run_ttl, NULL, KEY(STATE)},
    {"persist", 2, W, rkv_run_persist, NULL, KEY(RETIME)},
    {"pexpire", -3, W, rkv_run_expire, NULL, KEY(RETIME)},
    {"pexpireat", -3, W, rkv_run_expire, NULL, KEY(RETIME)},
    {"pexpiretime", 2, R, rkv_run_ttl, NULL, KEY(STATE)},
    {"pttl", 2, R, rkv_run_ttl, NULL, KEY(STATE)},
    {"ttl", 2, R, rkv_run_ttl, NULL, KEY(STATE)},

    {"copy", -3, W, rkv_run_copy, NULL, FROM_TO},
    {"dbsize", 1, R | ALONE, rkv_run_dbsize, NULL, NO_KEYS},
    {"flushall", -1, W, rkv_run_flush, rkv_quick_flush, NO_KEYS},
    {"flushdb", -1, W, rkv_run_flush, rkv_quick_flush, NO_KEYS},
    {"keys", 2, R | ALONE, rkv_run_keys, NULL, NO_KEYS},
    {"randomkey", 1, R | ALONE, rkv_run_randomkey, NULL, NO_KEYS},
    {"rename", 3, W, rkv_run_rename, NULL, FROM_TO},
    {"renamenx", 3, W, rkv_run_rename, NULL, FROM_TO},
    {"scan", -2, R | ALONE, rkv_run_scan, NULL, NO_KEYS},
    {"touch", -2, R, rkv_run_exists, NULL, KEYS(STATE)},
    {"type", 2, R, rkv_run_type, NULL, KEY(STATE)},
    {"unlink", -2, W, rkv_run_del, rkv_quick_del, KEYS(STATE)},

    {"discard", 1, UNQUEUED, rkv_run_discard, NULL, NO_KEYS},
    {"unwatch", 1, 0, rkv_run_unwatch, NULL, NO_KEYS},
    {"watch", -2, UNQUEUED, rkv_run_watch, rkv_quick_watch, KEYS(STATE)},

    {"asking", 1, 0, rkv_run_cluster_mode, NULL, NO_KEYS},
    {"auth", -2, OPEN, rkv_run_auth, NULL, NO_KEYS},
    {"client", -2, 0, NULL, NULL, WITHIN(client_verbs)},
    {"cluster", -2, 0, NULL, NULL, WITHIN(cluster_verbs)},
    {"command", -1, 0, rkv_run_command, NULL, WITHIN(command_verbs)},
    {"config", -2, 0, NULL, NULL, WITHIN(config_verbs)},
    {"echo", 2, 0, rkv_run_echo, NULL, NO_KEYS},
    {"hello", -1, OPEN, rkv_run_hello, NULL, NO_KEYS},
    {"info", -1, 0, rkv_run_info, NULL, NO_KEYS},
    {"quit", -1, OPEN | UNQUEUED, rkv_run_quit, NULL, NO_KEYS},
    {"readonly", 1, 0, rkv_run_cluster_mode, NULL, NO_KEYS},
    {"readwrite", 1, 0, rkv_run_cluster_mode, NULL, NO_KEYS},
    {"reset", 1, OPEN | UNQUEUED, rkv_run_reset, NULL, NO_KEYS},
    {"select", 2, 0, rkv_run_select, NULL, NO_KEYS},
    {"time", 1, 0, rkv_run_time, NULL, NO_KEYS},
    END,
};

_Static_assert(RKV_COUNT(rkv_verbs) <= RKV_METER_COMMANDS_MAX, "each has a row of the meter");

static const struct rkv_verb http = {"http", -1, OPEN | UNQUEUED, rkv_run_http, NULL, NO_KEYS};

const struct rkv_verb *rkv_verb_find(struct rkv_bytes name)
{
    char lower[sizeof http.name] = "";
    const char *letters = name.data;
    if (name.size >= sizeof lower)
        return NULL;
    /* This makes letters of nothing else, and no NUL. */
    for (size_t i = 0; i < name.size; i++)
        lower[i] = (char)(letters[i] | 0x20);
    for (const struct rkv_verb *verb = rkv_verbs; verb->name[0]; verb++)
        if (memcmp(verb->name, lower, sizeof lower) == 0)
            return verb;
    return rkv_word_is(name, "post") || rkv_word_is(name, "host:") ? &http : NULL;
}

const struct rkv_verb *rkv_verb_find_within(const struct rkv_verb *verb, struct rkv_bytes name)
{
    size_t start = strlen(verb->name) + 1;
    for (const struct rkv_verb *within = verb->subcommands; within->name[0]; within++)
        if (rkv_word_is(name, within->name + start))
            return within;
    return NULL;
}
