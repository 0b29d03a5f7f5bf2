#include "server/storage/log_writer.h"

#include "common/base/clock.h"
#include "server/runtime/histogram.h"
#include "server/runtime/thread.h"
#include "server/storage/blob.h"
#include "server/storage/health.h"
#include "server/storage/lanes.h"
#include "server/storage/stream.h"

#define LINGER_NS_MAX (300 * RKV_NS_PER_US)
#define ASYNC_GATHER_MS 5

struct rkv_log_writer {
    /* Every poll reads these. They change a few times for each group. */
    struct rkv_disk *disk;
    struct rkv_log_io *io;
    _Atomic bool writing;
    _Atomic bool gave_up;     /* the disk has failed, and every ticket has been called */
    _Atomic uint64_t started; /* the position up to which groups have been started */
    _Atomic uint64_t synced, committed, watermark;
    _Atomic uint16_t awaited_tickets; /* see lingering() */
    _Atomic uint64_t linger_ns, linger_until_ns;
    _Atomic uint64_t announced; /* the stream's end when sharing.moved() was last called for it */

    /* Whoever holds it is the log writer. Workers only ever try to take it. */
    RKV_APART pthread_mutex_t role;
    struct rkv_log_group group; /* the last one started */
    uint64_t whole;             /* the end of the last transaction that groups so far complete */
    uint64_t started_ns;
    uint16_t tickets, group_tickets, synced_tickets; /* in all, in `group`, in the last synced */
    struct rkv_durations sync_durations;

    pthread_mutex_t watermark_mutex; /* `committed` does not rise while the watermark is lowered */

    /* Without `sync`. */
    struct rkv_sleeper flusher;
    _Atomic uint64_t unsynced_since_ns;
};

/* ---- One group */

/* `until` is past `started`, and the stream is whole up to there. */
static void start_group(struct rkv_log_writer *writer, uint64_t until)
{
    struct rkv_disk *disk = writer->disk;
    /* They outlive the writing, since a checkpoint waits for that. */
    struct rkv_bytes records = rkv_stream_bytes(disk->stream, writer->started, until);
    struct rkv_log_group group = writer->group = rkv_log_start_group(disk->log, records);
    uint64_t end = group.position + group.payload_bytes;
    if (group.payload_bytes == records.size)
        writer->whole = end;
    /* The group is full, and may end within a transaction, which began in this same memtable. */
    for (uint64_t at = writer->whole; at < end;) {
        const struct rkv_logged *record =
            (const void *)((const char *)records.data + (ptrdiff_t)(at - group.position));
        at += rkv_logged_bytes(record);
        if (at <= end && !(record->flags & RKV_LOGGED_CONTINUED))
            writer->whole = at;
    }
    uint16_t tickets = rkv_stream_tail(disk->stream).tickets;
    writer->group_tickets = (uint16_t)(tickets - writer->tickets);
    writer->tickets = tickets;
    writer->writing = true;
    writer->started = end;
    writer->started_ns = rkv_now_ns();
    rkv_log_io_start(writer->io, group.write);
    /* While the device works. Every write of the group arrived before this look. */
    rkv_health_watch(disk->health);
}

static void end_group(struct rkv_log_writer *writer, int code)
{
    struct rkv_disk *disk = writer->disk;
    if (code) {
        struct rkv_error cause;
        rkv_fail_errno(&cause, RKV_IO, code, "write and sync %s/%s at offset %lu",
                       writer->group.segment->folder->path,
                       rkv_segment_name(writer->group.segment).text, writer->group.write.offset);
        rkv_health_fail(disk->health, &cause);
    }
    if (!rkv_health_failure(disk->health)) {
        uint64_t took_ns = rkv_now_ns() - writer->started_ns;
        rkv_durations_add(&writer->sync_durations, took_ns, 1);
        rkv_log_end_group(disk->log);
        writer->linger_ns = rkv_min(took_ns / 2, LINGER_NS_MAX);
        writer->synced_tickets = writer->group_tickets;
        writer->synced = writer->whole;
    }
    writer->writing = false;
}

static bool can_commit(const struct rkv_log_writer *writer)
{
    return rkv_min(writer->synced, writer->watermark) > writer->committed &&
           !rkv_health_failure(writer->disk->health);
}

static void commit(struct rkv_log_writer *writer)
{
    /* Before any ticket can be called, and its writer come back. */
    writer->awaited_tickets =
        (uint16_t)(rkv_stream_tail(writer->disk->stream).tickets + writer->synced_tickets);
    writer->linger_until_ns = rkv_now_ns() + writer->linger_ns;
    rkv_lock(&writer->watermark_mutex);
    writer->committed = rkv_max(writer->committed, rkv_min(writer->synced, writer->watermark));
    rkv_unlock(&writer->watermark_mutex);
}

