#include "server/storage/collector.h"

#include "common/base/clock.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/checkpointer.h"
#include "server/storage/health.h"
#include "server/storage/packer.h"
#include "server/storage/read.h"
#include "server/storage/space.h"
#include "server/storage/walk.h"

#define TICK_MS 500
#define QUIET_NS RKV_NS_PER_S
#define PART_BYTES RKV_MIB
#define NO_LIMIT UINT64_MAX

/* What a move takes of memory, with a key of the usual length. */
#define MOVE_BYTES 128

struct rkv_collector {
    struct rkv_disk *disk;
    struct rkv_sleeper sleeper;
    _Atomic bool hurried;
    _Atomic uint64_t allowance;
    _Atomic uint64_t blocked_changes; /* the segments' count of them when it last failed, or 0 */

    /* The thread's own. */
    uint64_t written, written_ns; /* what writers had written, and when that last changed */
    uint64_t resting_until_ns;
    struct rkv_range_reader walker, reader;
    struct rkv_spool spool;
    struct rkv_list moves;
    uint64_t move_count, moved_bytes;
    char part[PART_BYTES];
};

void rkv_collector_wake(struct rkv_collector *collector)
{
    rkv_sleeper_wake(&collector->sleeper);
}

void rkv_collector_hurry(struct rkv_collector *collector)
{
    if (!atomic_exchange(&collector->hurried, true))
        rkv_collector_wake(collector);
}

bool rkv_collector_is_hopeful(struct rkv_collector *collector)
{
    struct rkv_segment_figures figures = rkv_segment_figures(collector->disk->store.segments);
    return rkv_checkpointer_has_moves(collector->disk->checkpointer) ||
           (figures.has_sparse && collector->blocked_changes != figures.changes);
}

uint64_t rkv_collector_allowance(const struct rkv_collector *collector)
{
    return collector->allowance;
}

/* ---- One segment */

/* The memtables are left out. If they replace the value, its move will just not count. */
static enum rkv_status find_live(struct rkv_store *store, const struct rkv_walked_value *value,
                                 struct rkv_stored *stored, struct rkv_error *error)
{
    struct rkv_disk_snapshot snapshot;
    struct rkv_resolved found;
    enum rkv_status status =
        rkv_disk_snapshot_of_index(store, rkv_tree_bit(store, value->key), &snapshot, error);
    if (status == RKV_OK)
        status = rkv_disk_snapshot_find(&snapshot, value->key, &found, error);
    rkv_disk_snapshot_release(&snapshot);
    if (status != RKV_OK)
        return status;
    *stored = found.stored;
    return memcmp(&stored->reference.extent, &value->extent, sizeof value->extent) == 0
               ? RKV_OK
               : RKV_NOT_FOUND;
}

static enum rkv_status copy_long(struct rkv_collector *collector, struct rkv_bytes key,
                                 const struct rkv_stored *stored, struct rkv_extent *to,
                                 struct rkv_error *error)
{
    struct rkv_packer *packer = &collector->spool.packer;
    struct rkv_resolved value = {.stored = *stored};
    uint64_t bytes = stored->reference.extent.bytes;
    enum rkv_status status = RKV_OK;
    *to = rkv_packer_begin_long(packer, key, stored->reference.id, bytes).extent;
    for (uint64_t at = 0; at < bytes; at += PART_BYTES) {
        struct rkv_buffer part = {collector->part, rkv_min(PART_BYTES, bytes - at)};
        if (status == RKV_OK)
            status = rkv_resolved_read(&collector->reader, collector->disk->store.segments, NULL,
                                       &value, NULL, at, part, error);
        rkv_packer_add_part(packer,
                            (struct rkv_bytes){status == RKV_OK ? part.data : NULL, part.size});
    }
    return status;
}

static enum rkv_status copy_value(struct rkv_collector *collector,
                                  const struct rkv_walked_value *value,
                                  const struct rkv_stored *stored, struct rkv_value_move *move,
                                  struct rkv_error *error)
{
    bool is_long = stored->form == RKV_FORM_LONG;
    if (!is_long && rkv_value_sum(value->value) != stored->value_sum)
        return rkv_fail(error, RKV_CORRUPT, "it fails its checksum, at offset %u of segment %016lx",
                        value->extent.offset, value->extent.segment);
    uint64_t cost = rkv_extent_cost(value->key.size, value->extent.bytes);
    enum rkv_status status = rkv_spool_make_room(&collector->spool, cost, error);
    if (status == RKV_OK && is_long)
        status = copy_long(collector, value->key, stored, &move->to, error);
    else if (status == RKV_OK)
        move->to = rkv_packer_add(&collector->spool.packer, value->key, value->value);
    collector->moved_bytes += status == RKV_OK ? cost : 0;
    return status;
}

