#include "server/cache/evict.h"

#include <stdlib.h>

#define VICTIMS_PER_STEP 16

/* A step's work, in units of cooling one record. */
#define STEP_COST 512
#define IDENTIFY_COST 4
#define PAGE_COST 128

/* A lane's, by namespace. Each is as rkv_mark_next() takes it, and 0 between pages. */
struct hands {
    _Alignas(64) _Atomic uint64_t from[RKV_NAMESPACE_NUMBERS];
};

/* What a namespace's hands share. */
struct laps {
    _Alignas(64) _Atomic uint64_t pages_taken;
    _Atomic uint64_t victim_page; /* that count, at its last victim */
    _Atomic uint64_t forced_page; /* and at the start of a lap that takes any key; else 0 */
};

struct rkv_evictor {
    struct rkv_cache *cache;
    struct rkv_history *history;
    bool to_disk;
    struct laps laps[RKV_NAMESPACE_NUMBERS];
    struct hands hands[];
};

struct rkv_evictor *rkv_evictor_open(struct rkv_cache *cache, struct rkv_history *history,
                                     bool to_disk)
{
    size_t bytes = sizeof(struct rkv_evictor) + cache->options.lanes * sizeof(struct hands);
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
    RKV_CARRY_EACH(image, "evictor.pages_taken", evictor->laps, RKV_NAMESPACE_NUMBERS, pages_taken);
    RKV_CARRY_EACH(image, "evictor.victim_page", evictor->laps, RKV_NAMESPACE_NUMBERS, victim_page);
    RKV_CARRY_EACH(image, "evictor.forced_page", evictor->laps, RKV_NAMESPACE_NUMBERS, forced_page);
}

/* Returns the bytes that it let go of. */
static uint64_t consider(struct rkv_evictor *evictor, uint64_t location, enum rkv_victims victims,
                         bool *met_exempt)
{
    struct rkv_cache *cache = evictor->cache;
    struct rkv_block block;
    uint64_t hash;
    if (!rkv_cache_identify(cache, location, &block, &hash))
        return 0;
    /* A long value's record is tiny and lies among others like it, so its first chunk stands for it
     * too. Otherwise the hand could cross most of the arena and meet no victim. */
    if (block.is_chunk ? block.chunk_number > 0
                       : victims == RKV_EVICT_COLD && rkv_cache_is_new(cache, block))
        return 0;
    struct rkv_cursor cursor;
    struct rkv_partition *partition = rkv_partition_lock(cache, hash);
    uint64_t bytes = partition->counts.record_bytes;
    bool alive = rkv_cursor_find_block(cache, hash, location, &cursor) &&
                 !rkv_cursor_drop_if_dead(cache, &cursor);
    if (alive && rkv_key_is_pinned(&cache->pinned, hash, cursor.record.key)) {
        *met_exempt = true;
    } else if (alive && victims == RKV_EVICT_COLD &&
               rkv_mark_get(cache->marks, cursor.location) > RKV_COLD) {
        /* Or the chunk's turn could come just after the record has cooled, a lap too soon. */
        if (block.is_chunk)
            rkv_mark_change(cache->marks, location, RKV_FRESH);
    } else if (alive &&
               (victims == RKV_EVICT_ANY ||
                (victims == RKV_EVICT_COLD &&
                 !rkv_cache_is_new(cache, rkv_block_at(&cache->arena, cursor.location))))) {
        partition->counts.evictions++;
        rkv_tally_of(cache, rkv_namespace_of(cursor.record.key), partition)->evictions++;
        rkv_history_note_eviction(evictor->history, &cursor);
        if (partition->event_queues && !evictor->to_disk)
            cache->options.evicted(&cursor);
        rkv_cursor_remove(cache, &cursor, evictor->to_disk);
    }
    bytes -= partition->counts.record_bytes;
    rkv_partition_unlock(partition);
    return bytes;
}

/* One step of one hand. */
struct hand_step {
    struct rkv_evictor *evictor;
    unsigned lane;
    unsigned number; /* of the namespace */
    bool sorts;      /* there are others, whose blocks it must leave alone */
};

static uint64_t page_count(const struct rkv_cache *cache)
{
    return cache->arena.geometry.arena_bytes / RKV_PAGE_BYTES;
}

