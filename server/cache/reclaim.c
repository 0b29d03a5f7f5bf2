#include "server/cache/reclaim.h"

#include <stdlib.h>

#include "common/base/list.h"
#include "common/base/text.h"
#include "server/cache/compact.h"
#include "server/runtime/clock.h"

#define RESERVE_PARTS 256 /* of the arena, for all lanes together */
#define SLACK_PARTS 64    /* with this much free and no room, the trouble must be its shape */
#define PAGES_PER_ROUND_MAX 24
#define CONTENDED_FOR_MS 500

/* With fewer, each key is a real share of the cache: none goes until its room is needed, and the
 * search for the right one is short beside the write. */
#define MANY_KEYS 256

#define LEAVES_PER_STEP 16
#define REVISIT_AFTER_MS 100

/* One attempt to make room. */
struct room_search {
    unsigned lane, writer;
    uint32_t bytes;
    unsigned pages_compacted;
    uint64_t fruitless_steps, fruitless_pages; /* of the hand, since its last victim */
};

/* For the lane's own thread, but for `useless_bytes`. */
struct reserve {
    _Alignas(64) uint64_t allocations; /* the heap's count, at the last poll */
    uint64_t fruitless_pages;          /* since the last victim or allocation */
    _Atomic uint64_t useless_bytes;    /* free, but in holes that were found too small */
    struct room_search for_index;      /* which may take many polls */
};

struct rkv_reclaimer {
    struct rkv_cache *cache;
    struct rkv_evictor *evictor;
    uint64_t page_count;
    atomic_bool freeing;
    _Atomic uint64_t contended_ms;

    _Alignas(64) pthread_mutex_t
        compaction_mutex; /* also held for expiry, so that no refusal overtakes one */
    struct rkv_compaction compaction;
    atomic_bool compacting; /* as of the last step */

    struct reserve reserves[];
};

struct rkv_reclaimer *rkv_reclaimer_open(struct rkv_cache *cache, struct rkv_evictor *evictor)
{
    size_t bytes = sizeof(struct rkv_reclaimer) + cache->options.lanes * sizeof(struct reserve);
    struct rkv_reclaimer *made = aligned_alloc(_Alignof(struct rkv_reclaimer), bytes);
    if (made) {
        memset(made, 0, bytes);
        made->cache = cache;
        made->evictor = evictor;
        made->page_count = cache->arena.geometry.arena_bytes / RKV_PAGE_BYTES;
        made->compaction_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    }
    return made;
}

void rkv_reclaimer_close(struct rkv_reclaimer *reclaimer)
{
    free(reclaimer);
}

void rkv_reclaim_expect(struct rkv_reclaimer *reclaimer, bool freeing)
{
    reclaimer->freeing = freeing;
}

void rkv_reclaim_note_contention(struct rkv_reclaimer *reclaimer)
{
    reclaimer->contended_ms = rkv_server_ms();
}

bool rkv_reclaim_is_contended(const struct rkv_reclaimer *reclaimer)
{
    return rkv_server_ms() < reclaimer->contended_ms + CONTENDED_FOR_MS;
}

/* ---- Expiry */

/* Each stage asks the processor for what the next will read, since all of it is far apart. */
struct expiring {
    struct rkv_expiry_sweep sweep;
    struct rkv_cache *cache;
    size_t leaf_count, due_count;
    uint64_t leaves[LEAVES_PER_STEP];
    struct {
        uint64_t location, hash;
    } due[LEAVES_PER_STEP * RKV_EXPIRY_LEAF_BYTES / RKV_BLOCK_BYTES_MIN];
};

static void take_leaf(struct rkv_expiry_sweep *sweep, uint64_t start)
{
    struct expiring *expiring = RKV_CONTAINER(sweep, struct expiring, sweep);
    expiring->leaves[expiring->leaf_count++] = start;
    __builtin_prefetch((const void *)&expiring->cache->marks[start / RKV_BYTES_PER_MARK_WORD]);
}

static void prefetch_leaf(const struct rkv_cache *cache, uint64_t start)
{
    for (uint64_t at = start; (at = rkv_mark_next(cache->marks, at, start + RKV_EXPIRY_LEAF_BYTES));
         at++) {
        __builtin_prefetch(cache->arena.base + at + 8);
        __builtin_prefetch(cache->arena.base + at + sizeof(struct rkv_record));
    }
}

