/* XXH3, compiled in, so that the client library needs no library for it. */
#ifndef RKV_COMMON_CHECKSUM_H
#define RKV_COMMON_CHECKSUM_H

#include "rdmakv.h"

/* XXH3_64bits_withSeed, with the widest vector instructions that this CPU has. */
uint64_t rkv_checksum(const void *data, size_t bytes, uint64_t seed);

/* Of these bytes joined. */
uint64_t rkv_checksum_pieces(const struct rkv_buffer *pieces, size_t count, uint64_t seed);

/* Copies, and returns the checksum of the copy, so the source may change meanwhile. On long runs it
 * is faster than one after the other, since the summing hides the waits for memory. */
uint64_t rkv_checksum_copy(void *to, const void *from, size_t bytes, uint64_t seed);

/* Takes one more checksum into a digest of several, which begins as 0. */
static inline uint64_t rkv_digest_add(uint64_t digest, uint64_t checksum)
{
    return rkv_checksum(&checksum, sizeof checksum, digest);
}

/* The same functions; call them only on a CPU that has AVX2. */
uint64_t rkv_checksum_avx2(const void *data, size_t bytes, uint64_t seed);
uint64_t rkv_checksum_pieces_avx2(const struct rkv_buffer *pieces, size_t count, uint64_t seed);
uint64_t rkv_checksum_copy_avx2(void *to, const void *from, size_t bytes, uint64_t seed);

#endif
