#include "server/engine/sweep.h"

#include <stdlib.h>

#include "server/engine/janitor.h"

#define CHAINS_PER_TURN 512

struct rkv_sweeper {
    struct rkv_engine *engine;
    atomic_bool pending, remote_readers;

    pthread_mutex_t mutex;
    _Atomic uint64_t flushes, swept; /* how many have taken effect, and how many have been swept */
    uint64_t answered_early;         /* those before there were remote readers */
    struct rkv_waiter *waiters;

    /* The janitor's walk, which answers for the flushes that came before it began. */
    uint32_t position;
    unsigned shrunk; /* partitions, after the walk */
    uint64_t sweeping;
};

struct rkv_sweeper *rkv_sweeper_open(struct rkv_engine *engine)
{
    struct rkv_sweeper *made = malloc(sizeof *made);
    if (made)
        *made = (struct rkv_sweeper){.engine = engine, .mutex = PTHREAD_MUTEX_INITIALIZER};
    return made;
}

void rkv_sweeper_close(struct rkv_sweeper *sweeper)
{
    free(sweeper);
}

bool rkv_sweeper_expect_remote_readers(struct rkv_sweeper *sweeper)
{
    rkv_lock(&sweeper->mutex);
    if (!sweeper->remote_readers)
        sweeper->answered_early = sweeper->flushes;
    sweeper->remote_readers = true;
    bool swept = sweeper->swept >= sweeper->answered_early;
    rkv_unlock(&sweeper->mutex);
    return swept;
}

void rkv_flush_set_pending(struct rkv_sweeper *sweeper, bool pending)
{
    sweeper->pending = pending;
}

bool rkv_flush_is_pending(const struct rkv_sweeper *sweeper)
{
    return sweeper->pending;
}

void rkv_flush_publish(struct rkv_sweeper *sweeper, uint64_t version)
{
    struct rkv_engine *engine = sweeper->engine;
    for (unsigned i = 0; i < engine->cache.partition_count; i++) {
        struct rkv_partition *partition = &engine->cache.partitions[i];
        partition->flush_version = version ? version : partition->last_version;
        partition->flushed_keys = partition->counts.keys;
        partition->evicted_since_flush = false;
        rkv_pinned_keys_prune(&engine->cache.pinned, i, NULL, NULL);
    }
    rkv_lock(&sweeper->mutex);
    sweeper->flushes++;
    rkv_arena_set_stale(&engine->cache.arena, true);
    rkv_reclaim_expect(engine->reclaimer, true);
    rkv_unlock(&sweeper->mutex);
    rkv_janitor_wake(engine->janitor);
}

uint64_t rkv_flush_count(const struct rkv_sweeper *sweeper)
{
    return sweeper->flushes;
}

bool rkv_sweep_is_running(const struct rkv_sweeper *sweeper)
{
    return sweeper->swept != sweeper->flushes;
}

bool rkv_sweep_await(struct rkv_sweeper *sweeper, struct rkv_waiter *waiter)
{
    rkv_lock(&sweeper->mutex);
    bool waits = (sweeper->remote_readers || rkv_quotas_apply(&sweeper->engine->cache.quotas)) &&
                 rkv_sweep_is_running(sweeper);
    waiter->flushes = sweeper->flushes;
    waiter->next = sweeper->waiters;
    if (waits)
        sweeper->waiters = waiter;
    rkv_unlock(&sweeper->mutex);
    return waits;
}

static void sweep_chain(void *context, struct rkv_cursor *cursor)
{
    struct rkv_cache *cache = context;
    for (int i = (int)cursor->chain.count; i-- > 0;) {
        rkv_cursor_select(cache, cursor, i);
        if (cursor->record.version <= cursor->partition->flush_version)
            rkv_cursor_remove(cache, cursor, false);
    }
    if (!cursor->partition->evicted_since_flush)
        rkv_cursor_set_flags(cache, cursor, 0);
}

static void end_sweep(struct rkv_sweeper *sweeper)
{
    rkv_lock(&sweeper->mutex);
    sweeper->swept = sweeper->sweeping;
    if (!rkv_sweep_is_running(sweeper)) {
        rkv_arena_set_stale(&sweeper->engine->cache.arena, false);
        rkv_reclaim_expect(sweeper->engine->reclaimer, false);
    }
    /* The newest come first, and may be for a later sweep. */
    struct rkv_waiter **link = &sweeper->waiters;
    while (*link && (*link)->flushes > sweeper->swept)
        link = &(*link)->next;
    for (struct rkv_waiter *waiter; (waiter = *link);) {
        *link = waiter->next;
        waiter->wake(waiter, RKV_OK, "");
    }
    rkv_unlock(&sweeper->mutex);
}

bool rkv_sweep_some(struct rkv_sweeper *sweeper)
{
    struct rkv_cache *cache = &sweeper->engine->cache;
    if (sweeper->position == 0 && sweeper->shrunk == 0)
        sweeper->sweeping = sweeper->flushes;
    bool sweeping = sweeper->sweeping != sweeper->swept;
    for (int i = 0; sweeping && i < CHAINS_PER_TURN && sweeper->position < RKV_WALK_END; i++)
        sweeper->position = rkv_cache_walk(cache, sweeper->position, sweep_chain, cache);
    if (sweeping && sweeper->position < RKV_WALK_END)
        return true;
    while (sweeper->shrunk < cache->partition_count)
        if (rkv_cache_shrink(cache, sweeper->shrunk++))
            return true;
    sweeper->position = sweeper->shrunk = 0;
    if (sweeping)
        end_sweep(sweeper);
    return rkv_sweep_is_running(sweeper);
}
