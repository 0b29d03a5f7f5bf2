#include "server/frontend/stats.h"

#include <inttypes.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/cluster/member.h"
#include "server/frontend/deletions.h"
#include "server/net/rdma/listener.h"
#include "server/runtime/report.h"
#include "server/storage/copies.h"

struct lines {
    char *text;
    size_t used;
};

/* The two arguments with which to write more. */
#define REST(lines) (lines)->text + (lines)->used, RKV_STATS_BYTES_MAX - (lines)->used

uint64_t rkv_stats_count(const struct rkv_service *service, enum rkv_port port,
                         enum rkv_counter counter)
{
    uint64_t total = 0;
    for (unsigned i = 0; i < service->worker_count; i++)
        total += service->contexts[i].counters[port][counter];
    return total;
}

void rkv_stats_add_requests(const struct rkv_service *service, enum rkv_port port, unsigned command,
                            struct rkv_meter_row *total)
{
    for (unsigned i = 0; i < service->worker_count; i++) {
        const struct rkv_meter_row *row = &service->contexts[i].meter.rows[port][command];
        const char *name = row->name;
        if (!name)
            continue;
        total->name = name;
        rkv_bump(&total->requests, row->requests);
        rkv_bump(&total->rejected, row->rejected);
        rkv_bump(&total->failed, row->failed);
        rkv_durations_merge(&total->durations, &row->durations);
    }
}

static void add_count(struct lines *lines, const char *prefix, const char *name, uint64_t count)
{
    lines->used += rkv_format(REST(lines), "%s%s %" PRIu64 "\n", prefix, name, count);
}

static void add_connection_counts(struct lines *lines, const struct rkv_service *service)
{
    add_count(lines, "", "connections", service->connections);
    add_count(lines, "connections_", "total",
              rkv_stats_count(service, RKV_PORT_NATIVE, RKV_COUNT_OPENED) +
                  rkv_stats_count(service, RKV_PORT_RESP, RKV_COUNT_OPENED));
    add_count(lines, "connections_", "max", service->connections_max);
    add_count(lines, "connections_", "refused", service->refusals);
    add_count(lines, "", "protocol_errors",
              rkv_stats_count(service, RKV_PORT_NATIVE, RKV_COUNT_PROTOCOL_ERRORS));
    add_count(lines, "", "stalled_transfers",
              rkv_stats_count(service, RKV_PORT_NATIVE, RKV_COUNT_STALLS));
}

/* Adds those by request to *all too. */
static void count_reads(struct rkv_service *service, struct rkv_read_counts *one_sided,
                        struct rkv_read_counts *all)
{
    for (unsigned i = 0; i < service->worker_count; i++) {
        struct rkv_worker_context *context = &service->contexts[i];
        rkv_bump(&all->hits, context->meter.hits);
        rkv_bump(&all->misses, context->meter.misses);
        rkv_lock(&context->mutex);
        rkv_read_counts_add(one_sided, &context->reads);
        RKV_LIST_EACH (node, &context->connections[RKV_PORT_NATIVE]) {
            struct rkv_connection *connection = RKV_CONTAINER(node, struct rkv_connection, node);
            if (connection->read_counts)
                rkv_read_counts_add(one_sided, connection->read_counts);
        }
        rkv_unlock(&context->mutex);
    }
    rkv_read_counts_add(all, one_sided);
}

static void add_read_counts(struct lines *lines, struct rkv_service *service)
{
    struct rkv_read_counts one_sided = {0}, all = {0};
    count_reads(service, &one_sided, &all);
    add_count(lines, "keyspace_", "hits", all.hits);
    add_count(lines, "keyspace_", "misses", all.misses);
    add_count(lines, "client_", "reads", one_sided.hits + one_sided.misses);
    add_count(lines, "client_", "hits", one_sided.hits);
    add_count(lines, "client_", "retries", one_sided.retries);
}

static void count_reads_by_namespace(struct rkv_service *service,
                                     struct rkv_hit_counts reads[RKV_NAMESPACE_NUMBERS])
{
    struct rkv_read_counts one_sided = {0}, all = {0};
    rkv_namespace_reads_count(service, reads);
    /* The default namespace has the rest, on either port. */
    count_reads(service, &one_sided, &all);
    uint64_t hits = all.hits, misses = all.misses;
    for (unsigned number = 1; number < RKV_NAMESPACE_NUMBERS; number++) {
        hits -= rkv_min(hits, reads[number].hits);
        misses -= rkv_min(misses, reads[number].misses);
    }
    reads[0].hits = hits;
    reads[0].misses = misses;
    for (unsigned number = 0; number < RKV_NAMESPACE_NUMBERS; number++) {
        reads[number].hits += service->earlier_reads[number].hits;
        reads[number].misses += service->earlier_reads[number].misses;
    }
}

