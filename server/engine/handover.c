#include "server/engine/handover.h"

#include "common/base/clock.h"
#include "server/engine/commit.h"
#include "server/engine/namespaces.h"
#include "server/engine/warm.h"

enum rkv_status rkv_engine_apply(struct rkv_engine *engine, const struct rkv_change *changes,
                                 size_t count, uint64_t *end, struct rkv_error *error)
{
    struct rkv_commit commit;
    rkv_commit_begin(&commit, engine, RKV_ORIGIN_COPY, engine->options.lanes - 1);
    commit.changes = changes;
    commit.change_count = count;
    enum rkv_status status = rkv_commit(&commit, error);
    if (status != RKV_OK)
        return status;
    *end = commit.ticket.end;
    rkv_namespaces_follow(engine, changes, count);
    return RKV_OK;
}

void rkv_engine_stop_warming(struct rkv_engine *engine)
{
    rkv_warm_stop(engine->warmer, false);
}

void rkv_engine_warm(struct rkv_engine *engine)
{
    rkv_warm_start(engine->warmer);
}

struct dropping {
    struct rkv_engine *engine;
    const bool *slots; /* NULL for all that are foreign, after marking every bucket as unwarmed */
};

static void drop_from_chain(void *context, struct rkv_cursor *cursor)
{
    const struct dropping *dropping = context;
    struct rkv_cache *cache = &dropping->engine->cache;
    /* First, so that a reader whose lease still runs never takes a dropped key for a miss. */
    if (!dropping->slots)
        rkv_cursor_set_flags(cache, cursor, cursor->chain.flags | RKV_BUCKET_UNWARMED);
    for (int i = (int)cursor->chain.count; i-- > 0;) {
        rkv_cursor_select(cache, cursor, i);
        if (dropping->slots ? dropping->slots[rkv_slot_of(cursor->record.key)]
                            : !rkv_engine_owns(dropping->engine, cursor->record.key))
            rkv_cursor_remove(cache, cursor, false);
    }
}

void rkv_engine_drop_slots(struct rkv_engine *engine, const bool slots[RKV_SLOTS])
{
    for (unsigned i = 0; i < engine->cache.partition_count; i++) {
        struct rkv_partition *partition = rkv_partition_lock(&engine->cache, i);
        rkv_loads_outdate(engine->bins, i);
        rkv_partition_unlock(partition);
    }
    struct dropping dropping = {engine, slots};
    for (uint32_t position = 0; position < RKV_WALK_END;)
        position = rkv_cache_walk(&engine->cache, position, drop_from_chain, &dropping);
}

void rkv_engine_cool(struct rkv_engine *engine)
{
    rkv_warm_stop(engine->warmer, true);
    /* A flush's sweep would clear the flags. */
    while (rkv_flush_is_pending(engine->sweeper) || rkv_sweep_is_running(engine->sweeper))
        rkv_nap();
    rkv_engine_drop_slots(engine, NULL);
    /* Keys that come from another shard may be older than this one's last flush, of which nothing
     * is left by now. */
    for (unsigned i = 0; i < engine->cache.partition_count; i++) {
        struct rkv_partition *partition = rkv_partition_lock(&engine->cache, i);
        partition->flush_version = 0;
        rkv_partition_unlock(partition);
    }
}
