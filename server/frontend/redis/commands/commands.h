/* The commands: their table, and their handlers. */
#ifndef RKV_SERVER_RESP_COMMANDS_H
#define RKV_SERVER_RESP_COMMANDS_H

#include "server/frontend/redis/redirect.h"
#include "server/frontend/redis/specs.h"
#include "server/frontend/redis/transact.h"

/* The release of Redis whose replies these are. */
#define RKV_REDIS_VERSION "7.0.15"

/* table.c: makes all the commands known. Later calls do nothing. */
void rkv_commands_install(void);

/* Each is in the file of its handlers, or in server_specs.c. */
extern const struct rkv_command_spec rkv_hash_specs[], rkv_bit_specs[], rkv_object_specs[],
    rkv_dump_specs[], rkv_script_specs[], rkv_server_specs[], rkv_describe_specs[];

/* describe.c: of any command that has subcommands, it lists them. */
rkv_run_fn rkv_run_help;

/* set.c */
rkv_run_fn rkv_run_set, rkv_run_getex;
rkv_quick_fn rkv_quick_set;
rkv_need_fn rkv_need_of_set;

/* strings.c */
rkv_run_fn rkv_run_getset, rkv_run_getdel, rkv_run_mget, rkv_run_mset, rkv_run_append,
    rkv_run_strlen, rkv_run_setrange, rkv_run_incr, rkv_run_incrbyfloat;
rkv_quick_fn rkv_quick_incr;

/* lcs.c */
rkv_run_fn rkv_run_lcs;

/* get.c */
rkv_run_fn rkv_run_get, rkv_run_getrange;
rkv_quick_fn rkv_quick_get, rkv_quick_getrange;

/* keys.c */
rkv_run_fn rkv_run_del, rkv_run_exists, rkv_run_type, rkv_run_rename, rkv_run_copy, rkv_run_flush;
rkv_quick_fn rkv_quick_del, rkv_quick_flush;
rkv_need_fn rkv_need_of_copy;

/* expiry.c */
rkv_run_fn rkv_run_expire, rkv_run_ttl, rkv_run_persist;

/* listing.c */
rkv_run_fn rkv_run_keys, rkv_run_scan, rkv_run_dbsize, rkv_run_randomkey;
struct rkv_cursors *rkv_cursors_open(uint64_t seed);
void rkv_cursors_close(struct rkv_cursors *cursors);

/* multi.c */
rkv_run_fn rkv_run_multi, rkv_run_exec, rkv_run_discard, rkv_run_watch, rkv_run_unwatch;
rkv_quick_fn rkv_quick_watch;

/* session.c */
rkv_run_fn rkv_run_hello, rkv_run_auth, rkv_run_ping, rkv_run_echo, rkv_run_quit, rkv_run_reset,
    rkv_run_select, rkv_run_time;

/* clients.c */
rkv_run_fn rkv_run_client_id, rkv_run_client_getname, rkv_run_client_setname,
    rkv_run_client_setinfo, rkv_run_client_info, rkv_run_client_list, rkv_run_client_kill;
bool rkv_command_set_label(struct rkv_command *command, enum rkv_label label,
                           struct rkv_bytes text);

/* about.c */
rkv_run_fn rkv_run_info, rkv_run_config_get;

/* tuning.c */
rkv_run_fn rkv_run_config_set, rkv_run_slowlog_get, rkv_run_slowlog_len, rkv_run_slowlog_reset;
/* Adds the name and value of each live setting that is wanted, and returns how many. */
size_t rkv_reply_live_settings(const struct rkv_command *command,
                               bool (*wanted)(const struct rkv_command *command, const char *name),
                               struct rkv_output *pairs);

/* cluster.c */
rkv_run_fn rkv_run_cluster_slots, rkv_run_cluster_shards, rkv_run_cluster_nodes,
    rkv_run_cluster_info, rkv_run_cluster_myid, rkv_run_cluster_keyslot, rkv_run_cluster_mode;

#endif
