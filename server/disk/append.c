/* Admitting changes, and giving them their versions and their place in the stream. */
#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/disk/blob.h"
#include "server/disk/fold.h"
#include "server/disk/state.h"

#define FULL_GRACE_MS 250

static enum rkv_status validate(const struct rkv_change *change, struct rkv_error *error)
{
    if (change->kind < RKV_CHANGE_PUT || change->kind > RKV_CHANGE_MARK)
        return rkv_fail(error, RKV_INVALID, "unknown kind of change %d", (int)change->kind);
    if (rkv_change_has_key(change->kind) &&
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
    if (disk->sync && disk->appended + bytes - disk->visible > RKV_UNSYNCED_BYTES_MAX)
        return busy(disk, "syncs or replicas lag", error);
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
    if (change->kind == RKV_CHANGE_PUT || change->kind == RKV_CHANGE_EXPIRY)
        head.expiry_ms = change->expiry_ms;
    if (rkv_change_has_key(change->kind))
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
        demand->puts += change->kind == RKV_CHANGE_PUT || change->kind == RKV_CHANGE_EXPIRY;
        if (change->kind == RKV_CHANGE_EXPIRY && change->old_expiry_ms)
            demand->earliest_retimed_ms =
                rkv_min(demand->earliest_retimed_ms, change->old_expiry_ms);
    }
    if (demand->bytes <= disk->append_bytes_max)
        return RKV_OK;
    return rkv_fail(error, RKV_TOO_LARGE,
                    "these writes take %s of log, and one transaction may take %s (1/16 of "
                    "--log-size, up to 8 MiB); split them, or raise --log-size",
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

static enum rkv_status screen(const struct rkv_disk *disk, const struct rkv_change *changes,
                              size_t count, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; disk->sharing.screen && status == RKV_OK && i < count; i++)
        status = disk->sharing.screen(disk->sharing.context, changes[i].key, error);
    return status;
}

/* Returns the first version that it issues. */
static uint64_t add_transaction(struct rkv_disk *disk, const struct rkv_change *changes,
                                size_t count)
{
    struct rkv_table *table = disk->active;
    uint64_t start = table->used, first = rkv_max(disk->version + 1, disk->version_floor);
    uint64_t next = first;
    for (size_t i = 0; i < count; i++)
        add_record(table, &changes[i], changes[i].keeps_version ? changes[i].version : next++,
                   i + 1 < count);
    disk->version = table->version;
    if (disk->backlog.bytes)
        rkv_backlog_add(&disk->backlog,
                        (struct rkv_bytes){table->bytes + start, table->used - start},
                        disk->version);
    if (!disk->sync)
        atomic_store_explicit(&disk->visible, table->start + table->used, memory_order_release);
    rkv_bump(&disk->changes, count);
    disk->appended = table->start + table->used;
    if (disk->keeper_idle)
        rkv_keeper_wake(disk);
    if (rkv_active_fill(disk) >= disk->table_bytes_max / 8 * 7)
        rkv_checkpoint_request(disk);
    return first;
}

enum rkv_status rkv_append(struct rkv_disk *disk, const struct rkv_change *changes, size_t count,
                           struct rkv_ticket *ticket, uint64_t *end, struct rkv_error *error)
{
    RKV_ASSERT(count > 0);
    struct demand demand;
    enum rkv_status status = measure(disk, changes, count, &demand, error);
    if (status != RKV_OK)
        return status;

    rkv_lock(&disk->mutex);
    if (ticket)
        status = screen(disk, changes, count, error);
    if (status == RKV_OK)
        status = admit(disk, &demand, error);
    if (status == RKV_OK) {
        uint64_t first = add_transaction(disk, changes, count);
        *end = disk->appended;
        if (ticket)
            ticket->version = first;
        if (ticket && disk->sync)
            rkv_list_append(&disk->tickets, &ticket->node);
    }
    rkv_unlock(&disk->mutex);
    return status;
}

enum rkv_status rkv_disk_append_all(struct rkv_disk *disk, const struct rkv_change *changes,
                                    size_t count, struct rkv_ticket *ticket,
                                    struct rkv_error *error)
{
    RKV_ASSERT(ticket);
    return rkv_append(disk, changes, count, ticket, &ticket->end, error);
}

enum rkv_status rkv_disk_append(struct rkv_disk *disk, const struct rkv_change *change,
                                struct rkv_ticket *ticket, struct rkv_error *error)
{
    return rkv_disk_append_all(disk, change, 1, ticket, error);
}
