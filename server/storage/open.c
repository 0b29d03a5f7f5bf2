/* Opening, recovering and closing. */
#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/runtime/report.h"
#include "server/storage/archive.h"
#include "server/storage/backlog.h"
#include "server/storage/backup.h"
#include "server/storage/blob.h"
#include "server/storage/builder.h"
#include "server/storage/checkpointer.h"
#include "server/storage/collector.h"
#include "server/storage/health.h"
#include "server/storage/jobs.h"
#include "server/storage/lanes.h"
#include "server/storage/log_writer.h"
#include "server/storage/maintenance.h"
#include "server/storage/manifest.h"
#include "server/storage/offline/migrate.h"
#include "server/storage/space.h"

#define LOG_BYTES_MIN (2 * RKV_SEGMENT_BYTES_MIN)
#define LOG_BYTES_MAX (16 * RKV_GIB)
#define TXN_BYTES_MIN (64 * RKV_KIB)
#define TXN_BYTES_MAX (8 * RKV_MIB)

#define SECONDS_BEFORE_2020 1577836800ULL

/* More versions than a crash can have issued and left no trace of. */
#define VERSION_GAP ((uint64_t)1 << 20)
_Static_assert(VERSION_GAP > RKV_UNSYNCED_BYTES_MAX / sizeof(struct rkv_logged), "too small a gap");

/* A boot starts from the time since 2020, in units of 2^-32 s, which versions can never outrun. So
 * a restored backup, which knows nothing of later versions, does not repeat them either. */
static uint64_t first_version(const struct rkv_manifest *state)
{
    struct timespec now = rkv_timespec(rkv_clock_ns(CLOCK_REALTIME));
    uint64_t seconds = (uint64_t)now.tv_sec - SECONDS_BEFORE_2020;
    /* A clock before 2020, or so late that versions would near 2^63, is ignored. */
    uint64_t by_clock =
        seconds < INT32_MAX - (1 << 24) ? seconds << 32 | (uint64_t)now.tv_nsec * 4 : 0;
    return rkv_max(by_clock, rkv_max(state->version + VERSION_GAP, state->boot + 1));
}

static void choose_sizes(struct rkv_disk *disk)
{
    struct rkv_disk_options *options = &disk->options;
    uint64_t log_bytes = options->log_bytes_max, total_bytes, free_bytes;
    if (!log_bytes) {
        log_bytes = RKV_LOG_BYTES_DEFAULT;
        if (rkv_folder_space(rkv_directory_root(&disk->directory), &total_bytes, &free_bytes) ==
                0 &&
            total_bytes)
            log_bytes = rkv_max(rkv_min(log_bytes, total_bytes / 8), LOG_BYTES_MIN);
    }
    options->log_bytes_max = disk->working_bytes = log_bytes;
    if (options->budget_bytes)
        disk->working_bytes = rkv_min(log_bytes, rkv_max(options->budget_bytes / 4, LOG_BYTES_MIN));
    if (!options->trees)
        options->trees = rkv_trees_for(disk->working_bytes, options->lanes - 1);
    /* Two memtables, and some room in the log for the segments that they only part fill. */
    disk->memtable_bytes_max = disk->working_bytes / 16 * 7;
    disk->append_bytes_max = rkv_max(rkv_min(log_bytes / 16, RKV_UNSYNCED_BYTES_MAX),
                                     RKV_LOGGED_BYTES_MAX + sizeof(struct rkv_logged));
}

uint64_t rkv_disk_descriptors_max(unsigned lanes)
{
    /* Segments, one more for each thread that reads them, the log's, and all that a backup has. */
    const uint64_t others = 16;
    return rkv_segment_files_max() + 2 * (uint64_t)rkv_pool_threads(lanes) + RKV_LOG_SPARES_MAX +
           3 * (uint64_t)RKV_TREES_MAX + others;
}

static enum rkv_status open_store(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_directory *directory = &disk->directory;
    choose_sizes(disk);
    struct rkv_build_plan plan = {.trees = disk->options.trees,
                                  .log_bytes = disk->working_bytes,
                                  .try_io_uring = disk->options.try_io_uring};
    struct rkv_builder *builder = NULL;
    enum rkv_status status = RKV_OK;
    if (directory->format < RKV_DISK_FORMAT)
        status = directory->format ? rkv_migrate(directory, plan, error)
                                   : rkv_builder_open(directory, plan, &builder, error);
    if (status == RKV_OK && builder)
        status = rkv_builder_finish(builder, error);
    rkv_builder_close(builder);

    struct rkv_manifest manifest;
    if (status == RKV_OK)
        status = rkv_manifest_read(rkv_directory_root(directory), &manifest, error);
    if (status == RKV_OK && manifest.origin)
        status = rkv_directory_drop_old(directory, error);
    manifest.origin = 0;
    if (status == RKV_OK)
        status = rkv_directory_enter(directory, true, error);
    if (status == RKV_OK)
        status = rkv_directory_match_drives(directory, &manifest, true, error);
    if (status != RKV_OK)
        return status;
    uint64_t txn_bytes =
        rkv_min(disk->working_bytes / 16, TXN_BYTES_MAX) / rkv_min(manifest.trees, 4);
    disk->txn_bytes = rkv_max(txn_bytes, TXN_BYTES_MIN);
    return rkv_store_open(&disk->store, directory, &manifest, disk->working_bytes, error);
}

