/* Compiled with -mavx2, which selects xxHash's AVX2 code. */
#include "common/format/checksum.h"

#include "common/format/checksum_copy.h"

uint64_t rkv_checksum_avx2(const void *data, size_t bytes, uint64_t seed)
{
    return XXH3_64bits_withSeed(data, bytes, seed);
}

uint64_t rkv_checksum_pieces_avx2(const struct rkv_buffer *pieces, size_t count, uint64_t seed)
{
    return rkv_sum_pieces(pieces, count, seed);
}

uint64_t rkv_checksum_copy_avx2(void *to, const void *from, size_t bytes, uint64_t seed)
{
    return rkv_copy_and_sum(to, from, bytes, seed);
}
