#include "common/format/checksum.h"

#include "common/format/checksum_copy.h"

uint64_t rkv_checksum(const void *data, size_t bytes, uint64_t seed)
{
#ifdef __x86_64__
    if (bytes > XXH3_MIDSIZE_MAX && __builtin_cpu_supports("avx2"))
        return rkv_checksum_avx2(data, bytes, seed);
#endif
    return XXH3_64bits_withSeed(data, bytes, seed);
}

uint64_t rkv_checksum_pieces(const struct rkv_buffer *pieces, size_t count, uint64_t seed)
{
    if (count == 1)
        return rkv_checksum(pieces->data, pieces->size, seed);
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return rkv_checksum_pieces_avx2(pieces, count, seed);
#endif
    return rkv_sum_pieces(pieces, count, seed);
}

uint64_t rkv_checksum_copy(void *to, const void *from, size_t bytes, uint64_t seed)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return rkv_checksum_copy_avx2(to, from, bytes, seed);
#endif
    return rkv_copy_and_sum(to, from, bytes, seed);
}
