/* The commands about keys whatever their values, connections and the server. */
#include "server/frontend/redis/commands/handlers.h"
#include "server/frontend/redis/commands/spec_words.h"

static const struct rkv_command_spec client_specs[] = {
    {"client|getname", 2, 0, .run = rkv_run_client_getname},
    {"client|help", 2, 0, .run = rkv_run_help},
    {"client|id", 2, 0, .run = rkv_run_client_id},
    {"client|info", 2, 0, .run = rkv_run_client_info},
    {"client|kill", -3, W | ALONE, .run = rkv_run_client_kill},
    {"client|list", -2, 0, .run = rkv_run_client_list},
    {"client|setinfo", 4, 0, .run = rkv_run_client_setinfo},
    {"client|setname", 3, 0, .run = rkv_run_client_setname},
    {.name = ""},
};

static const struct rkv_command_spec cluster_specs[] = {
    {"cluster|help", 2, 0, .run = rkv_run_help},
    {"cluster|info", 2, 0, .run = rkv_run_cluster_info},
    {"cluster|keyslot", 3, 0, .run = rkv_run_cluster_keyslot},
    {"cluster|myid", 2, 0, .run = rkv_run_cluster_myid},
    {"cluster|nodes", 2, 0, .run = rkv_run_cluster_nodes},
    {"cluster|shards", 2, 0, .run = rkv_run_cluster_shards},
    {"cluster|slots", 2, 0, .run = rkv_run_cluster_slots},
    {.name = ""},
};

static const struct rkv_command_spec config_specs[] = {
    {"config|get", -3, 0, .run = rkv_run_config_get},
    {"config|help", 2, 0, .run = rkv_run_help},
    {"config|set", -4, W | ALONE, .run = rkv_run_config_set},
    {.name = ""},
};

static const struct rkv_command_spec latency_specs[] = {
    {"latency|help", 2, 0, .run = rkv_run_help},
    {"latency|latest", 2, 0, .run = rkv_run_latency_latest},
    {.name = ""},
};

static const struct rkv_command_spec sentinel_specs[] = {
    {"sentinel|get-master-addr-by-name", 3, 0, .run = rkv_run_sentinel_address},
    {"sentinel|help", 2, 0, .run = rkv_run_help},
    {"sentinel|master", 3, 0, .run = rkv_run_sentinel_master},
    {"sentinel|masters", 2, 0, .run = rkv_run_sentinel_masters},
    {"sentinel|replicas", 3, 0, .run = rkv_run_sentinel_replicas},
    {"sentinel|sentinels", 3, 0, .run = rkv_run_sentinel_sentinels},
    {"sentinel|slaves", 3, 0, .run = rkv_run_sentinel_replicas},
    {.name = ""},
};

static const struct rkv_command_spec slowlog_specs[] = {
    {"slowlog|get", -2, 0, .run = rkv_run_slowlog_get},
    {"slowlog|help", 2, 0, .run = rkv_run_help},
    {"slowlog|len", 2, 0, .run = rkv_run_slowlog_len},
    {"slowlog|reset", 2, W | ALONE, .run = rkv_run_slowlog_reset},
    {.name = ""},
};

const struct rkv_command_spec rkv_server_specs[] = {
    {"del", -2, W, rkv_run_del, rkv_quick_del, KEYS(STATE)},
    {"exists", -2, R, rkv_run_exists, KEYS(STATE)},
    {"copy", -3, W, rkv_run_copy, FROM_TO, .store_keys = rkv_store_keys_of_copy},
    {"dbsize", 1, R | ALONE, .run = rkv_run_dbsize},
    {"flushall", -1, W, rkv_run_flush, .quick = rkv_quick_flush},
    {"flushdb", -1, W, rkv_run_flush, .quick = rkv_quick_flush},
    {"keys", 2, R | ALONE, .run = rkv_run_keys},
    {"move", 3, W, rkv_run_move, KEY(VALUE), .store_keys = rkv_store_keys_of_move},
    {"randomkey", 1, R | ALONE, .run = rkv_run_randomkey},
    {"rename", 3, W, rkv_run_rename, FROM_TO},
    {"renamenx", 3, W | IF_NEW, rkv_run_rename, FROM_TO},
    {"scan", -2, R | ALONE, .run = rkv_run_scan},
    {"swapdb", 3, W | ALONE, .run = rkv_run_swapdb},
    {"touch", -2, R, rkv_run_exists, KEYS(STATE)},
    {"type", 2, R, rkv_run_type, KEY(STATE)},
    {"unlink", -2, W, rkv_run_del, rkv_quick_del, KEYS(STATE)},

    {"ping", -1, 0, .run = rkv_run_ping},
    {"asking", 1, 0, .run = rkv_run_cluster_mode},
    {"auth", -2, OPEN, .run = rkv_run_auth},
    {"client", -2, 0, .subcommands = client_specs},
    {"cluster", -2, 0, .subcommands = cluster_specs},
    {"config", -2, 0, .subcommands = config_specs},
    {"echo", 2, 0, .run = rkv_run_echo},
    {"hello", -1, OPEN, .run = rkv_run_hello},
    {"info", -1, 0, .run = rkv_run_info},
    {"latency", -2, 0, .subcommands = latency_specs},
    {"quit", -1, OPEN | UNQUEUED, .run = rkv_run_quit},
    {"readonly", 1, 0, .run = rkv_run_cluster_mode},
    {"readwrite", 1, 0, .run = rkv_run_cluster_mode},
    {"reset", 1, OPEN | UNQUEUED, .run = rkv_run_reset},
    {"role", 1, 0, .run = rkv_run_role},
    {"select", 2, 0, .run = rkv_run_select},
    {"sentinel", -2, 0, .subcommands = sentinel_specs},
    {"slowlog", -2, 0, .subcommands = slowlog_specs},
    {"time", 1, 0, .run = rkv_run_time},
    {"wait", 3, 0, .run = rkv_run_wait},
    {.name = ""},
};