/* Returns the start of the next page, or 0 if that has none of its blocks. */
static uint64_t take_page(const struct hand_step *step)
{
    struct rkv_cache *cache = step->evictor->cache;
    uint32_t page = (uint32_t)(step->evictor->laps[step->number].pages_taken++ % page_count(cache));
    if (!rkv_heap_page_used_bytes(cache->heap, page) ||
        (step->sorts && !rkv_page_take_namespace(&cache->quotas, page, step->number)))
        return 0;
    rkv_heap_adopt(cache->heap, step->lane, page);
    return (uint64_t)page * RKV_PAGE_BYTES;
}

static bool is_own(const struct hand_step *step, uint64_t location)
{
    struct rkv_cache *cache = step->evictor->cache;
    struct rkv_block block;
    if (!rkv_cache_identify(cache, location, &block, NULL) ||
        block.namespace_number != step->number)
        return false;
    rkv_page_note_namespace(&cache->quotas, location / RKV_PAGE_BYTES, step->number);
    return true;
}

/* A namespace whose keys have outlived so many laps has only pinned ones, new ones, or ones that
 * are read faster than a hand can cool them. For a lap any key goes, and if none does, another
 * namespace's. */
static enum rkv_victims escalate(const struct hand_step *step, enum rkv_victims victims)
{
    struct rkv_cache *cache = step->evictor->cache;
    struct laps *laps = &step->evictor->laps[step->number];
    uint64_t victim_page = laps->victim_page, forced_page = laps->forced_page;
    uint64_t taken = laps->pages_taken;
    if (!forced_page && taken - victim_page < RKV_LAPS_MAX * page_count(cache))
        return victims;
    if (!forced_page) {
        laps->forced_page = taken;
    } else if (taken - forced_page > page_count(cache) + cache->options.lanes) {
        if (victim_page < forced_page)
            rkv_quotas_spare(&cache->quotas, step->number);
        laps->victim_page = taken;
        laps->forced_page = 0;
    }
    return RKV_EVICT_ANY;
}

struct rkv_eviction rkv_evict_step(struct rkv_evictor *evictor, unsigned lane, unsigned writer,
                                   enum rkv_victims victims, uint32_t bytes)
{
    struct rkv_cache *cache = evictor->cache;
    struct hand_step step = {.evictor = evictor, .lane = lane};
    step.sorts = victims != RKV_EVICT_DEAD && rkv_quotas_apply(&cache->quotas);
    if (step.sorts) {
        step.number = rkv_quotas_choose_victim(&cache->quotas, writer);
        victims = escalate(&step, victims);
    }
    struct rkv_eviction done = {0};
    rkv_gather(&cache->gatherer);
    rkv_history_adapt(evictor->history, step.number);
    _Atomic uint64_t *hand = &evictor->hands[lane].from[step.number];
    uint64_t from = atomic_load_explicit(hand, memory_order_relaxed);
    /* Several at a time repay the search, unless each is a real share of the namespace. */
    int64_t keys = cache->quotas.totals[step.number].keys;
    int64_t victims_left = keys / 4096 < VICTIMS_PER_STEP ? keys / 4096 : VICTIMS_PER_STEP;
    unsigned own_blocks = 0, other_blocks = 0;
    for (unsigned cost = 0; cost < STEP_COST; cost++) {
        if (!from) {
            from = take_page(&step);
            done.pages++;
            cost += from ? PAGE_COST : 0;
            continue;
        }
        uint64_t location =
            rkv_mark_next(cache->marks, from, (from / RKV_PAGE_BYTES + 1) * RKV_PAGE_BYTES);
        from = location ? location + 1 : 0;
        enum rkv_warmth warmth = location ? rkv_mark_get(cache->marks, location) : RKV_UNMARKED;
        if (warmth == RKV_UNMARKED)
            continue;
        if (step.sorts && !is_own(&step, location)) {
            other_blocks++;
            continue;
        }
        own_blocks++;
        if (warmth > RKV_COLD && victims == RKV_EVICT_COLD &&
            !rkv_history_pass(evictor->history, step.number, location, warmth))
            continue;
        uint64_t freed = consider(evictor, location, victims, &done.met_exempt);
        cost += freed ? STEP_COST / VICTIMS_PER_STEP - 1 : IDENTIFY_COST;
        done.freed_bytes += freed;
        if (freed && done.freed_bytes >= bytes && (--victims_left <= 0 || victims == RKV_EVICT_ANY))
            break;
        if (done.freed_bytes >= RKV_PAGE_BYTES / 8)
            break;
    }
    atomic_store_explicit(hand, from, memory_order_relaxed);
    done.met_exempt |= step.sorts && other_blocks >= own_blocks;
    if (done.freed_bytes)
        evictor->laps[step.number].victim_page = evictor->laps[step.number].pages_taken;
    return done;
}
