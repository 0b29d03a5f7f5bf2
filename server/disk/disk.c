/* Opening, recovering and closing. */
#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/disk/blob.h"
#include "server/disk/replay.h"
#include "server/disk/state.h"
#include "server/report.h"

#define LOG_BYTES_MIN (2 * RKV_SEGMENT_BYTES_MIN)
#define LOG_BYTES_DEFAULT (256 * RKV_MIB)
#define LOG_BYTES_MAX (16 * RKV_GIB)
#define TXN_BYTES_MIN (64 * RKV_KIB)
#define TXN_BYTES_MAX (8 * RKV_MIB)

#define SECONDS_BEFORE_2020 1577836800ULL

/* More versions than a crash can have issued and left no trace of. */
#define VERSION_GAP ((uint64_t)1 << 20)
_Static_assert(VERSION_GAP > RKV_UNSYNCED_BYTES_MAX / sizeof(struct rkv_logged), "too small a gap");

void rkv_disk_fail(struct rkv_disk *disk, const struct rkv_error *cause)
{
    rkv_lock(&disk->mutex);
    bool first = !disk->failed;
    if (first)
        disk->failure = *cause;
    disk->failed = true;
    rkv_wake_all(&disk->progress);
    rkv_unlock(&disk->mutex);
    rkv_disk_signal(disk);
    if (first)
        rkv_report(RKV_ERROR, "%s; no write is accepted until the server is restarted",
                   cause->text);
}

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

static enum rkv_status fold_everything(struct rkv_disk *disk, struct rkv_error *error)
{
    enum rkv_status status = disk->frozen ? rkv_checkpoint_fold(disk, error) : RKV_OK;
    if (status == RKV_OK)
        status = rkv_checkpoint_freeze(disk, error);
    if (status == RKV_OK)
        status = rkv_checkpoint_fold(disk, error);
    return status == RKV_OK ? rkv_checkpoint_collect(disk, error) : status;
}

/* The log may have been read from the page cache. Folding it is what makes it durable. */
static enum rkv_status recover(struct rkv_disk *disk, struct rkv_error *error)
{
    bool clean = disk->tree.state.clean;
    enum rkv_status status = rkv_replay(&disk->directory, &disk->tree.state, &disk->active, error);
    if (status == RKV_OK)
        status = rkv_tree_measure(&disk->tree, &disk->usage, error);
    if (status != RKV_OK)
        return status;
    if (!clean) {
        /* So may LMDB's last commit, and the next is about to reuse pages on the strength of it. */
        int code = rkv_file_sync(disk->tree.fd);
        if (!code)
            code = rkv_folder_sync(&disk->directory.root);
        if (code)
            return rkv_file_fail(error, code, "sync", &disk->directory.root, RKV_TREE_FILE);
        disk->counts.replayed = disk->active->records;
        rkv_report(RKV_INFO, "%s was not closed cleanly; replaying %lu changes",
                   disk->directory.root.path, disk->counts.replayed);
        rkv_space_extend(disk);
    }
    disk->appended = disk->settled = disk->active->start + disk->active->used;
    /* Reaping can wait for the keeper: a start must not take longer for the time spent stopped. */
    if (clean)
        disk->usage.next_expiry_ms = UINT64_MAX;
    status = fold_everything(disk, error);
    if (status != RKV_OK)
        return status;
    disk->appended = disk->settled = disk->active->start = 0;
    struct rkv_error why;
    if (!clean && rkv_blob_sweep(&disk->directory.blobs, &disk->tree, &why) != RKV_OK)
        rkv_report(RKV_WARNING, "unused long values were not removed: %s", why.text);
    return RKV_OK;
}

