#include "server/engine/read.h"

#include <stdlib.h>

#include "common/format/wire.h"
#include "server/cache/peek.h"
#include "server/engine/discard.h"
#include "server/engine/find.h"
#include "server/engine/upload.h"
#include "server/runtime/clock.h"

#define CHUNKS_PER_STEP 64
#define PEEKS_MAX 3
#define PART_BYTES_MAX (4 * RKV_MIB)

/* Whether the key's published state could be had with no lock, and is short or absent. */
static bool peek_at(struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key,
                    bool from_replica, struct rkv_peek *peek)
{
    for (int i = 0; i < PEEKS_MAX; i++) {
        bool known = rkv_cache_peek(&engine->cache, hash, key, peek) &&
                     !rkv_is_long(peek->state.value_bytes) &&
                     !rkv_is_expired(peek->state.expiry_ms) &&
                     rkv_engine_answers_read(engine, key, from_replica, NULL) == RKV_OK;
        if (rkv_peek_is_current(peek))
            return known;
    }
    return false;
}

enum rkv_status rkv_engine_peek(struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key,
                                bool after_writes,
                                void (*visit)(void *, const struct rkv_key_state *), void *context)
{
    struct rkv_peek peek;
    if ((after_writes && engine->options.sync && rkv_pending_is_possible(engine->bins, hash)) ||
        !peek_at(engine, hash, key, false, &peek))
        return RKV_BUSY;
    if (!peek.state.exists)
        return RKV_NOT_FOUND;
    visit(context, &peek.state);
    return RKV_OK;
}

bool rkv_engine_awaits_write(struct rkv_engine *engine, struct rkv_bytes key)
{
    uint64_t hash = rkv_engine_hash(engine, key);
    struct rkv_partition *partition = rkv_partition_lock(&engine->cache, hash);
    bool awaits = rkv_pending_write(engine, hash, key);
    rkv_partition_unlock(partition);
    return awaits;
}

struct rkv_bytes rkv_request_value_at(const struct rkv_request *request, uint64_t offset)
{
    if (request->pin)
        return rkv_pin_bytes_at(request->pin, offset - request->value_start);
    return (struct rkv_bytes){(const uint8_t *)request->value.data + offset,
                              request->value.size - offset};
}

static bool is_from_replica(const struct rkv_request *request)
{
    return request->flags & RKV_FRAME_FROM_REPLICA;
}

static bool is_unchanged(const struct rkv_request *request, const struct rkv_key_state *state)
{
    return (request->flags & RKV_IF_CHANGED) && state->version == request->version;
}

static bool is_wrong_type(const struct rkv_request *request, const struct rkv_key_state *state)
{
    return request->checks_type && state->type != request->type;
}

static bool needs_bytes(const struct rkv_request *request, const struct rkv_key_state *state)
{
    return request->wants_value && !is_unchanged(request, state) && !is_wrong_type(request, state);
}

/* For a long value the partition is locked, unless the request has it pinned already. */
static enum rkv_step answer(struct rkv_request *request, const struct rkv_key_state *state)
{
    if (!state->exists)
        return rkv_request_end(request, RKV_NOT_FOUND);
    if (is_wrong_type(request, state))
        return rkv_request_end(request, rkv_fail_type(&request->error, state->type));
    if (needs_bytes(request, state) && !request->pin && !request->in_parts) {
        RKV_ASSERT(state->body.data);
        if (rkv_is_long(state->value_bytes))
            request->pin = rkv_pin_take(request->engine->cache.pins, request->hash, state->body);
        else if ((request->buffer = malloc(state->body.size + 1)))
            rkv_copy(request->buffer, state->body);
        if (!request->pin && !request->buffer)
            return rkv_request_end(request, rkv_fail_no_memory(&request->error));
        request->value =
            (struct rkv_bytes){request->buffer, request->buffer ? state->body.size : 0};
    }
    enum rkv_status status = is_unchanged(request, state) ? RKV_UNCHANGED : RKV_OK;
    request->version = state->version;
    request->type = state->type;
    request->value_bytes = state->value_bytes;
    request->ttl_ms = rkv_ttl_left_ms(state->expiry_ms);
    return rkv_request_end(request, status);
}

/* Brings the loaded key into memory, unless a write has overtaken it or no room can be made. */
static void promote(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    const struct rkv_key_state *state = &request->loaded;
    for (int tries = 0; tries < 3; tries++) {
        struct rkv_cursor cursor;
        struct rkv_partition *partition = rkv_partition_lock(&engine->cache, request->hash);
        bool settled = request->observer.written || state->version <= partition->flush_version ||
                       rkv_cursor_find(&engine->cache, request->hash, request->key, &cursor);
        if (!settled && rkv_cursor_insert(&engine->cache, &cursor, request->lane, request->key,
                                          state, request->warms ? RKV_COLD : RKV_FRESH)) {
            rkv_history_note_arrival(engine->history, &cursor);
            settled = true;
        }
        if (settled && !request->observer.written)
            rkv_pin_end_upload(request->pin);
        rkv_partition_unlock(partition);
        if (settled || rkv_reclaim(engine->reclaimer, request->lane, request->key,
                                   rkv_record_bytes_for(request->key, state), NULL) != RKV_OK)
            return;
    }
}

static uint64_t whole_bytes_max(const struct rkv_request *request)
{
    return rkv_min(rkv_cache_value_bytes_max(&request->engine->cache),
                   rkv_upload_room_bytes(request->engine, request->key));
}

/* Bringing a value into memory for a small part of it would be a waste. Yet one that is read in
 * many such parts belongs there, so a whole value is read whenever parts have added up to as much.
 */
