/* Locks are taken in the order index_mutex, mutex, a lane's. */
#include "server/storage/stream.h"

#include "common/base/clock.h"
#include "server/runtime/thread.h"
#include "server/storage/blob.h"
#include "server/storage/health.h"
#include "server/storage/lanes.h"
#include "server/storage/record.h"
#include "server/storage/replay.h"

#define NOT_APPENDING UINT64_MAX

/* The one word that every append changes. */
struct tail_word {
    uint32_t position;     /* its low bits; `base` has the rest */
    uint16_t changes_left; /* of the credit; 0 once that is revoked */
    uint16_t tickets;
};

/* Written under that lane's lock. */
struct lane_appends {
    RKV_APART _Atomic uint64_t from; /* the append in progress claims nothing before this */
    struct rkv_record_tally tally;   /* of its records that the memtable has yet to count */
};

struct rkv_log_stream {
    RKV_APART _Atomic struct tail_word tail;

    /* These change only under `mutex` with the credit revoked, so an append that has seen a credit
     * reads them with no lock but its lane's. */
    RKV_APART struct rkv_disk *disk;
    _Atomic uint64_t base; /* a position at most one credit before the tail */
    uint64_t credit_end, credit_until_ns;
    uint64_t version_end; /* the last version of the credit; with none, the last issued */
    uint64_t horizon_ms;
    struct rkv_memtable *active, *frozen; /* changing them takes index_mutex too */

    RKV_APART pthread_mutex_t mutex; /* guards the rest */
    bool uncounted;                  /* a lane may have an append in progress, or a tally */
    uint64_t changes, removals, blob_bytes, stored_bytes, version_floor, horizon_max_ms;
    uint64_t log_mark; /* the log's written_bytes when `active` was new */

    RKV_APART pthread_mutex_t index_mutex;
    struct lane_appends lanes[];
};

enum rkv_status rkv_stream_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_log_stream *stream = disk->stream =
        rkv_part_allocate(sizeof *stream + disk->options.lanes * sizeof *stream->lanes, error);
    if (!stream)
        return RKV_NO_RESOURCES;
    stream->disk = disk;
    stream->horizon_max_ms = disk->options.sharing.backlog_bytes ? 0 : UINT64_MAX;
    rkv_mutex_init(&stream->mutex);
    rkv_mutex_init(&stream->index_mutex);
    for (unsigned i = 0; i < disk->options.lanes; i++)
        stream->lanes[i].from = NOT_APPENDING;
    enum rkv_status status = rkv_replay(&disk->directory, &disk->store.manifest,
                                        disk->store.segments, &stream->active, error);
    if (status == RKV_OK) {
        stream->base = stream->active->start + stream->active->tally.bytes;
        stream->tail = (struct tail_word){.position = (uint32_t)stream->base};
    }
    return status;
}

void rkv_stream_close(struct rkv_log_stream *stream)
{
    if (!stream)
        return;
    rkv_memtable_release(stream->active);
    rkv_memtable_release(stream->frozen);
    free(stream);
}

void rkv_stream_restart(struct rkv_log_stream *stream, uint64_t version)
{
    stream->base = stream->active->start = 0;
    stream->tail = (struct tail_word){0};
    stream->version_end = version;
}

static uint64_t position_in(uint64_t base, struct tail_word word)
{
    return base + (uint32_t)(word.position - (uint32_t)base);
}

struct rkv_stream_tail rkv_stream_tail(const struct rkv_log_stream *stream)
{
    for (;;) {
        uint64_t base = stream->base;
        struct tail_word word = stream->tail;
        if (base == stream->base)
            return (struct rkv_stream_tail){position_in(base, word), word.tickets};
    }
}

/* ---- The credit */

/* Under `mutex`. Afterwards no append is in progress or can start, and the active memtable has
 * counted them all. */
