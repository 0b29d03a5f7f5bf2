/* What the server says of itself: INFO and CONFIG GET. */
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/cluster/member.h"
#include "server/frontend/redis/commands/commands.h"
#include "server/frontend/stats.h"

/* ---- INFO */

struct info {
    const struct rkv_command *command;
    struct rkv_output lines;
    bool wanted; /* the present section */
    char stats[RKV_STATS_BYTES_MAX];
};

static void begin_section(struct info *info, const char *name)
{
    const struct rkv_command *command = info->command;
    bool usual = strcmp(name, "Commandstats") != 0;
    info->wanted = usual && command->count == 1;
    for (size_t i = 1; i < command->count; i++)
        info->wanted |= rkv_word_is(command->words[i], name) ||
                        (usual && rkv_word_is(command->words[i], "default")) ||
                        rkv_word_is(command->words[i], "all") ||
                        rkv_word_is(command->words[i], "everything");
    if (info->wanted)
        rkv_output_print(&info->lines, "%s# %s\r\n", info->lines.bytes ? "\r\n" : "", name);
}

static void add_text(struct info *info, const char *name, const char *text)
{
    if (info->wanted)
        rkv_output_field(&info->lines, name, text);
}

static void add_count(struct info *info, const char *name, uint64_t count)
{
    if (info->wanted)
        rkv_output_print(&info->lines, "%s:%" PRIu64 "\r\n", name, count);
}

static uint64_t stat_of(const struct info *info, const char *name)
{
    const char *value = rkv_stats_find(info->stats, name);
    return value ? strtoull(value, NULL, 10) : 0;
}

static const char *policy_of(const struct rkv_service *service)
{
    return !service->disk && rkv_engine_wants_use(service->engine) ? "allkeys-lru" : "noeviction";
}

static void add_server(struct info *info, const struct rkv_resp *resp)
{
    char text[41];
    uint64_t uptime_s = stat_of(info, "uptime_ms") / 1000;
    rkv_format(text, sizeof text, "%040" PRIx64, resp->service->boot_id);
    begin_section(info, "Server");
    add_text(info, "redis_version", RKV_REDIS_VERSION);
    add_text(info, "rdmakv_version", rkv_version());
    add_text(info, "redis_mode", rkv_is_clustered(resp->service) ? "cluster" : "standalone");
    add_count(info, "arch_bits", 8 * sizeof(void *));
    add_count(info, "process_id", (uint64_t)getpid());
    add_text(info, "run_id", text);
    add_count(info, "tcp_port", resp->port);
    add_count(info, "uptime_in_seconds", uptime_s);
    add_count(info, "uptime_in_days", uptime_s / 86400);
    struct rkv_error why;
    bool ready = rkv_service_check_ready(resp->service, &why) == RKV_OK;
    add_count(info, "ready", ready);
    if (!ready)
        add_text(info, "not_ready_reason", why.text);
}

static void add_replication(struct info *info, const struct rkv_resp *resp)
{
    struct rkv_shard primary;
    bool is_replica = rkv_route_is_replica(resp->service, &primary);
    unsigned copies =
        resp->service->member ? rkv_member_authority(resp->service->member)->copies : 0;
    begin_section(info, "Replication");
    add_text(info, "role", is_replica ? "slave" : "master");
    if (is_replica) {
        add_text(info, "master_host", primary.host);
        add_count(info, "master_port", primary.resp_port);
        struct rkv_error why;
        add_text(info, "master_link_status",
                 rkv_member_check_ready(resp->service->member, &why) == RKV_OK ? "up" : "down");
    }
    add_count(info, "connected_slaves", copies && !is_replica ? copies - 1 : 0);
}

static void add_command_stats(struct info *info, const struct rkv_service *service)
{
    begin_section(info, "Commandstats");
    for (unsigned command = 0; info->wanted && command < RKV_METER_COMMANDS_MAX; command++) {
        struct rkv_meter_row row = {.requests = 0};
        rkv_stats_add_requests(service, RKV_PORT_RESP, command, &row);
        if (row.requests)
            rkv_output_print(&info->lines,
                             "cmdstat_%s:calls=%" PRIu64 ",usec=%" PRIu64
                             ",usec_per_call=%.2f,rejected_calls=%" PRIu64 ",failed_calls=%" PRIu64
                             "\r\n",
                             row.name, row.requests - rkv_min(row.rejected, row.requests),
                             (uint64_t)(row.durations.sum_ns / RKV_NS_PER_US),
                             rkv_durations_mean_us(&row.durations), row.rejected, row.failed);
    }
}

