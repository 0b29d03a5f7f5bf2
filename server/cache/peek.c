/* Short values that are in memory, with no request and no copy but the caller's. */
#include "server/store/internal.h"

#define PREFETCH_KEYS_MAX 32
#define PREFETCH_RECORD_BYTES 256
#define LINE_BYTES 64

uint64_t rkv_engine_hash(const struct rkv_engine *engine, struct rkv_bytes key)
{
    return rkv_key_hash(&store->arena.geometry, key);
}

/* It reads buckets with no lock. What it finds is only prefetched, which is harmless anywhere. */
__attribute__((no_sanitize("thread"))) void rkv_engine_prefetch(const struct rkv_engine *engine,
                                                               const uint64_t *hashes, size_t count)
{
    const uint8_t *base = store->arena.base;
    const volatile struct rkv_bucket *buckets[PREFETCH_KEYS_MAX];
    count = rkv_min(count, PREFETCH_KEYS_MAX);
    for (size_t i = 0; i < count; i++) {
        const uint8_t *bucket = base + rkv_index_guess_bucket(store->index, hashes[i]);
        __builtin_prefetch(bucket);
        __builtin_prefetch(bucket + LINE_BYTES);
        buckets[i] = (const void *)bucket;
    }
    for (size_t i = 0; i < count; i++)
        for (unsigned entry = 0; entry < RKV_BUCKET_ENTRIES; entry++) {
            uint64_t place = buckets[i]->entries[entry].place, location = rkv_place_location(place);
            if (rkv_place_fingerprint(place) != rkv_hash_fingerprint(hashes[i]) ||
                location >= store->arena.geometry.arena_bytes - PREFETCH_RECORD_BYTES)
                continue;
            uint64_t end = location + rkv_min(rkv_place_bytes(place), PREFETCH_RECORD_BYTES);
            for (uint64_t at = location - location % LINE_BYTES; at < end; at += LINE_BYTES)
                __builtin_prefetch(base + at);
            rkv_heap_prefetch(store->heap, location);
            __builtin_prefetch((const void *)&store->marks[location / RKV_BYTES_PER_MARK_WORD]);
            break;
        }
}

enum rkv_status rkv_engine_peek(struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key,
                               bool after_writes, void (*visit)(void *, struct rkv_bytes),
                               void *context)
{
    struct rkv_partition *partition = rkv_partition_of(engine, hash);
    struct rkv_spot spot;
    enum rkv_status status = RKV_BUSY;
    rkv_lock(&partition->mutex);
    bool found = rkv_spot_find(engine, hash, key, &spot) && !rkv_spot_drop_if_dead(engine, &spot);
    /* A pending write may have extended the key's life. */
    bool waits = store->options.sync && rkv_pending_write(engine, hash, key) &&
                 (after_writes || (found && rkv_is_expired(spot.record.expiry_ms)));
    waits |= rkv_engine_answers_for(store, key, NULL) != RKV_OK; /* the request says why */
    if (!waits && found && !spot.record.chunked) {
        rkv_mark_change(store->marks, spot.location, RKV_USED);
        visit(context, spot.record.body);
        status = RKV_OK;
    } else if (!waits && !found && !(spot.chain.flags & RKV_BUCKET_ON_DISK)) {
        status = RKV_NOT_FOUND;
    }
    rkv_unlock(&partition->mutex);
    return status;
}
