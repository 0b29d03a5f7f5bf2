#include "common/format/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t rkv_checksum(const void *data, size_t bytes, uint64_t seed)
{
#ifdef __x86_64__
    if (bytes > XXH3_MIDSIZE_MAX && __builtin_cpu_supports("avx2"))
        return rkv_checksum_avx2(data, bytes, seed);
#endif
    return XXH3_64bits_withSeed(data, bytes, seed);
}
