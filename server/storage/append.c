/* The way in for every change: checks it, and holds writers to the limits of memory and disk. */
#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/storage/blob.h"
#include "server/storage/checkpointer.h"
#include "server/storage/health.h"
#include "server/storage/log_writer.h"
#include "server/storage/maintenance.h"
#include "server/storage/space.h"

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
    disk->counts.busy_refusals++;
    return rkv_fail(error, RKV_BUSY, "the disk is behind: %s", why);
}

static enum rkv_status full(struct rkv_disk *disk, struct rkv_error *error)
{
    disk->counts.full_refusals++;
    return rkv_fail(error, RKV_FULL, "the disk is full: no space for %s; delete keys or make room",
                    disk->directory.root.path);
}

static enum rkv_status refuse_for_space(struct rkv_disk *disk, const struct rkv_space_state *space,
                                        const struct rkv_stream_state *state,
                                        struct rkv_error *error)
{
    if (space->checkpoint_blocked)
        return full(disk, error);
    if (!space->short_of_room) {
        rkv_maintenance_wake(disk->maintenance, true);
        return busy(disk, "it is reserving space", error);
    }
    /* A checkpoint settles what recent puts really take, and frees what deletes gave back. */
    bool hopeful =
        rkv_space_await_deletes(disk->space, state->active.removals || state->frozen.removals) ||
        rkv_space_owed(disk, space, state) > 0;
    if (state->active.bytes)
        rkv_checkpointer_request(disk->checkpointer, NULL);
    return hopeful ? busy(disk, "it is nearly full", error) : full(disk, error);
}

/* How much more may be appended before syncs, or replicas, have to catch up. */
static uint64_t unsynced_room(struct rkv_disk *disk, const struct rkv_stream_state *state)
{
    uint64_t done =
        disk->options.sync ? rkv_log_writer_committed(disk->log_writer) : state->log.durable;
    return rkv_minus(done + RKV_UNSYNCED_BYTES_MAX, state->appended);
}

static enum rkv_status check_limits(struct rkv_disk *disk, const struct rkv_append *append,
                                    const struct rkv_space_state *space,
                                    const struct rkv_stream_state *state, struct rkv_error *error)
{
    if (append->puts) {
        bool several = append->puts > 1;
        uint64_t puts = several ? append->puts : 0, bytes = several ? append->bytes : 0;
        bool fits = rkv_space_fits(disk, space, state, puts, bytes);
        if (several)
            rkv_space_ask_for(disk->space, fits ? 0 : puts, fits ? 0 : bytes);
        if (!fits || space->checkpoint_blocked)
            return refuse_for_space(disk, space, state, error);
        rkv_space_await_deletes(disk->space, false);
    }
    const char *why = NULL;
    if (state->fill >= rkv_checkpointer_fill_max(disk->checkpointer, state)) {
        why = "checkpoints lag";
    } else if (!rkv_log_admits(disk->log, state->appended, append->bytes)) {
        why = "the log is full";
        if (state->log.can_grow)
            rkv_maintenance_wake(disk->maintenance, true);
        else
            rkv_checkpointer_request(disk->checkpointer, NULL);
    }
    if (why)
        return space->checkpoint_blocked ? full(disk, error) : busy(disk, why, error);
    if (append->bytes <= unsynced_room(disk, state))
        return RKV_OK;
    bool syncs_lag = state->appended + append->bytes > state->log.durable + RKV_UNSYNCED_BYTES_MAX;
    return busy(disk, syncs_lag ? "syncs lag" : "syncs or replicas lag", error);
}

/* What may follow an append and stay within every limit, whatever the changes are. Half of each
 * room goes to their bytes, and half to what each change can cost besides. */
static void size_credit(struct rkv_disk *disk, const struct rkv_append *append,
                        const struct rkv_space_state *space, const struct rkv_stream_state *state,
                        struct rkv_append_credit *credit)
{
    const uint64_t index_bytes = rkv_tally_memory(&(struct rkv_record_tally){.records = 1});
    uint64_t fill = state->fill + append->bytes + append->count * index_bytes;
    uint64_t fill_max = rkv_checkpointer_fill_max(disk->checkpointer, state);
    if (fill < rkv_checkpointer_due_fill(disk))
        fill_max = rkv_min(fill_max, rkv_checkpointer_due_fill(disk));
    else
        rkv_checkpointer_request(disk->checkpointer, NULL);
    uint64_t memory = rkv_minus(fill_max, fill) / 2;
    /* At worst, each change is written in a group of its own, and padded to a block. */
    uint64_t log = rkv_minus(state->log.limit, state->appended + append->bytes) / 2;
    credit->bytes = rkv_min(rkv_min(memory, log), unsynced_room(disk, state) - append->bytes);
    credit->changes = rkv_min(memory / index_bytes, log / RKV_LOG_BLOCK_BYTES);
    while (credit->changes && (space->checkpoint_blocked ||
                               !rkv_space_fits(disk, space, state, append->puts + credit->changes,
                                               append->bytes + credit->bytes))) {
        credit->changes /= 2;
        credit->bytes /= 2;
    }
}

