#include "server/cache/evict.h"

#include <stdlib.h>

#define VICTIMS_PER_STEP 16

/* A step's work, in units of cooling one record. */
#define STEP_COST 512
#define IDENTIFY_COST 4
#define PAGE_COST 128

struct hand {
    _Alignas(64) _Atomic uint64_t from; /* as rkv_mark_next() takes it; 0 between pages */
};

struct rkv_evictor {
    struct rkv_cache *cache;
    struct rkv_history *history;
    bool to_disk;
    _Alignas(64) _Atomic uint64_t pages_taken;
    struct hand hands[];
};

struct rkv_evictor *rkv_evictor_open(struct rkv_cache *cache, struct rkv_history *history,
                                     bool to_disk)
{
    size_t bytes = sizeof(struct rkv_evictor) + cache->options.lanes * sizeof(struct hand);
    struct rkv_evictor *made = aligned_alloc(_Alignof(struct rkv_evictor), bytes);
    if (made) {
        memset(made, 0, bytes);
        made->cache = cache;
        made->history = history;
        made->to_disk = to_disk;
    }
    return made;
}

void rkv_evictor_close(struct rkv_evictor *evictor)
{
    free(evictor);
}

/* Each hand goes on with a new page. */
void rkv_evictor_carry(struct rkv_evictor *evictor, struct rkv_image *image)
{
    RKV_CARRY(image, "evictor.pages_taken", evictor->pages_taken);
}

/* Returns the bytes that it let go of. */
static uint64_t consider(struct rkv_evictor *evictor, uint64_t location, enum rkv_victims victims,
                         bool *met_pinned)
{
    struct rkv_cache *cache = evictor->cache;
    struct rkv_block block;
    uint64_t hash;
    if (!rkv_cache_identify(cache, location, &block, &hash))
        return 0;
    /* A long value's record is tiny and lies among others like it, so its first chunk stands for it
     * too. Otherwise the hand could cross most of the arena and meet no victim. */
    if (block.is_chunk ? block.chunk_number > 0
                       : victims == RKV_EVICT_COLD && rkv_cache_is_new(cache, block.salt))
        return 0;
    struct rkv_cursor cursor;
    struct rkv_partition *partition = rkv_partition_lock(cache, hash);
    uint64_t bytes = partition->counts.record_bytes;
    bool alive = rkv_cursor_find_block(cache, hash, location, &cursor) &&
                 !rkv_cursor_drop_if_dead(cache, &cursor);
    if (alive && rkv_key_is_pinned(&cache->pinned, hash, cursor.record.key)) {
        *met_pinned = true;
    } else if (alive && victims == RKV_EVICT_COLD &&
               rkv_mark_get(cache->marks, cursor.location) > RKV_COLD) {
        /* Or the chunk's turn could come just after the record has cooled, a lap too soon. */
        if (block.is_chunk)
            rkv_mark_change(cache->marks, location, RKV_FRESH);
    } else if (alive &&
               (victims == RKV_EVICT_ANY ||
                (victims == RKV_EVICT_COLD &&
                 !rkv_cache_is_new(cache, rkv_block_at(&cache->arena, cursor.location).salt)))) {
        partition->counts.evictions++;
        rkv_history_note_eviction(evictor->history, &cursor);
        if (partition->event_queues && !evictor->to_disk)
            cache->options.evicted(&cursor);
        rkv_cursor_remove(cache, &cursor, evictor->to_disk);
    }
    bytes -= partition->counts.record_bytes;
    rkv_partition_unlock(partition);
    return bytes;
}

/* Returns the start of the next page, or 0 if that has no blocks. */
static uint64_t take_page(struct rkv_evictor *evictor, unsigned lane)
{
    struct rkv_cache *cache = evictor->cache;
    uint32_t page =
        (uint32_t)(evictor->pages_taken++ % (cache->arena.geometry.arena_bytes / RKV_PAGE_BYTES));
    if (!rkv_heap_page_used_bytes(cache->heap, page))
        return 0;
    rkv_heap_adopt(cache->heap, lane, page);
    return (uint64_t)page * RKV_PAGE_BYTES;
}

struct rkv_eviction rkv_evict_step(struct rkv_evictor *evictor, unsigned lane,
                                   enum rkv_victims victims, uint32_t bytes)
{
    struct rkv_cache *cache = evictor->cache;
    struct rkv_eviction done = {0};
    rkv_gather(&cache->gatherer);
    rkv_history_adapt(evictor->history);
    uint64_t from = atomic_load_explicit(&evictor->hands[lane].from, memory_order_relaxed);
    /* Several at a time repay the search, unless each is a real share of the cache. */
    int64_t victims_left =
        cache->keys / 4096 < VICTIMS_PER_STEP ? cache->keys / 4096 : VICTIMS_PER_STEP;
    for (unsigned cost = 0; cost < STEP_COST; cost++) {
        if (!from) {
            from = take_page(evictor, lane);
            done.pages++;
            cost += from ? PAGE_COST : 0;
            continue;
        }
        uint64_t location =
            rkv_mark_next(cache->marks, from, (from / RKV_PAGE_BYTES + 1) * RKV_PAGE_BYTES);
        from = location ? location + 1 : 0;
        enum rkv_warmth warmth = location ? rkv_mark_get(cache->marks, location) : RKV_UNMARKED;
        bool stays = warmth > RKV_COLD && victims == RKV_EVICT_COLD &&
                     !rkv_history_pass(evictor->history, location, warmth);
        if (!stays && warmth != RKV_UNMARKED) {
            uint64_t freed = consider(evictor, location, victims, &done.met_pinned);
            cost += freed ? STEP_COST / VICTIMS_PER_STEP - 1 : IDENTIFY_COST;
            done.freed_bytes += freed;
            if (freed && done.freed_bytes >= bytes &&
                (--victims_left <= 0 || victims == RKV_EVICT_ANY))
                break;
            if (done.freed_bytes >= RKV_PAGE_BYTES / 8)
                break;
        }
    }
    atomic_store_explicit(&evictor->hands[lane].from, from, memory_order_relaxed);
    return done;
}
