/* Group commit. One group is being written at any time, and the next takes all that arrived in the
 * meantime. With `sync` the workers themselves submit and reap, so no thread is woken for a put. */
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/disk/blob.h"
#include "server/disk/fold.h"
#include "server/disk/state.h"

#define FULL_GRACE_MS 250
#define LINGER_NS_MAX (300 * RKV_NS_PER_US)
#define ASYNC_GATHER_MS 5

/* ---- Admission */

static enum rkv_status validate(const struct rkv_change *change, struct rkv_error *error)
{
    if (change->kind < RKV_CHANGE_PUT || change->kind > RKV_CHANGE_FLUSH)
        return rkv_fail(error, RKV_INVALID, "unknown kind of change %d", (int)change->kind);
    if (change->kind != RKV_CHANGE_FLUSH &&
        (change->key.size == 0 || change->key.size > RKV_KEY_BYTES_MAX))
        return rkv_fail(error, RKV_INVALID, "a key has 1 to %d bytes, not %zu", RKV_KEY_BYTES_MAX,
                        change->key.size);
    if (change->kind != RKV_CHANGE_PUT)
        return RKV_OK;
    if (change->blob && !change->blob->unclaimed)
        return rkv_fail(error, RKV_INVALID, "a long value's file can belong to one put only");
    if (!change->blob && change->value.size > RKV_INLINE_BYTES_MAX)
        return rkv_fail(error, RKV_TOO_LARGE, "a value of %zu bytes, over %d, must be a blob",
                        change->value.size, RKV_INLINE_BYTES_MAX);
    return RKV_OK;
}

static enum rkv_status busy(struct rkv_disk *disk, const char *why, struct rkv_error *error)
{
    disk->counts.busy++;
    return rkv_fail(error, RKV_BUSY, "the disk is behind: %s", why);
}

static enum rkv_status full(struct rkv_disk *disk, struct rkv_error *error)
{
    disk->counts.full++;
    return rkv_fail(error, RKV_FULL, "the disk is full: no space for %s; delete keys or make room",
                    disk->directory.root.path);
}

static enum rkv_status refuse_for_space(struct rkv_disk *disk, struct rkv_error *error)
{
    if (disk->fold_blocked)
        return full(disk, error);
    if (!disk->cramped) {
        rkv_keeper_wake(disk);
        return busy(disk, "it is reserving space", error);
    }
    /* A checkpoint settles what unfolded puts really take, and frees what deletes gave back. A
     * steady stream of deletes must not put off the answer for ever, though. */
    bool hopeful = rkv_space_owed(disk) > 0;
    if (disk->active->removals || (disk->frozen && disk->frozen->removals)) {
        uint64_t now_ns = rkv_now_ns();
        if (!disk->grace_until_ns)
            disk->grace_until_ns = now_ns + FULL_GRACE_MS * RKV_NS_PER_MS;
        hopeful = hopeful || now_ns < disk->grace_until_ns;
    } else {
        disk->grace_until_ns = 0;
    }
    if (disk->active->used)
        rkv_checkpoint_request(disk);
    return hopeful ? busy(disk, "it is nearly full", error) : full(disk, error);
}

uint64_t rkv_active_fill(const struct rkv_disk *disk)
{
    return rkv_max(rkv_table_memory(disk->active), disk->log.written_bytes - disk->log_mark);
}

/* During a checkpoint the new table may fill only as the old one drains. Writers that outrun LMDB
 * are thus held to its pace all along, and do not meet a wall at the end. */
static uint64_t allowance(const struct rkv_disk *disk)
{
    uint64_t quarter = disk->table_bytes_max / 4;
    if (!disk->frozen)
        return disk->table_bytes_max;
    return quarter + 3 * quarter *
                         atomic_load_explicit(&disk->fold_progress, memory_order_relaxed) /
                         RKV_PROGRESS_WHOLE;
}

