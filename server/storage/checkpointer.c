#include "server/storage/checkpointer.h"

#include "common/base/clock.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/backlog.h"
#include "server/storage/health.h"
#include "server/storage/lanes.h"
#include "server/storage/log_writer.h"
#include "server/storage/space.h"

#define RETRY_MS 200

/* On a disk that is short of room. Its list of freed pages fits in one page, so it needs no run of
 * free ones. */
#define SMALL_TXN_BYTES (256 * RKV_KIB)

/* Expired keys may add this much to a checkpoint's work, beyond doubling it. */
#define REAP_KEYS_MIN 50000

struct rkv_checkpointer {
    struct rkv_disk *disk;
    struct rkv_sleeper sleeper;
    struct rkv_memtable *frozen;
    _Atomic unsigned progress; /* through it, up to RKV_PROGRESS_WHOLE */
    struct rkv_list frozen_moves;
    uint64_t frozen_batch;
    _Atomic uint64_t applied_batch,
        used_batch; /* the second is the last that moves were added to */

    pthread_mutex_t mutex; /* guards the rest */
    struct rkv_list jobs, moves;
    uint64_t batch, move_count; /* of `moves` */
};

enum rkv_status rkv_checkpointer_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_checkpointer *checkpointer = disk->checkpointer =
        rkv_part_allocate(sizeof *checkpointer, error);
    if (!checkpointer)
        return RKV_NO_RESOURCES;
    checkpointer->disk = disk;
    rkv_sleeper_init(&checkpointer->sleeper);
    rkv_mutex_init(&checkpointer->mutex);
    rkv_list_init(&checkpointer->jobs);
    rkv_list_init(&checkpointer->moves);
    rkv_list_init(&checkpointer->frozen_moves);
    checkpointer->batch = 1;
    return RKV_OK;
}

void rkv_checkpointer_close(struct rkv_checkpointer *checkpointer)
{
    if (!checkpointer)
        return;
    rkv_moves_free(&checkpointer->moves);
    rkv_moves_free(&checkpointer->frozen_moves);
    free(checkpointer);
}

void rkv_checkpointer_request(struct rkv_checkpointer *checkpointer, struct rkv_disk_job *job)
{
    if (job) {
        rkv_lock(&checkpointer->mutex);
        rkv_list_append(&checkpointer->jobs, &job->node);
        rkv_unlock(&checkpointer->mutex);
    }
    rkv_sleeper_wake(&checkpointer->sleeper);
}

uint64_t rkv_checkpointer_due_fill(struct rkv_disk *disk)
{
    return disk->memtable_bytes_max / 8 * 7;
}

/* During a checkpoint the new memtable may fill only as the old one drains. Writers that outrun
 * LMDB are thus held to its pace all along, and do not meet a wall at the end. */
uint64_t rkv_checkpointer_fill_max(const struct rkv_checkpointer *checkpointer,
                                   const struct rkv_stream_state *state)
{
    uint64_t quarter = checkpointer->disk->memtable_bytes_max / 4;
    unsigned progress = state->checkpointing ? checkpointer->progress : RKV_PROGRESS_WHOLE;
    return quarter + 3 * quarter * progress / RKV_PROGRESS_WHOLE;
}

bool rkv_checkpointer_can_reap(const struct rkv_checkpointer *checkpointer,
                               const struct rkv_stream_state *state)
{
    struct rkv_disk *disk = checkpointer->disk;
    return rkv_space_state(disk->space).usage.next_expiry_ms <=
           rkv_min(disk->options.now_ms(), state->horizon_max_ms);
}

uint64_t rkv_checkpointer_add_moves(struct rkv_checkpointer *checkpointer, struct rkv_list *moves,
                                    uint64_t *count)
{
    rkv_lock(&checkpointer->mutex);
    rkv_list_splice(&checkpointer->moves, moves);
    *count = checkpointer->move_count += *count;
    uint64_t batch = checkpointer->batch;
    checkpointer->used_batch = batch;
    rkv_unlock(&checkpointer->mutex);
    return batch;
}

bool rkv_checkpointer_has_moves(const struct rkv_checkpointer *checkpointer)
{
    return checkpointer->used_batch > checkpointer->applied_batch;
}

