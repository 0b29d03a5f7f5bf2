/* Seeded bytes, so that a reader can check a value that it did not write. */
#ifndef RKV_TESTS_PATTERN_H
#define RKV_TESTS_PATTERN_H

#include "common/base/util.h"

/* SplitMix64. */
static inline uint64_t pattern_next(uint64_t *state)
{
    uint64_t word = *state += 0x9e3779b97f4a7c15;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
}

/* Makes a value depend on its key, so that another key's value does not pass for it. */
static inline uint64_t pattern_seed(struct rkv_bytes key, uint64_t seed)
{
    for (size_t i = 0; i < key.size; i++) {
        seed ^= ((const uint8_t *)key.data)[i];
        seed = pattern_next(&seed);
    }
    return seed;
}

static inline void pattern_fill(uint8_t *bytes, size_t size, uint64_t seed)
{
    size_t at = 0;
    uint64_t word = pattern_next(&seed);
    for (; size - at >= sizeof word; at += sizeof word, word = pattern_next(&seed))
        memcpy(bytes + at, &word, sizeof word);
    rkv_copy(bytes + at, (struct rkv_bytes){&word, size - at});
}

static inline bool pattern_matches(const uint8_t *bytes, size_t size, uint64_t seed)
{
    size_t at = 0;
    uint64_t word = pattern_next(&seed);
    for (; size - at >= sizeof word; at += sizeof word, word = pattern_next(&seed))
        if (memcmp(bytes + at, &word, sizeof word) != 0)
            return false;
    return at == size || memcmp(bytes + at, &word, size - at) == 0;
}

#endif