/* What some changes ask of the disk together. */
struct demand {
    uint64_t bytes, puts;
    uint64_t earliest_retimed_ms;
};

static enum rkv_status admit(struct rkv_disk *disk, const struct demand *demand,
                             struct rkv_error *error)
{
    uint64_t bytes = demand->bytes;
    if (disk->failed)
        return rkv_fail(error, RKV_IO, "writes are refused since the disk failed: %s",
                        disk->failure.text);
    if (demand->earliest_retimed_ms != UINT64_MAX &&
        demand->earliest_retimed_ms <= rkv_max(disk->now_ms(), disk->horizon_ms))
        return rkv_fail(error, RKV_NOT_FOUND, "the key has expired");
    if (demand->puts) {
        if (disk->fold_blocked || !rkv_space_admits(disk, demand->puts, bytes))
            return refuse_for_space(disk, error);
        disk->grace_until_ns = 0;
    }
    if (rkv_active_fill(disk) >= allowance(disk))
        return disk->fold_blocked ? full(disk, error) : busy(disk, "checkpoints lag", error);
    if (disk->appended + bytes - disk->pump.cut > rkv_log_room(&disk->log)) {
        uint32_t slot;
        disk->unlogged_bytes = rkv_max(disk->unlogged_bytes, bytes);
        if (disk->log_cramped || !rkv_log_vacancy(&disk->log, &slot))
            rkv_checkpoint_request(disk);
        else
            rkv_keeper_wake(disk);
        return disk->fold_blocked ? full(disk, error) : busy(disk, "the log is full", error);
    }
    if (bytes >= disk->unlogged_bytes)
        disk->unlogged_bytes = 0;
    if (disk->appended + bytes - disk->durable > RKV_UNSYNCED_BYTES_MAX)
        return busy(disk, "syncs lag", error);
    if (!disk->sync) {
        uint64_t now_ns = rkv_clock_ns(CLOCK_MONOTONIC_COARSE);
        if (disk->appended == disk->durable)
            disk->unsynced_since_ns = now_ns;
        if (now_ns - disk->unsynced_since_ns > RKV_UNSYNCED_MS_MAX * RKV_NS_PER_MS)
            return busy(disk, "syncs lag", error);
        if (disk->appended == disk->pump.cut) {
            disk->uncut_since_ns = now_ns;
            rkv_wake_one(&disk->flusher_work);
        }
    }
    return RKV_OK;
}

static struct rkv_logged head_for(const struct rkv_change *change, struct rkv_bytes *value)
{
    struct rkv_logged head = {.kind = (uint8_t)change->kind};
    *value = (struct rkv_bytes){NULL, 0};
    if (change->kind == RKV_CHANGE_PUT && change->blob) {
        head.flags = RKV_LOGGED_LONG;
        *value = (struct rkv_bytes){&change->blob->reference, sizeof change->blob->reference};
    } else if (change->kind == RKV_CHANGE_PUT) {
        *value = change->value;
    }
    if (change->kind == RKV_CHANGE_PUT || change->kind == RKV_CHANGE_RETIME)
        head.expiry_ms = change->expiry_ms;
    if (change->kind != RKV_CHANGE_FLUSH)
        head.key_bytes = (uint16_t)change->key.size;
    head.value_bytes = (uint32_t)value->size;
    return head;
}

static enum rkv_status measure(const struct rkv_disk *disk, const struct rkv_change *changes,
                               size_t count, struct demand *demand, struct rkv_error *error)
{
    *demand = (struct demand){.earliest_retimed_ms = UINT64_MAX};
    for (const struct rkv_change *change = changes; change < changes + count; change++) {
        enum rkv_status status = validate(change, error);
        if (status != RKV_OK)
            return status;
        struct rkv_bytes value;
        struct rkv_logged head = head_for(change, &value);
        demand->bytes += rkv_logged_bytes(&head);
        demand->puts += change->kind == RKV_CHANGE_PUT || change->kind == RKV_CHANGE_RETIME;
        if (change->kind == RKV_CHANGE_RETIME && change->old_expiry_ms)
            demand->earliest_retimed_ms =
                rkv_min(demand->earliest_retimed_ms, change->old_expiry_ms);
    }
    if (demand->bytes <= disk->append_bytes_max)
        return RKV_OK;
    return rkv_fail(error, RKV_TOO_LARGE,
                    "these writes take %s of log, and one transaction may take %s (1/16 of "
                    "--log-size, up to 8 MiB); split them",
                    rkv_size_text(demand->bytes).text, rkv_size_text(disk->append_bytes_max).text);
}