static enum rkv_status freeze(struct rkv_checkpointer *checkpointer, struct rkv_error *error)
{
    checkpointer->progress = 0;
    enum rkv_status status =
        rkv_stream_freeze(checkpointer->disk->stream, &checkpointer->frozen, error);
    /* This checkpoint answers every request so far, except a job that came after it began. */
    rkv_lock(&checkpointer->mutex);
    checkpointer->sleeper.woken = !rkv_list_empty(&checkpointer->jobs);
    rkv_list_splice(&checkpointer->frozen_moves, &checkpointer->moves);
    checkpointer->frozen_batch = checkpointer->batch++;
    checkpointer->move_count = 0;
    rkv_unlock(&checkpointer->mutex);
    return status;
}

/* LMDB must not show a change before it is committed, and its ticket has returned. */
static enum rkv_status await_commit(struct rkv_checkpointer *checkpointer, uint64_t end,
                                    struct rkv_error *error)
{
    struct rkv_disk *disk = checkpointer->disk;
    if (rkv_log_writer_committed(disk->log_writer) < end)
        rkv_disk_signal(disk);
    while (rkv_log_writer_committed(disk->log_writer) < end) {
        if (rkv_health_failure(disk->health))
            return rkv_health_check(disk->health, error);
        if (checkpointer->sleeper.stopping)
            return rkv_fail(error, RKV_CANCELLED, "the server is stopping");
        rkv_nap();
    }
    rkv_lanes_await(disk->lanes, end);
    (void)rkv_backlog_catch_up(disk->backlog, end); /* maintenance sees to the archive */
    return RKV_OK;
}

/* All trees hold the frozen memtable: the log may now begin after it. */
static enum rkv_status record_checkpoint(struct rkv_checkpointer *checkpointer, uint64_t end,
                                         struct rkv_error *error)
{
    struct rkv_disk *disk = checkpointer->disk;
    struct rkv_manifest *manifest = &disk->store.manifest;
    manifest->checkpointed = end;
    manifest->log_segment = rkv_max(manifest->log_segment, rkv_log_first_needed(disk->log, end));
    if (checkpointer->frozen->tally.bytes)
        manifest->version = checkpointer->frozen->version;
    return rkv_store_commit(&disk->store, error);
}

static enum rkv_status give_back_space(struct rkv_checkpointer *checkpointer, uint64_t end,
                                       struct rkv_error *error)
{
    struct rkv_disk *disk = checkpointer->disk;
    enum rkv_status status = rkv_store_count(&disk->store, checkpointer->frozen_batch, error);
    if (status != RKV_OK)
        return status;
    rkv_log_release(disk->log, end);
    rkv_segment_set_sweep(disk->store.segments, rkv_space_state(disk->space).short_of_room);
    return RKV_OK;
}

/* `live` says that writers are running. */
static enum rkv_status apply_frozen(struct rkv_checkpointer *checkpointer, bool live,
                                    struct rkv_error *error)
{
    struct rkv_disk *disk = checkpointer->disk;
    struct rkv_memtable *memtable = checkpointer->frozen;
    uint64_t end = memtable->start + memtable->tally.bytes;
    enum rkv_status status = live ? await_commit(checkpointer, end, error) : RKV_OK;
    if (status == RKV_OK && !memtable->placements)
        status = rkv_log_place(disk->log, memtable, error);
    if (status != RKV_OK)
        return status;
    struct rkv_space_state space = rkv_space_state(disk->space);
    struct rkv_view view = {0};
    struct rkv_checkpoint checkpoint = {
        .memtable = memtable,
        .view = &view,
        .moves = &checkpointer->frozen_moves,
        .horizon_ms = rkv_stream_state(disk->stream).horizon_ms,
        .reap_max = memtable->tally.records + REAP_KEYS_MIN,
        .txn_bytes = space.short_of_room || space.checkpoint_blocked
                         ? rkv_min(disk->txn_bytes, SMALL_TXN_BYTES)
                         : disk->txn_bytes,
        /* Two at least, so that one's pages are written while the other's are changed. */
        .threads = (unsigned)rkv_max(disk->options.lanes - 1, 2),
        .progress = &checkpointer->progress,
    };
    bool starting = !live && !checkpointer->sleeper.stopping;
    bool idle = !memtable->tally.bytes && rkv_list_empty(checkpoint.moves) &&
                (starting || space.usage.next_expiry_ms > checkpoint.horizon_ms);

