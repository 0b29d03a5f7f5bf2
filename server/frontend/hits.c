#include "server/frontend/hits.h"

void rkv_local_hits_take(struct rkv_local_hits *hits, struct rkv_engine *engine, uint64_t count,
                         bool only_idle)
{
    bool idle = count == hits->count_seen;
    hits->count_seen = count;
    if (count == hits->count_taken || (only_idle && !idle))
        return;
    /* The client counts a hit before it stores the hash, so one more look follows a busy one's. */
    hits->count_taken = idle ? count : hits->count_taken;
    for (size_t i = 0; i < RKV_RECENT_HITS; i++) {
        _Atomic uint64_t *place = &hits->recent->hashes[i];
        uint64_t hash = atomic_load_explicit(place, memory_order_relaxed);
        if (!hash)
            continue;
        atomic_store_explicit(place, 0, memory_order_relaxed);
        rkv_engine_note_use(engine, hash);
    }
}
