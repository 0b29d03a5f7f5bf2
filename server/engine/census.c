#include "server/engine/census.h"

#include <stdlib.h>

#include "server/engine/janitor.h"
#include "server/engine/sweep.h"
#include "server/storage/copies.h"

#define KEYS_PER_ROUND 8192
#define CHAINS_PER_ROUND 8192

/* About how many keys can be scanned for the cost of one request that goes to the disk. */
#define KEYS_PER_MISS 64

struct rkv_census {
    struct rkv_engine *engine;
    _Atomic uint64_t misses;  /* since the last census began */
    uint64_t removals, loads; /* as it began */
    enum {
        CENSUS_IDLE,
        CENSUS_DOUBTING,
        CENSUS_SCANNING,
        CENSUS_CLEARING,
    } phase;
    uint32_t position;
    uint64_t unseen_end; /* the engine's, once every mark was provisional */
    struct rkv_janitor_job scan;
    size_t keys, cursor_bytes;
    uint8_t cursor[RKV_KEY_BYTES_MAX], start[RKV_KEY_BYTES_MAX];
};

struct rkv_census *rkv_census_open(struct rkv_engine *engine)
{
    struct rkv_census *made = calloc(1, sizeof *made);
    if (made)
        made->engine = engine;
    return made;
}

void rkv_census_close(struct rkv_census *census)
{
    free(census);
}

void rkv_census_note_miss(struct rkv_census *census)
{
    atomic_fetch_add_explicit(&census->misses, 1, memory_order_relaxed);
}

void rkv_census_abandon(struct rkv_census *census)
{
    census->phase = CENSUS_IDLE;
}

static bool is_due(struct rkv_census *census, uint64_t removals, bool cold)
{
    struct rkv_engine *engine = census->engine;
    uint64_t keys = rkv_disk_keys(engine->options.disk), removed = removals - census->removals;
    uint64_t chains = rkv_index_stats(engine->cache.index).bytes / sizeof(struct rkv_bucket);
    uint64_t work = keys + chains / 4;
    if (removed <= work / 2 && census->misses * KEYS_PER_MISS <= work)
        return false;
    bool evicted;
    struct rkv_cache_counts counts = rkv_cache_count(&engine->cache, &evicted);
    /* Few marks can have gone stale unless many keys have left the disk or come into memory. And
     * with several keys outside memory for each bucket, nearly all would be set again. */
    uint64_t changes = removed + rkv_minus(counts.loads - census->loads, census->misses);
    if ((!evicted && !cold) || changes <= keys / 8 || keys > counts.keys + 2 * chains)
        return false;
    census->removals = removals;
    census->loads = counts.loads;
    census->misses = 0;
    return true;
}

static void forget_evictions(struct rkv_engine *engine)
{
    for (unsigned i = 0; i < engine->cache.partition_count; i++) {
        struct rkv_partition *partition = rkv_partition_lock(&engine->cache, i);
        /* A flush's sweep would clear the marks that it stands for. */
        partition->evicted_since_flush &= rkv_sweep_is_running(engine->sweeper);
        rkv_partition_unlock(partition);
    }
}

static void doubt_mark(void *context, struct rkv_cursor *cursor)
{
    rkv_cursor_set_flags(context, cursor, cursor->chain.flags ? RKV_BUCKET_UNWARMED : 0);
}

static void clear_mark(void *context, struct rkv_cursor *cursor)
{
    rkv_cursor_set_flags(context, cursor, cursor->chain.flags & ~(unsigned)RKV_BUCKET_UNWARMED);
}

static uint32_t walk_some(struct rkv_cache *cache, uint32_t position,
                          void (*visit)(void *context, struct rkv_cursor *cursor))
{
    for (int i = 0; i < CHAINS_PER_ROUND && position < RKV_WALK_END; i++)
        position = rkv_cache_walk(cache, position, visit, cache);
    return position;
}

uint32_t rkv_clear_unwarmed(struct rkv_cache *cache, uint32_t position)
{
    return walk_some(cache, position, clear_mark);
}

static bool mark_if_absent(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    struct rkv_census *census = RKV_CONTAINER(job, struct rkv_census, scan.job);
    struct rkv_cache *cache = &census->engine->cache;
    uint64_t hash = rkv_engine_hash(census->engine, item->key);
    struct rkv_cursor cursor;
    struct rkv_partition *partition = rkv_partition_lock(cache, hash);
    if (!rkv_cursor_find(cache, hash, item->key, &cursor))
        rkv_cursor_remove(cache, &cursor, true);
    rkv_partition_unlock(partition);
    if (++census->keys < KEYS_PER_ROUND)
        return true;
    rkv_copy(census->cursor, item->key);
    census->cursor_bytes = item->key.size;
    return false;
}

static void scan_some(struct rkv_census *census)
{
    struct rkv_engine *engine = census->engine;
    memcpy(census->start, census->cursor, census->cursor_bytes);
    census->keys = 0;
    census->scan.job = (struct rkv_disk_job){.kind = RKV_JOB_SCAN,
                                             .key = {census->start, census->cursor_bytes},
                                             .after_key = true,
                                             .visit = mark_if_absent};
    rkv_janitor_start_job(engine->janitor, engine->options.disk, &census->scan);
    rkv_janitor_await_jobs(engine->janitor);
    /* After a failure the marks stay provisional, which is safe. */
    if (census->scan.status != RKV_OK)
        census->phase = CENSUS_IDLE;
    else if (census->keys < KEYS_PER_ROUND)
        census->phase = CENSUS_CLEARING;
}

bool rkv_census_some(struct rkv_census *census, uint64_t removals, atomic_bool *cold)
{
    struct rkv_cache *cache = &census->engine->cache;
    switch (census->phase) {
    case CENSUS_IDLE:
        if (!is_due(census, removals, *cold))
            return false;
        *cold = true;
        forget_evictions(census->engine);
        census->cursor_bytes = census->position = 0;
        census->phase = CENSUS_DOUBTING;
        break;
    case CENSUS_DOUBTING:
        census->position = walk_some(cache, census->position, doubt_mark);
        census->phase = census->position < RKV_WALK_END ? CENSUS_DOUBTING : CENSUS_SCANNING;
        census->unseen_end = census->engine->unseen_end;
        break;
    case CENSUS_SCANNING:
        /* The scan must find every key whose mark is in doubt. */
        if (rkv_disk_positions(census->engine->options.disk).committed < census->unseen_end)
            return false;
        census->position = 0;
        scan_some(census);
        break;
    case CENSUS_CLEARING:
        *cold = false;
        census->position = rkv_clear_unwarmed(cache, census->position);
        census->phase = census->position < RKV_WALK_END ? CENSUS_CLEARING : CENSUS_IDLE;
        break;
    }
    return census->phase != CENSUS_IDLE;
}
