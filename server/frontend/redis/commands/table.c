/* The groups of commands that the port knows, and the group of strings, TTLs and transactions. */
#include "server/frontend/redis/commands/spec_words.h"

static const struct rkv_command_spec string_specs[] = {
    {"get", 2, R, rkv_run_get, rkv_quick_get, KEY(VALUE)},
    {"set", -3, W | UPLOADS, rkv_run_set, rkv_quick_set, NEW_KEY(STATE),
     .need_of = rkv_need_of_set},
    {"incr", 2, W, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"setex", 4, W | UPLOADS | TTL_FIRST, rkv_run_set, rkv_quick_set, NEW_KEY(NOTHING)},
    {"mget", -2, R, rkv_run_mget, KEYS(VALUE)},
    {"mset", -3, W, rkv_run_mset, PAIRS(NOTHING)},
    {"append", 3, W, rkv_run_append, NEW_KEY(VALUE)},
    {"decr", 2, W | SUBTRACTS, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"decrby", 3, W | SUBTRACTS, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"getdel", 2, W, rkv_run_getdel, KEY(VALUE)},
    {"getex", -2, W, rkv_run_getex, KEY(VALUE)},
    {"getrange", 4, R, rkv_run_getrange, rkv_quick_getrange, KEY(VALUE)},
    {"getset", 3, W, rkv_run_getset, NEW_KEY(VALUE)},
    {"incrby", 3, W, rkv_run_incr, rkv_quick_incr, NEW_KEY(VALUE)},
    {"incrbyfloat", 3, W, rkv_run_incrbyfloat, NEW_KEY(VALUE)},
    {"lcs", -3, R, rkv_run_lcs, KEYS_AT(2, 1, 0, VALUE)},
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

    {"multi", 1, UNQUEUED, .run = rkv_run_multi},
    {"exec", 1, UNQUEUED | ENDS_MULTI, .run = rkv_run_exec},
    {"discard", 1, UNQUEUED, .run = rkv_run_discard},
    {"unwatch", 1, 0, .run = rkv_run_unwatch},
    {"watch", -2, UNQUEUED, rkv_run_watch, rkv_quick_watch, KEYS(STATE)},
    {.name = ""},
};

static void add_groups(void)
{
    rkv_specs_add(string_specs);
    rkv_specs_add(rkv_hash_specs);
    rkv_specs_add(rkv_bit_specs);
    rkv_specs_add(rkv_object_specs);
    rkv_specs_add(rkv_dump_specs);
    rkv_specs_add(rkv_script_specs);
    rkv_specs_add(rkv_server_specs);
    rkv_specs_add(rkv_describe_specs);
}

void rkv_commands_install(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    RKV_ASSERT(pthread_once(&once, add_groups) == 0);
}
