#include "server/cache/peek.h"

#define PREFETCH_KEYS_MAX 32
#define PREFETCH_RECORD_BYTES 256
#define LINE_BYTES 64

RKV_READS_UNLOCKED static void copy_racily(uint8_t *to, const uint8_t *from, size_t bytes)
{
#ifdef __SANITIZE_THREAD__
    /* ThreadSanitizer watches memcpy, whoever calls it. */
    for (size_t i = 0; i < bytes; i++)
        to[i] = ((const volatile uint8_t *)from)[i];
#else
    memcpy(to, from, bytes);
#endif
}

bool rkv_cache_peek(struct rkv_cache *cache, uint64_t hash, struct rkv_bytes key,
                    struct rkv_peek *peek)
{
    peek->partition = rkv_partition_of(cache, hash);
    peek->sequence = atomic_load_explicit(&peek->partition->sequence, memory_order_acquire);
    uint64_t places[RKV_CHAIN_ENTRIES_MAX], flush_version = peek->partition->flush_version;
    unsigned flags, count = rkv_index_peek(cache->index, hash, places, &flags);
    if (!rkv_peek_is_current(peek))
        return false;
    for (unsigned i = 0; i < count; i++) {
        uint64_t location = rkv_place_location(places[i]);
        copy_racily(peek->copy, cache->arena.base + location, rkv_place_bytes(places[i]));
        if (!rkv_peek_is_current(peek))
            return false;
        struct rkv_record_view record = rkv_record_view(peek->copy);
        if (rkv_bytes_equal(record.key, key)) {
            rkv_mark_change(cache->marks, location, RKV_USED);
            peek->state = rkv_record_state(&record);
            return record.version > flush_version;
        }
    }
    peek->state = (struct rkv_key_state){0};
    return !flags;
}

void rkv_cache_note_use(struct rkv_cache *cache, uint64_t hash)
{
    uint64_t places[RKV_CHAIN_ENTRIES_MAX];
    unsigned flags, count = rkv_index_peek(cache->index, hash, places, &flags);
    /* A place that is out of date warms another record, or none. */
    for (unsigned i = 0; i < count; i++) {
        uint64_t location = rkv_place_location(places[i]), whole_hash;
        struct rkv_block block;
        if (location >= cache->arena.geometry.arena_bytes)
            continue;
        /* Now and then two keys of a chain share a fingerprint. */
        if (count == 1 ||
            (rkv_cache_identify(cache, location, &block, &whole_hash) && whole_hash == hash))
            rkv_mark_change(cache->marks, location, RKV_USED);
    }
}

RKV_READS_UNLOCKED void rkv_cache_prefetch(const struct rkv_cache *cache, const uint64_t *hashes,
                                           size_t count)
{
    const uint8_t *base = cache->arena.base;
    const volatile struct rkv_bucket *buckets[PREFETCH_KEYS_MAX];
    count = rkv_min(count, PREFETCH_KEYS_MAX);
    for (size_t i = 0; i < count; i++) {
        const uint8_t *bucket = base + rkv_index_guess_bucket(cache->index, hashes[i]);
        __builtin_prefetch(bucket);
        __builtin_prefetch(bucket + LINE_BYTES);
        buckets[i] = (const void *)bucket;
    }
    for (size_t i = 0; i < count; i++)
        for (unsigned entry = 0; entry < RKV_BUCKET_ENTRIES; entry++) {
            uint64_t place = buckets[i]->entries[entry].place, location = rkv_place_location(place);
            if (rkv_place_fingerprint(place) != rkv_hash_fingerprint(hashes[i]) ||
                location >= cache->arena.geometry.arena_bytes - PREFETCH_RECORD_BYTES)
                continue;
            uint64_t end = location + rkv_min(rkv_place_bytes(place), PREFETCH_RECORD_BYTES);
            for (uint64_t at = location - location % LINE_BYTES; at < end; at += LINE_BYTES)
                __builtin_prefetch(base + at);
            rkv_heap_prefetch(cache->heap, location);
            __builtin_prefetch((const void *)&cache->marks[location / RKV_BYTES_PER_MARK_WORD]);
            break;
        }
}
