/* Keys, their popularity, and values that can be checked. All of it takes a few nanoseconds and
 * touches no table, so that it neither hides a fast GET nor competes for the cache. */
#ifndef RKV_KVBENCH_GENERATOR_H
#define RKV_KVBENCH_GENERATOR_H

#include <stdbool.h>
#include <stdint.h>

#include "rdmakv.h"

#define RKV_KEY_PREFIX_BYTES 6
#define RKV_KEY_NAME_BYTES 16 /* the prefix and ten hexadecimal digits */
#define RKV_KEYS_MAX ((uint64_t)1 << 31)

/* SplitMix64's finaliser. */
static inline uint64_t rkv_scramble(uint64_t bits)
{
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static inline uint64_t rkv_random_next(uint64_t *state)
{
    return rkv_scramble(*state += 0x9e3779b97f4a7c15);
}

static inline uint64_t rkv_random_below(uint64_t *state, uint64_t limit)
{
    return (uint64_t)((unsigned __int128)rkv_random_next(state) * limit >> 64);
}

/* Uniform, or Zipf with exponent 0.99 by the approximation of Gray et al. that YCSB uses. */
struct rkv_popularity {
    uint64_t keys;
    bool zipf;
    double zeta, zeta_of_two, eta;
};

void rkv_popularity_init(struct rkv_popularity *popularity, uint64_t keys, bool zipf);

/* 0 is the most popular. */
uint64_t rkv_popularity_rank(const struct rkv_popularity *popularity, uint64_t *random);

/* A key's number. The popular ones are scattered, so that they share no pages. */
uint64_t rkv_popularity_key(const struct rkv_popularity *popularity, uint64_t *random);

/* Writes RKV_KEY_NAME_BYTES. Names sort as their numbers do. */
void rkv_key_name(char *out, const char *prefix, uint64_t number);

bool rkv_key_number(struct rkv_bytes name, uint64_t *number);

/* Every byte depends on its place, the key and the size; from 16 bytes on, on `stamp` too, which
 * tells a mixture of two writes from either. */
void rkv_value_fill(void *out, size_t size, uint64_t key, uint64_t stamp);

bool rkv_value_is_whole(struct rkv_bytes value, uint64_t key);

#endif