/* A new salt disowns all that is in the log's files. */
static enum rkv_status begin_boot(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_tree_state state = disk->tree.state;
    bool was_clean = state.clean;
    uint64_t random[2];
    if (getrandom(random, sizeof random, 0) != sizeof random)
        return rkv_fail_errno(error, RKV_IO, errno, "get random bytes");
    state.boot = first_version(&state);
    /* A member's version names its place in the shard's history, and new ones come from etcd. */
    if (!disk->sharing.backlog_bytes)
        state.version = state.boot;
    disk->version = disk->backlog.oldest_version = state.version;
    disk->next_blob_id = random[0];
    state.salt = random[1];
    state.folded = state.clean = 0;
    enum rkv_status status = store_state(disk, state, error);
    if (status == RKV_OK && disk->directory.fresh)
        status = rkv_directory_finish(&disk->directory, error);
    if (status == RKV_OK)
        status = rkv_log_open(&disk->log, &disk->directory.log, disk->log_bytes_max, &state, error);
    if (status == RKV_OK && !was_clean)
        status = rkv_log_sync_files(&disk->log, error);
    if (status == RKV_OK)
        rkv_space_extend(disk);
    return status;
}

static enum rkv_status start_threads(struct rkv_disk *disk, bool try_io_uring,
                                     struct rkv_error *error)
{
    enum rkv_status status =
        rkv_writer_create(try_io_uring, disk->sync ? disk->signal_fd : -1, &disk->writer, error);
    if (status == RKV_OK && !disk->sync)
        status = rkv_thread_start(&disk->flusher, "rkv-flush", rkv_flusher_run, disk, error);
    if (status == RKV_OK)
        status = rkv_thread_start(&disk->checkpointer, "rkv-checkpoint", rkv_checkpointer_run, disk,
                                  error);
    if (status == RKV_OK)
        status = rkv_thread_start(&disk->keeper, "rkv-upkeep", rkv_keeper_run, disk, error);
    if (status == RKV_OK)
        status = rkv_pool_start(&disk->readers, "rkv-read", error);
    return status == RKV_OK ? rkv_pool_start(&disk->blob_workers, "rkv-blob", error) : status;
}

static void stop_threads(struct rkv_disk *disk)
{
    rkv_pool_stop(&disk->readers);
    rkv_pool_stop(&disk->blob_workers);
    rkv_lock(&disk->mutex);
    disk->stopping = true;
    rkv_wake_all(&disk->flusher_work);
    rkv_wake_all(&disk->checkpoint_work);
    rkv_wake_all(&disk->keeper_work);
    rkv_unlock(&disk->mutex);
    rkv_thread_join(&disk->keeper);
    rkv_thread_join(&disk->flusher);
    rkv_thread_join(&disk->checkpointer);
    rkv_thread_join(&disk->backup.thread);
}

static void destroy(struct rkv_disk *disk)
{
    rkv_writer_destroy(disk->writer);
    rkv_backlog_close(&disk->backlog);
    rkv_table_release(disk->active);
    rkv_table_release(disk->frozen);
    rkv_log_close(&disk->log);
    rkv_tree_close(&disk->tree);
    rkv_directory_close(&disk->directory);
    rkv_file_close(&disk->signal_fd);
    rkv_file_close(&disk->watch_fd);
    free(disk);
}

static void choose_sizes(struct rkv_disk *disk, uint64_t log_bytes)
{
    uint64_t total_bytes;
    uint64_t free_bytes;
    if (!log_bytes) {
        log_bytes = LOG_BYTES_DEFAULT;
        if (rkv_folder_space(&disk->directory.root, &total_bytes, &free_bytes) == 0 && total_bytes)
            log_bytes = rkv_max(rkv_min(log_bytes, total_bytes / 8), LOG_BYTES_MIN);
    }
    disk->log_bytes_max = log_bytes;
    /* Two tables, and some room in the log for the segments that they only part fill. */
    disk->table_bytes_max = log_bytes / 16 * 7;
    disk->append_bytes_max = rkv_max(rkv_min(log_bytes / 16, RKV_UNSYNCED_BYTES_MAX),
                                     RKV_LOGGED_BYTES_MAX + sizeof(struct rkv_logged));
    disk->txn_bytes = rkv_max(rkv_min(log_bytes / 16, TXN_BYTES_MAX), TXN_BYTES_MIN);
}