static void revoke_credit(struct rkv_log_stream *stream)
{
    if (!stream->uncounted)
        return;
    struct tail_word word = stream->tail;
    while (!atomic_compare_exchange_weak(&stream->tail, &word,
                                         ((struct tail_word){word.position, 0, word.tickets})))
        continue;
    for (unsigned i = 0; i < stream->disk->options.lanes; i++) {
        rkv_lane_lock(stream->disk->lanes, i);
        struct rkv_record_tally *tally = &stream->lanes[i].tally;
        if (tally->records) {
            stream->changes += tally->records;
            stream->removals += tally->removals;
            stream->blob_bytes += tally->blob_bytes;
            rkv_tally_add(&stream->active->tally, tally);
            *tally = (struct rkv_record_tally){0};
        }
        rkv_lane_unlock(stream->disk->lanes, i);
    }
    stream->active->version = stream->version_end -= word.changes_left;
    stream->uncounted = false;
}

static void lock_out_appends(struct rkv_log_stream *stream)
{
    rkv_lock(&stream->mutex);
    revoke_credit(stream);
}

/* With appends locked out. */
static struct rkv_stream_state describe(const struct rkv_log_stream *stream)
{
    struct rkv_stream_state state = {
        .appended = stream->active->start + stream->active->tally.bytes,
        .changes = stream->changes,
        .active = stream->active->tally,
        .frozen = stream->frozen ? stream->frozen->tally : (struct rkv_record_tally){0},
        .checkpointing = stream->frozen != NULL,
        .horizon_ms = stream->horizon_ms,
        .horizon_max_ms = stream->horizon_max_ms,
        .removals = stream->removals,
        .blob_bytes = stream->blob_bytes,
        .log = rkv_log_state(stream->disk->log),
    };
    state.used_bytes = stream->stored_bytes + state.active.charge + state.frozen.charge;
    state.fill =
        rkv_max(rkv_tally_memory(&state.active), state.log.written_bytes - stream->log_mark);
    return state;
}

struct rkv_stream_state rkv_stream_state(struct rkv_log_stream *stream)
{
    lock_out_appends(stream);
    struct rkv_stream_state state = describe(stream);
    rkv_unlock(&stream->mutex);
    return state;
}

static bool credit_covers(const struct rkv_log_stream *stream, struct tail_word word,
                          const struct rkv_append *append)
{
    /* First, since the other members may be changing when there is no credit. */
    if (word.changes_left < append->count || !append->ticket || append->keeps_versions)
        return false;
    /* A credit knows nothing of the bytes that are outside the stream. */
    if (append->has_blob && append->charge)
        return false;
    if (stream->credit_until_ns && rkv_clock_ns(CLOCK_MONOTONIC_COARSE) > stream->credit_until_ns)
        return false;
    if (append->old_expiry_ms != UINT64_MAX &&
        append->old_expiry_ms <= rkv_max(stream->disk->options.now_ms(), stream->horizon_ms))
        return false;
    return position_in(stream->base, word) + append->bytes <= stream->credit_end &&
           !rkv_health_failure(stream->disk->health);
}

static void claim_from_credit(struct rkv_log_stream *stream, struct rkv_append *append)
{
    for (struct tail_word word = stream->tail; credit_covers(stream, word, append);) {
        struct tail_word next = {(uint32_t)(word.position + append->bytes),
                                 (uint16_t)(word.changes_left - append->count),
                                 (uint16_t)(word.tickets + 1)};
        if (atomic_compare_exchange_weak(&stream->tail, &word, next)) {
            append->end = position_in(stream->base, next);
            append->version = stream->version_end - word.changes_left + 1;
            return;
        }
    }
}

/* With appends locked out. If this one is admitted, it gets its place and a new credit follows. */
static enum rkv_status claim_and_renew(struct rkv_log_stream *stream, struct rkv_append *append,
                                       rkv_admit *admit, struct rkv_error *error)
{
    struct rkv_stream_state state = describe(stream);
    struct rkv_append_credit credit = {0};
    enum rkv_status status = admit(stream->disk, append, &state, &credit, error);
    if (status != RKV_OK)
        return status;
    append->end = state.appended + append->bytes;
    uint64_t next = append->version = rkv_max(stream->version_end + 1, stream->version_floor);
    uint64_t last = 0;
    for (size_t i = 0; i < append->count; i++)
        last = append->changes[i].keeps_version ? append->changes[i].version : next++;
    /* A credit's versions follow on from the last, which a kept one may have put below the floor.
     */
    uint16_t changes = append->keeps_versions ? 0 : (uint16_t)rkv_min(credit.changes, UINT16_MAX);
    stream->version_end = last + changes;
    stream->credit_end = append->end + credit.bytes;
    stream->credit_until_ns = credit.until_ns;
    stream->base = state.appended;
    stream->uncounted = true;
    uint16_t tickets = (uint16_t)(rkv_stream_tail(stream).tickets + (append->ticket != NULL));
    stream->tail = (struct tail_word){(uint32_t)append->end, changes, tickets};
    return RKV_OK;
}

