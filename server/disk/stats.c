#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/disk/state.h"

static uint64_t used_bytes(const struct rkv_disk *disk)
{
    uint64_t bytes = disk->usage.used_bytes + disk->usage.blob_bytes;
    bytes += disk->active->used + disk->active->blob_bytes;
    return bytes + (disk->frozen ? disk->frozen->used + disk->frozen->blob_bytes : 0);
}

uint64_t rkv_disk_used_bytes(struct rkv_disk *disk)
{
    rkv_lock(&disk->mutex);
    uint64_t bytes = used_bytes(disk);
    rkv_unlock(&disk->mutex);
    return bytes;
}

uint64_t rkv_disk_keys(struct rkv_disk *disk)
{
    rkv_lock(&disk->mutex);
    uint64_t keys = disk->usage.keys;
    rkv_unlock(&disk->mutex);
    return keys;
}

bool rkv_disk_has_failed(struct rkv_disk *disk)
{
    rkv_lock(&disk->mutex);
    bool failed = disk->failed;
    rkv_unlock(&disk->mutex);
    return failed;
}

const struct rkv_durations *rkv_disk_sync_durations(const struct rkv_disk *disk)
{
    return &disk->sync_durations;
}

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
    rkv_lock(&disk->mutex);
    const struct rkv_backup *backup = &disk->backup;
    const struct rkv_table *frozen = disk->frozen;
    const struct {
        const char *name;
        uint64_t value;
    } numbers[] = {
        {"disk_keys", disk->usage.keys},
        {"disk_used_bytes", used_bytes(disk)},
        {"disk_lmdb_bytes", disk->usage.used_bytes},
        {"disk_lmdb_file_bytes", disk->reserved_bytes},
        {"disk_blob_bytes", disk->usage.blob_bytes},
        {"disk_expirations", disk->counts.reaped},
        {"disk_busy_refusals", disk->counts.busy},
        {"disk_full_refusals", disk->counts.full},
        {"disk_damaged_reads", disk->damaged_reads},
        {"log_direct", disk->log.segments[0].direct},
        {"log_file_bytes", disk->log.file_bytes},
        {"log_bytes_max", disk->log_bytes_max},
        {"log_written_bytes", disk->log.written_bytes},
        {"log_unsynced_bytes", disk->appended - disk->durable},
        {"log_changes", disk->changes},
        {"log_syncs", disk->counts.syncs},
        {"log_sync_us", disk->sync_durations.sum_ns / RKV_NS_PER_US},
        {"log_replayed_changes", disk->counts.replayed},
        {"checkpoints", disk->counts.checkpoints},
        {"checkpoint_us", disk->counts.checkpoint_ns / RKV_NS_PER_US},
        {"checkpoint_lag_bytes", disk->active->used + (frozen ? frozen->used : 0)},
        {"checkpoint_memory_bytes",
         rkv_table_memory(disk->active) + (frozen ? rkv_table_memory(frozen) : 0)},
        {"backup_bytes", rkv_min(backup->bytes, backup->bytes_total)},
        {"backup_size_bytes", backup->bytes_total},
    };
    bool full = disk->fold_blocked || (disk->reported_full && !rkv_space_admits_a_put(disk));
    size_t used = rkv_format(out, capacity, "disk_state %s\nlog_writer %s\nbackup_state %s\n",
                             disk->failed ? "failed"
                             : full       ? "full"
                                          : "ok",
                             rkv_writer_name(disk->writer), backup_states[backup->state]);
    for (size_t i = 0; i < RKV_COUNT(numbers); i++)
        used +=
            rkv_format(out + used, capacity - used, "%s %lu\n", numbers[i].name, numbers[i].value);
    if (disk->failed)
        used += text_line(out + used, capacity - used, "disk_error", disk->failure.text);
    if (backup->state != RKV_BACKUP_NONE) {
        char path[RKV_PATH_BYTES];
        rkv_format(path, sizeof path, "%s/%s", backup->parent, backup->name);
        used += text_line(out + used, capacity - used, "backup_path", path);
    }
    if (backup->state == RKV_BACKUP_FAILED)
        used += text_line(out + used, capacity - used, "backup_error", backup->error.text);
    rkv_unlock(&disk->mutex);
    return used;
}
