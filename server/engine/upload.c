#include "server/engine/upload.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "server/engine/budget.h"

/* Of the arena, which even a namespace with no quota may take for a moment. */
#define LEEWAY_PARTS 64

uint64_t rkv_upload_room_bytes(const struct rkv_engine *engine, struct rkv_bytes key)
{
    const struct rkv_cache *cache = &engine->cache;
    uint64_t capacity = rkv_heap_capacity_bytes(cache->heap);
    if (!rkv_quotas_apply(&cache->quotas))
        return capacity;
    return rkv_max(rkv_quotas_reach_bytes(&cache->quotas, rkv_namespace_of(key), capacity),
                   capacity / LEEWAY_PARTS);
}

/* Uploads cannot be evicted, so ones that outgrew their namespace would push others' keys out. */
static enum rkv_status create_in_namespace(struct rkv_request *request, uint64_t value_bytes)
{
    struct rkv_engine *engine = request->engine;
    uint64_t room_bytes = rkv_upload_room_bytes(engine, request->key);
    /* With a disk, a key that is pushed out of memory is not lost, and this one must not be. */
    if (value_bytes > room_bytes && !engine->options.disk)
        return rkv_fail(&request->error, RKV_FULL,
                        "a value of %s is more than the %s that its namespace has or can borrow; "
                        "see `kvctl namespace resize`",
                        rkv_size_text(value_bytes).text, rkv_size_text(room_bytes).text);
    _Atomic uint64_t *own =
        &engine->cache.quotas.totals[rkv_namespace_of(request->key)].upload_bytes;
    uint64_t taken = atomic_fetch_add(own, value_bytes);
    enum rkv_status status =
        taken && taken + value_bytes > room_bytes
            ? rkv_fail(&request->error, RKV_BUSY, "other long values fill the namespace's memory")
            : rkv_pin_create(engine->cache.pins, request->hash, value_bytes, &request->pin,
                             &request->error);
    if (status == RKV_OK)
        request->pin->also_counted = own;
    else
        *own -= value_bytes;
    return status;
}

enum rkv_status rkv_upload_create_pin(struct rkv_request *request, uint64_t value_bytes)
{
    struct rkv_engine *engine = request->engine;
    uint64_t bytes_max = rkv_cache_value_bytes_max(&engine->cache);
    if (value_bytes > bytes_max)
        return rkv_fail(&request->error, RKV_TOO_LARGE,
                        "a value of %llu bytes is more than this server's arena of %s can hold "
                        "(%llu); start kvserver with more --memory",
                        (unsigned long long)value_bytes,
                        rkv_size_text(engine->cache.arena.geometry.arena_bytes).text,
                        (unsigned long long)bytes_max);
    enum rkv_status status = rkv_reclaim_check(engine->reclaimer, value_bytes, &request->error);
    if (status == RKV_OK)
        status = rkv_quotas_apply(&engine->cache.quotas)
                     ? create_in_namespace(request, value_bytes)
                     : rkv_pin_create(engine->cache.pins, request->hash, value_bytes, &request->pin,
                                      &request->error);
    if (status == RKV_BUSY)
        rkv_reclaim_note_contention(engine->reclaimer);
    return status;
}

enum rkv_status rkv_upload_add_chunk(struct rkv_request *request)
{
    struct rkv_pin *pin = request->pin;
    uint64_t block;
    enum rkv_status status = rkv_reclaim_allocate(
        request->engine->reclaimer, request->lane, request->key,
        rkv_chunk_block_bytes(pin->value_bytes, pin->chunks_allocated), &block, &request->error);
    if (status == RKV_OK)
        rkv_pin_add_chunk(pin, block);
    return status;
}

enum rkv_status rkv_upload_begin(struct rkv_request *request, uint64_t value_bytes)
{
    if (value_bytes > RKV_VALUE_BYTES_MAX)
        return rkv_fail(&request->error, RKV_TOO_LARGE,
                        "a value of %llu bytes is over the limit of 512 MiB",
                        (unsigned long long)value_bytes);
    if (rkv_is_long(value_bytes)) {
        enum rkv_status status =
            rkv_budget_admit_upload(request->engine, request->key, value_bytes, &request->error);
        return status == RKV_OK ? rkv_upload_create_pin(request, value_bytes) : status;
    }
    request->buffer = malloc(value_bytes + 1);
    if (!request->buffer)
        return rkv_fail_no_memory(&request->error);
    request->value = (struct rkv_bytes){request->buffer, 0};
    return RKV_OK;
}

enum rkv_status rkv_upload_add(struct rkv_request *request, struct rkv_bytes *piece)
{
    struct rkv_pin *pin = request->pin;
    if (!pin) {
        rkv_copy(request->buffer + request->value.size, *piece);
        request->value.size += piece->size;
        piece->size = 0;
    }
    while (piece->size) {
        enum rkv_status status = pin->filled_bytes == pin->chunks_allocated * RKV_CHUNK_BYTES
                                     ? rkv_upload_add_chunk(request)
                                     : RKV_OK;
        if (status != RKV_OK)
            return status;
        rkv_pin_fill(pin, piece);
    }
    return RKV_OK;
}

enum rkv_step rkv_upload_write_blob(struct rkv_request *request)
{
    if (request->stage == RKV_STAGE_WRITING_BLOB) {
        request->stage = RKV_STAGE_NEW;
        return request->status == RKV_BUSY ? RKV_STEP_BUSY : RKV_STEP_DONE;
    }
    request->status = RKV_OK;
    if (!request->pin || !request->engine->options.disk || request->blob)
        return RKV_STEP_DONE;
    return rkv_request_start_blob_job(request, RKV_JOB_WRITE_BLOB);
}

bool rkv_upload_store_ahead(struct rkv_request *request)
{
    return rkv_upload_write_blob(request) == RKV_STEP_WAITING;
}
