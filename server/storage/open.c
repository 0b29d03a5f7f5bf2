/* Opening, recovering and closing. */
#include <errno.h>
#include <sys/random.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/storage/backlog.h"
#include "server/storage/backup.h"
#include "server/storage/blob.h"
#include "server/storage/checkpointer.h"
#include "server/storage/health.h"
#include "server/storage/jobs.h"
#include "server/storage/lanes.h"
#include "server/storage/log_writer.h"
#include "server/storage/maintenance.h"
#include "server/storage/space.h"

#define LOG_BYTES_MIN (2 * RKV_SEGMENT_BYTES_MIN)
#define LOG_BYTES_DEFAULT (256 * RKV_MIB)
#define LOG_BYTES_MAX (16 * RKV_GIB)
#define TXN_BYTES_MIN (64 * RKV_KIB)
#define TXN_BYTES_MAX (8 * RKV_MIB)

#define SECONDS_BEFORE_2020 1577836800ULL

/* More versions than a crash can have issued and left no trace of. */
#define VERSION_GAP ((uint64_t)1 << 20)
_Static_assert(VERSION_GAP > RKV_UNSYNCED_BYTES_MAX / sizeof(struct rkv_logged), "too small a gap");

/* A boot starts from the time since 2020, in units of 2^-32 s, which versions can never outrun. So
 * a restored backup, which knows nothing of later versions, does not repeat them either. */
static uint64_t first_version(const struct rkv_tree_state *state)
{
    struct timespec now = rkv_timespec(rkv_clock_ns(CLOCK_REALTIME));
    uint64_t seconds = (uint64_t)now.tv_sec - SECONDS_BEFORE_2020;
    /* A clock before 2020, or so late that versions would near 2^63, is ignored. */
    uint64_t by_clock =
        seconds < INT32_MAX - (1 << 24) ? seconds << 32 | (uint64_t)now.tv_nsec * 4 : 0;
    return rkv_max(by_clock, rkv_max(state->version + VERSION_GAP, state->boot + 1));
}

static enum rkv_status store_state(struct rkv_disk *disk, struct rkv_tree_state state,
                                   struct rkv_error *error)
{
    enum rkv_status status;
    do
        status = rkv_tree_write(&disk->tree, NULL, NULL, &state, error);
    while (status == RKV_BUSY);
    return status;
}

static enum rkv_status open_tree(struct rkv_disk *disk, struct rkv_error *error)
{
    uint64_t log_bytes = disk->options.log_bytes_max, total_bytes, free_bytes;
    if (!log_bytes) {
        log_bytes = LOG_BYTES_DEFAULT;
        if (rkv_folder_space(&disk->directory.root, &total_bytes, &free_bytes) == 0 && total_bytes)
            log_bytes = rkv_max(rkv_min(log_bytes, total_bytes / 8), LOG_BYTES_MIN);
    }
    disk->options.log_bytes_max = log_bytes;
    /* Two memtables, and some room in the log for the segments that they only part fill. */
    disk->memtable_bytes_max = log_bytes / 16 * 7;
    disk->append_bytes_max = rkv_max(rkv_min(log_bytes / 16, RKV_UNSYNCED_BYTES_MAX),
                                     RKV_LOGGED_BYTES_MAX + sizeof(struct rkv_logged));
    disk->txn_bytes = rkv_max(rkv_min(log_bytes / 16, TXN_BYTES_MAX), TXN_BYTES_MIN);
    return rkv_tree_open(&disk->tree, &disk->directory.root,
                         disk->directory.fresh ? RKV_TREE_CREATE : RKV_TREE_WRITE, 4 * log_bytes,
                         error);
}

/* The stream has replayed the log, perhaps from the page cache. A checkpoint makes that durable. */
static enum rkv_status recover(struct rkv_disk *disk, struct rkv_error *error)
{
    bool clean = disk->tree.state.clean;
    if (!clean) {
        /* LMDB's last commit may be only there too, and the next will reuse pages that it freed. */
        int code = rkv_file_sync(disk->tree.fd);
        if (!code)
            code = rkv_folder_sync(&disk->directory.root);
        if (code)
            return rkv_file_fail(error, code, "sync", &disk->directory.root, RKV_TREE_FILE);
        disk->counts.replayed_changes = rkv_stream_state(disk->stream).active.records;
        rkv_report(RKV_INFO, "%s was not closed cleanly; replaying %lu changes",
                   disk->directory.root.path, disk->counts.replayed_changes);
        rkv_space_extend(disk->space);
    }
    enum rkv_status status = rkv_checkpointer_run_here(disk->checkpointer, error);
    struct rkv_error why;
    if (status == RKV_OK && !clean &&
        rkv_blob_sweep(&disk->directory.blobs, &disk->tree, &why) != RKV_OK)
        rkv_report(RKV_WARNING, "unused long values were not removed: %s", why.text);
    return status;
}

