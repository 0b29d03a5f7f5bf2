#include "server/engine/commit.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "server/engine/budget.h"
#include "server/engine/discard.h"
#include "server/engine/events.h"
#include "server/engine/janitor.h"
#include "server/engine/namespaces.h"
#include "server/engine/wanted.h"
#include "server/runtime/clock.h"
#include "server/storage/blob.h"
#include "server/storage/copies.h"

void rkv_commit_begin(struct rkv_commit *commit, struct rkv_engine *engine, enum rkv_origin origin,
                      unsigned lane)
{
    rkv_zero(commit, sizeof *commit);
    commit->engine = engine;
    commit->origin = origin;
    commit->ticket.lane = lane;
}

/* Where the write's key is. `spare` is for when the commit has no cursor. */
static struct rkv_cursor *find(const struct rkv_commit *commit, const struct rkv_write *write,
                               struct rkv_cursor *spare)
{
    if (commit->cursor)
        return commit->cursor;
    rkv_cursor_find(&commit->engine->cache, write->hash, write->key, spare);
    return spare;
}

/* ---- Reserve */

static bool needs_record(const struct rkv_write *write)
{
    return write->state.body.data && !write->record;
}

static void free_record(struct rkv_engine *engine, struct rkv_write *write)
{
    if (write->record)
        rkv_heap_free(engine->cache.heap, write->record,
                      rkv_record_bytes_for(write->key, &write->state));
    write->record = 0;
}

void rkv_commit_cancel(struct rkv_commit *commit)
{
    for (size_t i = 0; i < commit->write_count; i++)
        free_record(commit->engine, &commit->writes[i]);
}

enum rkv_status rkv_commit_allocate(struct rkv_commit *commit, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; status == RKV_OK && i < commit->write_count; i++) {
        struct rkv_write *write = &commit->writes[i];
        if (needs_record(write))
            status = rkv_reclaim_allocate(
                commit->engine->reclaimer, commit->ticket.lane, write->key,
                rkv_record_bytes_for(write->key, &write->state), &write->record, error);
    }
    return status;
}

static enum rkv_status reserve_entries(struct rkv_commit *commit, struct rkv_error *error)
{
    struct rkv_index *index = commit->engine->cache.index;
    const struct rkv_cursor *lone = commit->cursor;
    if (lone && (!commit->writes->state.exists || rkv_index_reserve(index, &lone->chain)))
        return RKV_OK;
    struct rkv_new_key *keys = malloc(commit->write_count * sizeof *keys);
    if (!keys)
        return rkv_fail_no_memory(error);
    /* The index may split now, which would outdate it. */
    commit->cursor = NULL;
    size_t count = 0;
    struct rkv_cursor cursor;
    for (const struct rkv_write *write = commit->writes;
         write < commit->writes + commit->write_count; write++)
        if (write->state.exists && find(commit, write, &cursor)->entry < 0)
            keys[count++].hash = write->hash;
    enum rkv_index_room room = rkv_index_reserve_all(index, keys, count);
    free(keys);
    if (room == RKV_INDEX_IS_FULL)
        return rkv_fail_full(commit->engine->reclaimer, error);
    commit->lacking_bytes = room == RKV_INDEX_NEEDS_PAGE ? RKV_PAGE_BYTES : 0;
    return commit->lacking_bytes ? RKV_BUSY : RKV_OK;
}

/* About what a key counts for against its namespace's quota. */
static int64_t charge_of(struct rkv_bytes key, uint64_t value_bytes)
{
    return (int64_t)(RKV_INDEX_BYTES_PER_KEY + sizeof(struct rkv_record) + key.size + value_bytes);
}

/* A server that never evicts could not take back what it had lent, so there a quota is a limit. */
static enum rkv_status check_quota(const struct rkv_commit *commit, unsigned number,
                                   struct rkv_error *error)
{
    const struct rkv_quotas *quotas = &commit->engine->cache.quotas;
    int64_t growth = 0;
    for (size_t i = 0; i < commit->write_count; i++) {
        const struct rkv_write *write = &commit->writes[i];
        unsigned its = rkv_namespace_of(write->key);
        if (its != number && !(quotas->shares[its] && quotas->shares[number]))
            continue;
        struct rkv_cursor spare, *cursor = find(commit, write, &spare);
        growth += write->state.exists ? charge_of(write->key, write->state.value_bytes) : 0;
        growth -= cursor->entry >= 0 ? charge_of(write->key, cursor->record.value_bytes) : 0;
    }
    if (growth <= 0 || rkv_borrowed_bytes(quotas, number) + growth <= 0)
        return RKV_OK;
    return rkv_fail(error, RKV_FULL,
                    "the namespace's memory of %s is full; delete keys, give it more with `kvctl "
                    "namespace resize`, or start kvserver with --when-full evict",
                    rkv_size_text(atomic_load(&quotas->quota_bytes[number])).text);
}

