/* Prefetching for mapped reads. A processor has room for only a few misses at once, and a prefetch
 * beyond those waits. So in a batch, a long record is asked for in shares, between the stages of
 * the work on the record before it. */
#ifndef RKV_CLIENT_PREFETCH_H
#define RKV_CLIENT_PREFETCH_H

#include "client/node/copy.h"
#include "client/reader/lookup.h"

#define RKV_LINE_BYTES 64
#define RKV_PREFETCH_SHORT_BYTES 512 /* asked for at once; of a longer one, only its start */
#define RKV_PREFETCH_START_BYTES 128
#define RKV_PREFETCH_SHARE_BYTES 1024
#define RKV_PREFETCH_TARGET_BYTES 4096

/* What is left to ask for. All zeros is nothing. */
struct rkv_prefetch_range {
    const uint8_t *at;
    size_t bytes;
};

static inline void rkv_prefetch(const uint8_t *at, size_t bytes)
{
    for (size_t i = 0; i < bytes; i += RKV_LINE_BYTES)
        __builtin_prefetch(at + i);
    /* Without a side effect, GCC drops every call of this function. */
    __asm__ volatile("");
}

/* Asks for the record that the home bucket seems to name, so that it is on its way while the bucket
 * is copied and checked. The guess is used for nothing else, and a prefetch cannot fault. */
RKV_RACY static inline void rkv_prefetch_guess(const uint8_t *arena,
                                               const struct rkv_lookup *lookup)
{
    const volatile struct rkv_bucket *bucket = (const void *)(arena + lookup->location);
    uint64_t guess = 0;
#pragma GCC unroll 7
    for (unsigned i = 0; i < RKV_BUCKET_ENTRIES; i++) {
        uint64_t place = bucket->entries[i].place;
        guess = rkv_place_fingerprint(place ^ lookup->hash) == 0 ? place : guess;
    }
    uintptr_t record = (uintptr_t)arena + rkv_place_location(guess);
    __builtin_prefetch((const void *)record);
    __builtin_prefetch((const void *)(record + RKV_LINE_BYTES));
    __builtin_prefetch((const void *)(record + rkv_place_bytes(guess) - 1));
}

/* Asks for the start of what the lookup wants, and returns the rest. */
static inline struct rkv_prefetch_range rkv_prefetch_begin(const uint8_t *arena,
                                                           const struct rkv_lookup *lookup)
{
    size_t skew = lookup->location % RKV_LINE_BYTES, bytes = skew + lookup->bytes;
    size_t now = lookup->bytes > RKV_PREFETCH_SHORT_BYTES ? RKV_PREFETCH_START_BYTES : bytes;
    const uint8_t *first = arena + lookup->location - skew;
    rkv_prefetch(first, now);
    return (struct rkv_prefetch_range){first + now, bytes - now};
}

static inline void rkv_prefetch_step(struct rkv_prefetch_range *rest)
{
    if (!rest->bytes)
        return;
    size_t share = rkv_min(rest->bytes, RKV_PREFETCH_SHARE_BYTES);
    rkv_prefetch(rest->at, share);
    *rest = (struct rkv_prefetch_range){rest->at + share, rest->bytes - share};
}

/* Asks for the caller's buffer, in which a long record's value is about to land. */
static inline void rkv_prefetch_target(const struct rkv_op *op, const struct rkv_lookup *lookup)
{
    if (op->kind == RKV_OP_GET && op->buffers && op->buffer_count &&
        lookup->bytes > RKV_PREFETCH_SHORT_BYTES)
        rkv_prefetch(op->buffers->data,
                     rkv_min(rkv_min(op->buffers->size, lookup->bytes), RKV_PREFETCH_TARGET_BYTES));
}

#endif
