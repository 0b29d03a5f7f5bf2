/* Chunked values outside the index's care: uploads, and values pinned while they are in use. */
#include <stdlib.h>

#include "common/base/text.h"
#include "server/store/internal.h"

#define CONTENDED_FOR_MS 500

uint32_t rkv_chunk_block_bytes(uint64_t value_bytes, uint32_t number)
{
    return (uint32_t)rkv_round_up(RKV_CHUNK_HEADER_BYTES + rkv_chunk_bytes(value_bytes, number), 8);
}

static uint64_t block_of(struct rkv_chunk chunk)
{
    return chunk.location - RKV_CHUNK_HEADER_BYTES;
}

struct rkv_bytes rkv_hold_body(const struct rkv_pin *pin)
{
    return (struct rkv_bytes){(const uint8_t *)hold + offsetof(struct rkv_pin, value_bytes),
                              rkv_chunked_body_bytes(hold->value_bytes)};
}

static struct rkv_pin *new_hold(uint64_t hash, uint64_t value_bytes)
{
    struct rkv_pin *pin =
        malloc(sizeof *hold + rkv_chunk_count(value_bytes) * sizeof(struct rkv_chunk));
    if (hold) {
        *hold = (struct rkv_pin){.hash = hash, .references = 1, .value_bytes = value_bytes};
        rkv_list_init(&hold->node);
    }
    return hold;
}

uint64_t rkv_engine_value_bytes_max(const struct rkv_engine *engine)
{
    /* One chunk's room is left for the head record. */
    uint64_t chunks =
        rkv_heap_capacity_bytes(store->heap) / (RKV_CHUNK_BYTES + RKV_CHUNK_HEADER_BYTES);
    return chunks < 2 ? RKV_INLINE_BYTES_MAX
                      : rkv_min((chunks - 1) * RKV_CHUNK_BYTES, RKV_VALUE_BYTES_MAX);
}

bool rkv_engine_contended(const struct rkv_engine *engine)
{
    return rkv_server_ms() < store->contended_ms + CONTENDED_FOR_MS;
}

/* Uploads cannot be evicted, so if together they could outgrow the arena, none might finish. */
static enum rkv_status take_quota(struct rkv_engine *engine, uint64_t bytes)
{
    uint64_t limit = rkv_heap_capacity_bytes(store->heap) / 2, taken = store->upload_bytes;
    do {
        if (taken && taken + bytes > limit) {
            store->contended_ms = rkv_server_ms();
            return RKV_BUSY;
        }
    } while (!atomic_compare_exchange_weak(&store->upload_bytes, &taken, taken + bytes));
    return RKV_OK;
}

static void return_quota(struct rkv_engine *engine, struct rkv_pin *pin)
{
    if (hold->quota_bytes)
        store->upload_bytes -= hold->quota_bytes;
    hold->quota_bytes = 0;
}

enum rkv_status rkv_hold_create(struct rkv_request *request, uint64_t value_bytes)
{
    struct rkv_engine *engine = request->engine;
    uint64_t bytes_max = rkv_engine_value_bytes_max(engine);
    if (value_bytes > bytes_max)
        return rkv_fail(&request->error, RKV_TOO_LARGE,
                        "a value of %llu bytes is more than this server's arena of %s can hold "
                        "(%llu); start kvserver with more --memory",
                        (unsigned long long)value_bytes,
                        rkv_size_text(store->arena.geometry.arena_bytes).text,
                        (unsigned long long)bytes_max);
    if (!rkv_engine_evicts(engine) && value_bytes > rkv_heap_free_bytes(store->heap) &&
        !rkv_expiry_is_due(engine))
        return rkv_fail_full(engine, &request->error);
    if (take_quota(engine, value_bytes) != RKV_OK)
        return rkv_fail(&request->error, RKV_BUSY,
                        "other long values fill the room for uploads, which is half of --memory");
    request->pin = new_hold(request->hash, value_bytes);
    if (!request->pin) {
        store->upload_bytes -= value_bytes;
        return rkv_fail(&request->error, RKV_NO_RESOURCES, "the server is out of memory");
    }
    request->pin->quota_bytes = value_bytes;
    return RKV_OK;
}

enum rkv_status rkv_hold_allocate_chunk(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    struct rkv_pin *pin = request->pin;
    struct rkv_chunk_header header = {
        .hash = hold->hash,
        .shape = rkv_shape(0, 0, RKV_RECORD_IS_CHUNK),
        .block_bytes = rkv_chunk_block_bytes(hold->value_bytes, hold->chunks_allocated),
    };
    uint64_t block;
    while (!(block = rkv_heap_allocate(store->heap, request->lane, header.block_bytes))) {
        enum rkv_status status = rkv_reclaim(engine, header.block_bytes, &request->error);
        if (status != RKV_OK)
            return status;
    }
    rkv_arena_write(&store->arena, block, &header, sizeof header);
    hold->chunks[hold->chunks_allocated++].location = block + RKV_CHUNK_HEADER_BYTES;
    return RKV_OK;
}