static enum rkv_status check_quotas(const struct rkv_commit *commit, struct rkv_error *error)
{
    uint64_t checked[RKV_NAMESPACE_MASK_WORDS] = {0};
    for (size_t i = 0; i < commit->write_count; i++) {
        unsigned number = rkv_namespace_of(commit->writes[i].key);
        if (!(checked[number / 64] >> number % 64 & 1) &&
            check_quota(commit, number, error) != RKV_OK)
            return RKV_FULL;
        checked[number / 64] |= 1ULL << number % 64;
    }
    return RKV_OK;
}

static enum rkv_status reserve(struct rkv_commit *commit, struct rkv_error *error)
{
    struct rkv_engine *engine = commit->engine;
    commit->lacking_bytes = 0;
    if (commit->flushes &&
        rkv_namespaces_allow_flush(engine, commit->flushed_databases, error) != RKV_OK)
        return RKV_UNSUPPORTED;
    if (!engine->evictor && commit->write_count && !commit->flushes &&
        rkv_quotas_apply(&engine->cache.quotas) && check_quotas(commit, error) != RKV_OK)
        return RKV_FULL;
    for (size_t i = 0; i < commit->write_count; i++) {
        struct rkv_write *write = &commit->writes[i];
        if (!needs_record(write))
            continue;
        uint32_t bytes = rkv_record_bytes_for(write->key, &write->state);
        write->record = rkv_heap_allocate(engine->cache.heap, commit->ticket.lane, bytes);
        if (!write->record) {
            commit->lacking_bytes = bytes;
            return RKV_BUSY;
        }
    }
    if (commit->cursor && commit->cursor->entry >= 0)
        return RKV_OK;
    /* With a disk, a key for which the index has no room can do without memory. */
    return engine->options.disk || !commit->write_count ? RKV_OK : reserve_entries(commit, error);
}

/* ---- Publish */

/* With `async`, a commit is published while a crash could still undo it. */
static uint64_t unsynced_position(const struct rkv_commit *commit)
{
    return commit->engine->options.sync ? 0 : commit->ticket.end;
}

static void report_write(const struct rkv_commit *commit, const struct rkv_write *write,
                         struct rkv_partition *partition)
{
    struct rkv_key_event event = {.kind = commit->evicts ? RKV_EVENT_EVICTED : RKV_EVENT_DELETED,
                                  .key = write->key,
                                  .position = unsynced_position(commit)};
    if (commit->origin == RKV_ORIGIN_CLOCK) {
        /* What is left of a slot that has moved says nothing of the key. */
        if (!rkv_engine_owns(commit->engine, write->key))
            return;
        event.kind = RKV_EVENT_EXPIRED;
    } else if (write->state.exists) {
        event.kind = RKV_EVENT_STORED;
        event.version = write->state.version;
        event.value_bytes = write->state.value_bytes;
        event.expiry_ms = write->state.expiry_ms;
    }
    rkv_events_report(partition, &event);
}

static void publish_flush(const struct rkv_commit *commit)
{
    rkv_flush_publish(commit->engine->sweeper, commit->ticket.version);
    rkv_events_report_flush(commit->engine, unsynced_position(commit));
}

static void update_pin(struct rkv_pinned_keys *pinned, const struct rkv_write *write)
{
    if (write->state.exists)
        rkv_pinned_keys_resize(pinned, write->hash, write->key, write->state.value_bytes);
    else
        rkv_pinned_keys_remove(pinned, write->hash, write->key);
}