static void add_record(struct rkv_table *table, const struct rkv_change *change, uint64_t version,
                       bool continued)
{
    struct rkv_logged *record = rkv_table_record(table, table->used);
    struct rkv_bytes value;
    *record = head_for(change, &value);
    record->version = version;
    if (continued)
        record->flags |= RKV_LOGGED_CONTINUED;
    rkv_copy(record + 1, (struct rkv_bytes){change->key.data, record->key_bytes});
    rkv_copy((char *)(record + 1) + record->key_bytes, value);
    rkv_table_extend(table);
    if (record->flags & RKV_LOGGED_LONG)
        change->blob->unclaimed = false;
}

enum rkv_status rkv_disk_append_all(struct rkv_disk *disk, const struct rkv_change *changes,
                                    size_t count, struct rkv_ticket *ticket,
                                    struct rkv_error *error)
{
    RKV_ASSERT(count > 0);
    struct demand demand;
    enum rkv_status status = measure(disk, changes, count, &demand, error);
    if (status != RKV_OK)
        return status;

    rkv_lock(&disk->mutex);
    status = admit(disk, &demand, error);
    if (status == RKV_OK) {
        struct rkv_table *table = disk->active;
        ticket->version = disk->version + 1;
        for (size_t i = 0; i < count; i++)
            add_record(table, &changes[i], ticket->version + i, i + 1 < count);
        if (disk->sync)
            rkv_list_append(&disk->tickets, &ticket->node);
        else
            atomic_store_explicit(&disk->visible, table->start + table->used, memory_order_release);
        atomic_store_explicit(&disk->version, table->version, memory_order_relaxed);
        disk->appended = table->start + table->used;
        if (disk->keeper_idle)
            rkv_keeper_wake(disk);
        if (rkv_active_fill(disk) >= disk->table_bytes_max / 8 * 7)
            rkv_checkpoint_request(disk);
    }
    rkv_unlock(&disk->mutex);
    return status;
}

enum rkv_status rkv_disk_append(struct rkv_disk *disk, const struct rkv_change *change,
                                struct rkv_ticket *ticket, struct rkv_error *error)
{
    return rkv_disk_append_all(disk, change, 1, ticket, error);
}

/* ---- Writing */

