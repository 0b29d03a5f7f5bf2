/* Group commit. One group is being written at any time, and the next takes all that arrived in the
 * meantime. With `sync` the workers themselves submit and reap, so no thread is woken for a put. */
#include <sys/eventfd.h>

#include "common/base/clock.h"
#include "server/disk/state.h"

#define LINGER_NS_MAX (300 * RKV_NS_PER_US)
#define ASYNC_GATHER_MS 5

static void start_group(struct rkv_disk *disk)
{
    struct rkv_pump *pump = &disk->pump;
    rkv_lock(&disk->mutex);
    /* A table outlives the writing of its records, since a fold waits for that. */
    const struct rkv_table *table = pump->cut < disk->active->start ? disk->frozen : disk->active;
    uint64_t end = table->start + table->used;
    pump->group = rkv_log_place(&disk->log, pump->cut, end - pump->cut);
    uint64_t cut = pump->cut + pump->group.payload_bytes;
    pump->writing = true;
    pump->cut = cut;
    if (!disk->keeper_wanted && !disk->log_cramped && pump->group.slot != pump->group.previous_slot)
        rkv_keeper_wake(disk);
    rkv_unlock(&disk->mutex);

    rkv_log_fill(&disk->log, &pump->group, table->bytes + (pump->group.position - table->start));
    if (cut == end)
        pump->whole = end;
    for (uint64_t at = pump->whole; at < cut;) {
        const struct rkv_logged *record = rkv_table_record(table, at - table->start);
        at += rkv_logged_bytes(record);
        if (at <= cut && !(record->flags & RKV_LOGGED_CONTINUED))
            pump->whole = at;
    }
    pump->started_ns = rkv_now_ns();
    rkv_writer_start(disk->writer, pump->group.write);
    /* While the device works. Every write of the group arrived before this look. */
    rkv_missing_check_if_changed(disk);
}

/* Returns how many there were. */
static uint64_t call_tickets(struct rkv_list *tickets, enum rkv_status status, const char *cause)
{
    uint64_t count = 0;
    for (struct rkv_list *node; (node = rkv_list_take(tickets)); count++) {
        struct rkv_ticket *ticket = RKV_CONTAINER(node, struct rkv_ticket, node);
        ticket->committed(ticket, status, cause);
    }
    return count;
}

void rkv_tickets_abandon(struct rkv_disk *disk, const char *cause)
{
    struct rkv_list tickets;
    rkv_list_init(&tickets);
    rkv_lock(&disk->mutex);
    rkv_list_splice(&tickets, &disk->tickets);
    if (disk->failed)
        disk->pump.cut = disk->appended;
    rkv_unlock(&disk->mutex);
    call_tickets(&tickets, RKV_OUTCOME_UNKNOWN, cause);
}

static uint64_t committable(const struct rkv_disk *disk)
{
    return rkv_min(disk->synced, disk->gate);
}

static void commit(struct rkv_disk *disk)
{
    struct rkv_pump *pump = &disk->pump;
    struct rkv_list tickets;
    rkv_list_init(&tickets);
    rkv_lock(&disk->mutex);
    uint64_t end = rkv_max(committable(disk), disk->settled);
    while (!rkv_list_empty(&disk->tickets) &&
           RKV_CONTAINER(disk->tickets.next, struct rkv_ticket, node)->end <= end)
        rkv_list_append(&tickets, rkv_list_take(&disk->tickets));
    if (disk->sync)
        disk->visible = end;
    uint64_t changes = disk->changes;
    rkv_unlock(&disk->mutex);

    pump->awaited_changes = changes + call_tickets(&tickets, RKV_OK, "");
    pump->linger_until_ns = rkv_now_ns() + rkv_min(pump->took_ns / 2, LINGER_NS_MAX);

    rkv_lock(&disk->mutex);
    disk->settled = end;
    rkv_wake_all(&disk->progress);
    rkv_unlock(&disk->mutex);
    if (disk->sharing.moved)
        disk->sharing.moved(disk->sharing.context);
}

