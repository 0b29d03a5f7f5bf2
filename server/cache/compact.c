/* Emptying a sparse page by moving what is left in it. A moved record keeps its version. */
#include <stdlib.h>

#include "server/store/internal.h"

/* Writes the spot's record anew with this body. */
static bool rewrite(struct rkv_engine *engine, struct rkv_spot *spot, struct rkv_bytes body)
{
    uint64_t copy =
        rkv_heap_allocate_for_move(store->heap, rkv_record_bytes_at(engine, spot->location));
    if (!copy)
        return false;
    struct rkv_key_state state = rkv_record_state(&spot->record);
    state.body = body;
    rkv_record_write(engine, spot->partition, copy, spot->record.key, &state);
    rkv_spot_move(engine, spot, copy);
    return true;
}

static bool move_chunk(struct rkv_engine *engine, struct rkv_spot *spot, uint64_t location)
{
    if (rkv_hold_find(spot->partition, spot->record.body))
        return false;
    uint32_t number = 0;
    while (rkv_record_chunk(&spot->record, number).location != location + RKV_CHUNK_HEADER_BYTES)
        number++;
    uint32_t bytes = rkv_chunk_block_bytes(spot->record.value_bytes, number);
    uint8_t *body = malloc(spot->record.body.size);
    uint64_t copy = body ? rkv_heap_allocate_for_move(store->heap, bytes) : 0;
    bool moved = false;
    if (copy) {
        struct rkv_chunk chunk = rkv_record_chunk(&spot->record, number);
        chunk.location = copy + RKV_CHUNK_HEADER_BYTES;
        rkv_copy(body, spot->record.body);
        memcpy(body + 8 + number * sizeof chunk, &chunk, sizeof chunk);
        rkv_arena_write(&store->arena, copy, store->arena.base + location, bytes);
        moved = rewrite(engine, spot, (struct rkv_bytes){body, spot->record.body.size});
        if (moved) {
            rkv_mark_set(store->marks, copy, RKV_COLD);
            rkv_mark_clear(store->marks, location);
        }
        rkv_heap_free(store->heap, moved ? location : copy, bytes);
    }
    free(body);
    return moved;
}

/* Returns whether the block is gone. */
static bool move_block(struct rkv_engine *engine, uint64_t location)
{
    struct rkv_block block;
    if (!rkv_block_identify(engine, location, &block))
        return true;
    struct rkv_partition *partition = rkv_partition_of(engine, block.hash);
    struct rkv_spot spot;
    bool gone = true;
    rkv_lock(&partition->mutex);
    if (rkv_spot_find_block(engine, block.hash, location, &spot) &&
        !rkv_spot_drop_if_dead(engine, &spot))
        gone = spot.location == location ? rewrite(engine, &spot, spot.record.body)
                                         : move_chunk(engine, &spot, location);
    rkv_unlock(&partition->mutex);
    return gone;
}

static uint32_t published_bytes(struct rkv_engine *engine, uint64_t start, uint64_t end)
{
    uint32_t bytes = 0;
    struct rkv_block block;
    for (uint64_t at = start; (at = rkv_mark_next(store->marks, at, end)); at++)
        if (rkv_block_identify(engine, at, &block))
            bytes += block.bytes;
    return bytes;
}

bool rkv_compact_page(struct rkv_engine *engine, uint32_t free_bytes_min)
{
    uint32_t page;
    if (!rkv_heap_fence_sparsest(store->heap, free_bytes_min, &page))
        return false;
    uint64_t start = (uint64_t)page * RKV_PAGE_BYTES, end = start + RKV_PAGE_BYTES;
    /* A block that is still being written cannot move, and the rest would move in vain. */
    uint32_t movable = published_bytes(engine, start, end);
    if (movable >= rkv_heap_page_used_bytes(store->heap, page))
        for (uint64_t at = start; (at = rkv_mark_next(store->marks, at, end)); at++)
            /* Once empty, the page may be another lane's already. */
            if (!move_block(engine, at) || !rkv_heap_is_fenced(store->heap, page))
                break;
    rkv_heap_unfence(store->heap, page);
    return true;
}