static void start_group(struct rkv_disk *disk)
{
    struct rkv_pump *pump = &disk->pump;
    rkv_lock(&disk->mutex);
    /* A table outlives the writing of its records, since a fold waits for that. */
    const struct rkv_table *table = pump->cut < disk->active->start ? disk->frozen : disk->active;
    uint64_t end = table->start + table->used;
    uint64_t end_version = table->version;
    pump->group = rkv_log_place(&disk->log, pump->cut, end - pump->cut);
    uint64_t cut = pump->cut + pump->group.payload_bytes;
    pump->writing = true;
    pump->cut = cut;
    if (!disk->keeper_wanted && !disk->log_cramped && pump->group.slot != pump->group.previous_slot)
        rkv_keeper_wake(disk);
    rkv_unlock(&disk->mutex);

    rkv_log_fill(&disk->log, &pump->group, table->bytes + (pump->group.position - table->start));
    if (cut == end) {
        pump->whole = end;
        pump->whole_version = end_version;
    }
    for (uint64_t at = pump->whole; at < cut;) {
        const struct rkv_logged *record = rkv_table_record(table, at - table->start);
        at += rkv_logged_bytes(record);
        if (at <= cut && !(record->flags & RKV_LOGGED_CONTINUED)) {
            pump->whole = at;
            pump->whole_version = record->version;
        }
    }
    pump->started_ns = rkv_now_ns();
    rkv_writer_start(disk->writer, pump->group.write);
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

static void abandon_tickets(struct rkv_disk *disk)
{
    struct rkv_list tickets;
    rkv_list_init(&tickets);
    rkv_lock(&disk->mutex);
    rkv_list_splice(&tickets, &disk->tickets);
    disk->pump.cut = disk->appended;
    rkv_unlock(&disk->mutex);
    call_tickets(&tickets, RKV_OUTCOME_UNKNOWN, disk->failure.text);
}

static void end_group(struct rkv_disk *disk, int code)
{
    struct rkv_pump *pump = &disk->pump;
    uint64_t took_ns = rkv_now_ns() - pump->started_ns;
    pump->writing = false;
    if (code) {
        struct rkv_error cause;
        rkv_fail_errno(&cause, RKV_IO, code, "write and sync %s/%s at offset %lu",
                       disk->directory.log.path, rkv_segment_name(pump->group.slot).text,
                       pump->group.write.offset);
        rkv_disk_fail(disk, &cause);
    }
    struct rkv_list tickets;
    rkv_list_init(&tickets);
    rkv_lock(&disk->mutex);
    if (disk->failed) {
        rkv_unlock(&disk->mutex);
        abandon_tickets(disk);
        return;
    }
    disk->counts.syncs++;
    rkv_durations_add(&disk->sync_durations, took_ns, 1);
    disk->durable = pump->cut;
    disk->durable_slot = pump->group.slot;
    disk->unsynced_since_ns = disk->uncut_since_ns;
    while (!rkv_list_empty(&disk->tickets) &&
           RKV_CONTAINER(disk->tickets.next, struct rkv_ticket, node)->version <=
               pump->whole_version)
        rkv_list_append(&tickets, rkv_list_take(&disk->tickets));
    if (disk->sync)
        disk->visible = pump->whole;
    uint64_t version = disk->version;
    rkv_unlock(&disk->mutex);

    pump->awaited_version = version + call_tickets(&tickets, RKV_OK, "");
    pump->linger_until_ns = rkv_now_ns() + rkv_min(took_ns / 2, LINGER_NS_MAX);

    rkv_lock(&disk->mutex);
    disk->settled = pump->whole;
    rkv_wake_all(&disk->progress);
    rkv_unlock(&disk->mutex);
}

/* Writers that were just answered tend to come straight back. Starting without them would split
 * them into two groups that take turns, and each put would wait for two syncs. So a group waits for
 * as many changes as were answered, for at most half a sync. A lone writer never waits. */
static bool lingering(const struct rkv_disk *disk)
{
    return disk->version < disk->pump.awaited_version &&
           disk->appended - disk->pump.cut < RKV_GROUP_BYTES_MAX / 8 &&
           rkv_now_ns() < disk->pump.linger_until_ns;
}

bool rkv_disk_poll(struct rkv_disk *disk)
{
    struct rkv_pump *pump = &disk->pump;
    bool worked = false;
    /* Whoever finds the pump busy leaves its work to the holder, who looks again after letting go.
     */
    while (disk->sync &&
           (pump->writing ? rkv_writer_ready(disk->writer) : disk->appended != pump->cut)) {
        if (!pump->writing && lingering(disk))
            return true;
        if (atomic_exchange(&pump->busy, true))
            break;
        int code;
        if (pump->writing) {
            if (rkv_writer_finish(disk->writer, &code))
                end_group(disk, code);
        } else if (disk->failed) {
            abandon_tickets(disk);
        } else if (disk->appended != pump->cut) {
            start_group(disk);
        }
        pump->busy = false;
        worked = true;
    }
    return worked;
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