static void end_group(struct rkv_disk *disk, int code)
{
    struct rkv_pump *pump = &disk->pump;
    pump->took_ns = rkv_now_ns() - pump->started_ns;
    pump->writing = false;
    if (code) {
        struct rkv_error cause;
        rkv_fail_errno(&cause, RKV_IO, code, "write and sync %s/%s at offset %lu",
                       disk->directory.log.path, rkv_segment_name(pump->group.slot).text,
                       pump->group.write.offset);
        rkv_disk_fail(disk, &cause);
    }
    rkv_lock(&disk->mutex);
    if (disk->failed) {
        rkv_unlock(&disk->mutex);
        rkv_tickets_abandon(disk, disk->failure.text);
        return;
    }
    disk->counts.syncs++;
    rkv_durations_add(&disk->sync_durations, pump->took_ns, 1);
    disk->durable = pump->cut;
    disk->durable_slot = pump->group.slot;
    disk->unsynced_since_ns = disk->uncut_since_ns;
    disk->synced = pump->whole;
    rkv_unlock(&disk->mutex);
    if (committable(disk) > disk->settled)
        commit(disk);
}

/* Writers that were just answered tend to come straight back. Starting without them would split
 * them into two groups that take turns, and each put would wait for two syncs. So a group waits for
 * as many changes as were answered, for at most half a sync. A lone writer never waits. */
static bool lingering(const struct rkv_disk *disk)
{
    return disk->changes < disk->pump.awaited_changes &&
           disk->appended - disk->pump.cut < RKV_GROUP_BYTES_MAX / 8 &&
           rkv_now_ns() < disk->pump.linger_until_ns;
}

static bool gate_has_risen(const struct rkv_disk *disk)
{
    return disk->sharing.moved && committable(disk) > disk->settled && !disk->failed;
}

static void announce(struct rkv_disk *disk)
{
    uint64_t appended = disk->appended;
    if (disk->announced != appended && atomic_exchange(&disk->announced, appended) != appended)
        disk->sharing.moved(disk->sharing.context);
}

bool rkv_disk_poll(struct rkv_disk *disk)
{
    struct rkv_pump *pump = &disk->pump;
    bool worked = false;
    /* Whoever finds the pump busy leaves its work to the holder, who looks again after letting go.
     */
    while (disk->sync) {
        if (!gate_has_risen(disk)) {
            if (pump->writing ? !rkv_writer_ready(disk->writer) : disk->appended == pump->cut)
                break;
            if (!pump->writing && lingering(disk))
                return true;
        }
        if (atomic_exchange(&pump->busy, true))
            break;
        int code;
        if (gate_has_risen(disk)) {
            commit(disk);
        } else if (pump->writing) {
            if (rkv_writer_finish(disk->writer, &code))
                end_group(disk, code);
        } else if (disk->failed) {
            rkv_tickets_abandon(disk, disk->failure.text);
        } else if (disk->appended != pump->cut) {
            start_group(disk);
        }
        pump->busy = false;
        worked = true;
    }
    /* Not while a group lingers, so that replicas get the same groups. */
    if (disk->sharing.moved)
        announce(disk);
    return worked;
}

void rkv_disk_signal(struct rkv_disk *disk)
{
    RKV_ASSERT(eventfd_write(disk->signal_fd, 1) == 0);
}

int rkv_disk_descriptor(const struct rkv_disk *disk)
{
    return disk->signal_fd;
}

void *rkv_flusher_run(void *argument)
{
    struct rkv_disk *disk = argument;
    rkv_lock(&disk->mutex);
    while (!disk->failed && !(disk->stopping && disk->appended == disk->pump.cut)) {
        if (disk->appended == disk->pump.cut) {
            rkv_wait(&disk->flusher_work, &disk->mutex);
            continue;
        }
        if (disk->appended - disk->pump.cut <
                rkv_min(RKV_GROUP_BYTES_MAX, disk->log.segment_bytes) / 4 &&
            !disk->stopping && disk->pump.cut >= disk->active->start)
            rkv_wait_ms(&disk->flusher_work, &disk->mutex, ASYNC_GATHER_MS);
        rkv_unlock(&disk->mutex);
        start_group(disk);
        end_group(disk, rkv_writer_wait(disk->writer));
        rkv_lock(&disk->mutex);
    }
    rkv_unlock(&disk->mutex);
    return NULL;
}