void rkv_disk_raise_versions(struct rkv_disk *disk, uint64_t first)
{
    struct rkv_log_stream *stream = disk->stream;
    lock_out_appends(stream);
    stream->version_floor = rkv_max(stream->version_floor, first);
    rkv_unlock(&stream->mutex);
}

/* ---- Appending */

/* Takes the lane, screens the append, and claims its place if the credit covers it. The lane shows
 * the append before it is screened, so that rkv_stream_settle() misses none that has passed. */
static enum rkv_status begin_append(struct rkv_log_stream *stream, unsigned lane,
                                    struct rkv_append *append, struct rkv_error *error)
{
    const struct rkv_disk_sharing *sharing = &stream->disk->options.sharing;
    rkv_lane_lock(stream->disk->lanes, lane);
    stream->lanes[lane].from = rkv_stream_tail(stream).claimed;
    for (size_t i = 0; sharing->screen && append->ticket && i < append->count; i++) {
        enum rkv_status status = sharing->screen(sharing->context, append->changes[i].key, error);
        if (status != RKV_OK)
            return status;
    }
    claim_from_credit(stream, append);
    return RKV_OK;
}

static void end_append(struct rkv_log_stream *stream, unsigned lane)
{
    /* Release: whoever sees this sees the records and the ticket too. */
    atomic_store_explicit(&stream->lanes[lane].from, NOT_APPENDING, memory_order_release);
    rkv_lane_unlock(stream->disk->lanes, lane);
}

/* The most that one record of an append adds. A longer append takes several, with one version. */
#define APPENDED_BYTES_MAX (RKV_INLINE_BYTES_MAX - sizeof(uint64_t))

static struct rkv_bytes key_of(const struct rkv_change *change)
{
    return rkv_change_has_key(change->kind) ? change->key : (struct rkv_bytes){0};
}

static struct rkv_bytes value_of(const struct rkv_change *change)
{
    if (change->kind != RKV_CHANGE_PUT || change->damaged)
        return (struct rkv_bytes){0};
    return change->blob ? (struct rkv_bytes){&change->blob->reference, sizeof(struct rkv_reference)}
                        : change->value;
}

uint64_t rkv_change_bytes(const struct rkv_change *change)
{
    if (change->kind != RKV_CHANGE_APPEND)
        return rkv_record_size(key_of(change).size, value_of(change).size);
    uint64_t whole = rkv_minus(change->value.size, 1) / APPENDED_BYTES_MAX;
    return whole * rkv_record_size(change->key.size, RKV_INLINE_BYTES_MAX) +
           rkv_record_size(change->key.size,
                           sizeof(uint64_t) + change->value.size - whole * APPENDED_BYTES_MAX);
}

/* Returns where the next record goes. */
static char *copy_append(char *out, struct rkv_logged head, const struct rkv_change *change,
                         struct rkv_record_tally *tally)
{
    uint64_t done = 0;
    do {
        struct rkv_logged part = head;
        uint64_t offset = change->offset + done;
        struct rkv_bytes added = {(const char *)change->value.data + done,
                                  rkv_min(change->value.size - done, APPENDED_BYTES_MAX)};
        if ((done += added.size) < change->value.size)
            part.flags = RKV_LOGGED_CONTINUED;
        uint64_t bytes = rkv_logged_write(out, part, change->key,
                                          (struct rkv_bytes){&offset, sizeof offset}, added);
        rkv_tally_record(tally, (const void *)out);
        out += bytes;
    } while (done < change->value.size);
    return out;
}

