/* Reading the cache with no lock, so that readers of a hot key never write to a shared line. As a
 * one-sided reader does, it copies first and judges afterwards; but where that one has checksums,
 * this has the partition's sequence number. */
#ifndef RKV_SERVER_PEEK_H
#define RKV_SERVER_PEEK_H

#include "server/cache/cache.h"

struct rkv_peek {
    const struct rkv_partition *partition;
    uint64_t sequence;
    struct rkv_key_state state; /* it may have expired; its body lies in `copy` */
    _Alignas(8) uint8_t copy[RKV_RECORD_BYTES_MAX];
};

/* Returns whether memory had the key, or shows that it does not exist. A key that is found counts
 * as used. */
bool rkv_cache_peek(struct rkv_cache *cache, uint64_t hash, struct rkv_bytes key,
                    struct rkv_peek *peek);

/* Whether no one has held the partition since the peek began. */
static inline bool rkv_peek_is_current(const struct rkv_peek *peek)
{
    rkv_fence(memory_order_acquire);
    return atomic_load_explicit(&peek->partition->sequence, memory_order_relaxed) ==
               peek->sequence &&
           peek->sequence % 2 == 0;
}

/* A client has read the key with this hash. */
void rkv_cache_note_use(struct rkv_cache *cache, uint64_t hash);

/* Asks the processor for the memory that requests for these keys are about to need. */
void rkv_cache_prefetch(const struct rkv_cache *cache, const uint64_t *hashes, size_t count);

#endif
