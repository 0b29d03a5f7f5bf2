/* The way in for every change: checks it, and holds writers to the limits of memory and disk. */
#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/format/namespace.h"
#include "server/storage/archive.h"
#include "server/storage/backlog.h"
#include "server/storage/blob.h"
#include "server/storage/checkpointer.h"
#include "server/storage/collector.h"
#include "server/storage/health.h"
#include "server/storage/log_writer.h"
#include "server/storage/maintenance.h"
#include "server/storage/record.h"
#include "server/storage/space.h"

/* No record is charged more than this many times its size, unless it refers to a long value. */
#define CHARGE_FACTOR_MAX 6

static enum rkv_status validate(const struct rkv_change *change, struct rkv_error *error)
{
    if (change->kind < RKV_CHANGE_PUT || change->kind > RKV_CHANGE_APPEND)
        return rkv_fail(error, RKV_INVALID, "unknown kind of change %d", (int)change->kind);
    if (rkv_change_has_key(change->kind) &&
        (change->key.size == 0 || change->key.size > RKV_KEY_BYTES_MAX))
        return rkv_fail(error, RKV_INVALID, "a key has 1 to %d bytes, not %zu", RKV_KEY_BYTES_MAX,
                        change->key.size);
    if (change->kind == RKV_CHANGE_APPEND &&
        (change->offset <= RKV_INLINE_BYTES_MAX ||
         change->value.size > rkv_minus(RKV_VALUE_BYTES_MAX, change->offset)))
        return rkv_fail(error, RKV_INVALID, "an append must leave a long value within its limit");
    if (change->kind != RKV_CHANGE_PUT)
        return RKV_OK;
    if (change->blob && (!change->blob->unclaimed || change->damaged))
        return rkv_fail(error, RKV_INVALID, "a long value can belong to one put only");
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
                    rkv_directory_root(&disk->directory)->path);
}

/* `short_of_room` says that the disk has refused to give more. */
static enum rkv_status refuse_for_space(struct rkv_disk *disk, const struct rkv_space_state *space,
                                        const struct rkv_stream_state *state, bool short_of_room,
                                        struct rkv_error *error)
{
    if (space->checkpoint_blocked)
        return full(disk, error);
    if (!short_of_room) {
        rkv_maintenance_wake(disk->maintenance, true);
        return busy(disk, "it is reserving space", error);
    }
    /* A checkpoint settles what recent puts really take, and frees what deletes gave back. */
    bool hopeful =
        rkv_space_await_deletes(disk->space, state->active.removals || state->frozen.removals) ||
        rkv_space_is_owed(state) || rkv_collector_is_hopeful(disk->collector);
    if (state->active.bytes)
        rkv_checkpointer_request(disk->checkpointer, NULL);
    return hopeful ? busy(disk, "it is nearly full", error) : full(disk, error);
}

static enum rkv_status check_budget(struct rkv_disk *disk, const struct rkv_stream_state *state,
                                    uint64_t charge, struct rkv_error *error)
{
    uint64_t limit = disk->options.budget_bytes;
    if (!limit || !charge || state->used_bytes + charge <= limit)
        return RKV_OK;
    if (charge > limit - (disk->options.evicts ? limit / 64 : 0))
        return rkv_fail(error, RKV_TOO_LARGE,
                        "a write that takes %s on disk does not fit the disk budget of %s; raise "
                        "--disk-budget",
                        rkv_size_text(charge).text, rkv_size_text(limit).text);
    uint64_t wanted = disk->counts.wanted_bytes;
    while (charge > wanted &&
           !atomic_compare_exchange_weak(&disk->counts.wanted_bytes, &wanted, charge))
        continue;
    /* Overwrites, deletes and expiry give their room back at a checkpoint, so wait for one. */
    bool pending = state->active.charge || state->active.removals ||
                   rkv_checkpointer_can_reap(disk->checkpointer, state);
    if (pending)
        rkv_checkpointer_request(disk->checkpointer, NULL);
    if (pending || state->checkpointing || disk->options.evicts)
        return rkv_fail(error, RKV_BUSY, "the server is making room within its disk budget");
    return rkv_fail(
        error, RKV_FULL,
        "the disk budget of %s is used up; delete keys, or use a larger "
        "--disk-budget or --when-disk-full evict, which `kvctl config set` changes at once",
        rkv_size_text(limit).text);
}

void rkv_disk_set_budget(struct rkv_disk *disk, uint64_t bytes, bool evicts)
{
    disk->options.budget_bytes = bytes;
    disk->options.evicts = evicts;
    (void)rkv_stream_state(disk->stream); /* which ends the credit that the old budget gave */
}

enum rkv_status rkv_disk_check_budget(struct rkv_disk *disk, uint64_t charge,
                                      struct rkv_error *error)
{
    if (!disk->options.budget_bytes)
        return RKV_OK;
    struct rkv_stream_state state = rkv_stream_state(disk->stream);
    return check_budget(disk, &state, charge, error);
}

/* How much more may be written before the collector has to catch up. */
static uint64_t collector_room(struct rkv_disk *disk, const struct rkv_stream_state *state)
{
    return rkv_minus(rkv_collector_allowance(disk->collector), state->appended + state->blob_bytes);
}