/* Holding the role, so that nothing is committed meanwhile. */
static void abandon(struct rkv_log_writer *writer, const char *cause)
{
    uint64_t end = rkv_stream_settle(writer->disk->stream, NULL);
    rkv_lanes_abandon(writer->disk->lanes, writer->committed, end, cause);
}

/* ---- With `sync` */

enum log_step {
    LOG_IDLE,
    LOG_LINGER,
    LOG_START_GROUP,
    LOG_END_GROUP,
    LOG_COMMIT,
    LOG_GIVE_UP,
};

/* Writers that were just answered tend to come straight back. Starting without them would split
 * them into two groups that take turns, and each put would wait for two syncs. So a group waits for
 * as many appends as were answered, for at most half a sync. A lone writer never waits. */
static bool lingering(const struct rkv_log_writer *writer, struct rkv_stream_tail tail)
{
    return (int16_t)(writer->awaited_tickets - tail.tickets) > 0 &&
           tail.claimed - writer->started < RKV_GROUP_BYTES_MAX / 8 &&
           rkv_now_ns() < writer->linger_until_ns;
}

/* It takes no lock, and is exact for the holder of the role. */
static enum log_step next_step(const struct rkv_log_writer *writer)
{
    struct rkv_disk *disk = writer->disk;
    if (can_commit(writer))
        return LOG_COMMIT;
    if (writer->writing)
        return rkv_log_io_ready(writer->io) ? LOG_END_GROUP : LOG_IDLE;
    if (rkv_health_failure(disk->health))
        return writer->gave_up ? LOG_IDLE : LOG_GIVE_UP;
    struct rkv_stream_tail tail = rkv_stream_tail(disk->stream);
    if (tail.claimed <= writer->started)
        return LOG_IDLE;
    return lingering(writer, tail) ? LOG_LINGER : LOG_START_GROUP;
}

/* Holding the role. Returns the step that it took, or LOG_LINGER if it is too soon for one. */
static enum log_step take_step(struct rkv_log_writer *writer)
{
    enum log_step step = next_step(writer);
    int code;
    if (step == LOG_START_GROUP) {
        uint64_t whole = rkv_stream_watermark(writer->disk->stream);
        if (whole <= writer->started)
            return LOG_LINGER;
        start_group(writer, whole);
    } else if (step == LOG_GIVE_UP) {
        abandon(writer, rkv_health_failure(writer->disk->health));
        writer->gave_up = true;
    } else if (step == LOG_END_GROUP && rkv_log_io_finish(writer->io, &code)) {
        end_group(writer, code);
    }
    if (!can_commit(writer))
        return step;
    commit(writer);
    return LOG_COMMIT;
}

static bool call_tickets(const struct rkv_log_writer *writer, unsigned lane)
{
    struct rkv_disk *disk = writer->disk;
    uint64_t committed = writer->committed;
    bool called = rkv_lane_poll(disk->lanes, lane, committed);
    return (lane == 0 && rkv_lane_poll(disk->lanes, disk->options.lanes - 1, committed)) || called;
}

bool rkv_disk_poll(struct rkv_disk *disk, unsigned lane)
{
    struct rkv_log_writer *writer = disk->log_writer;
    const struct rkv_disk_sharing *sharing = &disk->options.sharing;
    if (!disk->options.sync)
        return false;
    bool worked = false;
    /* Whoever finds the role taken leaves the step to its holder, who looks again afterwards. */
    for (enum log_step step; (step = next_step(writer)) != LOG_IDLE; worked = true) {
        if (step != LOG_LINGER) {
            if (pthread_mutex_trylock(&writer->role) != 0)
                break;
            step = take_step(writer);
            rkv_unlock(&writer->role);
        }
        if (step == LOG_LINGER) {
            call_tickets(writer, lane);
            return true;
        }
        if (step != LOG_COMMIT)
            continue;
        rkv_lanes_signal_due(disk->lanes, writer->committed, lane);
        if (call_tickets(writer, lane))
            writer->linger_until_ns = rkv_now_ns() + writer->linger_ns;
        if (sharing->moved)
            sharing->moved(sharing->context);
    }
    /* Not while a group lingers, so that replicas get the same groups. */
    if (sharing->moved) {
        uint64_t end = rkv_stream_tail(disk->stream).claimed;
        if (writer->announced != end && atomic_exchange(&writer->announced, end) != end)
            sharing->moved(sharing->context);
    }
    return call_tickets(writer, lane) || worked;
}

uint64_t rkv_disk_set_watermark(struct rkv_disk *disk, uint64_t position)
{
    struct rkv_log_writer *writer = disk->log_writer;
    rkv_lock(&writer->watermark_mutex);
    writer->watermark = position;
    uint64_t committed = writer->committed;
    rkv_unlock(&writer->watermark_mutex);
    return committed;
}

