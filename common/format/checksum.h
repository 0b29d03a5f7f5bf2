/* XXH3, compiled in, so that the client library needs no library for it. */
#ifndef RKV_COMMON_CHECKSUM_H
#define RKV_COMMON_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* XXH3_64bits_withSeed, with the widest vector instructions that this CPU has. */
uint64_t rkv_checksum(const void *data, size_t bytes, uint64_t seed);

/* The same function; call it only on a CPU that has AVX2. */
uint64_t rkv_checksum_avx2(const void *data, size_t bytes, uint64_t seed);

#endif