void rkv_namespace_reads_carry(struct rkv_service *service, struct rkv_image *image)
{
    struct rkv_hit_counts totals[RKV_NAMESPACE_NUMBERS], *reads = service->earlier_reads;
    if (!rkv_image_is_loading(image))
        count_reads_by_namespace(service, reads = totals);
    RKV_CARRY_EACH(image, "namespace.hits", reads, RKV_NAMESPACE_NUMBERS, hits);
    RKV_CARRY_EACH(image, "namespace.misses", reads, RKV_NAMESPACE_NUMBERS, misses);
}

void rkv_stats_count_namespaces(struct rkv_service *service, struct rkv_catalog *catalog,
                                struct rkv_namespace_counts counts[RKV_NAMESPACE_NUMBERS])
{
    struct rkv_hit_counts reads[RKV_NAMESPACE_NUMBERS];
    rkv_namespaces_copy(service->engine, catalog);
    count_reads_by_namespace(service, reads);
    for (unsigned number = 0; number < RKV_NAMESPACE_NUMBERS; number++) {
        struct rkv_namespace_tally tally = {0};
        if (rkv_catalog_counts(catalog, number))
            tally = rkv_namespaces_count(service->engine, number);
        counts[number] = (struct rkv_namespace_counts){.keys = tally.keys,
                                                       .bytes = tally.bytes,
                                                       .hits = reads[number].hits,
                                                       .misses = reads[number].misses,
                                                       .evictions = tally.evictions};
    }
}

static void add_request_counts(struct lines *lines, const struct rkv_service *service)
{
    struct rkv_meter_row all = {.requests = 0};
    for (unsigned command = 0; command < RKV_METER_COMMANDS_MAX; command++)
        rkv_stats_add_requests(service, RKV_PORT_RESP, command, &all);
    add_count(lines, "requests_", "resp", all.requests);
    for (unsigned type = 0; type < RKV_METER_COMMANDS_MAX; type++) {
        uint64_t before = all.requests;
        all.name = NULL;
        rkv_stats_add_requests(service, RKV_PORT_NATIVE, type, &all);
        if (all.name)
            add_count(lines, "requests_", all.name, all.requests - before);
    }
    add_count(lines, "", "requests", all.requests);
    add_count(lines, "", "request_errors", all.rejected + all.failed);
    add_count(lines, "", "slow_requests", rkv_slowlog_total(service->slowlog));
    add_count(lines, "", "timed_requests", rkv_durations_count(&all.durations));
    add_count(lines, "", "timed_request_us", all.durations.sum_ns / RKV_NS_PER_US);
}

static void add_shard_lines(struct lines *lines, const struct rkv_membership *cluster)
{
    char slots[RKV_MAP_TEXT_BYTES];
    rkv_map_format_slots(&cluster->map, cluster->self, slots, sizeof slots);
    add_count(lines, "", "shards", cluster->map.count);
    add_count(lines, "", "shard", cluster->self + 1);
    lines->used += rkv_format(REST(lines), "shard_slots %s\n", slots);
}

size_t rkv_stats_write(struct rkv_service *service, char out[RKV_STATS_BYTES_MAX])
{
    struct lines lines = {.text = out};
    const char *loop = rkv_loop_describe(rkv_worker_loop(service->workers[0]));
    lines.used = rkv_format(
        REST(&lines), "version %s\nboot_id %016" PRIx64 "\nevent_loop %.*s\ndurability %s\n",
        rkv_version(), service->boot_id, (int)strcspn(loop, " "), loop, service->durability);
    add_count(&lines, "", "uptime_ms", (rkv_now_ns() - service->started_ns) / RKV_NS_PER_MS);
    add_count(&lines, "", "threads", service->worker_count);
    if (service->cluster)
        add_shard_lines(&lines, service->cluster);
    if (service->member)
        lines.used += rkv_member_stats(service->member, REST(&lines));
    add_connection_counts(&lines, service);
    add_count(&lines, "", "watchers", service->watchers);
    add_count(&lines, "", "watch_overflows", service->watch_overflows);
    add_count(&lines, "", "log_lines_dropped", rkv_reports_dropped());
    add_read_counts(&lines, service);
    add_request_counts(&lines, service);
    lines.used += rkv_authenticator_stats(service->authenticator, REST(&lines));
    lines.used += rkv_certificate_stats(service->certificate, REST(&lines));
    lines.used += rkv_deletions_stats(service->deletions, REST(&lines));
    lines.used += rkv_engine_stats(service->engine, REST(&lines));
    lines.used += rkv_rdma_listener_stats(service->rdma, REST(&lines));
    if (service->disk)
        lines.used += rkv_disk_stats(service->disk, REST(&lines));
    return lines.used;
}

uint64_t rkv_stats_replicated_version(const struct rkv_service *service)
{
    return service->member ? rkv_disk_positions(service->disk).version : 0;
}

const char *rkv_stats_find(const char *stats, const char *name)
{
    size_t length = strlen(name);
    for (const char *at = stats; (at = strstr(at, name)); at++)
        if ((at == stats || at[-1] == '\n') && at[length] == ' ')
            return at + length + 1;
    return NULL;
}
