/* Every command that the port knows, and COMMAND, which shows them. */
#include "server/frontend/redis/commands/commands.h"

#define R RKV_COMMAND_READS
#define W RKV_COMMAND_WRITES
#define OPEN RKV_COMMAND_OPEN
#define UNQUEUED RKV_COMMAND_UNQUEUED
#define ALONE RKV_COMMAND_ALONE
#define ENDS_MULTI RKV_COMMAND_ENDS_MULTI
#define UPLOADS RKV_COMMAND_UPLOADS
#define MS RKV_COMMAND_MS
#define ABSOLUTE RKV_COMMAND_ABSOLUTE
#define TTL_FIRST RKV_COMMAND_TTL_FIRST
#define IF_NEW RKV_COMMAND_IF_NEW
#define SUBTRACTS RKV_COMMAND_SUBTRACTS

/* Where the keys are, which of them it may create, and what it needs of them. */
#define KEYS_AT(last, step, first_made, what)                                                      \
    .first_key = 1, .last_key = (last), .key_step = (step), .first_made_key = (first_made),        \
    .need = RKV_NEED_##what
#define KEY(what) KEYS_AT(1, 1, 0, what)
#define NEW_KEY(what) KEYS_AT(1, 1, 1, what)
#define KEYS(what) KEYS_AT(-1, 1, 0, what)
#define PAIRS(what) KEYS_AT(-1, 2, 1, what)
#define FROM_TO KEYS_AT(2, 1, 2, VALUE), .need_of = rkv_need_of_copy

static rkv_run_fn run_command, run_command_count, run_command_list, run_command_docs,
    run_command_getkeys, run_help;

static const struct rkv_command_spec client_specs[] = {
    {"client|getname", 2, 0, .run = rkv_run_client_getname},
    {"client|help", 2, 0, .run = run_help},
    {"client|id", 2, 0, .run = rkv_run_client_id},
    {"client|info", 2, 0, .run = rkv_run_client_info},
    {"client|kill", -3, W | ALONE, .run = rkv_run_client_kill},
    {"client|list", -2, 0, .run = rkv_run_client_list},
    {"client|setinfo", 4, 0, .run = rkv_run_client_setinfo},
    {"client|setname", 3, 0, .run = rkv_run_client_setname},
    {.name = ""},
};

static const struct rkv_command_spec cluster_specs[] = {
    {"cluster|help", 2, 0, .run = run_help},
    {"cluster|info", 2, 0, .run = rkv_run_cluster_info},
    {"cluster|keyslot", 3, 0, .run = rkv_run_cluster_keyslot},
    {"cluster|myid", 2, 0, .run = rkv_run_cluster_myid},
    {"cluster|nodes", 2, 0, .run = rkv_run_cluster_nodes},
    {"cluster|shards", 2, 0, .run = rkv_run_cluster_shards},
    {"cluster|slots", 2, 0, .run = rkv_run_cluster_slots},
    {.name = ""},
};

static const struct rkv_command_spec command_specs[] = {
    {"command|count", 2, 0, .run = run_command_count},
    {"command|docs", -2, 0, .run = run_command_docs},
    {"command|getkeys", -3, 0, .run = run_command_getkeys},
    {"command|help", 2, 0, .run = run_help},
    {"command|info", -2, 0, .run = run_command},
    {"command|list", 2, 0, .run = run_command_list},
    {.name = ""},
};

static const struct rkv_command_spec config_specs[] = {
    {"config|get", -3, 0, .run = rkv_run_config_get},
    {"config|help", 2, 0, .run = run_help},
    {"config|set", -4, W | ALONE, .run = rkv_run_config_set},
    {.name = ""},
};

static const struct rkv_command_spec slowlog_specs[] = {
    {"slowlog|get", -2, 0, .run = rkv_run_slowlog_get},
    {"slowlog|help", 2, 0, .run = run_help},
    {"slowlog|len", 2, 0, .run = rkv_run_slowlog_len},
    {"slowlog|reset", 2, W | ALONE, .run = rkv_run_slowlog_reset},
    {.name = ""},
};

