#include "server/metrics/exposition.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/text.h"

/* A line of the stats, as a metric. One whose name ends in _total is a counter. OpenMetrics drops
 * that ending from its family, so the rest must be no other metric's name. */
static const struct metric {
    const char *stat, *name, *help;
    unsigned per_unit; /* if the stat counts parts of the metric's unit */
    const char *word;  /* if the stat is a word: the one for which the metric is 1 */
} metrics[] = {
    {"uptime_ms", "uptime_seconds", .help = "Time since the server began to serve",
     .per_unit = 1000},
    {"threads", "threads", .help = "Worker threads"},
    {"connections", "connections", .help = "Open client connections"},
    {"connections_total", "connections_accepted_total", .help = "Connections taken"},
    {"connections_refused", "connections_refused_total", .help = "Refused at the limit"},
    {"connections_max", "connections_limit", .help = "The most that may be open"},
    {"slow_requests", "slow_requests_total", .help = "Requests that entered the slow log"},
    {"protocol_errors", "protocol_errors_total", .help = "Connections ended for a bad frame"},
    {"stalled_transfers", "stalled_transfers_total", .help = "Uploads and replies given up on"},
    {"watchers", "watchers", .help = "Connections that watch keys"},
    {"watch_overflows", "watch_overflows_total",
     .help = "Times that a watcher fell too far behind"},
    {"auth_failures", "auth_failures_total", .help = "Wrong proofs and passwords"},
    {"auth_reloads", "auth_reloads_total", .help = "Times that the secrets were read again"},
    {"auth_failed_reloads", "auth_failed_reloads_total", .help = "Reloads that met a bad file"},
    {"tls_expires_ms", "tls_expiry_timestamp_seconds", .help = "When its certificate expires",
     .per_unit = 1000},
    {"tls_failures", "tls_failures_total",
     .help = "Connections that TLS refused, or that lacked it"},
    {"tls_reloads", "tls_reloads_total", .help = "Times that the TLS files were read again"},
    {"tls_failed_reloads", "tls_failed_reloads_total", .help = "Reloads that met a bad TLS file"},
    {"log_lines_dropped", "log_lines_dropped_total", .help = "Log lines that were not written"},
    {"cluster_role", "cluster_primary", .help = "1 on a shard's primary", .word = "primary"},
    {"cluster_state", "cluster_following", .help = "1 on a replica that is in sync",
     .word = "following"},
    {"cluster_etcd", "cluster_etcd_reachable", .help = "1 while etcd answers", .word = "reachable"},
    {"cluster_epoch", "cluster_epoch", .help = "Of the map of slots"},
    {"cluster_term", "cluster_term", .help = "Primaries that the shard has had"},
    {"cluster_copies", "cluster_copies", .help = "The shard's servers that are in sync"},
    {"cluster_copies_required", "cluster_copies_required", .help = "The copies that a write needs"},
    {"cluster_lease_left_ms", "cluster_lease_seconds", .help = "What is left of a primary's lease",
     .per_unit = 1000},
    {"replication_pending_bytes", "replication_pending_bytes",
     .help = "Writes that await a sync or a replica"},
    {"replication_snapshots", "replication_snapshots_total",
     .help = "Times that it began to copy every key"},
    {"replication_log_catchups", "replication_log_catchups_total",
     .help = "Times that the log was enough"},
    {"replication_dials", "replication_dials_total",
     .help = "Times that it dialled another server"},
    {"replication_repairs", "replication_repairs_total",
     .help = "Damaged values that it got back from another copy"},
    {"replication_failed_repairs", "replication_failed_repairs_total",
     .help = "Times that it asked other copies for one in vain"},
    {"keyspace_hits", "keyspace_hits_total", .help = "Reads of any kind that found their key"},
    {"keyspace_misses", "keyspace_misses_total", .help = "Reads of any kind that did not"},
    {"client_reads", "one_sided_reads_total", .help = "One-sided reads that clients report"},
    {"client_hits", "one_sided_hits_total", .help = "Of those, the ones that found their key"},
    {"client_retries", "one_sided_retries_total", .help = "Failed checks that clients report"},
    {"keys", "keys", .help = "Keys in memory"},
    {"arena_bytes", "arena_bytes", .help = "Size of the arena"},
    {"arena_used_bytes", "arena_used_bytes", .help = "Records, index and uploads"},
    {"arena_free_bytes", "arena_free_bytes", .help = "Free pages and holes"},
    {"record_bytes", "record_bytes", .help = "Live records in the arena"},
    {"upload_bytes", "upload_bytes", .help = "Long values on their way into the arena"},
    {"index_bytes", "index_bytes", .help = "The index's part of the arena"},
    {"index_segments", "index_segments", .help = "Segments of the index"},
    {"index_splits", "index_splits_total", .help = "Splits of a segment"},
    {"index_merges", "index_merges_total", .help = "Merges of two segments"},
    {"prefix_deletions", "prefix_deletions", .help = "Deletions by prefix that are running"},
    {"prefix_deleted_keys", "prefix_deleted_keys_total", .help = "Keys deleted by prefix"},
    {"sweeping", "sweeping", .help = "1 while the keys of a flush are being freed"},
    {"pinned_keys", "pinned_keys", .help = "Keys that are pinned against eviction"},
    {"pinned_bytes", "pinned_bytes", .help = "What they count against the cap"},
    {"pinned_limit_bytes", "pinned_limit_bytes", .help = "The cap on pinned keys"},
    {"pins_dropped", "pins_dropped_total", .help = "Pins that ended as a value outgrew the cap"},
    {"evictions", "evictions_total", .help = "Keys evicted from memory"},
    {"expirations", "expirations_total", .help = "Expired keys freed from memory"},
    {"moves", "record_moves_total", .help = "Records moved to empty a page"},
    {"warm_state", "warming", .help = "1 while the arena is filled from disk", .word = "running"},
    {"rdma_devices", "rdma_devices", .help = "RDMA devices served"},
    {"rdma_queue_pairs", "rdma_queue_pairs", .help = "Queue pairs of clients"},
    {"rdma_rails", "rdma_rails", .help = "Queue pairs that carry only long values"},
    {"rdma_rail_bytes_in", "rdma_rail_received_bytes_total",
     .help = "Bytes that adapters put straight into the arena"},
    {"rdma_messages_in", "rdma_messages_received_total", .help = "RDMA messages received"},
    {"rdma_messages_out", "rdma_messages_sent_total", .help = "RDMA messages sent"},
    {"rdma_doorbells", "rdma_doorbells_total", .help = "Posts to a send queue"},
    {"rdma_heartbeats", "rdma_heartbeats_total", .help = "Probes of silent clients"},
    {"rdma_completion_errors", "rdma_completion_errors_total", .help = "Failed work requests"},
    {"rdma_async_events", "rdma_async_events_total", .help = "Events raised by devices"},
    {"disk_state", "disk_failed", .help = "1 once the disk has failed", .word = "failed"},
    {"disk_state", "disk_full", .help = "1 while puts are refused for space", .word = "full"},
    {"disk_keys", "disk_keys", .help = "Keys on disk at the last checkpoint"},
    {"disk_used_bytes", "disk_used_bytes", .help = "Stored data"},
    {"disk_budget_bytes", "disk_budget_bytes", .help = "The bound on stored data, or 0"},
    {"disk_budget_evicts", "disk_budget_evicts", .help = "1 if eviction keeps that bound"},
    {"disk_loads", "disk_loads_total", .help = "Keys brought back into memory"},
    {"disk_evictions", "disk_evictions_total", .help = "Keys deleted to keep the disk budget"},
    {"disk_busy_refusals", "disk_busy_refusals_total",
     .help = "Times that a write had to wait for the disk"},
    {"disk_full_refusals", "disk_full_refusals_total", .help = "Writes refused for space"},
    {"disk_backlog_bytes", "disk_backlog_bytes", .help = "Old log kept for a replica"},
    {"disk_damaged_reads", "disk_damaged_reads_total", .help = "Reads that failed a checksum"},
    {"log_changes", "log_changes_total", .help = "Changes appended to the log"},
    {"log_written_bytes", "log_written_bytes_total", .help = "Bytes written to the log"},
    {"log_unsynced_bytes", "log_unsynced_bytes", .help = "Appended and not yet durable"},
    {"checkpoints", "checkpoints_total", .help = "Finished checkpoints"},
    {"checkpoint_us", "checkpoint_seconds_total", .help = "Time in checkpoints",
     .per_unit = 1000000},
    {"checkpoint_lag_bytes", "checkpoint_lag_bytes", .help = "Changes that await a checkpoint"},
    {"backup_state", "backup_failed", .help = "1 if the latest backup failed", .word = "failed"},
};

