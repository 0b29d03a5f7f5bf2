#include "server/cache/compact.h"

#include <stdlib.h>

#define MOVES_PER_STEP 16

/* Writes the cursor's record anew with this body. */
static bool rewrite(struct rkv_cache *cache, struct rkv_cursor *cursor, struct rkv_bytes body)
{
    uint64_t copy = rkv_heap_allocate_for_move(cache->heap,
                                               rkv_block_at(&cache->arena, cursor->location).bytes);
    if (!copy)
        return false;
    struct rkv_key_state state = rkv_record_state(&cursor->record);
    state.body = body;
    rkv_cache_fill(cache, cursor->partition, copy, cursor->record.key, &state);
    rkv_cursor_move(cache, cursor, copy);
    return true;
}

static bool move_chunk(struct rkv_cache *cache, struct rkv_cursor *cursor, uint64_t location)
{
    if (rkv_chunk_is_pinned(cache->pins, location))
        return false;
    uint32_t number = rkv_block_at(&cache->arena, location).chunk_number;
    uint32_t bytes = rkv_chunk_block_bytes(cursor->record.value_bytes, number);
    uint8_t *body = malloc(cursor->record.body.size);
    uint64_t copy = body ? rkv_heap_allocate_for_move(cache->heap, bytes) : 0;
    bool moved = false;
    if (copy) {
        struct rkv_chunk chunk = rkv_record_chunk(&cursor->record, number);
        chunk.location = copy + RKV_CHUNK_HEADER_BYTES;
        rkv_copy(body, cursor->record.body);
        memcpy(body + 8 + number * sizeof chunk, &chunk, sizeof chunk);
        rkv_arena_write(&cache->arena, copy, cache->arena.base + location, bytes);
        moved = rewrite(cache, cursor, (struct rkv_bytes){body, cursor->record.body.size});
        if (moved) {
            rkv_cache_mark_chunk(cache, copy, rkv_namespace_of(cursor->record.key));
            rkv_mark_clear(cache->marks, location);
        }
        rkv_heap_free(cache->heap, moved ? location : copy, bytes);
    }
    free(body);
    return moved;
}

/* Returns whether the block is gone. */
static bool move_block(struct rkv_cache *cache, uint64_t location)
{
    struct rkv_block block;
    uint64_t hash;
    if (!rkv_cache_identify(cache, location, &block, &hash))
        return true;
    struct rkv_cursor cursor;
    bool gone = true;
    struct rkv_partition *partition = rkv_partition_lock(cache, hash);
    if (rkv_cursor_find_block(cache, hash, location, &cursor) &&
        !rkv_cursor_drop_if_dead(cache, &cursor))
        gone = cursor.location == location ? rewrite(cache, &cursor, cursor.record.body)
                                           : move_chunk(cache, &cursor, location);
    rkv_partition_unlock(partition);
    return gone;
}

/* A block that is still being written cannot move, and the rest would move in vain. */
static bool is_movable(struct rkv_cache *cache, uint32_t page)
{
    pthread_mutex_t *mutex = rkv_heap_lock_page(cache->heap, page);
    if (!mutex)
        return false;
    uint64_t start = (uint64_t)page * RKV_PAGE_BYTES, bytes = 0;
    for (uint64_t at = start; (at = rkv_mark_next(cache->marks, at, start + RKV_PAGE_BYTES)); at++)
        bytes += rkv_block_at(&cache->arena, at).bytes;
    bool movable = bytes >= rkv_heap_page_used_bytes(cache->heap, page);
    rkv_unlock(mutex);
    return movable;
}

bool rkv_compaction_begin(struct rkv_cache *cache, struct rkv_compaction *compaction,
                          uint32_t free_bytes_min)
{
    uint32_t page;
    if (!rkv_heap_fence_sparsest(cache->heap, free_bytes_min, &page))
        return false;
    if (is_movable(cache, page))
        compaction->from = (uint64_t)page * RKV_PAGE_BYTES;
    else
        rkv_heap_unfence(cache->heap, page);
    return true;
}

void rkv_compaction_step(struct rkv_cache *cache, struct rkv_compaction *compaction)
{
    uint32_t page = (uint32_t)(compaction->from / RKV_PAGE_BYTES);
    uint64_t end = ((uint64_t)page + 1) * RKV_PAGE_BYTES;
    for (int i = 0; i < MOVES_PER_STEP && compaction->from; i++) {
        /* Once empty, the page may be in use again already. */
        uint64_t at = rkv_heap_is_fenced(cache->heap, page)
                          ? rkv_mark_next(cache->marks, compaction->from, end)
                          : 0;
        compaction->from = at && move_block(cache, at) ? at + 1 : 0;
    }
    if (!compaction->from)
        rkv_heap_unfence(cache->heap, page);
}
