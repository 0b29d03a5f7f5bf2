/* Requests about the server as a whole: the greeting, stats and backups. */
#include <inttypes.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/cluster/member.h"
#include "server/frontend/native/internal.h"
#include "server/net/rdma/listener.h"
#include "server/runtime/report.h"

enum rkv_status rkv_handle_hello(struct rkv_call *call, const struct rkv_frame *frame,
                                 struct rkv_error *error)
{
    struct rkv_connection *connection = call->connection;
    const struct rkv_service *service = connection->desk->service;
    struct rkv_engine *engine = service->options.engine;
    const struct rkv_arena *arena = rkv_engine_arena(engine);
    struct rkv_hello hello; /* admission.c has checked its magic and versions */
    if (frame->data.size < sizeof hello)
        return rkv_fail(error, RKV_PROTOCOL, "the greeting is cut short");
    memcpy(&hello, frame->data.data, sizeof hello);

    struct rkv_bytes path = {service->options.socket_path, strlen(service->options.socket_path)};
    struct rkv_bytes tokens = {connection->peer->tokens, 0};
    if (connection->peer->via == RKV_VIA_RDMA)
        tokens.size = arena->geometry.slice_count * sizeof(struct rkv_token);
    const struct rkv_rdma_listener *rdma = service->rdma;
    struct rkv_welcome welcome = {
        .magic = RKV_PROTOCOL_MAGIC,
        .version = RKV_PROTOCOL_VERSION,
        .welcome_bytes = sizeof welcome,
        .boot_id = service->boot_id,
        .clock_ms = rkv_server_ms(),
        .value_bytes_max = rkv_engine_value_bytes_max(engine),
        .geometry = arena->geometry,
        .socket_path_bytes = (uint16_t)path.size,
        .depth = (uint8_t)rkv_engine_depth(engine),
        .wants_use = rkv_engine_wants_use(engine),
        .serves_rdma = rdma && rkv_rdma_listener_serves(rdma),
        .leased = service->options.member != NULL,
    };
    char map_text[RKV_MAP_TEXT_BYTES];
    struct rkv_bytes map = {map_text,
                            rkv_service_map(service, map_text, &welcome.epoch, &welcome.shard)};
    welcome.map_bytes = (uint16_t)map.size;
    size_t bytes = sizeof welcome + path.size + map.size + tokens.size;
    if (!rkv_call_allocate(call, bytes))
        return RKV_OK;
    uint8_t *out = call->memory;
    if (connection->peer->share)
        connection->awaits_rings = connection->peer->share(
            connection->peer, arena->fds, arena->fd_count, hello.features & RKV_FEATURE_RINGS);
    welcome.features |= connection->awaits_rings ? RKV_FEATURE_RINGS : 0;
    memcpy(out, &welcome, sizeof welcome);
    rkv_copy(out + sizeof welcome, path);
    rkv_copy(out + sizeof welcome + path.size, map);
    rkv_copy(out + sizeof welcome + path.size + map.size, tokens);
    connection->greeted = true;
    rkv_call_reply(call, (struct rkv_bytes){out, bytes});
    return RKV_OK;
}

struct lines {
    char *text;
    size_t used;
};

static void add_count(struct lines *lines, const char *prefix, const char *name, uint64_t count)
{
    lines->used += rkv_format(lines->text + lines->used, RKV_STATS_BYTES_MAX - lines->used,
                              "%s%s %" PRIu64 "\n", prefix, name, count);
}

static void add_service_counts(struct lines *lines, const struct rkv_service *service)
{
    static const char *const names[RKV_COUNTERS] = {
        [RKV_COUNT_CONNECTIONS] = "connections_total",
        [RKV_COUNT_PROTOCOL_ERRORS] = "protocol_errors",
        [RKV_COUNT_STALLS] = "stalled_transfers",
    };
    add_count(lines, "", "connections", service->connections);
    add_count(lines, "", "connections_refused", service->refusals);
    for (unsigned counter = 0; counter < RKV_COUNTERS; counter++) {
        uint64_t count = 0;
        for (unsigned i = 0; i < service->options.worker_count; i++)
            count += service->desks[i].counters[counter];
        add_count(lines, "", names[counter], count);
    }
    add_count(lines, "", "log_lines_dropped", rkv_reports_dropped());
}

static void add_read_counts(struct lines *lines, struct rkv_read_totals reads)
{
    add_count(lines, "keyspace_", "hits", reads.hits);
    add_count(lines, "keyspace_", "misses", reads.misses);
    add_count(lines, "client_", "reads", reads.one_sided_hits + reads.one_sided_misses);
    add_count(lines, "client_", "hits", reads.one_sided_hits);
    add_count(lines, "client_", "retries", reads.one_sided_retries);
}