static void introduce(FILE *out, const char *name, const char *type, const char *help)
{
    (void)fprintf(out, "# HELP rdmakv_%s %s.\n# TYPE rdmakv_%s %s\n", name, help, name, type);
}

static void expose_stat(FILE *out, const struct metric *metric, const char *stats)
{
    const char *line = rkv_stats_find(stats, metric->stat);
    if (!line)
        return;
    char value[32];
    rkv_format(value, sizeof value, "%.*s", (int)strcspn(line, "\n"), line);
    uint64_t parts;
    if (metric->word)
        rkv_format(value, sizeof value, "%d", strcmp(value, metric->word) == 0);
    else if (metric->per_unit && rkv_parse_count(value, &parts))
        rkv_format(value, sizeof value, "%.6f", (double)parts / metric->per_unit);
    introduce(out, metric->name, strstr(metric->name, "_total") ? "counter" : "gauge",
              metric->help);
    (void)fprintf(out, "rdmakv_%s %s\n", metric->name, value);
}

static void expose_durations(FILE *out, const char *name, const char *labels,
                             const struct rkv_durations *durations)
{
    uint64_t count = 0;
    for (unsigned i = 0; i < RKV_DURATION_BUCKETS; i++) {
        char bound[16] = "+Inf";
        if (i + 1 < RKV_DURATION_BUCKETS)
            rkv_format(bound, sizeof bound, "%.7g", (double)(1U << i) / 1e6);
        count += durations->buckets[i];
        (void)fprintf(out, "rdmakv_%s_bucket{%s%sle=\"%s\"} %" PRIu64 "\n", name, labels,
                      *labels ? "," : "", bound, count);
    }
    const char *open = *labels ? "{" : "", *close = *labels ? "}" : "";
    (void)fprintf(out, "rdmakv_%s_sum%s%s%s %.9f\nrdmakv_%s_count%s%s%s %" PRIu64 "\n", name, open,
                  labels, close, (double)durations->sum_ns / 1e9, name, open, labels, close, count);
}