/* Searched in order, so the commonest come first. */
const struct rkv_command_spec rkv_command_specs[] = {
    {"get", 2, R, rkv_run_get, rkv_quick_get, KEY(VALUE)},
    {"set", -3, W | UPLOADS, rkv_run_set, rkv_quick_set, NEW_KEY(STATE),
     .need_of = rkv_need_of_set},
    {"del", -2, W, rkv_run_del, rkv_quick_del, KEYS(STATE)},
    {"incr", 2, W, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"setex", 4, W | UPLOADS | TTL_FIRST, rkv_run_set, rkv_quick_set, NEW_KEY(NOTHING)},
    {"exists", -2, R, rkv_run_exists, KEYS(STATE)},
    {"ping", -1, 0, .run = rkv_run_ping},
    {"mget", -2, R, rkv_run_mget, KEYS(VALUE)},
    {"mset", -3, W, rkv_run_mset, PAIRS(NOTHING)},
    {"multi", 1, UNQUEUED, .run = rkv_run_multi},
    {"exec", 1, UNQUEUED | ENDS_MULTI, .run = rkv_run_exec},

    {"append", 3, W, rkv_run_append, NEW_KEY(VALUE)},
    {"decr", 2, W | SUBTRACTS, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"decrby", 3, W | SUBTRACTS, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"getdel", 2, W, rkv_run_getdel, KEY(VALUE)},
    {"getex", -2, W, rkv_run_getex, KEY(VALUE)},
    {"getrange", 4, R, rkv_run_getrange, rkv_quick_getrange, KEY(VALUE)},
    {"getset", 3, W, rkv_run_getset, NEW_KEY(VALUE)},
    {"incrby", 3, W, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"incrbyfloat", 3, W, rkv_run_incrbyfloat, NEW_KEY(VALUE)},
    {"msetnx", -3, W | IF_NEW, rkv_run_mset, PAIRS(STATE)},
    {"psetex", 4, W | UPLOADS | TTL_FIRST | MS, rkv_run_set, rkv_quick_set, NEW_KEY(NOTHING)},
    {"setnx", 3, W | UPLOADS | IF_NEW, rkv_run_set, rkv_quick_set, NEW_KEY(STATE)},
    {"setrange", 4, W, rkv_run_setrange, NEW_KEY(VALUE)},
    {"strlen", 2, R, rkv_run_strlen, KEY(STATE)},
    {"substr", 4, R, rkv_run_getrange, rkv_quick_getrange, KEY(VALUE)},

    {"expire", -3, W, rkv_run_expire, KEY(EXPIRY)},
    {"expireat", -3, W | ABSOLUTE, rkv_run_expire, KEY(EXPIRY)},
    {"expiretime", 2, R | ABSOLUTE, rkv_run_ttl, KEY(STATE)},
    {"persist", 2, W, rkv_run_persist, KEY(EXPIRY)},
    {"pexpire", -3, W | MS, rkv_run_expire, KEY(EXPIRY)},
    {"pexpireat", -3, W | MS | ABSOLUTE, rkv_run_expire, KEY(EXPIRY)},
    {"pexpiretime", 2, R | MS | ABSOLUTE, rkv_run_ttl, KEY(STATE)},
    {"pttl", 2, R | MS, rkv_run_ttl, KEY(STATE)},
    {"ttl", 2, R, rkv_run_ttl, KEY(STATE)},

    {"copy", -3, W, rkv_run_copy, FROM_TO},
    {"dbsize", 1, R | ALONE, .run = rkv_run_dbsize},
    {"flushall", -1, W, rkv_run_flush, .quick = rkv_quick_flush},
    {"flushdb", -1, W, rkv_run_flush, .quick = rkv_quick_flush},
    {"keys", 2, R | ALONE, .run = rkv_run_keys},
    {"randomkey", 1, R | ALONE, .run = rkv_run_randomkey},
    {"rename", 3, W, rkv_run_rename, FROM_TO},
    {"renamenx", 3, W | IF_NEW, rkv_run_rename, FROM_TO},
    {"scan", -2, R | ALONE, .run = rkv_run_scan},
    {"touch", -2, R, rkv_run_exists, KEYS(STATE)},
    {"type", 2, R, rkv_run_type, KEY(STATE)},
    {"unlink", -2, W, rkv_run_del, rkv_quick_del, KEYS(STATE)},

    {"discard", 1, UNQUEUED, .run = rkv_run_discard},
    {"unwatch", 1, 0, .run = rkv_run_unwatch},
    {"watch", -2, UNQUEUED, rkv_run_watch, rkv_quick_watch, KEYS(STATE)},

    {"asking", 1, 0, .run = rkv_run_cluster_mode},
    {"auth", -2, OPEN, .run = rkv_run_auth},
    {"client", -2, 0, .subcommands = client_specs},
    {"cluster", -2, 0, .subcommands = cluster_specs},
    {"command", -1, 0, run_command, .subcommands = command_specs},
    {"config", -2, 0, .subcommands = config_specs},
    {"echo", 2, 0, .run = rkv_run_echo},
    {"hello", -1, OPEN, .run = rkv_run_hello},
    {"info", -1, 0, .run = rkv_run_info},
    {"quit", -1, OPEN | UNQUEUED, .run = rkv_run_quit},
    {"readonly", 1, 0, .run = rkv_run_cluster_mode},
    {"readwrite", 1, 0, .run = rkv_run_cluster_mode},
    {"reset", 1, OPEN | UNQUEUED, .run = rkv_run_reset},
    {"select", 2, 0, .run = rkv_run_select},
    {"slowlog", -2, 0, .subcommands = slowlog_specs},
    {"time", 1, 0, .run = rkv_run_time},
    {.name = ""},
};