static void plan_read(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    uint64_t value_bytes = request->loaded.value_bytes;
    request->stage = RKV_STAGE_FINDING_ROOM;
    if (!request->range_of)
        return;
    struct rkv_byte_range range = request->range_of(request, value_bytes);
    uint64_t wanted = range.end - range.start;
    request->in_parts = !wanted || value_bytes > whole_bytes_max(request);
    if (!request->in_parts && wanted < value_bytes / 2) {
        request->in_parts = atomic_fetch_add(&engine->ranged_bytes, wanted) + wanted < value_bytes;
        if (!request->in_parts)
            engine->ranged_bytes = 0;
    }
    request->value_start = request->in_parts ? range.start : 0;
    if (!wanted)
        request->stage = RKV_STAGE_NEW;
}

static uint64_t bytes_to_read(const struct rkv_request *request)
{
    uint64_t value_bytes = request->loaded.value_bytes;
    if (!request->in_parts)
        return value_bytes;
    uint64_t share = whole_bytes_max(request) / 8;
    return rkv_min(request->range_of(request, value_bytes).end - request->value_start,
                   rkv_min(PART_BYTES_MAX, rkv_round_up(share, RKV_CHUNK_BYTES)));
}

void rkv_request_read_on(struct rkv_request *request)
{
    request->value_start += request->pin->value_bytes;
    rkv_pin_release(request->pin);
    request->pin = NULL;
    request->stage = RKV_STAGE_FINDING_ROOM;
}

/* The value was the key's when the load was found current, which is within this request. So it is
 * the answer, whatever is written while it is being read. */
static enum rkv_step read_blob(struct rkv_request *request)
{
    uint64_t bytes = request->pin ? request->pin->value_bytes : bytes_to_read(request);
    enum rkv_status status = request->pin ? RKV_OK : rkv_upload_create_pin(request, bytes);
    for (int i = 0; status == RKV_OK && request->pin->chunks_allocated < rkv_chunk_count(bytes);
         i++)
        status = i < CHUNKS_PER_STEP ? rkv_upload_add_chunk(request) : RKV_BUSY;
    return status == RKV_OK ? rkv_request_start_blob_job(request, RKV_JOB_READ_BLOB)
                            : rkv_request_end(request, status);
}

/* Under the lock. Sets *loaded, and returns nothing of use, if the request's load is the answer. */
static enum rkv_step look_up(struct rkv_request *request, bool *loaded)
{
    struct rkv_engine *engine = request->engine;
    enum rkv_status status =
        request->warms ? RKV_OK
                       : rkv_engine_answers_read(engine, request->key, is_from_replica(request),
                                                 &request->error);
    if (status != RKV_OK)
        return rkv_request_end(request, status);
    struct rkv_sighting sighting;
    rkv_find(engine, request->hash, request->key, request, &sighting);
    if (sighting.pending && (!sighting.known || rkv_is_expired(sighting.published.expiry_ms))) {
        /* The write may wait for a replica, and whoever could drop that for the janitor. */
        if (request->warms)
            return rkv_request_end(request, RKV_NOT_FOUND);
        rkv_request_await(request, sighting.pending);
        return RKV_STEP_WAITING;
    }
    if (!sighting.known && rkv_load_must_wait(engine, request->hash, request->key))
        return rkv_request_end(
            request, rkv_fail(&request->error, RKV_BUSY, "the key's last write is being synced"));
    if (!sighting.known)
        return rkv_load_start(request);
    if (sighting.cursor.entry >= 0)
        rkv_mark_change(engine->cache.marks, sighting.cursor.location, RKV_USED);
    *loaded = sighting.published.exists && sighting.cursor.entry < 0;
    return *loaded ? RKV_STEP_DONE : answer(request, &sighting.published);
}

enum rkv_step rkv_step_get(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    struct rkv_key_state *loaded = &request->loaded;
    struct rkv_peek peek;
    if (request->stage == RKV_STAGE_NEW &&
        peek_at(engine, request->hash, request->key, is_from_replica(request), &peek))
        return answer(request, &peek.state);
    if (request->stage == RKV_STAGE_LOADING && rkv_load_end(request) != RKV_OK)
        return rkv_request_end(request, request->status);
    /* Only a get that has been answered knows the value's length. */
    if (request->stage == RKV_STAGE_READING_BLOB && request->value_bytes)
        return rkv_request_end(request,
                               request->status != RKV_NOT_FOUND
                                   ? request->status
                                   : rkv_fail(&request->error, RKV_UNAVAILABLE,
                                              "the value changed while it was being sent"));
    if (request->stage == RKV_STAGE_READING_BLOB && request->status == RKV_NOT_FOUND) {
        /* The key has changed since the load, and what was appended to its old value is gone. */
        request->in_parts = false;
        request->value_start = 0;
        rkv_pin_release(request->pin);
        request->pin = NULL;
        request->observer.written = true;
        request->stage = RKV_STAGE_NEW;
    }
    if (request->stage == RKV_STAGE_NEW) {
        bool is_loaded = false;
        struct rkv_partition *partition = rkv_partition_lock(&engine->cache, request->hash);
        enum rkv_step step = look_up(request, &is_loaded);
        rkv_partition_unlock(partition);
        if (!is_loaded)
            return step;
        if (rkv_is_long(loaded->value_bytes) && needs_bytes(request, loaded))
            plan_read(request);
    }
    if (request->stage == RKV_STAGE_FINDING_ROOM)
        return read_blob(request);
    if (request->stage == RKV_STAGE_READING_BLOB) {
        if (request->status != RKV_OK)
            return rkv_request_end(request, request->status);
        loaded->body = request->in_parts ? loaded->body : rkv_pin_body(request->pin);
    }
    if (!request->in_parts) {
        rkv_blob_release(request->blob);
        request->blob = NULL;
    }
    if (loaded->body.data)
        promote(request);
    return answer(request, loaded);
}
