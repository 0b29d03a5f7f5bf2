/* Freeing expired records that nobody touches. Each page knows when its first record is due, and
 * the store when its first page is, so nothing is searched in vain. */
#include "server/store/internal.h"

#define REVISIT_AFTER_MS 100

static void lower(_Atomic uint64_t *due_ms, uint64_t expiry_ms)
{
    uint64_t seen = *due_ms;
    while ((!seen || expiry_ms < seen) && !atomic_compare_exchange_weak(due_ms, &seen, expiry_ms))
        continue;
}

void rkv_note_expiry(struct rkv_engine *engine, uint64_t location, uint64_t expiry_ms)
{
    lower(&store->page_expiry_ms[location / RKV_PAGE_BYTES], expiry_ms);
    lower(&store->expiry_ms, expiry_ms);
}

static bool drop(struct rkv_engine *engine, uint64_t hash, uint64_t location)
{
    struct rkv_partition *partition = rkv_partition_of(engine, hash);
    struct rkv_spot spot;
    rkv_lock(&partition->mutex);
    bool gone =
        !rkv_spot_find_block(engine, hash, location, &spot) || rkv_spot_drop_if_dead(engine, &spot);
    rkv_unlock(&partition->mutex);
    return gone;
}

static void sweep(struct rkv_engine *engine, uint32_t page, uint64_t now_ms)
{
    uint64_t start = (uint64_t)page * RKV_PAGE_BYTES, end = start + RKV_PAGE_BYTES;
    store->page_expiry_ms[page] = 0;
    for (uint64_t at = start; (at = rkv_mark_next(store->marks, at, end)); at++) {
        struct rkv_block block;
        if (rkv_block_identify(engine, at, &block) && block.expiry_ms &&
            (block.expiry_ms > now_ms || !drop(engine, block.hash, at)))
            rkv_note_expiry(engine, at, rkv_max(block.expiry_ms, now_ms + REVISIT_AFTER_MS));
    }
}

bool rkv_expiry_is_due(const struct rkv_engine *engine)
{
    return store->expiry_page || rkv_is_expired(store->expiry_ms);
}

bool rkv_expire_page(struct rkv_engine *engine)
{
    if (!rkv_expiry_is_due(engine))
        return false;
    /* A lap works the store's due time out afresh. */
    if (!store->expiry_page)
        store->expiry_ms = 0;
    uint32_t pages = (uint32_t)(store->arena.geometry.arena_bytes / RKV_PAGE_BYTES);
    uint64_t now_ms = rkv_server_ms();
    for (uint32_t page = store->expiry_page; page < pages; page++) {
        uint64_t due_ms = store->page_expiry_ms[page];
        if (due_ms > now_ms) {
            lower(&store->expiry_ms, due_ms);
        } else if (due_ms) {
            store->expiry_page = page + 1;
            sweep(engine, page, now_ms);
            return true;
        }
    }
    store->expiry_page = 0;
    return false;
}