/* How much more may be appended before the archive has to catch up. */
static uint64_t backlog_room(struct rkv_disk *disk, const struct rkv_stream_state *state)
{
    return rkv_minus(rkv_backlog_allowance(disk->backlog), state->appended);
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
        bool several = append->puts > 1 || append->bytes > RKV_LOGGED_BYTES_MAX;
        uint64_t puts = several ? append->puts : 0, bytes = several ? append->bytes : 0;
        bool fits = rkv_space_fits(disk, space, state, puts, bytes);
        if (several)
            rkv_space_ask_for(disk->space, fits ? 0 : puts, fits ? 0 : bytes);
        if (!fits || space->checkpoint_blocked)
            return refuse_for_space(disk, space, state, space->short_of_room, error);
    }
    if (!rkv_log_admits(disk->log, state->appended, append->bytes, append->keeps_values)) {
        bool short_of_room = rkv_log_is_short_of_room(disk->log);
        if (append->puts || !short_of_room || !(state->active.bytes || state->checkpointing))
            return refuse_for_space(disk, space, state, short_of_room, error);
        rkv_checkpointer_request(disk->checkpointer, NULL);
        return space->checkpoint_blocked ? full(disk, error) : busy(disk, "the log is full", error);
    }
    if (append->keeps_values || (append->puts && !rkv_log_is_short_of_room(disk->log)))
        rkv_space_await_deletes(disk->space, false);
    if (state->fill >= rkv_checkpointer_fill_max(disk->checkpointer, state))
        return space->checkpoint_blocked ? full(disk, error) : busy(disk, "checkpoints lag", error);
    if ((append->keeps_values || append->has_blob) && !collector_room(disk, state))
        return busy(disk, "the collecting of garbage lags", error);
    if (append->bytes > backlog_room(disk, state)) {
        rkv_archive_wake(disk->archive);
        return busy(disk, "keeping the log for a replica lags", error);
    }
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
    uint64_t log = rkv_minus(state->log.values_limit, state->appended + append->bytes) / 2;
    credit->bytes = rkv_min(rkv_min(memory, log), unsynced_room(disk, state) - append->bytes);
    credit->bytes = rkv_min(credit->bytes, collector_room(disk, state));
    credit->bytes = rkv_min(credit->bytes, backlog_room(disk, state) - append->bytes);
    if (disk->options.budget_bytes)
        credit->bytes = rkv_min(credit->bytes, rkv_minus(disk->options.budget_bytes,
                                                         state->used_bytes + append->charge) /
                                                   CHARGE_FACTOR_MAX);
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
    status = check_budget(disk, state, append->charge, error);
    if (status == RKV_OK)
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
    rkv_maintenance_wake(disk->maintenance, state->log.wants_more);
    return RKV_OK;
}

/* What a client's transaction counts for against the budget. One that flushes, or drops a
 * namespace, makes its own room, and a copy of another server's must be taken as it comes. */
static uint64_t charge_of(const struct rkv_append *append, bool evicts)
{
    uint64_t charge = 0;
    for (size_t i = 0; append->ticket && i < append->count; i++) {
        const struct rkv_change *change = &append->changes[i];
        if (change->kind == RKV_CHANGE_FLUSH || rkv_is_catalog_key(change->key))
            return 0;
        if (change->keeps_version)
            continue; /* a repair, which replaces as much as it adds */
        if (change->kind == RKV_CHANGE_APPEND)
            charge += rkv_change_bytes(change) * 9 / 8;
        /* Giving a key a TTL is a way to make room, so only an evicting budget holds that back. */
        if (change->kind == RKV_CHANGE_EXPIRY && change->expiry_ms && !change->old_expiry_ms &&
            evicts)
            charge += rkv_expiry_charge(change->key.size);
        if (change->kind == RKV_CHANGE_PUT)
            charge += rkv_disk_charge(
                change->key.size, change->blob ? change->blob->reference.bytes : change->value.size,
                change->expiry_ms);
    }
    return charge;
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
        bool puts = change->kind == RKV_CHANGE_PUT;
        append.bytes += rkv_change_bytes(change);
        append.puts += puts || rkv_change_keeps_value(change);
        append.has_blob |= puts && change->blob;
        append.keeps_values |= puts && !change->blob && change->value.size > RKV_INDEXED_BYTES_MAX;
        append.keeps_versions |= change->keeps_version;
        if (rkv_change_keeps_value(change) && change->old_expiry_ms)
            append.old_expiry_ms = rkv_min(append.old_expiry_ms, change->old_expiry_ms);
    }
    if (append.bytes > disk->append_bytes_max)
        return rkv_fail(error, RKV_TOO_LARGE,
                        "these writes take %s of log, and one transaction may take %s (1/16 of "
                        "--log-size, up to 8 MiB); split them%s",
                        rkv_size_text(append.bytes).text,
                        rkv_size_text(disk->append_bytes_max).text,
                        append.bytes <= RKV_UNSYNCED_BYTES_MAX ? ", or raise --log-size" : "");
    append.charge = disk->options.budget_bytes ? charge_of(&append, disk->options.evicts) : 0;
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

uint64_t rkv_disk_append_bytes_max(const struct rkv_disk *disk)
{
    return disk->append_bytes_max / 2;
}