void rkv_hold_seal_chunk(struct rkv_engine *engine, struct rkv_pin *pin, uint32_t number)
{
    struct rkv_chunk *chunk = &hold->chunks[number];
    chunk->checksum =
        rkv_checksum(store->arena.base + chunk->location,
                     rkv_chunk_bytes(hold->value_bytes, number), store->arena.geometry.seal_seed);
}

enum rkv_status rkv_hold_list_pieces(struct rkv_request *request)
{
    const struct rkv_pin *pin = request->pin;
    free(request->pieces);
    request->pieces = calloc(hold->chunks_allocated, sizeof *request->pieces);
    if (!request->pieces)
        return rkv_fail(&request->error, RKV_NO_RESOURCES, "the server is out of memory");
    for (uint32_t i = 0; i < hold->chunks_allocated; i++)
        request->pieces[i] = (struct iovec){request->engine->arena.base + hold->chunks[i].location,
                                            rkv_chunk_bytes(hold->value_bytes, i)};
    request->job.pieces = request->pieces;
    request->job.piece_count = hold->chunks_allocated;
    return RKV_OK;
}

struct rkv_pin *rkv_hold_find(struct rkv_partition *partition, struct rkv_bytes body)
{
    struct rkv_chunk first = rkv_record_chunk(&(struct rkv_record_view){.body = body}, 0);
    RKV_LIST_EACH (node, &partition->holds) {
        struct rkv_pin *pin = RKV_CONTAINER(node, struct rkv_pin, node);
        if (hold->chunks[0].location == first.location)
            return hold;
    }
    return NULL;
}

void rkv_hold_share(struct rkv_engine *engine, struct rkv_pin *pin)
{
    if (rkv_list_empty(&hold->node))
        rkv_list_append(&rkv_partition_of(engine, hold->hash)->holds, &hold->node);
}

struct rkv_pin *rkv_hold_pin(struct rkv_engine *engine, uint64_t hash, struct rkv_bytes body)
{
    struct rkv_pin *pin = rkv_hold_find(rkv_partition_of(engine, hash), body);
    if (hold) {
        hold->references++;
        return hold;
    }
    uint64_t value_bytes;
    memcpy(&value_bytes, body.data, sizeof value_bytes);
    hold = new_hold(hash, value_bytes);
    if (!hold)
        return NULL;
    hold->indexed = true;
    hold->chunks_allocated = rkv_chunk_count(value_bytes);
    memcpy(hold->chunks, (const uint8_t *)body.data + 8, body.size - 8);
    rkv_hold_share(engine, hold);
    return hold;
}

void rkv_chunks_enter(struct rkv_engine *engine, const struct rkv_spot *spot)
{
    struct rkv_pin *pin = rkv_hold_find(spot->partition, spot->record.body);
    RKV_ASSERT(hold && !hold->indexed);
    hold->indexed = true;
    return_quota(engine, hold);
    for (uint32_t i = 0; i < hold->chunks_allocated; i++) {
        rkv_mark_set(store->marks, block_of(hold->chunks[i]), RKV_COLD);
        spot->partition->record_bytes += rkv_chunk_block_bytes(hold->value_bytes, i);
    }
}

void rkv_chunks_leave(struct rkv_engine *engine, const struct rkv_spot *spot)
{
    struct rkv_pin *pin = rkv_hold_find(spot->partition, spot->record.body);
    if (hold)
        hold->indexed = false;
    for (uint32_t i = 0; i < rkv_chunk_count(spot->record.value_bytes); i++) {
        uint64_t block = block_of(rkv_record_chunk(&spot->record, i));
        uint32_t bytes = rkv_chunk_block_bytes(spot->record.value_bytes, i);
        rkv_mark_clear(store->marks, block);
        spot->partition->record_bytes -= bytes;
        if (!hold)
            rkv_heap_free(store->heap, block, bytes);
    }
}

struct rkv_bytes rkv_hold_bytes_at(const struct rkv_engine *engine, const struct rkv_pin *pin,
                                   uint64_t offset)
{
    uint32_t number = (uint32_t)(offset / RKV_CHUNK_BYTES);
    offset %= RKV_CHUNK_BYTES;
    return (struct rkv_bytes){store->arena.base + hold->chunks[number].location + offset,
                              rkv_chunk_bytes(hold->value_bytes, number) - offset};
}

struct rkv_pin *rkv_hold_retain(struct rkv_engine *engine, struct rkv_pin *pin)
{
    struct rkv_partition *partition = rkv_partition_of(engine, hold->hash);
    rkv_lock(&partition->mutex);
    hold->references++;
    rkv_unlock(&partition->mutex);
    return hold;
}

void rkv_hold_release(struct rkv_engine *engine, struct rkv_pin *pin)
{
    if (!hold)
        return;
    struct rkv_partition *partition = rkv_partition_of(engine, hold->hash);
    rkv_lock(&partition->mutex);
    bool last = --hold->references == 0;
    if (last)
        rkv_list_remove(&hold->node);
    rkv_unlock(&partition->mutex);
    if (!last)
        return;
    for (uint32_t i = 0; !hold->indexed && i < hold->chunks_allocated; i++)
        rkv_heap_free(store->heap, block_of(hold->chunks[i]),
                      rkv_chunk_block_bytes(hold->value_bytes, i));
    return_quota(engine, hold);
    free(hold);
}
