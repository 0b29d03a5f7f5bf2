/* Checkpoints. The frozen table stays readable until LMDB holds all of it, so that a reader never
 * depends on how far a fold has got. */
#include "common/base/clock.h"
#include "server/disk/fold.h"
#include "server/disk/state.h"
#include "server/report.h"

#define RETRY_MS 200

/* Its list of freed pages fits in one page, so it needs no run of free ones. */
#define CRAMPED_TXN_BYTES (256 * RKV_KIB)

/* Expired keys may add this much to a checkpoint's work, beyond doubling it. */
#define REAP_KEYS_MIN 50000

uint64_t rkv_horizon_now(const struct rkv_disk *disk)
{
    return rkv_min(disk->now_ms(), disk->horizon_max_ms);
}

void rkv_checkpoint_request(struct rkv_disk *disk)
{
    if (!disk->checkpoint_wanted)
        rkv_wake_one(&disk->checkpoint_work);
    disk->checkpoint_wanted = true;
}

void rkv_checkpoint_await(struct rkv_disk *disk)
{
    rkv_lock(&disk->mutex);
    uint64_t awaited = disk->checkpoint_awaited = disk->checkpoints_started + 1;
    rkv_checkpoint_request(disk);
    while (disk->checkpoints_ended < awaited && !disk->stopping)
        rkv_wait(&disk->progress, &disk->mutex);
    rkv_unlock(&disk->mutex);
}

enum rkv_status rkv_checkpoint_freeze(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_table *fresh;
    enum rkv_status status =
        rkv_table_create(disk->table_bytes_max + disk->append_bytes_max, &fresh, error);
    if (status != RKV_OK)
        return status;
    rkv_lock(&disk->index_mutex);
    rkv_lock(&disk->mutex);
    fresh->start = disk->appended;
    disk->frozen = disk->active;
    disk->active = fresh;
    disk->log_mark = disk->log.written_bytes;
    disk->fold_progress = 0;
    /* This one answers every request so far, except those of someone who waits for the next. */
    disk->checkpoint_wanted = !rkv_list_empty(&disk->checkpoint_jobs) || disk->backup.requested ||
                              disk->checkpoint_awaited > disk->checkpoints_started;
    /* Read under the appenders' lock: a retime that is not in the frozen table can only be of a key
     * that outlives the horizon, so the fold cannot reap a key from under it. */
    disk->horizon_ms = rkv_max(disk->horizon_ms, rkv_horizon_now(disk));
    rkv_wake_one(&disk->flusher_work);
    rkv_unlock(&disk->mutex);
    rkv_unlock(&disk->index_mutex);
    return RKV_OK;
}

enum rkv_status rkv_checkpoint_fold(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_table *table = disk->frozen;
    struct rkv_view view = {0};
    rkv_lock(&disk->mutex);
    while (disk->settled < disk->active->start && !disk->failed)
        rkv_wait(&disk->progress, &disk->mutex);
    struct rkv_fold fold = {
        .table = table,
        .view = &view,
        .horizon_ms = disk->horizon_ms,
        .reap_max = table->records + REAP_KEYS_MIN,
        .txn_bytes = disk->cramped || disk->fold_blocked
                         ? rkv_min(disk->txn_bytes, CRAMPED_TXN_BYTES)
                         : disk->txn_bytes,
        .progress = &disk->fold_progress,
    };
    bool idle = !table->used && disk->usage.next_expiry_ms > fold.horizon_ms;
    rkv_unlock(&disk->mutex);
    if (disk->failed)
        return rkv_fail(error, RKV_IO, "%s", disk->failure.text);

    uint64_t started_ns = rkv_now_ns();
    rkv_lock(&disk->index_mutex);
    enum rkv_status status = rkv_table_index(table, table->used, error);
    rkv_view_add(&view, table);
    rkv_unlock(&disk->index_mutex);
    if (status == RKV_OK && !idle)
        status = rkv_fold(&disk->tree, &fold, error);
    rkv_view_release(&view);
    struct rkv_tree_usage usage;
    if (status == RKV_OK)
        status = rkv_tree_measure(&disk->tree, &usage, error);
    if (status != RKV_OK)
        return status;

    rkv_lock(&disk->index_mutex);
    rkv_lock(&disk->mutex);
    disk->frozen = NULL;
    disk->usage = usage;
    disk->fold_blocked = false;
    disk->counts.checkpoints += !idle;
    disk->counts.checkpoint_ns += rkv_now_ns() - started_ns;
    disk->counts.reaped += fold.reaped;
    rkv_log_release(&disk->log, disk->active->start);
    if (usage.next_expiry_ms <= fold.horizon_ms)
        disk->checkpoint_wanted = true;
    rkv_unlock(&disk->mutex);
    rkv_unlock(&disk->index_mutex);
    rkv_table_release(table);
    return RKV_OK;
}

