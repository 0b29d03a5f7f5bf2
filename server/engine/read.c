/* A get by request: what a client falls back on, and all that a TCP client has. */
#include <stdlib.h>

#include "common/format/wire.h"
#include "server/store/internal.h"

#define CHUNKS_PER_STEP 64

struct rkv_bytes rkv_request_value_at(const struct rkv_request *request, uint64_t offset)
{
    const struct rkv_pin *pin = request->pin;
    if (!hold)
        return (struct rkv_bytes){(const uint8_t *)request->value.data + offset,
                                  request->value.size - offset};
    return rkv_pin_bytes_at(hold, offset);
}

static bool needs_bytes(const struct rkv_request *request, const struct rkv_key_state *state)
{
    return request->wants_value &&
           !((request->flags & RKV_IF_CHANGED) && state->version == request->version);
}

/* The partition is locked, unless the request already holds the value. */
static enum rkv_step answer(struct rkv_request *request, const struct rkv_key_state *state)
{
    if (!state->exists)
        return rkv_request_end(request, RKV_NOT_FOUND);
    bool unchanged = (request->flags & RKV_IF_CHANGED) && state->version == request->version;
    bool ok = true;
    if (needs_bytes(request, state) && !request->pin) {
        if (state->value_bytes > RKV_INLINE_BYTES_MAX) {
            request->pin = rkv_hold_pin(request->engine, request->hash, state->body);
            ok = request->pin;
        } else {
            request->buffer = malloc(state->body.size + 1);
            ok = request->buffer;
            request->value = (struct rkv_bytes){request->buffer, state->body.size};
            if (ok)
                rkv_copy(request->buffer, state->body);
        }
    }
    if (!ok)
        return rkv_request_end(
            request, rkv_fail(&request->error, RKV_NO_RESOURCES, "the server is out of memory"));
    request->version = state->version;
    request->value_bytes = state->value_bytes;
    request->ttl_ms = rkv_ttl_left_ms(state->expiry_ms);
    return rkv_request_end(request, unchanged ? RKV_UNCHANGED : RKV_OK);
}

uint64_t rkv_ttl_left_ms(uint64_t expiry_ms)
{
    /* It was alive a moment ago, and 0 would mean for ever. */
    uint64_t left_ms = expiry_ms ? expiry_ms - rkv_min(rkv_server_ms(), expiry_ms - 1) : 0;
    /* A Redis client can set a longer one than a native client could write back. */
    return rkv_min(left_ms, RKV_TTL_MS_MAX);
}

/* Brings the loaded key into memory, unless a write has overtaken it or no room can be made. */
static void promote(struct rkv_request *request, struct rkv_key_state state)
{
    struct rkv_engine *engine = request->engine;
    struct rkv_partition *partition = rkv_partition_of(engine, request->hash);
    for (int tries = 0; tries < 3; tries++) {
        struct rkv_spot spot;
        rkv_lock(&partition->mutex);
        if (request->pin)
            rkv_hold_share(engine, request->pin);
        bool settled = request->outdated || state.version <= store->flush_version ||
                       rkv_spot_find(engine, request->hash, request->key, &spot) ||
                       rkv_promote(engine, &spot, request->lane, request->key, &state, RKV_FRESH);
        rkv_unlock(&partition->mutex);
        rkv_feed_index(engine);
        if (settled ||
            rkv_reclaim(engine, rkv_record_bytes_for(request->key, &state), NULL) != RKV_OK)
            return;
    }
}

/* The value was the key's when the load was found current, which is within this request. So it is
 * the answer, whatever is written while it is being read. */
static enum rkv_step read_blob(struct rkv_request *request)
{
    enum rkv_status status = RKV_OK;
    if (!request->pin)
        status = rkv_hold_create(request, request->state.value_bytes);
    uint32_t chunks = rkv_chunk_count(request->state.value_bytes);
    for (int i = 0; status == RKV_OK && request->pin->chunks_allocated < chunks; i++)
        status = i < CHUNKS_PER_STEP ? rkv_hold_allocate_chunk(request) : RKV_BUSY;
    if (status == RKV_OK)
        status = rkv_hold_list_pieces(request);
    if (status != RKV_OK)
        return rkv_request_end(request, status);
    request->stage = RKV_STAGE_READING_BLOB;
    return rkv_request_start_job(request, RKV_JOB_COPY_BLOB);
}

/* The key has changed since the load, and a checkpoint has removed its old value's file. */
static void start_again(struct rkv_request *request)
{
    struct rkv_partition *partition = rkv_partition_of(request->engine, request->hash);
    rkv_lock(&partition->mutex);
    rkv_load_forget(request);
    rkv_unlock(&partition->mutex);
    rkv_pin_release(request->pin);
    request->pin = NULL;
    request->stage = RKV_STAGE_NEW;
}

/* Sets *loaded, and returns nothing of use, if the request's own `state` is the answer. */
static enum rkv_step look_up(struct rkv_request *request, bool *loaded)
{
    struct rkv_engine *engine = request->engine;
    enum rkv_status status =
        request->warms ? RKV_OK : rkv_engine_answers_for(engine, request->key, &request->error);
    if (status != RKV_OK)
        return rkv_request_end(request, status);
    struct rkv_spot spot;
    bool found = rkv_spot_find(engine, request->hash, request->key, &spot) &&
                 !rkv_spot_drop_if_dead(engine, &spot);
    struct rkv_request *write = rkv_pending_write(engine, request->hash, request->key);
    if (found && !(write && rkv_is_expired(spot.record.expiry_ms))) {
        rkv_mark_change(store->marks, spot.location, RKV_USED);
        struct rkv_key_state state = rkv_record_state(&spot.record);
        return answer(request, &state);
    }
    if (!found && !(spot.chain.flags & RKV_BUCKET_ON_DISK))
        return rkv_request_end(request, RKV_NOT_FOUND);
    if (write) {
        rkv_load_forget(request);
        /* The write may wait for a replica, and whoever could drop that for the janitor. */
        if (request->warms)
            return rkv_request_end(request, RKV_NOT_FOUND);
        rkv_list_append(&write->waiters, &request->node);
        return RKV_STEP_WAITING;
    }
    *loaded = rkv_load_is_current(request);
    return *loaded ? RKV_STEP_DONE : rkv_load_start(request);
}

enum rkv_step rkv_step_get(struct rkv_request *request)
{
    struct rkv_key_state *state = &request->state;
    if (request->stage == RKV_STAGE_LOADING && rkv_load_end(request) != RKV_OK)
        return rkv_request_end(request, request->status);
    if (request->stage == RKV_STAGE_READING_BLOB && request->status == RKV_NOT_FOUND)
        start_again(request);

    if (request->stage == RKV_STAGE_NEW) {
        struct rkv_partition *partition = rkv_partition_of(request->engine, request->hash);
        bool loaded = false;
        rkv_lock(&partition->mutex);
        enum rkv_step step = look_up(request, &loaded);
        rkv_unlock(&partition->mutex);
        if (!loaded)
            return step;
        if (state->value_bytes > RKV_INLINE_BYTES_MAX && needs_bytes(request, state))
            request->stage = RKV_STAGE_FINDING_ROOM;
    }
    if (request->stage == RKV_STAGE_FINDING_ROOM)
        return read_blob(request);
    if (request->stage == RKV_STAGE_READING_BLOB) {
        if (request->status != RKV_OK)
            return rkv_request_end(request, request->status);
        state->body = rkv_hold_body(request->pin);
    }
    if (state->exists && (request->pin || state->value_bytes <= RKV_INLINE_BYTES_MAX))
        promote(request, *state);
    return answer(request, state);
}