static inline void publish_write(struct rkv_commit *commit, struct rkv_write *write)
{
    struct rkv_engine *engine = commit->engine;
    struct rkv_cursor spare, *cursor = find(commit, write, &spare);
    /* First, since an expiry's key lies in the record that is about to be freed. */
    if (cursor->partition->event_queues && commit->origin != RKV_ORIGIN_COPY)
        report_write(commit, write, cursor->partition);
    if (rkv_any_key_is_pinned(&engine->cache.pinned))
        update_pin(&engine->cache.pinned, write);
    bool arrives = cursor->entry < 0;
    if (write->record && arrives && !rkv_index_reserve(engine->cache.index, &cursor->chain))
        free_record(engine, write);
    if (write->record)
        rkv_cursor_replace(&engine->cache, cursor, write->record, arrives ? RKV_COLD : RKV_FRESH);
    else
        rkv_cursor_remove(&engine->cache, cursor, write->state.exists);
    if (write->record && arrives && engine->history)
        rkv_history_note_arrival(engine->history, cursor);
    if (write->upload && write->record)
        rkv_pin_end_upload(write->upload);
    write->record = 0;
    if (engine->options.disk)
        rkv_bins_note_published(engine->bins, write->hash);
}

static void note_unseen(const struct rkv_commit *commit, uint64_t hash)
{
    struct rkv_engine *engine = commit->engine;
    uint64_t end = commit->ticket.end, highest = engine->unseen_end;
    while (highest < end && !atomic_compare_exchange_weak(&engine->unseen_end, &highest, end))
        continue;
    rkv_bins_note_unseen(engine->bins, hash, end);
}

/* A primary that serves the key has committed all such changes of it. */
bool rkv_load_must_wait(const struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key)
{
    uint64_t end = rkv_bins_unseen_end(engine->bins, hash);
    if (!end || (engine->options.authority && rkv_engine_answers_for(engine, key, NULL) == RKV_OK))
        return false;
    return rkv_engine_has_former_readers(engine) ||
           rkv_disk_positions(engine->options.disk).committed < end;
}

/* A deposed primary's log keeps the writes that it abandons, but no reader that is left may see
 * them. So their keys leave memory. */
static void forget_abandoned(const struct rkv_commit *commit)
{
    struct rkv_engine *engine = commit->engine;
    if (commit->flushes)
        rkv_discard_start(engine->discarder);
    for (size_t i = 0; i < commit->write_count; i++) {
        const struct rkv_write *write = &commit->writes[i];
        struct rkv_cursor cursor;
        note_unseen(commit, write->hash);
        rkv_cursor_find(&engine->cache, write->hash, write->key, &cursor);
        rkv_cursor_remove(&engine->cache, &cursor, true);
        rkv_bins_note_published(engine->bins, write->hash);
    }
}

static void lock(const struct rkv_commit *commit)
{
    if (commit->flushes || commit->partitions)
        rkv_partitions_lock(&commit->engine->cache, commit->flushes ? NULL : commit->partitions);
    else
        rkv_partition_lock(&commit->engine->cache, commit->writes->hash);
}

static void unlock(const struct rkv_commit *commit)
{
    if (commit->flushes || commit->partitions)
        rkv_partitions_unlock(&commit->engine->cache, commit->flushes ? NULL : commit->partitions);
    else
        rkv_partition_unlock(rkv_partition_of(&commit->engine->cache, commit->writes->hash));
}

static struct rkv_ticket_place log_has_ended(struct rkv_ticket *ticket, enum rkv_status status,
                                             const char *cause)
{
    struct rkv_commit *commit = RKV_CONTAINER(ticket, struct rkv_commit, ticket);
    struct rkv_engine *engine = commit->engine;
    if (commit->after_lane < commit->after_lane_end && commit->after_lane == ticket->lane)
        commit->after_lane++;
    if (commit->after_lane < commit->after_lane_end)
        return (struct rkv_ticket_place){commit->after_lane++,
                                         rkv_min(commit->after_position, ticket->end - 1)};

    lock(commit);
    if (commit->flushes)
        rkv_flush_set_pending(engine->sweeper, false);
    if (commit->flushes && status == RKV_OK)
        publish_flush(commit);
    if (status != RKV_OK && engine->options.authority && !rkv_disk_has_failed(engine->options.disk))
        forget_abandoned(commit);
    for (size_t i = 0; i < commit->write_count; i++) {
        struct rkv_write *write = &commit->writes[i];
        if (status == RKV_OK)
            publish_write(commit, write);
        else
            rkv_observers_tell(engine->bins, write->hash);
        rkv_pending_remove(engine->bins, write);
        rkv_fence_clear(engine->bins, write->hash, rkv_min(commit->fence, ticket->end - 1));
    }
    rkv_commit_cancel(commit);
    unlock(commit);
    /* No one can find its writes now, so the list is this thread's alone. */
    for (struct rkv_waiter *waiter; (waiter = commit->waiters);) {
        commit->waiters = waiter->next;
        waiter->wake(waiter, status, cause);
    }
    commit->done(commit, status, cause);
    return (struct rkv_ticket_place){0};
}

