/* What the arena does when slots change hands. */
#include "common/base/clock.h"
#include "server/store/internal.h"

void rkv_engine_stop_warming(struct rkv_engine *engine)
{
    enum rkv_warm_state running = RKV_WARM_RUNNING;
    atomic_compare_exchange_strong(&store->warm_state, &running, RKV_WARM_NONE);
    rkv_lock(&store->warm_mutex);
    store->warming = (struct rkv_warming){0};
    rkv_unlock(&store->warm_mutex);
}

void rkv_engine_warm(struct rkv_engine *engine)
{
    if (store->warm_state != RKV_WARM_NONE)
        return;
    store->warm_keys = 0;
    store->warm_state = RKV_WARM_RUNNING;
    rkv_janitor_wake(engine);
}

static void outdate_loads(struct rkv_engine *engine)
{
    for (unsigned i = 0; i < store->partition_count; i++) {
        struct rkv_partition *partition = &store->partitions[i];
        rkv_lock(&partition->mutex);
        for (unsigned bin = 0; bin < RKV_BINS; bin++)
            RKV_LIST_EACH (node, &partition->bins[bin].loads)
                RKV_CONTAINER(node, struct rkv_request, node)->outdated = true;
        rkv_unlock(&partition->mutex);
    }
}

static void sweep_chain(struct rkv_engine *engine, struct rkv_spot *spot, void *context)
{
    /* First, so that a reader whose lease still runs never takes a dropped key for a miss. */
    unsigned flags = *(const unsigned *)context;
    if (flags & ~spot->chain.flags) {
        spot->chain.flags |= flags;
        rkv_index_write(store->index, &spot->chain);
    }
    for (int i = (int)spot->chain.count; i-- > 0;) {
        rkv_spot_select(engine, spot, i);
        if (!rkv_engine_owns(engine, spot->record.key))
            rkv_spot_remove(engine, spot, false);
    }
}

static void sweep(struct rkv_engine *engine, unsigned flags)
{
    outdate_loads(engine);
    for (uint32_t position = 0; position < RKV_WALK_END;)
        position = rkv_walk_segment(engine, position, sweep_chain, &flags);
}

void rkv_engine_drop_foreign(struct rkv_engine *engine)
{
    sweep(engine, 0);
}

void rkv_engine_cool(struct rkv_engine *engine)
{
    rkv_engine_stop_warming(engine);
    store->warm_state = RKV_WARM_NONE;
    /* A flush's sweep would clear the flags. */
    while (store->flush_state != RKV_FLUSH_NONE)
        rkv_nap();
    store->unwarmed = true;
    sweep(engine, RKV_BUCKET_UNWARMED);
    /* Keys that come from another shard may be older than this one's last flush, of which nothing
     * is left by now. A count is below every version, and transactions still see a change. */
    store->flush_version = ++store->coolings;
}
