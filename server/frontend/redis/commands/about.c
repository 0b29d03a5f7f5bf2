/* What the server says of itself: INFO and CONFIG GET. */
#include <ctype.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/cluster/member.h"
#include "server/frontend/redis/commands/handlers.h"
#include "server/frontend/redis/commands/replicas.h"
#include "server/frontend/redis/databases.h"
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
    add_text(info, "redis_mode", rkv_redis_mode(resp->service));
    add_text(info, "os", "Linux");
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

/* 0 if it cannot be read. */
static uint64_t resident_bytes(void)
{
    char text[128] = "";
    int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    const char *second = read(fd, text, sizeof text - 1) > 0 ? strchr(text, ' ') : NULL;
    close(fd);
    return second ? strtoull(second, NULL, 10) * (uint64_t)sysconf(_SC_PAGESIZE) : 0;
}

static void add_memory(struct info *info, const struct rkv_resp *resp)
{
    begin_section(info, "Memory");
    uint64_t resident = info->wanted ? resident_bytes() : 0;
    add_count(info, "used_memory", stat_of(info, "arena_used_bytes"));
    add_text(info, "used_memory_human", rkv_size_text(stat_of(info, "arena_used_bytes")).text);
    if (resident)
        add_count(info, "used_memory_rss", resident);
    add_count(info, "used_memory_dataset", stat_of(info, "record_bytes"));
    add_count(info, "used_memory_overhead", stat_of(info, "index_bytes"));
    add_count(info, "maxmemory", stat_of(info, "arena_bytes"));
    add_text(info, "maxmemory_human", rkv_size_text(stat_of(info, "arena_bytes")).text);
    add_text(info, "maxmemory_policy", policy_of(resp->service));
    add_count(info, "mem_clients_normal", resp->memory.bytes);
}

static void add_persistence(struct info *info, const struct rkv_service *service)
{
    const char *state = rkv_stats_find(info->stats, "disk_state");
    begin_section(info, "Persistence");
    add_count(info, "loading", 0);
    add_count(info, "aof_enabled", service->disk != NULL);
    if (state)
        add_text(info, "aof_last_write_status", strncmp(state, "ok\n", 3) ? "err" : "ok");
    add_text(info, "durability", service->durability);
}

static void add_resp_count(struct info *info, const char *name, enum rkv_counter counter)
{
    add_count(info, name,
              rkv_stats_count(info->command->client->base.service, RKV_PORT_RESP, counter));
}

static void add_stats(struct info *info, const struct rkv_resp *resp)
{
    const struct rkv_service *service = resp->service;
    begin_section(info, "Stats");
    add_resp_count(info, "total_connections_received", RKV_COUNT_OPENED);
    add_resp_count(info, "total_commands_processed", RKV_COUNT_COMMANDS);
    add_count(info, "instantaneous_ops_per_sec", resp->rate.per_second);
    add_resp_count(info, "total_net_input_bytes", RKV_COUNT_BYTES_IN);
    add_resp_count(info, "total_net_output_bytes", RKV_COUNT_BYTES_OUT);
    add_count(info, "rejected_connections", service->refusals);
    add_count(info, "expired_keys", stat_of(info, "expirations"));
    add_count(info, "evicted_keys", stat_of(info, service->disk ? "disk_evictions" : "evictions"));
    add_count(info, "keyspace_hits", stat_of(info, "keyspace_hits"));
    add_count(info, "keyspace_misses", stat_of(info, "keyspace_misses"));
    add_resp_count(info, "protocol_errors", RKV_COUNT_PROTOCOL_ERRORS);
    add_resp_count(info, "stalled_clients", RKV_COUNT_STALLS);
}

static void add_cpu(struct info *info)
{
    struct rusage usage;
    begin_section(info, "CPU");
    if (info->wanted && getrusage(RUSAGE_SELF, &usage) == 0)
        rkv_output_print(&info->lines, "used_cpu_sys:%ld.%06ld\r\nused_cpu_user:%ld.%06ld\r\n",
                         usage.ru_stime.tv_sec, usage.ru_stime.tv_usec, usage.ru_utime.tv_sec,
                         usage.ru_utime.tv_usec);
}

static void add_keyspace(struct info *info, const struct rkv_service *service)
{
    struct rkv_engine *engine = service->engine;
    begin_section(info, "Keyspace");
    for (unsigned database = 0; info->wanted && database < RKV_DATABASES; database++) {
        uint32_t id = rkv_namespaces_database_id(engine, database);
        struct rkv_namespace_tally tally;
        if (id == RKV_SWAPPING_ID || rkv_database_is_unused(engine, id))
            continue;
        /* The disk counts all of its keys together. */
        if (!rkv_database_count(engine, id, &tally) && service->disk &&
            rkv_namespaces_are_within(engine, 1U << database))
            tally.keys = rkv_max(tally.keys, rkv_disk_keys(service->disk));
        if (tally.keys)
            rkv_output_print(&info->lines,
                             "db%u:keys=%" PRIu64 ",expires=%" PRIu64 ",avg_ttl=0\r\n", database,
                             tally.keys, rkv_min(tally.expiring, tally.keys));
    }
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

    add_memory(&info, resp);
    add_persistence(&info, service);
    add_stats(&info, resp);

    begin_section(&info, "Replication");
    if (info.wanted)
        rkv_print_replication(service, &info.lines);

    add_cpu(&info);
    add_command_stats(&info, service);

    begin_section(&info, "Cluster");
    add_count(&info, "cluster_enabled", rkv_is_clustered(resp->service));
    if (service->member)
        add_text(&info, "cluster_role", roles[rkv_member_role(service->member)]);

    add_keyspace(&info, service);
    rkv_reply_lines(command->out, &info.lines);
}

/* As in a Redis at its defaults, no events are recorded. Exporters ask all the same. */
void rkv_run_latency_latest(struct rkv_command *command)
{
    rkv_reply_array(command->out, 0);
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
        {"databases", NULL, RKV_DATABASES},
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
