/* Compiled with -mavx2, which selects xxHash's AVX2 code. */
#include "common/format/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t rkv_checksum_avx2(const void *data, size_t bytes, uint64_t seed)
{
    return XXH3_64bits_withSeed(data, bytes, seed);
}