static void find_due(struct expiring *expiring, uint64_t start)
{
    struct rkv_cache *cache = expiring->cache;
    uint64_t next_ms = UINT64_MAX;
    pthread_mutex_t *mutex = rkv_heap_lock_page(cache->heap, (uint32_t)(start / RKV_PAGE_BYTES));
    if (!mutex)
        return;
    for (uint64_t at = start; (at = rkv_mark_next(cache->marks, at, start + RKV_EXPIRY_LEAF_BYTES));
         at++) {
        uint64_t expiry_ms = rkv_block_at(&cache->arena, at).expiry_ms;
        if (expiry_ms > expiring->sweep.now_ms) {
            next_ms = rkv_min(next_ms, expiry_ms);
        } else if (expiry_ms) {
            uint64_t hash = rkv_block_hash(&cache->arena, at);
            const uint8_t *bucket = cache->arena.base + rkv_index_guess_bucket(cache->index, hash);
            __builtin_prefetch(bucket);
            __builtin_prefetch(bucket + RKV_BUCKET_BYTES / 2);
            rkv_heap_prefetch(cache->heap, at);
            expiring->due[expiring->due_count].location = at;
            expiring->due[expiring->due_count++].hash = hash;
        }
    }
    rkv_unlock(mutex);
    if (next_ms != UINT64_MAX)
        rkv_expiry_note(cache->expiry, start, next_ms);
}

static bool expire_some(struct rkv_cache *cache)
{
    if (!rkv_is_expired(rkv_expiry_first_ms(cache->expiry)))
        return false;
    struct expiring expiring;
    expiring.sweep = (struct rkv_expiry_sweep){rkv_server_ms(), LEAVES_PER_STEP, take_leaf};
    expiring.cache = cache;
    expiring.leaf_count = expiring.due_count = 0;
    rkv_expiry_sweep(cache->expiry, &expiring.sweep);
    for (size_t i = 0; i <= expiring.leaf_count; i++) {
        if (i < expiring.leaf_count)
            prefetch_leaf(cache, expiring.leaves[i]);
        if (i > 0)
            find_due(&expiring, expiring.leaves[i - 1]);
    }
    for (size_t i = 0; i < expiring.due_count; i++) {
        struct rkv_cursor cursor;
        uint64_t location = expiring.due[i].location, hash = expiring.due[i].hash;
        struct rkv_partition *partition = rkv_partition_lock(cache, hash);
        if (rkv_cursor_find_block(cache, hash, location, &cursor) &&
            !rkv_cursor_drop_if_dead(cache, &cursor))
            rkv_expiry_note(cache->expiry, location, expiring.sweep.now_ms + REVISIT_AFTER_MS);
        rkv_partition_unlock(partition);
    }
    return true;
}

bool rkv_reclaim_expired(struct rkv_reclaimer *reclaimer)
{
    rkv_lock(&reclaimer->compaction_mutex);
    bool due = expire_some(reclaimer->cache);
    rkv_unlock(&reclaimer->compaction_mutex);
    return due;
}

/* ---- Compaction */

/* The mutex is held. Takes a step if a page is being emptied, or if one is worth it. */
static bool compact(struct rkv_reclaimer *reclaimer, struct room_search *search)
{
    struct rkv_cache *cache = reclaimer->cache;
    if (!reclaimer->compaction.from) {
        /* A cache moves only pages that repay the copying; refusing a write is worth more effort.
         */
        uint32_t gain = (uint32_t)rkv_max(search->bytes % RKV_PAGE_BYTES,
                                          RKV_PAGE_BYTES / (reclaimer->evictor ? 8 : 32));
        if (search->pages_compacted == 0)
            rkv_heap_begin_round(cache->heap);
        if (search->pages_compacted++ >= PAGES_PER_ROUND_MAX ||
            !rkv_compaction_begin(cache, &reclaimer->compaction, gain)) {
            search->pages_compacted = PAGES_PER_ROUND_MAX;
            return false;
        }
    }
    if (reclaimer->compaction.from)
        rkv_compaction_step(cache, &reclaimer->compaction);
    reclaimer->compacting = reclaimer->compaction.from;
    return true;
}

/* ---- A cache that refuses writes when it is full */

enum rkv_status rkv_fail_full(const struct rkv_reclaimer *reclaimer, struct rkv_error *error)
{
    return rkv_fail(
        error, RKV_FULL, "the arena of %s is full; delete keys, or start kvserver with %s",
        rkv_size_text(reclaimer->cache->arena.geometry.arena_bytes).text,
        reclaimer->evictor ? "more --memory" : "more --memory or with --when-full evict");
}

static enum rkv_status fail_freeing(struct rkv_error *error)
{
    return rkv_fail(error, RKV_BUSY, "the memory of flushed keys is being freed");
}

