/* The bodies of the checksums that go piece by piece, compiled once for each set of instructions.
 */
#ifndef RKV_COMMON_CHECKSUM_COPY_H
#define RKV_COMMON_CHECKSUM_COPY_H

#include <stdatomic.h>

#include "common/base/util.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

/* A piece is summed while it is in the nearest cache, and the next two are on their way. */
#define RKV_COPY_PIECE_BYTES 1024
#define RKV_COPY_AHEAD_BYTES 2048
#define RKV_COPY_LINE_BYTES 64

#ifdef __AVX2__
typedef uint8_t rkv_vector __attribute__((vector_size(32), aligned(1), may_alias));
#else
typedef uint8_t rkv_vector __attribute__((vector_size(16), aligned(1), may_alias));
#endif

/* The source is volatile, or the compiler could sum it in place of the copy. */
__attribute__((no_sanitize("thread"))) static inline void
rkv_copy_piece(uint8_t *to, const uint8_t *from, size_t bytes, size_t ahead)
{
    size_t at = 0;
    for (; at + RKV_COPY_LINE_BYTES <= bytes; at += RKV_COPY_LINE_BYTES) {
        __builtin_prefetch(from + at + ahead);
        __builtin_prefetch(to + at + ahead, 1);
#pragma GCC unroll 4
        for (size_t i = 0; i < RKV_COPY_LINE_BYTES; i += sizeof(rkv_vector))
            *(rkv_vector *)(to + at + i) = *(const volatile rkv_vector *)(from + at + i);
    }
    for (; at < bytes; at++)
        to[at] = ((const volatile uint8_t *)from)[at];
}

static inline uint64_t rkv_copy_and_sum(uint8_t *to, const uint8_t *from, size_t bytes,
                                        uint64_t seed)
{
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    /* These fail only on a NULL pointer. */
    (void)XXH3_64bits_reset_withSeed(&state, seed);
    for (size_t at = 0; at < bytes; at += RKV_COPY_PIECE_BYTES) {
        size_t piece = rkv_min(bytes - at, RKV_COPY_PIECE_BYTES);
        rkv_copy_piece(to + at, from + at, piece,
                       rkv_min(bytes - at - piece, RKV_COPY_AHEAD_BYTES));
        (void)XXH3_64bits_update(&state, to + at, piece);
    }
    atomic_thread_fence(memory_order_acquire);
    return XXH3_64bits_digest(&state);
}

static inline uint64_t rkv_sum_pieces(const struct rkv_buffer *pieces, size_t count, uint64_t seed)
{
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    (void)XXH3_64bits_reset_withSeed(&state, seed);
    for (size_t i = 0; i < count; i++)
        (void)XXH3_64bits_update(&state, pieces[i].data, pieces[i].size);
    return XXH3_64bits_digest(&state);
}

#endif
