#include "server/storage/maintenance.h"

#include "common/base/clock.h"
#include "server/runtime/thread.h"
#include "server/storage/archive.h"
#include "server/storage/backlog.h"
#include "server/storage/checkpointer.h"
#include "server/storage/collector.h"
#include "server/storage/health.h"
#include "server/storage/log_writer.h"
#include "server/storage/space.h"

#define TICK_MS 10
#define SHORT_OF_ROOM_TICK_MS 50
#define IDLE_TICK_MS 500
#define QUIET_MS 1000          /* with no change for this long, checkpoint */
#define OLDEST_CHANGE_MS 15000 /* or when the oldest is this old */
#define REAP_EVERY_MS 1000
#define CHECK_FILES_EVERY_MS 250
#define UNSORTED_BYTES_MAX (256 * RKV_KIB)

struct rkv_maintenance {
    struct rkv_disk *disk;
    struct rkv_sleeper ticker, sorter;
    _Atomic bool idle;

    /* The ticker's own. */
    struct rkv_stream_state seen; /* at its last turn */
    uint64_t changed_ms;          /* when the stream last grew */
    uint64_t filling_ms;          /* since when the active memtable has held something */
    uint64_t reaped_ms, checked_ms;
    uint64_t segment_changes; /* when it last woke the collector */
    uint64_t sorted;          /* what was committed when it last woke the sorter */
};

void rkv_maintenance_wake(struct rkv_maintenance *maintenance, bool urgent)
{
    if (urgent || maintenance->idle)
        rkv_sleeper_wake(&maintenance->ticker);
}

static bool checkpoint_is_due(struct rkv_maintenance *maintenance,
                              const struct rkv_stream_state *stream, bool short_of_room,
                              uint64_t now_ms)
{
    struct rkv_disk *disk = maintenance->disk;
    const struct rkv_stream_state *seen = &maintenance->seen;
    const struct rkv_record_tally *active = &stream->active;
    if (seen->appended != stream->appended)
        maintenance->changed_ms = now_ms;
    if (seen->appended <= stream->appended - active->bytes)
        maintenance->filling_ms = now_ms;
    if (stream->checkpointing)
        return false;
    if (stream->fill >= rkv_checkpointer_due_fill(disk))
        return true;
    /* Overwritten long values keep their space until a checkpoint. */
    if (active->bytes)
        return now_ms - maintenance->changed_ms >= QUIET_MS ||
               now_ms - maintenance->filling_ms >= OLDEST_CHANGE_MS ||
               active->blob_bytes >= rkv_checkpointer_due_fill(disk) ||
               (short_of_room && active->removals);
    if (now_ms - maintenance->reaped_ms < REAP_EVERY_MS ||
        !rkv_checkpointer_can_reap(disk->checkpointer, stream))
        return false;
    maintenance->reaped_ms = now_ms;
    return true;
}

/* Returns how long to sleep. */
static uint64_t take_turn(struct rkv_maintenance *maintenance)
{
    struct rkv_disk *disk = maintenance->disk;
    /* Before the look that revokes the credit, so that an append which the look misses wakes it. */
    maintenance->idle = true;
    struct rkv_stream_state stream = rkv_stream_state(disk->stream);
    bool idle = !stream.active.bytes && !stream.checkpointing;
    maintenance->idle = idle;
    uint64_t now_ms = rkv_now_ns() / RKV_NS_PER_MS;
    bool short_of_room = rkv_space_state(disk->space).short_of_room || stream.log.was_refused;
    bool busy = stream.appended != maintenance->seen.appended;
    if (checkpoint_is_due(maintenance, &stream, short_of_room, now_ms))
        rkv_checkpointer_request(disk->checkpointer, NULL);
    /* A worker may have gone to sleep while a group lingered. */
    if (disk->options.sync && stream.log.durable == maintenance->seen.log.started &&
        stream.appended != stream.log.durable)
        rkv_disk_signal(disk);
    maintenance->seen = stream;

    if (now_ms - maintenance->checked_ms >= CHECK_FILES_EVERY_MS) {
        maintenance->checked_ms = now_ms;
        rkv_health_check_files(disk->health);
    }
    uint64_t committed = rkv_log_writer_committed(disk->log_writer);
    if (committed > maintenance->sorted + UNSORTED_BYTES_MAX) {
        maintenance->sorted = committed;
        rkv_sleeper_wake(&maintenance->sorter);
    }
    if (short_of_room)
        rkv_segment_set_sweep(disk->store.segments, true);
    uint64_t changes = rkv_segment_figures(disk->store.segments).changes;
    if (changes != maintenance->segment_changes)
        rkv_collector_wake(disk->collector);
    maintenance->segment_changes = changes;

    rkv_space_extend(disk->space);
    enum rkv_status grown = rkv_log_grow(disk->log, stream.appended, busy);
    short_of_room = grown == RKV_FULL || rkv_space_state(disk->space).short_of_room;
    if (short_of_room)
        rkv_collector_hurry(disk->collector);
    if (grown == RKV_OK || !idle)
        return grown == RKV_OK ? 0 : TICK_MS;
    return short_of_room ? SHORT_OF_ROOM_TICK_MS : IDLE_TICK_MS;
}

static void *tick(void *argument)
{
    struct rkv_maintenance *maintenance = argument;
    struct rkv_disk *disk = maintenance->disk;
    for (uint64_t ms = 0; rkv_sleeper_sleep(&maintenance->ticker, ms);) {
        rkv_log_write_marker(disk->log);
        ms = rkv_health_failure(disk->health) ? IDLE_TICK_MS : take_turn(maintenance);
    }
    return NULL;
}

/* A checkpoint would have to sort these records anyway. Doing it early leaves a get little to sort
 * before it can look, and a replica's first fetch little to copy. No append waits for it. */
static void *sort(void *argument)
{
    struct rkv_maintenance *maintenance = argument;
    struct rkv_disk *disk = maintenance->disk;
    while (rkv_sleeper_sleep(&maintenance->sorter, RKV_UNTIL_WOKEN)) {
        struct rkv_view view = {0};
        rkv_lock(rkv_stream_index_mutex(disk->stream));
        uint64_t visible = rkv_log_writer_visible(disk->log_writer);
        /* Whoever needs the index tries again, and reports a failure. */
        (void)rkv_stream_view(disk->stream, visible, &view, NULL);
        rkv_unlock(rkv_stream_index_mutex(disk->stream));
        rkv_view_release(&view);
        if (rkv_backlog_catch_up(disk->backlog, visible))
            rkv_archive_wake(disk->archive);
    }
    return NULL;
}

enum rkv_status rkv_maintenance_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_maintenance *made = disk->maintenance = rkv_part_allocate(sizeof *made, error);
    if (!made)
        return RKV_NO_RESOURCES;
    made->disk = disk;
    rkv_sleeper_init(&made->ticker);
    rkv_sleeper_init(&made->sorter);
    enum rkv_status status = rkv_thread_start(&made->sorter.thread, "rkv-sort", sort, made, error);
    return status == RKV_OK
               ? rkv_thread_start(&made->ticker.thread, "rkv-upkeep", tick, made, error)
               : status;
}

void rkv_maintenance_close(struct rkv_maintenance *maintenance)
{
    if (!maintenance)
        return;
    rkv_sleeper_stop(&maintenance->ticker);
    rkv_sleeper_stop(&maintenance->sorter);
    free(maintenance);
}