enum request_figure {
    REQUESTS,
    ERRORS,
    DURATIONS,
};

/* The format keeps a metric's lines together, so each figure takes a pass. */
static void expose_requests(FILE *out, const struct rkv_service *service,
                            enum request_figure figure)
{
    static const char *const protocols[] = {"native", "resp"};
    static const struct metric figures[] = {
        [REQUESTS] = {.name = "requests_total", .help = "Requests, which one-sided reads are not"},
        [ERRORS] = {.name = "request_errors_total",
                    .help = "Requests that were answered with an error"},
        [DURATIONS] = {.name = "request_duration_seconds",
                       .help = "From taking a request to having its reply; sampled at high rates"},
    };
    const char *name = figures[figure].name;
    bool timed = figure == DURATIONS;
    introduce(out, name, timed ? "histogram" : "counter", figures[figure].help);
    for (unsigned port = 0; port < RKV_PORTS; port++) {
        for (unsigned command = 0; command < RKV_METER_COMMANDS_MAX; command++) {
            struct rkv_meter_row row = {.requests = 0};
            rkv_stats_add_requests(service, port, command, &row);
            if (!row.name)
                continue;
            char labels[96];
            rkv_format(labels, sizeof labels, "protocol=\"%s\",command=\"%s\"", protocols[port],
                       row.name);
            if (!timed)
                (void)fprintf(out, "rdmakv_%s{%s} %" PRIu64 "\n", name, labels,
                              figure == ERRORS ? row.rejected + row.failed : row.requests);
            else if (rkv_durations_count(&row.durations))
                expose_durations(out, name, labels, &row.durations);
        }
    }
}