void rkv_run_info(struct rkv_command *command)
{
    static const char *const roles[] = {[RKV_ROLE_UNKNOWN] = "unknown",
                                        [RKV_ROLE_SPARE] = "spare",
                                        [RKV_ROLE_REPLICA] = "replica",
                                        [RKV_ROLE_PRIMARY] = "primary"};
    const struct rkv_resp *resp = command->client->resp;
    struct rkv_service *service = resp->service;
    struct info info = {.command = command};
    rkv_stats_write(service, info.stats);
    add_server(&info, resp);

    uint64_t closed = rkv_stats_count(service, RKV_PORT_RESP, RKV_COUNT_CLOSED);
    begin_section(&info, "Clients");
    add_count(&info, "connected_clients",
              rkv_stats_count(service, RKV_PORT_RESP, RKV_COUNT_OPENED) - closed);
    add_count(&info, "maxclients", service->connections_max);
    add_count(&info, "blocked_clients", 0);

    begin_section(&info, "Memory");
    add_count(&info, "used_memory", stat_of(&info, "arena_used_bytes"));
    add_text(&info, "used_memory_human", rkv_size_text(stat_of(&info, "arena_used_bytes")).text);
    add_count(&info, "maxmemory", stat_of(&info, "arena_bytes"));
    add_text(&info, "maxmemory_policy", policy_of(service));
    add_count(&info, "mem_clients_normal", resp->memory.bytes);

    begin_section(&info, "Persistence");
    add_count(&info, "loading", 0);
    add_count(&info, "aof_enabled", service->disk != NULL);
    add_text(&info, "durability", service->durability);

    begin_section(&info, "Stats");
    add_count(&info, "total_connections_received",
              rkv_stats_count(service, RKV_PORT_RESP, RKV_COUNT_OPENED));
    add_count(&info, "total_commands_processed",
              rkv_stats_count(service, RKV_PORT_RESP, RKV_COUNT_COMMANDS));
    add_count(&info, "expired_keys", stat_of(&info, "expirations"));
    add_count(&info, "evicted_keys",
              stat_of(&info, service->disk ? "disk_evictions" : "evictions"));
    add_count(&info, "keyspace_hits", stat_of(&info, "keyspace_hits"));
    add_count(&info, "keyspace_misses", stat_of(&info, "keyspace_misses"));
    add_count(&info, "protocol_errors",
              rkv_stats_count(service, RKV_PORT_RESP, RKV_COUNT_PROTOCOL_ERRORS));
    add_count(&info, "stalled_clients", rkv_stats_count(service, RKV_PORT_RESP, RKV_COUNT_STALLS));

    add_replication(&info, resp);
    add_command_stats(&info, service);

    begin_section(&info, "Cluster");
    add_count(&info, "cluster_enabled", rkv_is_clustered(resp->service));
    if (service->member)
        add_text(&info, "cluster_role", roles[rkv_member_role(service->member)]);

    uint64_t keys;
    if (!rkv_engine_count_keys(service->engine, &keys) && service->disk)
        keys = rkv_max(keys, rkv_disk_keys(service->disk));
    begin_section(&info, "Keyspace");
    if (info.wanted && keys)
        rkv_output_print(&info.lines, "db0:keys=%" PRIu64 ",expires=0,avg_ttl=0\r\n", keys);
    rkv_reply_lines(command->out, &info.lines);
}

/* ---- CONFIG GET */

static bool is_asked_for(const struct rkv_command *command, const char *name)
{
    char pattern[RKV_PATTERN_BYTES_MAX];
    for (size_t i = 2; i < command->count; i++) {
        struct rkv_bytes word = command->words[i];
        if (word.size > sizeof pattern)
            continue;
        for (size_t at = 0; at < word.size; at++)
            pattern[at] = (char)tolower(((const uint8_t *)word.data)[at]);
        if (rkv_glob_matches((struct rkv_bytes){pattern, word.size}, rkv_word(name)))
            return true;
    }
    return false;
}

void rkv_run_config_get(struct rkv_command *command)
{
    const struct rkv_resp *resp = command->client->resp;
    struct rkv_service *service = resp->service;
    const struct {
        const char *name, *text;
        uint64_t number; /* if there is no text */
    } settings[] = {
        {"appendonly", service->disk ? "yes" : "no", 0},
        {"appendfsync", strcmp(service->durability, "sync") ? "everysec" : "always", 0},
        {"cluster-enabled", rkv_is_clustered(resp->service) ? "yes" : "no", 0},
        {"cluster-require-full-coverage", "no", 0},
        {"client-query-buffer-limit", NULL, resp->memory.request_bytes_max},
        {"databases", NULL, 1},
        {"maxmemory", NULL, rkv_engine_arena(service->engine)->geometry.arena_bytes},
        {"maxmemory-policy", policy_of(service), 0},
        {"notify-keyspace-events", "", 0},
        {"port", NULL, resp->port},
        {"proto-max-bulk-len", NULL, RKV_VALUE_BYTES_MAX},
        {"save", "", 0},
        {"timeout", NULL, 0},
    };
    struct rkv_output pairs = {0};
    size_t count = rkv_reply_live_settings(command, is_asked_for, &pairs);
    for (size_t i = 0; i < RKV_COUNT(settings); i++) {
        char digits[RKV_INTEGER_BYTES + 1];
        if (!is_asked_for(command, settings[i].name))
            continue;
        rkv_format(digits, sizeof digits, "%" PRIu64, settings[i].number);
        rkv_reply_text(&pairs, settings[i].name);
        rkv_reply_text(&pairs, settings[i].text ? settings[i].text : digits);
        count++;
    }
    rkv_reply_map(command->out, count);
    rkv_output_take(command->out, &pairs);
}