static void add_request_counts(struct lines *lines, const struct rkv_service *service)
{
    struct rkv_meter_row all = {.requests = 0};
    for (unsigned command = 0; command < RKV_METER_COMMANDS_MAX; command++)
        rkv_service_add_requests(service, RKV_METER_RESP, command, &all);
    add_count(lines, "requests_", "resp", all.requests);
    for (unsigned type = 0; type < RKV_METER_COMMANDS_MAX; type++) {
        uint64_t before = all.requests;
        all.name = NULL;
        rkv_service_add_requests(service, RKV_METER_NATIVE, type, &all);
        if (all.name)
            add_count(lines, "requests_", all.name, all.requests - before);
    }
    add_count(lines, "", "requests", all.requests);
    add_count(lines, "", "timed_requests", rkv_durations_count(&all.durations));
    add_count(lines, "", "timed_request_us", all.durations.sum_ns / RKV_NS_PER_US);
}

static void add_shard_lines(struct lines *lines, const struct rkv_membership *cluster)
{
    char slots[RKV_MAP_TEXT_BYTES];
    rkv_map_format_slots(&cluster->map, cluster->self, slots, sizeof slots);
    add_count(lines, "", "shards", cluster->map.count);
    add_count(lines, "", "shard", cluster->self + 1);
    lines->used += rkv_format(lines->text + lines->used, RKV_STATS_BYTES_MAX - lines->used,
                              "shard_slots %s\n", slots);
}

size_t rkv_service_stats(struct rkv_service *service, char out[RKV_STATS_BYTES_MAX])
{
    const struct rkv_service_options *options = &service->options;
    struct lines lines = {.text = out};
    const char *loop = rkv_loop_describe(rkv_worker_loop(service->desks[0].worker));
    lines.used = rkv_format(lines.text, RKV_STATS_BYTES_MAX,
                            "version %s\nboot_id %016" PRIx64 "\nevent_loop %.*s\ndurability %s\n",
                            rkv_version(), service->boot_id, (int)strcspn(loop, " "), loop,
                            options->durability);
    add_count(&lines, "", "uptime_ms", (rkv_now_ns() - service->started_ns) / RKV_NS_PER_MS);
    add_count(&lines, "", "threads", options->worker_count);
    if (options->cluster)
        add_shard_lines(&lines, options->cluster);
    if (options->member)
        lines.used += rkv_member_stats(options->member, lines.text + lines.used,
                                       RKV_STATS_BYTES_MAX - lines.used);
    add_service_counts(&lines, service);
    add_read_counts(&lines, rkv_service_reads(service));
    add_request_counts(&lines, service);
    lines.used += rkv_authenticator_stats(options->authenticator, lines.text + lines.used,
                                          RKV_STATS_BYTES_MAX - lines.used);
    lines.used += rkv_engine_stats(options->engine, lines.text + lines.used,
                                   RKV_STATS_BYTES_MAX - lines.used);
    lines.used += rkv_rdma_listener_stats(service->rdma, lines.text + lines.used,
                                          RKV_STATS_BYTES_MAX - lines.used);
    if (options->disk)
        lines.used += rkv_disk_stats(options->disk, lines.text + lines.used,
                                     RKV_STATS_BYTES_MAX - lines.used);
    return lines.used;
}

enum rkv_status rkv_handle_stats(struct rkv_call *call, const struct rkv_frame *frame,
                                 struct rkv_error *error)
{
    (void)frame, (void)error;
    if (!rkv_call_allocate(call, RKV_STATS_BYTES_MAX))
        return RKV_OK;
    size_t bytes = rkv_service_stats(call->connection->desk->service, call->memory);
    rkv_call_reply(call, (struct rkv_bytes){call->memory, bytes});
    return RKV_OK;
}

enum rkv_status rkv_handle_backup(struct rkv_call *call, const struct rkv_frame *frame,
                                  struct rkv_error *error)
{
    (void)frame, (void)error;
    struct rkv_disk *disk = call->connection->desk->service->options.disk;
    if (!rkv_call_allocate(call, RKV_PATH_BYTES))
        return RKV_OK;
    char path[RKV_PATH_BYTES];
    enum rkv_status status =
        disk ? rkv_disk_backup(disk, path, &call->request.error)
             : rkv_fail(&call->request.error, RKV_UNSUPPORTED,
                        "a server with --durability none has no files to back up; use kvctl dump");
    if (status != RKV_OK) {
        rkv_call_fail(call, status);
        return RKV_OK;
    }
    /* As in the stats. A cluster's client gives each shard's path a line. */
    size_t bytes = rkv_escape(call->memory, RKV_PATH_BYTES, (struct rkv_bytes){path, strlen(path)});
    rkv_call_reply(call, (struct rkv_bytes){call->memory, bytes});
    return RKV_OK;
}