/* A damaged value stays where it is, and keeps its segment. */
static enum rkv_status move_if_live(void *context, const struct rkv_walked_value *value,
                                    struct rkv_error *error)
{
    struct rkv_collector *collector = context;
    if (collector->sleeper.stopping)
        return rkv_fail(error, RKV_CANCELLED, "the server is stopping");
    struct rkv_stored stored;
    struct rkv_value_move *move = NULL;
    enum rkv_status status = find_live(&collector->disk->store, value, &stored, error);
    if (status == RKV_OK)
        status = (move = malloc(sizeof *move + value->key.size))
                     ? copy_value(collector, value, &stored, move, error)
                     : rkv_fail(error, RKV_NO_RESOURCES, "no memory to collect garbage");
    if (status == RKV_OK && move) {
        move->from = value->extent;
        move->key_bytes = value->key.size;
        rkv_copy(move->key, value->key);
        rkv_list_append(&collector->moves, &move->node);
        collector->move_count += 1 + value->key.size / MOVE_BYTES;
        return RKV_OK;
    }
    free(move);
    if (status == RKV_CORRUPT) {
        rkv_fail_for_key(error, value->key);
        rkv_report(RKV_WARNING, "%s", error->text);
        rkv_disk_tell_of_damage(collector->disk, value->key, NULL, error->text);
    }
    return status == RKV_NOT_FOUND || status == RKV_CORRUPT ? RKV_OK : status;
}

/* Sets *queued to how many moves await a checkpoint. */
static enum rkv_status collect(struct rkv_collector *collector, struct rkv_segment *victim,
                               uint64_t *queued, struct rkv_error *error)
{
    struct rkv_disk *disk = collector->disk;
    collector->move_count = collector->moved_bytes = 0;
    enum rkv_status status = rkv_segment_walk(&collector->walker, victim, disk->store.manifest.salt,
                                              move_if_live, collector, error);
    /* On a full disk, what it has moved so far is progress all the same. */
    struct rkv_error why;
    enum rkv_status synced = rkv_spool_sync(&collector->spool, false, &why);
    if (synced != RKV_OK && status != RKV_OUTCOME_UNKNOWN)
        status = rkv_fail(error, synced, "%s", why.text);
    if (collector->spool.lost_writes)
        rkv_moves_free(&collector->moves);
    collector->spool.lost_writes = false;
    if (status != RKV_OK && rkv_list_empty(&collector->moves))
        return status;
    *queued = collector->move_count;
    uint64_t batch = rkv_checkpointer_add_moves(disk->checkpointer, &collector->moves, queued);
    rkv_spool_hand_over(&collector->spool, batch);
    rkv_segment_note_collected(victim, batch, status == RKV_OK);
    disk->counts.moved_bytes += collector->moved_bytes;
    return status;
}

/* ---- How much */

struct collector_plan {
    unsigned parts; /* it takes a segment of which 1/parts is garbage; 0 for none */
    bool behind, rests;
};

/* The garbage at which writers must wait. */
static uint64_t garbage_limit(struct rkv_disk *disk, const struct rkv_segment_figures *figures)
{
    struct rkv_tree_usage index = rkv_space_state(disk->space).usage;
    uint64_t live = figures->live_bytes, budget = disk->options.budget_bytes;
    /* The index counts against it, so that short values waste no larger a share than long ones. */
    uint64_t limit = rkv_max(rkv_minus(live / 3, index.used_bytes), live / 5);
    /* Values are charged an eighth more than they take. */
    if (budget)
        limit = rkv_min(limit, rkv_minus(budget, index.charge) + live / 8);
    return limit + disk->working_bytes / 4;
}

static struct collector_plan make_plan(struct rkv_collector *collector,
                                       const struct rkv_segment_figures *figures, bool quiet)
{
    uint64_t limit = garbage_limit(collector->disk, figures), garbage = figures->garbage_bytes;
    bool hurried = collector->hurried;
    if (garbage > limit / 4 * 3)
        return (struct collector_plan){16, garbage > limit, garbage <= limit && !hurried};
    if (hurried)
        return (struct collector_plan){8, false, false};
    /* While nothing is written the device is free, and the rest will not empty by themselves. */
    bool tidies = quiet && garbage > figures->live_bytes / 10 + figures->usual_bytes;
    return (struct collector_plan){tidies ? 6 : 0, false, true};
}

