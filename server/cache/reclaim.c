/* Making room: by expiry, by eviction where that is allowed, and by emptying sparse pages. */
#include "common/base/text.h"
#include "server/store/internal.h"

#define COMPACTIONS_PER_CALL_MAX 24

enum rkv_status rkv_fail_full(const struct rkv_engine *engine, struct rkv_error *error)
{
    return rkv_fail(
        error, RKV_FULL, "the arena of %s is full; delete keys, or start kvserver with %s",
        rkv_size_text(store->arena.geometry.arena_bytes).text,
        rkv_engine_evicts(engine) ? "more --memory" : "more --memory or with --when-full evict");
}

static enum rkv_status make_room(struct rkv_engine *engine, uint32_t bytes, struct rkv_error *error)
{
    bool evicts = rkv_engine_evicts(engine);
    /* A cache evicts first, until it has so much free memory that the trouble must be its shape.
     * And it moves only pages that repay the copying; refusing a write is worth more effort. */
    uint64_t slack = evicts ? rkv_max(bytes, store->arena.geometry.arena_bytes / 64) : bytes;
    uint32_t gain =
        (uint32_t)rkv_max(bytes < RKV_PAGE_BYTES ? bytes : 0, RKV_PAGE_BYTES / (evicts ? 8 : 32));
    int compactions = 0;
    rkv_heap_begin_round(store->heap);
    while (!rkv_heap_has_room(store->heap, bytes)) {
        if (!evicts && rkv_expire_page(engine))
            continue;
        if (compactions < COMPACTIONS_PER_CALL_MAX && rkv_heap_free_bytes(store->heap) >= slack &&
            rkv_compact_page(engine, gain)) {
            compactions++;
            continue;
        }
        if (!evicts)
            return rkv_fail_full(engine, error);
        if (!rkv_evict_some(engine, bytes)) {
            store->contended_ms = rkv_server_ms();
            return rkv_fail(error, RKV_BUSY,
                            "the arena is taken up by values that are being written or sent");
        }
    }
    return RKV_OK;
}

enum rkv_status rkv_reclaim(struct rkv_engine *engine, uint32_t bytes, struct rkv_error *error)
{
    rkv_lock(&store->reclaim_mutex);
    enum rkv_status status = make_room(engine, bytes, error);
    if (status == RKV_OK && bytes == RKV_PAGE_BYTES)
        rkv_index_feed(store->index);
    rkv_unlock(&store->reclaim_mutex);
    return status;
}

void rkv_feed_index(struct rkv_engine *engine)
{
    /* If that fails, feeding it nothing keeps every write from trying again. */
    if (rkv_index_hungry(store->index) && rkv_reclaim(engine, RKV_PAGE_BYTES, NULL) != RKV_OK)
        rkv_index_feed(store->index);
}