static void copy_records(struct rkv_log_stream *stream, const struct rkv_append *append,
                         struct rkv_record_tally *tally)
{
    char *out = stream->active->bytes + (append->end - append->bytes - stream->active->start);
    uint64_t next_version = append->version;
    for (size_t i = 0; i < append->count; i++) {
        const struct rkv_change *change = &append->changes[i];
        bool puts = change->kind == RKV_CHANGE_PUT, refers = puts && change->blob;
        unsigned flags = (i + 1 < append->count ? RKV_LOGGED_CONTINUED : 0U) |
                         (refers ? RKV_LOGGED_ELSEWHERE : 0U) |
                         (puts && change->damaged ? RKV_LOGGED_DAMAGED : 0U);
        struct rkv_logged head = {
            .version = change->keeps_version ? change->version : next_version++,
            .expiry_ms = puts || rkv_change_keeps_value(change) ? change->expiry_ms : 0,
            .kind = change->kind & 15,
            .type = puts ? change->type & 15 : 0,
            .flags = flags & 15};
        if (change->kind == RKV_CHANGE_APPEND) {
            out = copy_append(out, head, change, tally);
            continue;
        }
        uint64_t bytes =
            rkv_logged_write(out, head, key_of(change), value_of(change), (struct rkv_bytes){0});
        rkv_tally_record(tally, (const void *)out);
        out += bytes;
        if (refers) {
            change->blob->unclaimed = false;
            change->blob->needed_until = append->end;
        }
    }
}

enum rkv_status rkv_stream_append(struct rkv_log_stream *stream, struct rkv_append *append,
                                  rkv_admit *admit, struct rkv_error *error)
{
    struct rkv_disk *disk = stream->disk;
    struct rkv_ticket *ticket = append->ticket;
    unsigned lane = ticket ? ticket->lane : disk->options.lanes - 1;
    enum rkv_status status = begin_append(stream, lane, append, error);
    while (status == RKV_OK && !append->end) {
        end_append(stream, lane);
        rkv_lock(&stream->mutex);
        /* When a credit runs out all writers come here, and the first renews it for the rest. */
        bool renewed = credit_covers(stream, stream->tail, append);
        if (!renewed)
            revoke_credit(stream);
        status = begin_append(stream, lane, append, error);
        if (status == RKV_OK && !renewed)
            status = claim_and_renew(stream, append, admit, error);
        rkv_unlock(&stream->mutex);
    }
    if (status == RKV_OK)
        copy_records(stream, append, &stream->lanes[lane].tally);
    if (status == RKV_OK && ticket) {
        ticket->end = append->end;
        ticket->version = append->version;
        if (disk->options.sync)
            rkv_lane_queue(disk->lanes, ticket);
    }
    end_append(stream, lane);
    return status;
}

/* ---- Reading */

uint64_t rkv_stream_watermark(const struct rkv_log_stream *stream)
{
    uint64_t whole = rkv_stream_tail(stream).claimed;
    for (unsigned i = 0; i < stream->disk->options.lanes; i++)
        whole = rkv_min(whole, stream->lanes[i].from);
    return whole;
}

static void await_appends(const struct rkv_log_stream *stream, uint64_t before)
{
    for (unsigned i = 0; i < stream->disk->options.lanes; i++) {
        if (stream->lanes[i].from < before) {
            rkv_lane_lock(stream->disk->lanes, i);
            rkv_lane_unlock(stream->disk->lanes, i);
        }
    }
}

uint64_t rkv_stream_settle(struct rkv_log_stream *stream, uint64_t *version)
{
    /* Those that have been screened get their places. Others may get theirs in between. */
    await_appends(stream, NOT_APPENDING);
    rkv_lock(&stream->mutex);
    struct tail_word word = stream->tail;
    uint64_t end = position_in(stream->base, word);
    if (version)
        *version = stream->version_end - word.changes_left;
    rkv_unlock(&stream->mutex);
    await_appends(stream, end);
    return end;
}