/* Returns how long to sleep. */
static uint64_t take_turn(struct rkv_collector *collector)
{
    struct rkv_disk *disk = collector->disk;
    struct rkv_segment_set *set = disk->store.segments;
    uint64_t began_ns = rkv_now_ns();
    struct rkv_stream_state stream = rkv_stream_state(disk->stream);
    if (collector->written != stream.appended + stream.blob_bytes)
        collector->written_ns = began_ns;
    collector->written = stream.appended + stream.blob_bytes;
    rkv_segment_set_sweep(set, false);
    struct rkv_segment_figures figures = rkv_segment_figures(set);
    bool quiet = began_ns - collector->written_ns >= QUIET_NS;
    struct collector_plan plan = make_plan(collector, &figures, quiet);
    if (!plan.behind)
        collector->allowance = NO_LIMIT;
    if (plan.parts && plan.rests && began_ns < collector->resting_until_ns)
        return (collector->resting_until_ns - began_ns) / RKV_NS_PER_MS + 1;

    /* Emptied segments keep their space until a checkpoint, so only so many may wait for one. */
    bool backed_up =
        figures.collected_bytes > rkv_max(disk->working_bytes / 2, figures.usual_bytes);
    struct rkv_segment *victim =
        plan.parts && !backed_up ? rkv_segment_hold_sparsest(set, plan.parts) : NULL;
    if (!victim) {
        if (rkv_checkpointer_has_moves(disk->checkpointer) &&
            (backed_up || quiet || collector->hurried))
            rkv_checkpointer_request(disk->checkpointer, NULL);
        if (!backed_up) {
            collector->allowance = NO_LIMIT;
            collector->hurried = false;
            rkv_segment_set_stock(set);
        }
        return backed_up ? 1 : TICK_MS;
    }
    if (plan.behind && collector->allowance == NO_LIMIT)
        collector->allowance = collector->written + figures.usual_bytes;

    struct rkv_error error;
    uint64_t queued = 0, victim_bytes = victim->bytes;
    enum rkv_status status = collect(collector, victim, &queued, &error);
    rkv_segment_release(victim);
    uint64_t ended_ns = rkv_now_ns();
    disk->counts.collector_ns += ended_ns - began_ns;
    collector->resting_until_ns = 2 * ended_ns - began_ns;
    /* With no moves to apply, a checkpoint would only wake it to fail again. */
    if (status != RKV_OK ? rkv_checkpointer_has_moves(disk->checkpointer)
                         : queued * MOVE_BYTES > disk->working_bytes / 16 ||
                               figures.collected_bytes + victim_bytes > disk->working_bytes / 4)
        rkv_checkpointer_request(disk->checkpointer, NULL);
    if (status == RKV_OK) {
        /* Less than it has freed, so that it catches up. */
        if (plan.behind)
            collector->allowance =
                rkv_min(collector->allowance, collector->written + victim_bytes) +
                rkv_minus(victim_bytes, collector->moved_bytes) / 8 * 7;
        return 0;
    }
    collector->allowance = NO_LIMIT;
    collector->blocked_changes = figures.changes;
    if (status == RKV_OUTCOME_UNKNOWN)
        rkv_health_fail(disk->health, &error);
    else if (status != RKV_FULL && status != RKV_CANCELLED)
        rkv_report(RKV_WARNING, "collecting garbage: %s", error.text);
    return TICK_MS;
}

static void *run(void *argument)
{
    struct rkv_collector *collector = argument;
    for (uint64_t ms = TICK_MS; rkv_sleeper_sleep(&collector->sleeper, ms);)
        ms = rkv_health_failure(collector->disk->health) ? TICK_MS : take_turn(collector);
    return NULL;
}

enum rkv_status rkv_collector_open(struct rkv_disk *disk, struct rkv_error *error)
{
    /* Not cleared by hand, so that its buffer takes no memory until it is used. */
    struct rkv_collector *collector = disk->collector = calloc(1, sizeof *collector);
    if (!collector)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to open the data directory");
    bool try_io_uring = disk->options.try_io_uring;
    collector->disk = disk;
    collector->allowance = NO_LIMIT;
    collector->written_ns = rkv_now_ns();
    rkv_sleeper_init(&collector->sleeper);
    rkv_list_init(&collector->moves);
    enum rkv_status status = rkv_range_reader_open(&collector->walker, false, error);
    if (status == RKV_OK)
        status = rkv_range_reader_open(&collector->reader, try_io_uring, error);
    if (status == RKV_OK)
        status = rkv_spool_open(&collector->spool, disk->store.segments, try_io_uring,
                                disk->store.manifest.salt, error);
    return status == RKV_OK
               ? rkv_thread_start(&collector->sleeper.thread, "rkv-collect", run, collector, error)
               : status;
}

void rkv_collector_close(struct rkv_collector *collector)
{
    if (!collector)
        return;
    rkv_sleeper_stop(&collector->sleeper);
    rkv_spool_close(&collector->spool);
    rkv_range_reader_close(&collector->walker);
    rkv_range_reader_close(&collector->reader);
    free(collector);
}
