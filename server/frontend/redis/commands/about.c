/* What the server says of itself: INFO, CONFIG GET and COMMAND. */
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/cluster/member.h"
#include "server/frontend/redis/commands/commands.h"

#define STATS_BYTES (4 * RKV_KIB)

/* ---- INFO */

struct info {
    const struct rkv_command *command;
    struct rkv_output lines;
    bool wanted; /* the present section */
    char stats[STATS_BYTES];
};

static void begin_section(struct info *info, const char *name)
{
    const struct rkv_command *command = info->command;
    info->wanted = command->count == 1;
    for (size_t i = 1; i < command->count; i++)
        info->wanted |=
            rkv_word_is(command->words[i], name) || rkv_word_is(command->words[i], "default") ||
            rkv_word_is(command->words[i], "all") || rkv_word_is(command->words[i], "everything");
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

/* From the store's lines of "name value". */
static uint64_t stat_of(const struct info *info, const char *name)
{
    char start[64];
    size_t length = rkv_format(start, sizeof start, "\n%s ", name);
    const char *line = strstr(info->stats, start);
    return line ? strtoull(line + length, NULL, 10) : 0;
}

static const char *policy_of(const struct rkv_service_options *options)
{
    return !options->disk && rkv_engine_wants_use(options->engine) ? "allkeys-lru" : "noeviction";
}

static void add_server(struct info *info, const struct rkv_resp *resp)
{
    char text[41];
    uint64_t uptime_s = (rkv_server_ms() - resp->started_ms) / 1000;
    rkv_format(text, sizeof text, "%040" PRIx64, resp->run_id);
    begin_section(info, "Server");
    add_text(info, "redis_version", RKV_REDIS_VERSION);
    add_text(info, "rdmakv_version", rkv_version());
    add_text(info, "redis_mode", rkv_resp_is_clustered(resp) ? "cluster" : "standalone");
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
    bool is_replica = rkv_resp_is_replica(resp, &primary);
    unsigned copies = resp->options.member ? rkv_member_authority(resp->options.member)->copies : 0;
    begin_section(info, "Replication");
    add_text(info, "role", is_replica ? "slave" : "master");
    if (is_replica) {
        add_text(info, "master_host", primary.host);
        add_count(info, "master_port", primary.resp_port);
        struct rkv_error why;
        add_text(info, "master_link_status",
                 rkv_member_check_ready(resp->options.member, &why) == RKV_OK ? "up" : "down");
    }
    add_count(info, "connected_slaves", copies && !is_replica ? copies - 1 : 0);
}

void rkv_run_info(struct rkv_command *command)
{
    static const char *const roles[] = {[RKV_ROLE_UNKNOWN] = "unknown",
                                        [RKV_ROLE_SPARE] = "spare",
                                        [RKV_ROLE_REPLICA] = "replica",
                                        [RKV_ROLE_PRIMARY] = "primary"};
    const struct rkv_resp *resp = command->client->desk->resp;
    const struct rkv_service_options *options = &resp->options;
    struct info info = {.command = command, .stats = "\n"};
    rkv_engine_stats(options->engine, info.stats + 1, sizeof info.stats - 1);
    add_server(&info, resp);

    uint64_t closed = rkv_resp_total(resp, RKV_RESP_CLOSED);
    begin_section(&info, "Clients");
    add_count(&info, "connected_clients", rkv_resp_total(resp, RKV_RESP_CONNECTIONS) - closed);
    add_count(&info, "maxclients", options->connections_max);
    add_count(&info, "blocked_clients", 0);

    begin_section(&info, "Memory");
    add_count(&info, "used_memory", stat_of(&info, "arena_used_bytes"));
    add_text(&info, "used_memory_human", rkv_size_text(stat_of(&info, "arena_used_bytes")).text);
    add_count(&info, "maxmemory", stat_of(&info, "arena_bytes"));
    add_text(&info, "maxmemory_policy", policy_of(options));
    add_count(&info, "mem_clients_normal", resp->memory.bytes);

    begin_section(&info, "Persistence");
    add_count(&info, "loading", 0);
    add_count(&info, "aof_enabled", options->disk != NULL);
    add_text(&info, "durability", options->durability);

    begin_section(&info, "Stats");
    add_count(&info, "total_connections_received", rkv_resp_total(resp, RKV_RESP_CONNECTIONS));
    add_count(&info, "total_commands_processed", rkv_resp_total(resp, RKV_RESP_COMMANDS));
    add_count(&info, "expired_keys", stat_of(&info, "expirations"));
    add_count(&info, "evicted_keys",
              stat_of(&info, options->disk ? "disk_evictions" : "evictions"));
    struct rkv_read_totals reads = rkv_service_reads(resp->service);
    add_count(&info, "keyspace_hits", reads.hits);
    add_count(&info, "keyspace_misses", reads.misses);
    add_count(&info, "protocol_errors", rkv_resp_total(resp, RKV_RESP_PROTOCOL_ERRORS));
    add_count(&info, "stalled_clients", rkv_resp_total(resp, RKV_RESP_STALLS));

    add_replication(&info, resp);

    begin_section(&info, "Cluster");
    add_count(&info, "cluster_enabled", rkv_resp_is_clustered(resp));
    if (options->member)
        add_text(&info, "cluster_role", roles[rkv_member_role(options->member)]);

    uint64_t keys;
    if (!rkv_engine_count_keys(options->engine, &keys) && options->disk)
        keys = rkv_max(keys, rkv_disk_keys(options->disk));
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
    const struct rkv_resp *resp = command->client->desk->resp;
    const struct rkv_service_options *options = &resp->options;
    const struct {
        const char *name, *text;
        uint64_t number; /* if there is no text */
    } settings[] = {
        {"appendonly", options->disk ? "yes" : "no", 0},
        {"appendfsync", strcmp(options->durability, "sync") ? "everysec" : "always", 0},
        {"cluster-enabled", rkv_resp_is_clustered(resp) ? "yes" : "no", 0},
        {"cluster-require-full-coverage", "no", 0},
        {"client-query-buffer-limit", NULL, resp->memory.request_bytes_max},
        {"databases", NULL, 1},
        {"maxclients", NULL, options->connections_max},
        {"maxmemory", NULL, rkv_engine_arena(options->engine)->geometry.arena_bytes},
        {"maxmemory-policy", policy_of(options), 0},
        {"notify-keyspace-events", "", 0},
        {"port", NULL, resp->port},
        {"proto-max-bulk-len", NULL, RKV_VALUE_BYTES_MAX},
        {"save", "", 0},
        {"timeout", NULL, 0},
    };
    struct rkv_output pairs = {0};
    size_t count = 0;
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

/* ---- COMMAND */

static size_t count_verbs(const struct rkv_verb *verbs)
{
    size_t count = 0;
    while (verbs && verbs[count].name[0])
        count++;
    return count;
}

static void reply_verb(struct rkv_output *out, const struct rkv_verb *verb)
{
    const char *flag = verb->flags & RKV_VERB_WRITES  ? "write"
                       : verb->flags & RKV_VERB_READS ? "readonly"
                       : verb->flags & RKV_VERB_OPEN  ? "no_auth"
                                                      : NULL;
    rkv_reply_array(out, 10);
    rkv_reply_text(out, verb->name);
    rkv_reply_integer(out, verb->arity);
    rkv_reply_set(out, flag != NULL);
    if (flag)
        rkv_reply_status(out, flag);
    rkv_reply_integer(out, verb->first_key);
    rkv_reply_integer(out, verb->last_key);
    rkv_reply_integer(out, verb->key_step);
    /* No ACL categories, tips or key specifications. */
    for (int i = 0; i < 3; i++)
        rkv_reply_set(out, 0);
    size_t count = count_verbs(verb->subcommands);
    rkv_reply_array(out, count);
    for (size_t i = 0; i < count; i++)
        reply_verb(out, &verb->subcommands[i]);
}

/* COMMAND and COMMAND INFO. */
void rkv_run_command(struct rkv_command *command)
{
    size_t all = count_verbs(rkv_verbs);
    if (command->count > 2 + 2 * all) {
        rkv_reply_error(command->out, "ERR ask about at most %zu commands at a time", 2 * all);
        return;
    }
    rkv_reply_array(command->out, command->count > 2 ? command->count - 2 : all);
    for (size_t i = 0; command->count <= 2 && i < all; i++)
        reply_verb(command->out, &rkv_verbs[i]);
    for (size_t i = 2; i < command->count; i++) {
        const struct rkv_verb *verb = rkv_verb_find(command->words[i]);
        if (verb)
            reply_verb(command->out, verb);
        else
            rkv_reply_null(command->out);
    }
}

void rkv_run_command_count(struct rkv_command *command)
{
    rkv_reply_integer(command->out, (int64_t)count_verbs(rkv_verbs));
}

void rkv_run_command_list(struct rkv_command *command)
{
    rkv_reply_array(command->out, count_verbs(rkv_verbs));
    for (const struct rkv_verb *verb = rkv_verbs; verb->name[0]; verb++)
        rkv_reply_text(command->out, verb->name);
}

void rkv_run_command_docs(struct rkv_command *command)
{
    rkv_reply_map(command->out, 0);
}

void rkv_run_command_getkeys(struct rkv_command *command)
{
    const struct rkv_bytes *words = command->words + 2;
    const struct rkv_verb *verb = rkv_verb_find(words[0]);
    size_t count = command->count - 2, keys = 0;
    if (!verb || !verb->first_key || !rkv_verb_takes(verb, count)) {
        rkv_reply_error(command->out, "ERR %s",
                        !verb              ? "Invalid command specified"
                        : !verb->first_key ? "The command has no key arguments"
                                           : "Invalid number of arguments specified for command");
        return;
    }
    RKV_KEYS_EACH (i, verb, count)
        keys++;
    rkv_reply_array(command->out, keys);
    RKV_KEYS_EACH (i, verb, count)
        rkv_reply_bulk(command->out, words[i]);
}

/* Of any command that has subcommands: it lists them. */
void rkv_run_help(struct rkv_command *command)
{
    const struct rkv_verb *verbs = rkv_verb_find(command->words[0])->subcommands;
    rkv_reply_array(command->out, count_verbs(verbs));
    for (; verbs->name[0]; verbs++)
        rkv_reply_status(command->out, strchr(verbs->name, '|') + 1);
}