struct rkv_bytes rkv_stream_bytes(struct rkv_log_stream *stream, uint64_t from, uint64_t until)
{
    rkv_lock(&stream->mutex);
    const struct rkv_memtable *memtable = stream->active;
    if (from < memtable->start) {
        until = rkv_min(until, memtable->start);
        memtable = stream->frozen;
    }
    struct rkv_bytes bytes = {memtable->bytes + (from - memtable->start), until - from};
    rkv_unlock(&stream->mutex);
    return bytes;
}

pthread_mutex_t *rkv_stream_index_mutex(struct rkv_log_stream *stream)
{
    return &stream->index_mutex;
}

enum rkv_status rkv_stream_view(struct rkv_log_stream *stream, uint64_t visible,
                                struct rkv_view *view, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    struct rkv_memtable *memtables[] = {stream->active, stream->frozen, NULL};
    for (size_t i = 0; memtables[i] && status == RKV_OK; i++) {
        status = rkv_memtable_index(memtables[i], rkv_minus(visible, memtables[i]->start), error);
        rkv_view_add(view, memtables[i]);
        visible = rkv_min(visible, memtables[i]->start);
    }
    return status;
}

struct rkv_disk_use rkv_disk_use(struct rkv_disk *disk)
{
    struct rkv_stream_state state = rkv_stream_state(disk->stream);
    return (struct rkv_disk_use){state.used_bytes, atomic_exchange(&disk->counts.wanted_bytes, 0),
                                 state.removals + disk->counts.expired_keys};
}

uint64_t rkv_disk_used_bytes(struct rkv_disk *disk)
{
    return rkv_stream_state(disk->stream).used_bytes;
}

/* ---- Checkpoints */

enum rkv_status rkv_stream_freeze(struct rkv_log_stream *stream, struct rkv_memtable **frozen,
                                  struct rkv_error *error)
{
    struct rkv_disk *disk = stream->disk;
    struct rkv_memtable *fresh;
    enum rkv_status status =
        rkv_memtable_create(disk->memtable_bytes_max + disk->append_bytes_max, &fresh, error);
    if (status != RKV_OK)
        return status;
    rkv_lock(&stream->index_mutex);
    lock_out_appends(stream);
    struct rkv_stream_state state = describe(stream);
    fresh->start = state.appended;
    *frozen = stream->frozen = stream->active;
    stream->active = fresh;
    stream->log_mark = state.log.written_bytes;
    /* The clock is read with appends locked out. So a change of expiry that the frozen memtable
     * lacks is of a key that outlives the horizon, and the checkpoint cannot remove that key. */
    stream->horizon_ms =
        rkv_max(stream->horizon_ms, rkv_min(disk->options.now_ms(), stream->horizon_max_ms));
    rkv_unlock(&stream->mutex);
    rkv_unlock(&stream->index_mutex);
    return RKV_OK;
}

void rkv_stream_retire(struct rkv_log_stream *stream, uint64_t stored_bytes)
{
    rkv_lock(&stream->index_mutex);
    lock_out_appends(stream);
    struct rkv_memtable *frozen = stream->frozen;
    stream->frozen = NULL;
    stream->stored_bytes = stored_bytes;
    rkv_unlock(&stream->mutex);
    rkv_unlock(&stream->index_mutex);
    rkv_memtable_release(frozen);
}

uint64_t rkv_stream_horizon_max_ms(struct rkv_log_stream *stream)
{
    rkv_lock(&stream->mutex);
    uint64_t horizon_max_ms = stream->horizon_max_ms;
    rkv_unlock(&stream->mutex);
    return horizon_max_ms;
}

void rkv_disk_allow_reaping(struct rkv_disk *disk, uint64_t until_ms)
{
    rkv_lock(&disk->stream->mutex);
    disk->stream->horizon_max_ms = rkv_max(disk->stream->horizon_max_ms, until_ms);
    rkv_unlock(&disk->stream->mutex);
}

void rkv_disk_forbid_reaping(struct rkv_disk *disk)
{
    lock_out_appends(disk->stream);
    disk->stream->horizon_ms = disk->stream->horizon_max_ms = 0;
    rkv_unlock(&disk->stream->mutex);
}