enum rkv_status rkv_checkpoint_collect(struct rkv_disk *disk, struct rkv_error *error)
{
    rkv_lock(&disk->mutex);
    /* A backup may yet have to copy them. */
    bool due = disk->usage.garbage && !disk->backup.copying;
    rkv_unlock(&disk->mutex);
    if (!due)
        return RKV_OK;
    enum rkv_status status = rkv_fold_garbage(&disk->tree, &disk->directory.blobs, error);
    struct rkv_tree_usage usage;
    if (status == RKV_OK)
        status = rkv_tree_measure(&disk->tree, &usage, error);
    if (status == RKV_OK) {
        rkv_lock(&disk->mutex);
        disk->usage = usage;
        rkv_unlock(&disk->mutex);
    }
    return status;
}

static enum rkv_status checkpoint(struct rkv_disk *disk, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    /* The table of an attempt that found no room comes first. */
    if (disk->frozen)
        status = rkv_checkpoint_fold(disk, error);
    if (status == RKV_OK)
        status = rkv_checkpoint_freeze(disk, error);
    if (status == RKV_OK)
        status = rkv_checkpoint_fold(disk, error);
    if (status == RKV_OK)
        status = rkv_checkpoint_collect(disk, error);
    if (status == RKV_OK) {
        rkv_space_trim(disk);
        rkv_space_extend(disk);
    }
    return status;
}

/* Returns whether it is worth another try. */
static bool handle_failure(struct rkv_disk *disk, enum rkv_status status,
                           const struct rkv_error *error)
{
    if (status != RKV_FULL && status != RKV_NO_RESOURCES) {
        rkv_disk_fail(disk, error);
        return false;
    }
    rkv_lock(&disk->mutex);
    bool known = disk->fold_blocked;
    disk->fold_blocked = status == RKV_FULL;
    rkv_unlock(&disk->mutex);
    if (!known)
        rkv_report(RKV_WARNING, "a checkpoint must wait: %s", error->text);
    rkv_tree_evict_long(&disk->tree);
    return true;
}

void *rkv_checkpointer_run(void *argument)
{
    struct rkv_disk *disk = argument;
    rkv_lock(&disk->mutex);
    while (!disk->stopping) {
        if (!disk->checkpoint_wanted) {
            rkv_wait(&disk->checkpoint_work, &disk->mutex);
            continue;
        }
        struct rkv_list jobs;
        rkv_list_init(&jobs);
        rkv_list_splice(&jobs, &disk->checkpoint_jobs);
        bool for_backup = disk->backup.requested;
        disk->backup.requested = disk->checkpoint_wanted = false;
        disk->checkpoints_started++;
        rkv_unlock(&disk->mutex);

        struct rkv_error error = {""};
        enum rkv_status status = disk->failed ? rkv_fail(&error, RKV_IO, "%s", disk->failure.text)
                                              : checkpoint(disk, &error);
        bool retry = status != RKV_OK && handle_failure(disk, status, &error);
        for (struct rkv_list *node; (node = rkv_list_take(&jobs));) {
            struct rkv_disk_job *job = RKV_CONTAINER(node, struct rkv_disk_job, node);
            job->done(job, status, status == RKV_OK ? "" : error.text);
        }
        if (for_backup)
            rkv_backup_launch(disk, status, &error);

        rkv_lock(&disk->mutex);
        disk->checkpoints_ended++;
        rkv_wake_all(&disk->progress);
        if (retry && !disk->stopping) {
            disk->checkpoint_wanted = true;
            rkv_wait_ms(&disk->checkpoint_work, &disk->mutex, RETRY_MS);
        }
    }
    rkv_unlock(&disk->mutex);
    return NULL;
}