/* A new salt disowns all that is in the log's files. */
static enum rkv_status begin_boot(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_tree_state state = disk->tree.state;
    bool was_clean = state.clean;
    if (getrandom(&state.salt, sizeof state.salt, 0) != sizeof state.salt)
        return rkv_fail_errno(error, RKV_IO, errno, "get random bytes");
    state.boot = first_version(&state);
    /* A member's version names its place in the shard's history, and new ones come from etcd. */
    if (!disk->options.sharing.backlog_bytes)
        state.version = state.boot;
    rkv_stream_restart(disk->stream, state.version);
    state.checkpointed = state.clean = 0;
    enum rkv_status status = store_state(disk, state, error);
    if (status == RKV_OK && disk->directory.fresh)
        status = rkv_directory_finish(&disk->directory, error);
    if (status == RKV_OK)
        status = rkv_log_begin(disk->log, !was_clean, error);
    if (status == RKV_OK)
        rkv_space_extend(disk->space);
    /* The start has renamed and removed files itself, which is no reason for a worker to look. */
    (void)rkv_health_names_changed(disk->health);
    return status;
}

static void stop_threads(struct rkv_disk *disk)
{
    rkv_jobs_close(disk->jobs);
    rkv_maintenance_close(disk->maintenance);
    if (disk->log_writer)
        rkv_log_writer_stop(disk->log_writer);
    if (disk->checkpointer)
        rkv_checkpointer_stop(disk->checkpointer);
    rkv_backup_close(disk->backup);
}

static void destroy(struct rkv_disk *disk)
{
    free(disk->checkpointer);
    rkv_log_writer_close(disk->log_writer);
    free(disk->backlog);
    free(disk->space);
    rkv_stream_close(disk->stream);
    rkv_log_close(disk->log);
    rkv_health_close(disk->health);
    rkv_lanes_close(disk->lanes);
    rkv_tree_close(&disk->tree);
    rkv_directory_close(&disk->directory);
    free(disk);
}

enum rkv_status rkv_disk_open(const struct rkv_disk_options *options, struct rkv_disk **disk,
                              struct rkv_error *error)
{
    static enum rkv_status (*const steps[])(struct rkv_disk *, struct rkv_error *) = {
        open_tree,           rkv_lanes_open,        rkv_health_open, rkv_log_open, rkv_stream_open,
        rkv_space_open,      rkv_checkpointer_open, recover,         begin_boot,   rkv_backlog_open,
        rkv_log_writer_open, rkv_backup_open,       rkv_jobs_open,
    };
    uint64_t log_bytes = options->log_bytes_max;
    if (log_bytes && (log_bytes < LOG_BYTES_MIN || log_bytes > LOG_BYTES_MAX))
        return rkv_fail(error, RKV_INVALID, "--log-size must be from %s to %s",
                        rkv_size_text(LOG_BYTES_MIN).text, rkv_size_text(LOG_BYTES_MAX).text);
    struct rkv_disk *made = rkv_part_allocate(sizeof *made, error);
    if (!made)
        return RKV_NO_RESOURCES;
    made->options = *options;
    made->options.lanes = options->lanes ? options->lanes : 1;
    enum rkv_status status = rkv_directory_open(&made->directory, options->directory, true, error);
    for (size_t i = 0; i < RKV_COUNT(steps) && status == RKV_OK; i++)
        status = steps[i](made, error);
    if (status == RKV_OK)
        status = rkv_checkpointer_start(made->checkpointer, error);
    if (status == RKV_OK)
        status = rkv_maintenance_open(made, error);
    if (status != RKV_OK) {
        stop_threads(made);
        destroy(made);
        return status;
    }
    *disk = made;
    return RKV_OK;
}

enum rkv_status rkv_disk_close(struct rkv_disk *disk, struct rkv_error *error)
{
    stop_threads(disk);
    rkv_log_check_files(disk->log);
    const char *failure = rkv_health_failure(disk->health);
    enum rkv_status status = failure ? rkv_fail(error, RKV_IO, "%s", failure)
                                     : rkv_checkpointer_run_here(disk->checkpointer, error);
    /* Blobs that were released unused must stay removed, since a clean start looks for none. */
    int code = status == RKV_OK ? rkv_folder_sync(&disk->directory.blobs) : 0;
    if (code)
        status = rkv_file_fail(error, code, "sync", &disk->directory.blobs, "");
    if (status == RKV_OK) {
        struct rkv_tree_state state = disk->tree.state;
        state.clean = 1;
        status = store_state(disk, state, error);
    }
    if (status == RKV_OK) {
        rkv_log_write_marker(disk->log);
        rkv_space_trim(disk->space);
    }
    destroy(disk);
    return status;
}
