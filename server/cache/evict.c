/* Which keys leave memory.
 *
 * A hand circles the arena in address order, cooling each record, and takes those that are cold. So
 * the holes that it leaves are neighbours, and merge. A new key starts cold, since most are never
 * read; one that was lately evicted starts as used. The newest quarter of the keys are passed over
 * wherever they lie. */
#include <stdlib.h>

#include "server/store/internal.h"

#define VICTIMS_PER_CALL 16
#define LAPS_MAX 5 /* from the middle of one, two to cool, one to take, one to take the new too */
#define GHOSTS_PER_KEY 2

static uint16_t ghost_tag(uint64_t hash)
{
    return (uint16_t)(hash >> 48) | 1;
}

static uint16_t *ghost_of(const struct rkv_partition *partition, uint64_t hash)
{
    return &partition->ghosts[(uint32_t)(hash >> 16) * (uint64_t)partition->ghost_count >> 32];
}

static void remember(struct rkv_partition *partition, uint64_t hash)
{
    size_t wanted = GHOSTS_PER_KEY * (partition->keys + 1);
    if (wanted > 2 * partition->ghost_count || 4 * wanted < partition->ghost_count) {
        free(partition->ghosts);
        partition->ghosts = calloc(wanted, sizeof *partition->ghosts);
        partition->ghost_count = partition->ghosts ? wanted : 0;
    }
    if (partition->ghosts)
        *ghost_of(partition, hash) = ghost_tag(hash);
}

enum rkv_warmth rkv_first_warmth(const struct rkv_spot *spot)
{
    if (spot->entry >= 0)
        return RKV_FRESH;
    bool returning =
        spot->partition->ghosts && *ghost_of(spot->partition, spot->hash) == ghost_tag(spot->hash);
    return returning ? RKV_USED : RKV_COLD;
}

/* Returns the bytes that it let go of. */
static uint64_t evict(struct rkv_engine *engine, uint64_t hash, uint64_t location)
{
    struct rkv_partition *partition = rkv_partition_of(engine, hash);
    struct rkv_spot spot;
    rkv_lock(&partition->mutex);
    uint64_t bytes = partition->record_bytes;
    if (rkv_spot_find_block(engine, hash, location, &spot) && spot.location == location &&
        !rkv_spot_drop_if_dead(engine, &spot)) {
        partition->evictions++;
        remember(partition, hash);
        rkv_spot_remove(engine, &spot, store->options.disk);
    }
    bytes -= partition->record_bytes;
    rkv_unlock(&partition->mutex);
    return bytes;
}

static uint64_t count_keys(const struct rkv_engine *engine)
{
    uint64_t keys = 0;
    for (unsigned i = 0; i < store->partition_count; i++)
        keys += atomic_load_explicit(&store->partitions[i].keys, memory_order_relaxed);
    return keys;
}

/* Moves the hand to the next marked block of its page, or returns 0 and moves it to the next page.
 */
static uint64_t advance(struct rkv_engine *engine)
{
    uint32_t page = (uint32_t)(store->hand / RKV_PAGE_BYTES);
    uint64_t end = ((uint64_t)page + 1) * RKV_PAGE_BYTES;
    uint64_t location = rkv_heap_page_used_bytes(store->heap, page)
                            ? rkv_mark_next(store->marks, store->hand, end)
                            : 0;
    store->hand = location ? location + 1 : end % store->arena.geometry.arena_bytes;
    return location;
}

bool rkv_evict_some(struct rkv_engine *engine, uint32_t bytes)
{
    uint64_t keys = count_keys(engine), freed = 0;
    uint64_t new_from = store->last_version - (keys + 3) / 4;
    for (unsigned laps = 0, victims = 0; keys && laps < LAPS_MAX;) {
        uint64_t location = advance(engine);
        laps += store->hand == 0;
        enum rkv_warmth warmth = location ? rkv_mark_get(store->marks, location) : RKV_UNMARKED;
        struct rkv_block block;
        if (warmth > RKV_COLD) {
            rkv_mark_change(store->marks, location, warmth - 1);
        } else if (warmth == RKV_COLD && rkv_block_identify(engine, location, &block) &&
                   !block.is_chunk && (block.version <= new_from || laps == LAPS_MAX - 1)) {
            freed += evict(engine, block.hash, location);
            /* Several at a time repay the search, unless each is a real share of the cache. */
            if (freed >= bytes && ++victims >= rkv_min(VICTIMS_PER_CALL, keys / 4096))
                break;
            if (freed >= RKV_PAGE_BYTES / 8)
                break;
        }
    }
    return freed > 0;
}