/* Absolute, since the path is given to clients. */
static enum rkv_status choose_backup_parent(struct rkv_disk *disk,
                                            const struct rkv_disk_options *options,
                                            struct rkv_error *error)
{
    const char *base = options->backup_directory ? options->backup_directory : options->directory;
    char here[RKV_PATH_BYTES] = "";
    if (base[0] != '/' && !getcwd(here, sizeof here))
        return rkv_fail_errno(error, RKV_IO, errno, "find the current directory");
    rkv_format(disk->backup.parent, sizeof disk->backup.parent, "%s%s%s%s", here, *here ? "/" : "",
               base, options->backup_directory ? "" : "/backups");
    return RKV_OK;
}

enum rkv_status rkv_disk_open(const struct rkv_disk_options *options, struct rkv_disk **disk,
                              struct rkv_error *error)
{
    uint64_t log_bytes = options->log_bytes_max;
    if (log_bytes && (log_bytes < LOG_BYTES_MIN || log_bytes > LOG_BYTES_MAX))
        return rkv_fail(error, RKV_INVALID, "--log-size must be from %s to %s",
                        rkv_size_text(LOG_BYTES_MIN).text, rkv_size_text(LOG_BYTES_MAX).text);
    struct rkv_disk *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to open %s", options->directory);
    made->sync = options->sync;
    made->now_ms = options->now_ms;
    made->sharing = options->sharing;
    made->gate = RKV_GATE_OPEN;
    made->horizon_max_ms = made->sharing.backlog_bytes ? 0 : UINT64_MAX;
    made->signal_fd = made->watch_fd = -1;
    rkv_mutex_init(&made->mutex);
    rkv_mutex_init(&made->index_mutex);
    rkv_mutex_init(&made->space_mutex);
    rkv_condition_init(&made->progress);
    rkv_condition_init(&made->flusher_work);
    rkv_condition_init(&made->checkpoint_work);
    rkv_condition_init(&made->keeper_work);
    rkv_list_init(&made->tickets);
    rkv_list_init(&made->checkpoint_jobs);
    rkv_pool_init(&made->readers, made);
    rkv_pool_init(&made->blob_workers, made);

    enum rkv_status status = rkv_directory_open(&made->directory, options->directory, true, error);
    if (status == RKV_OK)
        status = choose_backup_parent(made, options, error);
    if (status == RKV_OK && (made->signal_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        status = rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "create an eventfd");
    if (status == RKV_OK) {
        choose_sizes(made, log_bytes);
        status = rkv_tree_open(&made->tree, &made->directory.root,
                               made->directory.fresh ? RKV_TREE_CREATE : RKV_TREE_WRITE,
                               4 * made->log_bytes_max, error);
    }
    if (status == RKV_OK && made->sharing.backlog_bytes)
        status = rkv_backlog_open(&made->backlog, made->sharing.backlog_bytes, error);
    if (status == RKV_OK)
        status = recover(made, error);
    if (status == RKV_OK)
        status = begin_boot(made, error);
    if (status == RKV_OK)
        status = rkv_missing_prepare(made, error);
    if (status == RKV_OK)
        status = start_threads(made, options->try_io_uring, error);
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
    RKV_ASSERT(rkv_list_empty(&disk->tickets));
    stop_threads(disk);
    rkv_missing_check_all(disk);
    enum rkv_status status = disk->failed ? rkv_fail(error, RKV_IO, "%s", disk->failure.text)
                                          : fold_everything(disk, error);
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
        rkv_log_witness(&disk->log, disk->durable, disk->durable_slot);
        rkv_space_trim(disk);
    }
    destroy(disk);
    return status;
}