void rkv_commit_depend_on(struct rkv_commit *commit, const struct rkv_write *pending)
{
    const struct rkv_ticket *earlier = &pending->commit->ticket;
    if (earlier->lane == commit->ticket.lane)
        return;
    commit->after_lane = commit->after_lane_end
                             ? (unsigned)rkv_min(commit->after_lane, earlier->lane)
                             : earlier->lane;
    commit->after_lane_end = (unsigned)rkv_max(commit->after_lane_end, earlier->lane + 1);
    commit->after_position = rkv_max(commit->after_position, earlier->end);
}

void rkv_commit_await(const struct rkv_write *pending, struct rkv_waiter *waiter)
{
    /* Waiters for a transaction's other keys hold other locks. */
    waiter->next = pending->commit->waiters;
    while (!atomic_compare_exchange_weak(&pending->commit->waiters, &waiter->next, waiter))
        continue;
}

/* ---- Order */

static enum rkv_status order(struct rkv_commit *commit, struct rkv_error *error)
{
    struct rkv_engine *engine = commit->engine;
    struct rkv_disk *disk = engine->options.disk;
    if (commit->origin == RKV_ORIGIN_COPY)
        return rkv_disk_append_own(disk, commit->changes, commit->change_count, &commit->ticket.end,
                                   error);
    if (commit->origin == RKV_ORIGIN_CLOCK || !disk)
        return RKV_OK;
    commit->fence = commit->flushes ? UINT64_MAX : 0;
    for (size_t i = 0; engine->options.sync && i < commit->write_count; i++)
        commit->fence = rkv_max(commit->fence, rkv_fence_of(engine->bins, commit->writes[i].hash));
    if (commit->fence) {
        commit->after_lane = 0;
        commit->after_lane_end = engine->options.lanes;
        commit->after_position = rkv_max(commit->after_position, commit->fence);
    }
    commit->ticket.committed = log_has_ended;
    enum rkv_status status =
        rkv_disk_append_all(disk, commit->changes, commit->change_count, &commit->ticket, error);
    if (status == RKV_BUSY)
        rkv_budget_note_busy(engine);
    return status;
}

/* ---- Fill */

static void fill(struct rkv_commit *commit, size_t number)
{
    struct rkv_engine *engine = commit->engine;
    struct rkv_write *write = &commit->writes[number];
    struct rkv_partition *partition = rkv_partition_of(&engine->cache, write->hash);
    /* With no log to share, each partition counts in versions of its own. */
    write->state.version = engine->options.disk ? commit->ticket.version + commit->flushes + number
                                                : (partition->last_version += RKV_PARTITIONS_MAX);
    rkv_observers_tell(engine->bins, write->hash);
    if (!write->record)
        return;
    rkv_cache_fill(&engine->cache, partition, write->record, write->key, &write->state);
    /* A pending write outlasts its maker's bytes. */
    if (engine->options.sync)
        write->state.body = rkv_record_view(engine->cache.arena.base + write->record).body;
}

/* ---- Copies */

/* For a change of expiry, which keeps the value that the cursor has found, if any. */
static void keep_value(const struct rkv_commit *commit, struct rkv_write *write)
{
    const struct rkv_cursor *cursor = commit->cursor;
    if (cursor->entry < 0 || cursor->record.version >= write->state.version ||
        cursor->record.version <= cursor->partition->flush_version)
        return;
    struct rkv_key_state kept = rkv_record_state(&cursor->record);
    kept.version = write->state.version;
    kept.expiry_ms = write->state.expiry_ms;
    write->state = kept;
    write->record = rkv_heap_allocate(commit->engine->cache.heap, commit->ticket.lane,
                                      rkv_record_bytes_for(write->key, &kept));
}

static struct rkv_key_state state_after(const struct rkv_change *change)
{
    struct rkv_key_state state = {.exists = change->kind != RKV_CHANGE_DELETE,
                                  .type = change->type,
                                  .version = change->keeps_version ? change->version : 0,
                                  .expiry_ms = change->expiry_ms};
    if (change->kind == RKV_CHANGE_APPEND) {
        state.value_bytes = change->offset + change->value.size;
    } else if (change->kind == RKV_CHANGE_PUT && change->blob) {
        state.value_bytes = change->blob->reference.bytes;
    } else if (change->kind == RKV_CHANGE_PUT && !change->damaged && state.version) {
        state.value_bytes = change->value.size;
        state.body = change->value.data ? change->value : (struct rkv_bytes){"", 0};
    }
    return state;
}