void rkv_disk_abandon(struct rkv_disk *disk, const char *cause)
{
    rkv_lock(&disk->log_writer->role);
    abandon(disk->log_writer, cause);
    rkv_unlock(&disk->log_writer->role);
    rkv_disk_signal(disk); /* for a step that was left to this thread */
}

void rkv_disk_unconfirm(struct rkv_disk *disk, const char *cause)
{
    rkv_lanes_unconfirm(disk->lanes, disk->log_writer->committed, cause);
}

/* ---- Without `sync` */

static void *flush(void *argument)
{
    struct rkv_log_writer *writer = argument;
    struct rkv_disk *disk = writer->disk;
    while (!rkv_health_failure(disk->health)) {
        /* This revokes the credit, so an append that ends an idle time comes to wake the thread. */
        bool stopping = writer->flusher.stopping;
        struct rkv_stream_state state = rkv_stream_state(disk->stream);
        uint64_t waiting = state.appended - writer->started;
        if (!waiting && stopping)
            break;
        if (!waiting) {
            rkv_sleeper_sleep(&writer->flusher, RKV_UNTIL_WOKEN);
            continue;
        }
        bool holds_up_checkpoint = waiting > state.active.bytes;
        if (waiting < rkv_min(RKV_GROUP_BYTES_MAX, state.log.segment_bytes) / 4 &&
            !holds_up_checkpoint)
            rkv_sleeper_sleep(&writer->flusher, ASYNC_GATHER_MS);
        uint64_t now_ns = rkv_clock_ns(CLOCK_MONOTONIC_COARSE);
        uint64_t end = rkv_stream_settle(disk->stream, NULL);
        if (rkv_blobs_sync(disk->blobs) != RKV_OK)
            break;
        start_group(writer, end);
        int code = rkv_log_io_wait(writer->io);
        if (writer->started == end)
            writer->unsynced_since_ns = now_ns;
        end_group(writer, code);
        commit(writer);
    }
    return NULL;
}

void rkv_log_writer_stop(struct rkv_log_writer *writer)
{
    rkv_sleeper_stop(&writer->flusher);
}

uint64_t rkv_log_writer_deadline_ns(struct rkv_log_writer *writer, bool idle)
{
    if (idle) {
        writer->unsynced_since_ns = rkv_clock_ns(CLOCK_MONOTONIC_COARSE);
        rkv_sleeper_wake(&writer->flusher);
    }
    return writer->unsynced_since_ns + RKV_UNSYNCED_MS_MAX * RKV_NS_PER_MS;
}

/* ---- Either way */

enum rkv_status rkv_log_writer_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_log_writer *writer = disk->log_writer = rkv_part_allocate(sizeof *writer, error);
    if (!writer)
        return RKV_NO_RESOURCES;
    writer->disk = disk;
    writer->watermark = UINT64_MAX;
    rkv_mutex_init(&writer->role);
    rkv_mutex_init(&writer->watermark_mutex);
    rkv_sleeper_init(&writer->flusher);
    int signal_fd = disk->options.sync ? rkv_disk_descriptor(disk, 0) : -1;
    enum rkv_status status =
        rkv_log_io_create(disk->options.try_io_uring, signal_fd, &writer->io, error);
    if (status != RKV_OK || disk->options.sync)
        return status;
    return rkv_thread_start(&writer->flusher.thread, "rkv-flush", flush, writer, error);
}

void rkv_log_writer_close(struct rkv_log_writer *writer)
{
    if (writer)
        rkv_log_io_destroy(writer->io);
    free(writer);
}

void rkv_disk_signal(struct rkv_disk *disk)
{
    if (disk->options.sync)
        rkv_lane_signal(disk->lanes, 0);
    else
        rkv_sleeper_wake(&disk->log_writer->flusher);
}

const char *rkv_log_writer_name(const struct rkv_log_writer *writer)
{
    return rkv_log_io_name(writer->io);
}

struct rkv_positions rkv_disk_positions(struct rkv_disk *disk)
{
    /* In this order, so that none is past the next. */
    struct rkv_positions positions = {.committed = rkv_log_writer_visible(disk->log_writer)};
    positions.synced = disk->log_writer->synced;
    positions.appended = rkv_stream_settle(disk->stream, &positions.version);
    return positions;
}

uint64_t rkv_disk_synced(const struct rkv_disk *disk)
{
    return disk->log_writer->synced;
}

uint64_t rkv_log_writer_committed(const struct rkv_log_writer *writer)
{
    return writer->committed;
}

uint64_t rkv_log_writer_visible(const struct rkv_log_writer *writer)
{
    struct rkv_disk *disk = writer->disk;
    return disk->options.sync ? writer->committed : rkv_stream_settle(disk->stream, NULL);
}

const struct rkv_durations *rkv_disk_sync_durations(const struct rkv_disk *disk)
{
    return &disk->log_writer->sync_durations;
}
