#include "client/tools/kvbench/generator.h"

#include <math.h>

#include "client/tools/shared/words.h"
#include "common/base/util.h"

#define THETA 0.99
#define ZETA_TERMS 10000
#define SCATTER 2654435761U /* a prime above RKV_KEYS_MAX, so multiplying by it permutes */
#define STAMPED_BYTES_MIN 16
#define WORD_STEP 0x9e3779b97f4a7c15

/* The sum of 1 / i^THETA. Its long tail is as good as an integral. */
static double zeta(uint64_t terms)
{
    double sum = 0;
    for (uint64_t i = 1; i <= rkv_min(terms, ZETA_TERMS); i++)
        sum += pow((double)i, -THETA);
    if (terms > ZETA_TERMS)
        sum +=
            (pow((double)terms + 0.5, 1 - THETA) - pow(ZETA_TERMS + 0.5, 1 - THETA)) / (1 - THETA);
    return sum;
}

void rkv_popularity_init(struct rkv_popularity *popularity, uint64_t keys, bool zipf)
{
    *popularity = (struct rkv_popularity){keys, zipf, zeta(keys), zeta(2), 0};
    if (keys > 2)
        popularity->eta = (1 - pow(2 / (double)keys, 1 - THETA)) /
                          (1 - popularity->zeta_of_two / popularity->zeta);
}

uint64_t rkv_popularity_rank(const struct rkv_popularity *popularity, uint64_t *random)
{
    if (!popularity->zipf)
        return rkv_random_below(random, popularity->keys);
    double uniform = (double)(rkv_random_next(random) >> 11) * 0x1p-53;
    if (uniform * popularity->zeta < popularity->zeta_of_two)
        return uniform * popularity->zeta >= 1;
    /* To the power of 1 / (1 - THETA), which is 100 = 64 + 32 + 4. */
    double x = popularity->eta * (uniform - 1) + 1;
    double x4 = (x * x) * (x * x), x16 = (x4 * x4) * (x4 * x4), x32 = x16 * x16;
    return rkv_min((uint64_t)((double)popularity->keys * x32 * x32 * x32 * x4),
                   popularity->keys - 1);
}

uint64_t rkv_popularity_key(const struct rkv_popularity *popularity, uint64_t *random)
{
    uint64_t rank = rkv_popularity_rank(popularity, random);
    return popularity->zipf ? rank * SCATTER % popularity->keys : rank;
}

void rkv_key_name(char *out, const char *prefix, uint64_t number)
{
    memcpy(out, prefix, RKV_KEY_PREFIX_BYTES);
    for (size_t at = RKV_KEY_NAME_BYTES; at-- > RKV_KEY_PREFIX_BYTES; number >>= 4)
        out[at] = "0123456789abcdef"[number & 15];
}

bool rkv_key_number(struct rkv_bytes name, uint64_t *number)
{
    *number = 0;
    for (size_t at = RKV_KEY_PREFIX_BYTES; at < RKV_KEY_NAME_BYTES; at++) {
        int digit = at < name.size ? rkv_hex_digit(((const char *)name.data)[at]) : -1;
        if (digit < 0)
            return false;
        *number = *number << 4 | (uint64_t)digit;
    }
    return true;
}

static uint64_t first_word(size_t size, uint64_t key, uint64_t stamp)
{
    return rkv_scramble(key * WORD_STEP + size + stamp);
}

void rkv_value_fill(void *out, size_t size, uint64_t key, uint64_t stamp)
{
    uint8_t *bytes = out;
    size_t at = size >= STAMPED_BYTES_MIN ? sizeof stamp : 0;
    memcpy(bytes, &stamp, at);
    uint64_t word = first_word(size, key, at ? stamp : 0);
    for (; at + sizeof word <= size; at += sizeof word, word += WORD_STEP)
        memcpy(bytes + at, &word, sizeof word);
    for (; at < size; at++, word >>= 8)
        bytes[at] = (uint8_t)word;
}

bool rkv_value_is_whole(struct rkv_bytes value, uint64_t key)
{
    const uint8_t *bytes = value.data;
    uint64_t stamp = 0, difference = 0;
    size_t at = 0;
    if (value.size >= STAMPED_BYTES_MIN) {
        memcpy(&stamp, bytes, sizeof stamp);
        at = sizeof stamp;
    }
    uint64_t word = first_word(value.size, key, stamp);
    for (; at + sizeof word <= value.size; at += sizeof word, word += WORD_STEP) {
        uint64_t found;
        memcpy(&found, bytes + at, sizeof found);
        difference |= found ^ word;
    }
    for (; at < value.size; at++, word >>= 8)
        difference |= bytes[at] ^ (word & 0xff);
    return !difference;
}
