/* What the arena does when slots change hands. */
#include "common/base/clock.h"
#include "server/store/internal.h"

void rkv_store_stop_warming(struct rkv_store *store)
{
    enum rkv_warm_state running = RKV_WARM_RUNNING;
    atomic_compare_exchange_strong(&store->warm_state, &running, RKV_WARM_NONE);
    rkv_lock(&store->warm_mutex);
    store->warming = (struct rkv_warming){0};
    rkv_unlock(&store->warm_mutex);
}

void rkv_store_warm(struct rkv_store *store)
{
    if (store->warm_state != RKV_WARM_NONE)
        return;
    store->warm_keys = 0;
    store->warm_state = RKV_WARM_RUNNING;
    rkv_janitor_wake(store);
}

static void outdate_loads(struct rkv_store *store)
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

static void sweep_chain(struct rkv_store *store, struct rkv_spot *spot, void *context)
{
    /* First, so that a reader whose lease still runs never takes a dropped key for a miss. */
    unsigned flags = *(const unsigned *)context;
    if (flags & ~spot->chain.flags) {
        spot->chain.flags |= flags;
        rkv_index_write(store->index, &spot->chain);
    }
    for (int i = (int)spot->chain.count; i-- > 0;) {
        rkv_spot_select(store, spot, i);
        if (!rkv_store_owns(store, spot->record.key))
            rkv_spot_remove(store, spot, false);
    }
}

static void sweep(struct rkv_store *store, unsigned flags)
{
    outdate_loads(store);
    for (uint32_t position = 0; position < RKV_WALK_END;)
        position = rkv_walk_segment(store, position, sweep_chain, &flags);
}

void rkv_store_drop_foreign(struct rkv_store *store)
{
    sweep(store, 0);
}

void rkv_store_cool(struct rkv_store *store)
{
    rkv_store_stop_warming(store);
    store->warm_state = RKV_WARM_NONE;
    /* A flush's sweep would clear the flags. */
    while (store->flush_state != RKV_FLUSH_NONE)
        rkv_nap();
    store->unwarmed = true;
    sweep(store, RKV_BUCKET_UNWARMED);
    /* Keys that come from another shard may be older than this one's last flush, of which nothing
     * is left by now. A count is below every version, and transactions still see a change. */
    store->flush_version = ++store->coolings;
}