/* The stream has replayed the log, perhaps from the page cache. A checkpoint makes that durable. */
static enum rkv_status recover(struct rkv_disk *disk, struct rkv_error *error)
{
    /* Even if it is clean, since a kill may have come just before the sync that says so. */
    enum rkv_status status = rkv_store_sync(&disk->store, error);
    if (status != RKV_OK)
        return status;
    if (!disk->store.manifest.clean) {
        disk->counts.replayed_changes = rkv_stream_state(disk->stream).active.records;
        rkv_report(RKV_INFO, "%s was not closed cleanly; replaying %lu changes",
                   rkv_directory_root(&disk->directory)->path, disk->counts.replayed_changes);
        rkv_space_extend(disk->space);
    }
    return rkv_checkpointer_run_here(disk->checkpointer, error);
}

static uint64_t stamp_of(const struct rkv_manifest *manifest)
{
    const uint64_t parts[] = {manifest->salt, manifest->boot, manifest->version};
    return rkv_checksum(parts, sizeof parts, 0) | 1;
}

static void tell_stamp(const struct rkv_disk *disk, uint64_t stamp)
{
    if (disk->options.stamped)
        disk->options.stamped(disk->options.stamp_context, stamp, stamp_of(&disk->store.manifest));
}

/* The new log begins with a segment that does not exist yet. */
static enum rkv_status begin_boot(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_store *store = &disk->store;
    struct rkv_manifest *manifest = &store->manifest;
    uint64_t found = stamp_of(manifest);
    manifest->boot = first_version(manifest);
    /* A member's version names its place in the shard's history, and new ones come from etcd. */
    if (!disk->options.sharing.backlog_bytes)
        manifest->version = manifest->boot;
    tell_stamp(disk, found);
    rkv_stream_restart(disk->stream, manifest->version);
    manifest->checkpointed = manifest->clean = 0;
    enum rkv_status status = rkv_store_count(store, 0, error);
    manifest->log_segment = rkv_segment_figures(store->segments).next_id;
    if (status == RKV_OK)
        status = rkv_store_commit(store, error);
    if (status != RKV_OK)
        return status;
    rkv_segment_set_sweep(store->segments, false);
    status = rkv_log_begin(disk->log, error);
    if (status != RKV_OK)
        return status;
    rkv_segment_set_stock(store->segments);
    rkv_space_extend(disk->space);
    /* The start has renamed and removed files itself, which is no reason for a worker to look. */
    rkv_health_watch(disk->health);
    return RKV_OK;
}

static void stop_threads(struct rkv_disk *disk)
{
    rkv_jobs_close(disk->jobs);
    rkv_maintenance_close(disk->maintenance);
    rkv_archive_close(disk->archive);
    rkv_collector_close(disk->collector);
    if (disk->log_writer)
        rkv_log_writer_stop(disk->log_writer);
    if (disk->checkpointer)
        rkv_checkpointer_stop(disk->checkpointer);
    rkv_backup_close(disk->backup);
}

static void destroy(struct rkv_disk *disk)
{
    rkv_checkpointer_close(disk->checkpointer);
    rkv_log_writer_close(disk->log_writer);
    rkv_blobs_close(disk->blobs);
    rkv_backlog_close(disk->backlog);
    free(disk->space);
    rkv_stream_close(disk->stream);
    rkv_log_close(disk->log);
    rkv_health_close(disk->health);
    rkv_lanes_close(disk->lanes);
    rkv_store_close(&disk->store);
    rkv_directory_close(&disk->directory);
    free(disk);
}

enum rkv_status rkv_disk_open(const struct rkv_disk_options *options, struct rkv_disk **disk,
                              struct rkv_error *error)
{
    static enum rkv_status (*const steps[])(struct rkv_disk *, struct rkv_error *) = {
        open_store,      rkv_lanes_open,     rkv_health_open,       rkv_log_open,
        rkv_stream_open, rkv_space_open,     rkv_checkpointer_open, recover,
        begin_boot,      rkv_backlog_open,   rkv_blobs_open,        rkv_log_writer_open,
        rkv_backup_open, rkv_collector_open, rkv_archive_open,      rkv_jobs_open,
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
    enum rkv_status status = rkv_directory_open(&made->directory, options->directory,
                                                options->more_directories, true, error);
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
    rkv_health_check_files(disk->health);
    const char *failure = rkv_health_failure(disk->health);
    enum rkv_status status = failure ? rkv_fail(error, RKV_IO, "%s", failure)
                                     : rkv_checkpointer_run_here(disk->checkpointer, error);
    if (status == RKV_OK) {
        disk->store.manifest.clean = 1;
        /* A power cut can bring back a file that was removed, so its id must not be used again. */
        disk->store.manifest.log_segment = rkv_segment_figures(disk->store.segments).next_id;
        status = rkv_store_commit(&disk->store, error);
    }
    if (status == RKV_OK) {
        rkv_log_end(disk->log);
        rkv_space_trim(disk->space);
        tell_stamp(disk, stamp_of(&disk->store.manifest));
    }
    destroy(disk);
    return status;
}