enum rkv_status rkv_reclaim_check(struct rkv_reclaimer *reclaimer, uint64_t bytes,
                                  struct rkv_error *error)
{
    struct rkv_cache *cache = reclaimer->cache;
    if (reclaimer->evictor || reclaimer->freeing ||
        rkv_is_expired(rkv_expiry_first_ms(cache->expiry)))
        return RKV_OK;
    return bytes > rkv_heap_free_bytes(cache->heap) ? rkv_fail_full(reclaimer, error) : RKV_OK;
}

/* It owes an exact answer, so it goes on until all that could help has been tried. */
static enum rkv_status room_or_refusal(struct rkv_reclaimer *reclaimer, struct room_search *search,
                                       struct rkv_error *error)
{
    struct rkv_heap *heap = reclaimer->cache->heap;
    bool freeing = reclaimer->freeing, hopeful = true;
    rkv_lock(&reclaimer->compaction_mutex);
    while (hopeful && (reclaimer->compaction.from || !rkv_heap_has_room(heap, search->bytes)))
        hopeful = reclaimer->compaction.from
                      ? compact(reclaimer, search)
                      : expire_some(reclaimer->cache) ||
                            (!freeing && rkv_heap_free_bytes(heap) >= search->bytes &&
                             compact(reclaimer, search));
    rkv_unlock(&reclaimer->compaction_mutex);
    return hopeful ? RKV_OK : freeing ? fail_freeing(error) : rkv_fail_full(reclaimer, error);
}

/* ---- A cache that evicts */

static bool has_slack(const struct rkv_cache *cache, uint32_t bytes)
{
    return rkv_heap_free_bytes(cache->heap) >=
           rkv_max(bytes, cache->arena.geometry.arena_bytes / SLACK_PARTS);
}

static bool try_compacting(struct rkv_reclaimer *reclaimer, struct room_search *search)
{
    if (pthread_mutex_trylock(&reclaimer->compaction_mutex) != 0)
        return false;
    bool stepped = compact(reclaimer, search);
    rkv_unlock(&reclaimer->compaction_mutex);
    return stepped;
}

/* Takes up to `steps`. RKV_BUSY if they did not do, and RKV_FULL if more would not either. */
static enum rkv_status evict_for(struct rkv_reclaimer *reclaimer, struct room_search *search,
                                 uint64_t steps)
{
    struct rkv_cache *cache = reclaimer->cache;
    /* After this long with no cold record, it takes a warm one. After twice that, it gives up. */
    uint64_t patience = cache->keys < MANY_KEYS ? UINT32_MAX : 8 + search->bytes / 4096;
    for (; !rkv_heap_has_room(cache->heap, search->bytes); steps--) {
        if (!steps)
            return RKV_BUSY;
        bool freeing = reclaimer->freeing;
        if (!freeing && has_slack(cache, search->bytes) && try_compacting(reclaimer, search))
            continue;
        if (search->fruitless_steps >= 2 * patience ||
            search->fruitless_pages > (RKV_LAPS_MAX + 2) * reclaimer->page_count + 1024)
            return RKV_FULL;
        bool forced = search->fruitless_steps >= patience ||
                      search->fruitless_pages > RKV_LAPS_MAX * reclaimer->page_count;
        struct rkv_eviction done = rkv_evict_step(reclaimer->evictor, search->lane, search->writer,
                                                  freeing  ? RKV_EVICT_DEAD
                                                  : forced ? RKV_EVICT_ANY
                                                           : RKV_EVICT_COLD,
                                                  search->bytes);
        /* A run of keys that may not go is no sign that cold ones are scarce. */
        search->fruitless_steps = done.freed_bytes && !forced ? 0
                                  : done.freed_bytes          ? patience
                                                     : search->fruitless_steps + !done.met_exempt;
        if (done.freed_bytes)
            search->pages_compacted = 0; /* a page may be sparse enough by now */
        search->fruitless_pages = done.freed_bytes ? 0 : search->fruitless_pages + done.pages;
    }
    return RKV_OK;
}