struct namespace_figures {
    struct rkv_catalog catalog;
    struct rkv_namespace_counts counts[RKV_NAMESPACE_NUMBERS];
    uint64_t room_bytes;
};

static const struct metric namespace_metrics[] = {
    {.name = "namespace_quota_bytes", .help = "Memory that no other namespace can take from it"},
    {.name = "namespace_used_bytes", .help = "What its keys in memory count against that"},
    {.name = "namespace_keys", .help = "Its keys in memory"},
    {.name = "namespace_hits_total", .help = "Its reads that found their key"},
    {.name = "namespace_misses_total", .help = "Its reads that did not"},
    {.name = "namespace_evictions_total", .help = "Its keys evicted from memory"},
};

static uint64_t figure_of(const struct namespace_figures *figures, unsigned number, size_t metric)
{
    const struct rkv_namespace_counts *counts = &figures->counts[number];
    const uint64_t values[RKV_COUNT(namespace_metrics)] = {
        rkv_catalog_quota_of(&figures->catalog, number, figures->room_bytes),
        counts->bytes,
        counts->keys,
        counts->hits,
        counts->misses,
        counts->evictions};
    return values[metric];
}

/* A name has no character that a label would have to escape. */
static void expose_namespaces(FILE *out, struct rkv_service *service)
{
    struct namespace_figures figures = {.room_bytes = rkv_namespaces_room_bytes(service->engine)};
    rkv_stats_count_namespaces(service, &figures.catalog, figures.counts);
    unsigned homes_in_use = rkv_namespaces_homes_in_use(service->engine);
    for (size_t i = 0; i < RKV_COUNT(namespace_metrics); i++) {
        const struct metric *metric = &namespace_metrics[i];
        introduce(out, metric->name, strstr(metric->name, "_total") ? "counter" : "gauge",
                  metric->help);
        for (unsigned number = 0; number <= RKV_NAMESPACES_MAX; number++) {
            struct rkv_catalog_entry entry = rkv_catalog_entry_at(&figures.catalog, number);
            bool unused = !figures.catalog.entries[number].state &&
                          !(homes_in_use >> rkv_database_at(number) & 1);
            /* Not "namespace", which Prometheus adds on Kubernetes. */
            if (!number || (rkv_entry_is_named(&entry) && !unused))
                (void)fprintf(out, "rdmakv_%s{name=\"%s\"} %" PRIu64 "\n", metric->name,
                              number ? entry.name.text : RKV_DEFAULT_NAMESPACE,
                              figure_of(&figures, number, i));
        }
    }
}

void rkv_expose(struct rkv_service *service, bool ready, FILE *out)
{
    introduce(out, "build_info", "gauge", "The server's release");
    (void)fprintf(out, "rdmakv_build_info{version=\"%s\"} 1\n", rkv_version());
    introduce(out, "ready", "gauge", "1 while /readyz succeeds");
    (void)fprintf(out, "rdmakv_ready %d\n", ready);
    if (!service)
        return;
    char stats[RKV_STATS_BYTES_MAX];
    rkv_stats_write(service, stats);
    for (size_t i = 0; i < RKV_COUNT(metrics); i++)
        expose_stat(out, &metrics[i], stats);
    expose_namespaces(out, service);
    expose_requests(out, service, REQUESTS);
    expose_requests(out, service, ERRORS);
    expose_requests(out, service, DURATIONS);
    if (service->disk) {
        introduce(out, "sync_duration_seconds", "histogram",
                  "Writing and syncing a group of the log");
        expose_durations(out, "sync_duration_seconds", "", rkv_disk_sync_durations(service->disk));
    }
}