_Static_assert(RKV_COUNT(rkv_command_specs) <= RKV_METER_COMMANDS_MAX,
               "each has a row of the meter");

const struct rkv_command_spec *rkv_spec_find(struct rkv_bytes name)
{
    char lower[sizeof rkv_command_specs->name] = "";
    const char *letters = name.data;
    if (name.size >= sizeof lower)
        return NULL;
    /* This makes letters of nothing else, and no NUL. */
    for (size_t i = 0; i < name.size; i++)
        lower[i] = (char)(letters[i] | 0x20);
    for (const struct rkv_command_spec *spec = rkv_command_specs; spec->name[0]; spec++)
        if (memcmp(spec->name, lower, sizeof lower) == 0)
            return spec;
    return NULL;
}

const struct rkv_command_spec *rkv_spec_find_within(const struct rkv_command_spec *spec,
                                                    struct rkv_bytes name)
{
    size_t start = strlen(spec->name) + 1;
    for (const struct rkv_command_spec *within = spec->subcommands; within->name[0]; within++)
        if (rkv_word_is(name, within->name + start))
            return within;
    return NULL;
}

/* ---- COMMAND */

static size_t count_specs(const struct rkv_command_spec *specs)
{
    size_t count = 0;
    while (specs && specs[count].name[0])
        count++;
    return count;
}

static void reply_spec(struct rkv_output *out, const struct rkv_command_spec *spec)
{
    const char *flag = spec->flags & RKV_COMMAND_WRITES  ? "write"
                       : spec->flags & RKV_COMMAND_READS ? "readonly"
                       : spec->flags & RKV_COMMAND_OPEN  ? "no_auth"
                                                         : NULL;
    rkv_reply_array(out, 10);
    rkv_reply_text(out, spec->name);
    rkv_reply_integer(out, spec->arity);
    rkv_reply_set(out, flag != NULL);
    if (flag)
        rkv_reply_status(out, flag);
    rkv_reply_integer(out, spec->first_key);
    rkv_reply_integer(out, spec->last_key);
    rkv_reply_integer(out, spec->key_step);
    /* No ACL categories, tips or key specifications. */
    for (int i = 0; i < 3; i++)
        rkv_reply_set(out, 0);
    size_t count = count_specs(spec->subcommands);
    rkv_reply_array(out, count);
    for (size_t i = 0; i < count; i++)
        reply_spec(out, &spec->subcommands[i]);
}

/* COMMAND and COMMAND INFO. */
static void run_command(struct rkv_command *command)
{
    size_t all = count_specs(rkv_command_specs);
    if (command->count > 2 + 2 * all) {
        rkv_reply_error(command->out, "ERR ask about at most %zu commands at a time", 2 * all);
        return;
    }
    rkv_reply_array(command->out, command->count > 2 ? command->count - 2 : all);
    for (size_t i = 0; command->count <= 2 && i < all; i++)
        reply_spec(command->out, &rkv_command_specs[i]);
    for (size_t i = 2; i < command->count; i++) {
        const struct rkv_command_spec *spec = rkv_spec_find(command->words[i]);
        if (spec)
            reply_spec(command->out, spec);
        else
            rkv_reply_null(command->out);
    }
}

static void run_command_count(struct rkv_command *command)
{
    rkv_reply_integer(command->out, (int64_t)count_specs(rkv_command_specs));
}

static void run_command_list(struct rkv_command *command)
{
    rkv_reply_array(command->out, count_specs(rkv_command_specs));
    for (const struct rkv_command_spec *spec = rkv_command_specs; spec->name[0]; spec++)
        rkv_reply_text(command->out, spec->name);
}

static void run_command_docs(struct rkv_command *command)
{
    rkv_reply_map(command->out, 0);
}

static void run_command_getkeys(struct rkv_command *command)
{
    const struct rkv_bytes *words = command->words + 2;
    const struct rkv_command_spec *spec = rkv_spec_find(words[0]);
    size_t count = command->count - 2, keys = 0;
    if (!spec || !spec->first_key || !rkv_spec_takes(spec, count)) {
        rkv_reply_error(command->out, "ERR %s",
                        !spec              ? "Invalid command specified"
                        : !spec->first_key ? "The command has no key arguments"
                                           : "Invalid number of arguments specified for command");
        return;
    }
    RKV_KEYS_EACH (i, spec, count)
        keys++;
    rkv_reply_array(command->out, keys);
    RKV_KEYS_EACH (i, spec, count)
        rkv_reply_bulk(command->out, words[i]);
}

/* Of any command that has subcommands: it lists them. */
static void run_help(struct rkv_command *command)
{
    const struct rkv_command_spec *specs = rkv_spec_find(command->words[0])->subcommands;
    rkv_reply_array(command->out, count_specs(specs));
    for (; specs->name[0]; specs++)
        rkv_reply_status(command->out, strchr(specs->name, '|') + 1);
}