static enum rkv_status room_by_eviction(struct rkv_reclaimer *reclaimer, struct room_search *search,
                                        struct rkv_error *error)
{
    struct rkv_cache *cache = reclaimer->cache;
    if (search->bytes < RKV_PAGE_BYTES)
        reclaimer->reserves[search->lane].useless_bytes =
            rkv_heap_share(cache->heap, search->lane).free_bytes;
    enum rkv_status status = evict_for(
        reclaimer, search, cache->keys < MANY_KEYS ? UINT64_MAX : 64 + search->bytes / 256);
    if (status == RKV_OK)
        return status;
    if (reclaimer->freeing)
        return fail_freeing(error);
    if (status == RKV_BUSY)
        return rkv_fail(error, RKV_BUSY, "the server is making room in its arena");
    rkv_reclaim_note_contention(reclaimer);
    return rkv_fail(error, RKV_BUSY,
                    "the arena is taken up by values that are being written or sent");
}

enum rkv_status rkv_reclaim(struct rkv_reclaimer *reclaimer, unsigned lane, struct rkv_bytes key,
                            uint32_t bytes, struct rkv_error *error)
{
    struct room_search search = {.lane = lane, .writer = rkv_namespace_of(key), .bytes = bytes};
    enum rkv_status status = reclaimer->evictor ? room_by_eviction(reclaimer, &search, error)
                                                : room_or_refusal(reclaimer, &search, error);
    if (status == RKV_OK && bytes == RKV_PAGE_BYTES)
        rkv_segments_refill(reclaimer->cache->segments);
    return status;
}

enum rkv_status rkv_reclaim_allocate(struct rkv_reclaimer *reclaimer, unsigned lane,
                                     struct rkv_bytes key, uint32_t bytes, uint64_t *location,
                                     struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK &&
           !(*location = rkv_heap_allocate(reclaimer->cache->heap, lane, bytes)))
        status = rkv_reclaim(reclaimer, lane, key, bytes, error);
    return status;
}

/* ---- Between requests */

/* Without the page, the index makes do with longer chains, and asks again later. */
static bool find_page_for_index(struct rkv_reclaimer *reclaimer, unsigned lane, uint64_t steps)
{
    struct room_search *search = &reclaimer->reserves[lane].for_index;
    search->lane = lane;
    search->writer = RKV_NO_WRITER;
    search->bytes = RKV_PAGE_BYTES;
    if (!reclaimer->evictor)
        (void)room_or_refusal(reclaimer, search, NULL);
    else if (evict_for(reclaimer, search, steps) == RKV_BUSY)
        return true;
    *search = (struct room_search){0};
    rkv_segments_refill(reclaimer->cache->segments);
    return false;
}

static bool lacks_reserve(struct rkv_reclaimer *reclaimer, unsigned lane, uint64_t free_bytes)
{
    const struct rkv_cache *cache = reclaimer->cache;
    struct reserve *reserve = &reclaimer->reserves[lane];
    uint64_t useless = rkv_min(reserve->useless_bytes, free_bytes);
    atomic_store_explicit(&reserve->useless_bytes, useless, memory_order_relaxed);
    return (free_bytes - useless) * RESERVE_PARTS * cache->options.lanes <
               cache->arena.geometry.arena_bytes &&
           reserve->fruitless_pages <= RKV_LAPS_MAX * reclaimer->page_count &&
           cache->keys >= MANY_KEYS && !has_slack(cache, 0);
}

bool rkv_reclaim_poll(struct rkv_reclaimer *reclaimer, unsigned lane)
{
    struct rkv_cache *cache = reclaimer->cache;
    struct reserve *reserve = &reclaimer->reserves[lane];
    struct rkv_heap_share share = rkv_heap_share(cache->heap, lane);
    uint64_t allocations = share.allocations - reserve->allocations;
    reserve->allocations = share.allocations;
    if (reclaimer->freeing)
        return false;
    /* Enough to lap the arena, should every record be warm, before the writers use up the reserve.
     */
    uint64_t steps = rkv_min(1 + 2 * allocations, 256);
    if (rkv_segments_lack_a_page(cache->segments))
        return find_page_for_index(reclaimer, lane, steps);
    if (!reclaimer->evictor)
        return false;
    /* A page that a writer has left half emptied is of no use to anyone. */
    if (reclaimer->compacting)
        return try_compacting(reclaimer,
                              &(struct room_search){.pages_compacted = PAGES_PER_ROUND_MAX});
    if (allocations)
        reserve->fruitless_pages = 0;
    for (; steps; steps--) {
        if (!lacks_reserve(reclaimer, lane, share.free_bytes))
            return false;
        struct rkv_eviction done =
            rkv_evict_step(reclaimer->evictor, lane, RKV_NO_WRITER, RKV_EVICT_COLD, 0);
        reserve->fruitless_pages = done.freed_bytes ? 0 : reserve->fruitless_pages + done.pages;
        share = rkv_heap_share(cache->heap, lane);
    }
    return true;
}