static enum rkv_status admit(struct rkv_disk *disk, const struct rkv_append *append,
                             const struct rkv_stream_state *state, struct rkv_append_credit *credit,
                             struct rkv_error *error)
{
    enum rkv_status status = rkv_health_check(disk->health, error);
    if (status != RKV_OK)
        return status;
    if (append->old_expiry_ms != UINT64_MAX &&
        append->old_expiry_ms <= rkv_max(disk->options.now_ms(), state->horizon_ms))
        return rkv_fail(error, RKV_NOT_FOUND, "the key has expired");
    struct rkv_space_state space = rkv_space_state(disk->space);
    status = check_limits(disk, append, &space, state, error);
    if (status != RKV_OK)
        return status;
    if (!disk->options.sync) {
        credit->until_ns =
            rkv_log_writer_deadline_ns(disk->log_writer, state->appended == state->log.durable);
        if (rkv_clock_ns(CLOCK_MONOTONIC_COARSE) > credit->until_ns)
            return busy(disk, "syncs lag", error);
    }
    size_credit(disk, append, &space, state, credit);
    rkv_maintenance_wake(disk->maintenance,
                         state->log.can_grow && state->log.free_bytes < state->log.segment_bytes);
    return RKV_OK;
}

static enum rkv_status append_changes(struct rkv_disk *disk, const struct rkv_change *changes,
                                      size_t count, struct rkv_ticket *ticket, uint64_t *end,
                                      struct rkv_error *error)
{
    RKV_ASSERT(count > 0);
    struct rkv_append append = {changes, count, ticket, .old_expiry_ms = UINT64_MAX};
    for (const struct rkv_change *change = changes; change < changes + count; change++) {
        enum rkv_status status = validate(change, error);
        if (status != RKV_OK)
            return status;
        struct rkv_bytes value;
        struct rkv_logged head = rkv_record_head(change, &value);
        append.bytes += rkv_logged_bytes(&head);
        append.puts += change->kind == RKV_CHANGE_PUT || change->kind == RKV_CHANGE_EXPIRY;
        append.keeps_versions |= change->keeps_version;
        if (change->kind == RKV_CHANGE_EXPIRY && change->old_expiry_ms)
            append.old_expiry_ms = rkv_min(append.old_expiry_ms, change->old_expiry_ms);
    }
    if (append.bytes > disk->append_bytes_max)
        return rkv_fail(error, RKV_TOO_LARGE,
                        "these writes take %s of log, and one transaction may take %s (1/16 of "
                        "--log-size, up to 8 MiB); split them%s",
                        rkv_size_text(append.bytes).text,
                        rkv_size_text(disk->append_bytes_max).text,
                        append.bytes <= RKV_UNSYNCED_BYTES_MAX ? ", or raise --log-size" : "");
    enum rkv_status status = rkv_stream_append(disk->stream, &append, admit, error);
    if (status == RKV_OK && end)
        *end = append.end;
    return status;
}

enum rkv_status rkv_disk_append_all(struct rkv_disk *disk, const struct rkv_change *changes,
                                    size_t count, struct rkv_ticket *ticket,
                                    struct rkv_error *error)
{
    RKV_ASSERT(ticket && ticket->lane < disk->options.lanes);
    return append_changes(disk, changes, count, ticket, NULL, error);
}

enum rkv_status rkv_disk_append(struct rkv_disk *disk, const struct rkv_change *change,
                                struct rkv_ticket *ticket, struct rkv_error *error)
{
    return rkv_disk_append_all(disk, change, 1, ticket, error);
}

enum rkv_status rkv_disk_append_own(struct rkv_disk *disk, const struct rkv_change *changes,
                                    size_t count, uint64_t *end, struct rkv_error *error)
{
    return append_changes(disk, changes, count, NULL, end, error);
}

uint64_t rkv_disk_transaction_bytes_max(const struct rkv_disk *disk)
{
    return disk->append_bytes_max;
}