static void publish_copy(struct rkv_commit *commit, const struct rkv_change *change)
{
    struct rkv_engine *engine = commit->engine;
    struct rkv_write write = {.hash = rkv_engine_hash(engine, change->key),
                              .key = change->key,
                              .state = state_after(change)};
    if (needs_record(&write) &&
        rkv_reclaim_allocate(engine->reclaimer, commit->ticket.lane, write.key,
                             rkv_record_bytes_for(write.key, &write.state), &write.record,
                             NULL) != RKV_OK)
        write.record = 0;

    struct rkv_cursor cursor;
    struct rkv_partition *partition = rkv_partition_lock(&engine->cache, write.hash);
    rkv_cursor_find(&engine->cache, write.hash, write.key, &cursor);
    commit->cursor = &cursor;
    if (change->kind == RKV_CHANGE_EXPIRY)
        keep_value(commit, &write);
    bool is_left_out = !write.record;
    if (write.record)
        rkv_cache_fill(&engine->cache, partition, write.record, write.key, &write.state);
    note_unseen(commit, write.hash);
    rkv_observers_tell(engine->bins, write.hash);
    publish_write(commit, &write);
    commit->cursor = NULL;
    rkv_partition_unlock(partition);

    struct rkv_wanted_key wanted = {
        .hash = write.hash, .value_bytes = write.state.value_bytes, .key = write.key};
    if (is_left_out && rkv_is_long(wanted.value_bytes) && rkv_wanted_add(engine->wanted, &wanted))
        rkv_janitor_wake(engine->janitor);
}

/* Versions cannot tell what a copied flush deletes, since a snapshot's keys keep their old ones. */
static void publish_copies(struct rkv_commit *commit)
{
    for (size_t i = 0; i < commit->change_count; i++) {
        const struct rkv_change *change = &commit->changes[i];
        if (change->kind == RKV_CHANGE_FLUSH)
            rkv_discard_start(commit->engine->discarder);
        else if (change->kind != RKV_CHANGE_MARK)
            publish_copy(commit, change);
    }
}

/* ---- All four steps */

enum rkv_status rkv_commit(struct rkv_commit *commit, struct rkv_error *error)
{
    struct rkv_engine *engine = commit->engine;
    bool requested = commit->origin == RKV_ORIGIN_REQUEST,
         pends = requested && engine->options.sync;
    commit->flushes = requested && commit->changes->kind == RKV_CHANGE_FLUSH;
    enum rkv_status status = reserve(commit, error);
    if (status == RKV_OK)
        status = order(commit, error);
    if (status != RKV_OK)
        return status;

    if (commit->origin == RKV_ORIGIN_COPY)
        publish_copies(commit);
    else if (commit->flushes && pends)
        rkv_flush_set_pending(engine->sweeper, true);
    else if (commit->flushes)
        publish_flush(commit);
    if (requested && engine->options.disk)
        rkv_namespaces_note_changes(engine, commit->changes, commit->change_count);
    for (size_t i = 0; i < commit->write_count; i++) {
        if (requested)
            fill(commit, i);
        commit->writes[i].commit = commit;
        if (pends)
            rkv_pending_add(engine->bins, &commit->writes[i]);
        else
            publish_write(commit, &commit->writes[i]);
    }
    commit->cursor = NULL;
    return RKV_OK;
}

bool rkv_commit_drop_if_dead(void *context, struct rkv_cursor *cursor)
{
    struct rkv_engine *engine = context;
    if (cursor->record.version <= cursor->partition->flush_version) {
        rkv_cursor_remove(&engine->cache, cursor, false);
        return true;
    }
    /* A pending write may have extended the key's life before it ran out. */
    if (!rkv_is_expired(cursor->record.expiry_ms) ||
        rkv_pending_write(engine, cursor->hash, cursor->record.key))
        return false;
    cursor->partition->counts.expirations++;
    struct rkv_write write = {.hash = cursor->hash, .key = cursor->record.key};
    struct rkv_commit commit = {.engine = engine,
                                .origin = RKV_ORIGIN_CLOCK,
                                .writes = &write,
                                .write_count = 1,
                                .cursor = cursor};
    return rkv_commit(&commit, NULL) == RKV_OK;
}