    uint64_t started_ns = rkv_now_ns();
    rkv_lock(rkv_stream_index_mutex(disk->stream));
    status = rkv_memtable_index(memtable, memtable->tally.bytes, error);
    rkv_view_add(&view, memtable);
    rkv_unlock(rkv_stream_index_mutex(disk->stream));
    if (status == RKV_OK && !idle)
        status = rkv_checkpoint_apply(&disk->store, &checkpoint, error);
    rkv_view_release(&view);
    if (status == RKV_OK && !idle)
        status = record_checkpoint(checkpointer, end, error);
    /* Until a new boot has begun, another crash would read the old log again. */
    if (status == RKV_OK && !starting)
        status = give_back_space(checkpointer, end, error);
    if (status == RKV_OK)
        status = rkv_space_measure(disk->space, error);
    if (status != RKV_OK)
        return status;

    disk->counts.checkpoints += !idle;
    disk->counts.checkpoint_ns += rkv_now_ns() - started_ns;
    disk->counts.expired_keys += checkpoint.reaped;
    space = rkv_space_state(disk->space);
    rkv_stream_retire(disk->stream, space.usage.charge);
    checkpointer->frozen = NULL;
    checkpointer->applied_batch = checkpointer->frozen_batch;
    rkv_moves_free(&checkpointer->frozen_moves);
    if (space.usage.next_expiry_ms <= checkpoint.horizon_ms)
        rkv_checkpointer_request(checkpointer, NULL);
    return RKV_OK;
}

static enum rkv_status run_checkpoint(struct rkv_checkpointer *checkpointer, bool live,
                                      struct rkv_error *error)
{
    enum rkv_status status = rkv_health_check(checkpointer->disk->health, error);
    /* The memtable of an attempt that found no room comes first. */
    if (status == RKV_OK && checkpointer->frozen)
        status = apply_frozen(checkpointer, live, error);
    if (status == RKV_OK)
        status = freeze(checkpointer, error);
    return status == RKV_OK ? apply_frozen(checkpointer, live, error) : status;
}

enum rkv_status rkv_checkpointer_run_here(struct rkv_checkpointer *checkpointer,
                                          struct rkv_error *error)
{
    return run_checkpoint(checkpointer, false, error);
}

/* Returns whether it is worth another try. */
static bool handle_failure(struct rkv_disk *disk, enum rkv_status status,
                           const struct rkv_error *error)
{
    if (status != RKV_FULL && status != RKV_NO_RESOURCES) {
        if (status != RKV_CANCELLED)
            rkv_health_fail(disk->health, error);
        return false;
    }
    if (!rkv_space_state(disk->space).checkpoint_blocked)
        rkv_report(RKV_WARNING, "a checkpoint must wait: %s", error->text);
    rkv_space_set_blocked(disk->space, status == RKV_FULL);
    for (unsigned i = 0; i < disk->store.manifest.trees; i++)
        rkv_tree_evict_long(&disk->store.trees[i]);
    return true;
}

static void *run(void *argument)
{
    struct rkv_checkpointer *checkpointer = argument;
    struct rkv_disk *disk = checkpointer->disk;
    while (rkv_sleeper_sleep(&checkpointer->sleeper, RKV_UNTIL_WOKEN)) {
        struct rkv_list jobs;
        rkv_list_init(&jobs);
        rkv_lock(&checkpointer->mutex);
        rkv_list_splice(&jobs, &checkpointer->jobs);
        rkv_unlock(&checkpointer->mutex);

        struct rkv_error error = {""};
        enum rkv_status status = run_checkpoint(checkpointer, true, &error);
        if (status == RKV_OK) {
            rkv_space_trim(disk->space);
            rkv_space_extend(disk->space);
        }
        bool retry = status != RKV_OK && handle_failure(disk, status, &error);
        for (struct rkv_list *node; (node = rkv_list_take(&jobs));) {
            struct rkv_disk_job *job = RKV_CONTAINER(node, struct rkv_disk_job, node);
            job->done(job, status, status == RKV_OK ? "" : error.text);
        }
        if (!retry)
            continue;
        /* Requests do not cut this short, since refused writers make them all the time. */
        for (unsigned ms = 0; ms < RETRY_MS && !checkpointer->sleeper.stopping; ms++)
            rkv_nap();
        rkv_checkpointer_request(checkpointer, NULL);
    }
    return NULL;
}

enum rkv_status rkv_checkpointer_start(struct rkv_checkpointer *checkpointer,
                                       struct rkv_error *error)
{
    checkpointer->sleeper.woken = false; /* maintenance decides when expired keys are due */
    return rkv_thread_start(&checkpointer->sleeper.thread, "rkv-checkpoint", run, checkpointer,
                            error);
}

void rkv_checkpointer_stop(struct rkv_checkpointer *checkpointer)
{
    rkv_sleeper_stop(&checkpointer->sleeper);
}
