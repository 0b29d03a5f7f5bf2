#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/runtime/histogram.h"
#include "server/storage/archive.h"
#include "server/storage/backup.h"
#include "server/storage/collector.h"
#include "server/storage/health.h"
#include "server/storage/log_writer.h"
#include "server/storage/space.h"

/* Paths are users' text, and a newline in one would begin another stat. */
static size_t text_line(char *out, size_t capacity, const char *name, const char *text)
{
    char escaped[RKV_PATH_BYTES];
    rkv_escape(escaped, sizeof escaped, (struct rkv_bytes){text, strlen(text)});
    return rkv_format(out, capacity, "%s %s\n", name, escaped);
}

size_t rkv_disk_stats(struct rkv_disk *disk, char *out, size_t capacity)
{
    static const char *const backup_states[] = {"none", "running", "done", "failed"};
    if (capacity == 0)
        return 0;
    struct rkv_stream_state stream = rkv_stream_state(disk->stream);
    struct rkv_space_state space = rkv_space_state(disk->space);
    struct rkv_backup_report backup = rkv_backup_report(disk->backup);
    const struct rkv_durations *syncs = rkv_disk_sync_durations(disk);
    struct rkv_segment_figures segments = rkv_segment_figures(disk->store.segments);
    uint64_t reserved_bytes = 0;
    for (unsigned i = 0; i < disk->store.manifest.trees; i++)
        reserved_bytes += space.trees[i].reserved_bytes;
    const struct {
        const char *name;
        uint64_t value;
    } numbers[] = {
        {"disk_keys", space.usage.keys},
        {"disk_used_bytes", stream.used_bytes},
        {"disk_lmdb_bytes", space.usage.used_bytes},
        {"disk_lmdb_file_bytes", reserved_bytes},
        {"disk_blob_bytes", space.usage.long_bytes},
        {"disk_segment_bytes", segments.file_bytes},
        {"disk_garbage_bytes", segments.garbage_bytes},
        {"disk_drives", disk->directory.drive_count},
        {"disk_read_bytes", segments.read_bytes},
        {"collector_moved_bytes", disk->counts.moved_bytes},
        {"collector_us", disk->counts.collector_ns / RKV_NS_PER_US},
        {"disk_expirations", disk->counts.expired_keys},
        {"disk_busy_refusals", disk->counts.busy_refusals},
        {"disk_full_refusals", disk->counts.full_refusals},
        {"disk_damaged_reads", disk->counts.damaged_reads},
        {"disk_backlog_bytes", rkv_archive_bytes(disk->archive)},
        {"log_direct", stream.log.direct},
        {"log_file_bytes", segments.log_bytes},
        {"log_bytes_max", disk->options.log_bytes_max},
        {"log_written_bytes", stream.log.written_bytes},
        {"log_unsynced_bytes", stream.appended - stream.log.durable},
        {"log_changes", stream.changes},
        {"log_syncs", rkv_durations_count(syncs)},
        {"log_sync_us", syncs->sum_ns / RKV_NS_PER_US},
        {"log_replayed_changes", disk->counts.replayed_changes},
        {"checkpoints", disk->counts.checkpoints},
        {"checkpoint_us", disk->counts.checkpoint_ns / RKV_NS_PER_US},
        {"checkpoint_lag_bytes", stream.active.bytes + stream.frozen.bytes},
        {"checkpoint_memory_bytes",
         rkv_tally_memory(&stream.active) + rkv_tally_memory(&stream.frozen)},
        {"backup_bytes", rkv_min(backup.bytes, backup.bytes_total)},
        {"backup_size_bytes", backup.bytes_total},
        {"backup_damaged_keys", backup.damaged_keys},
    };
    const char *failure = rkv_health_failure(disk->health);
    bool log_is_full = stream.log.was_refused &&
                       stream.log.values_limit < stream.appended + RKV_LOGGED_BYTES_MAX &&
                       !rkv_collector_is_hopeful(disk->collector);
    bool full = space.checkpoint_blocked || log_is_full ||
                (space.reported_full && !rkv_space_fits(disk, &space, &stream, 0, 0));
    size_t used = rkv_format(out, capacity, "disk_state %s\nlog_writer %s\nbackup_state %s\n",
                             failure ? "failed"
                             : full  ? "full"
                                     : "ok",
                             rkv_log_writer_name(disk->log_writer), backup_states[backup.state]);
    for (size_t i = 0; i < RKV_COUNT(numbers); i++)
        used +=
            rkv_format(out + used, capacity - used, "%s %lu\n", numbers[i].name, numbers[i].value);
    if (failure)
        used += text_line(out + used, capacity - used, "disk_error", failure);
    if (backup.state != RKV_BACKUP_NONE)
        used += text_line(out + used, capacity - used, "backup_path", backup.path);
    if (backup.state == RKV_BACKUP_FAILED)
        used += text_line(out + used, capacity - used, "backup_error", backup.error.text);
    return used;
}
