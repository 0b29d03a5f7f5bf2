/* Every read of a cluster begins here, so the CRC takes a word at a time. */
#include "common/cluster/slot.h"

#include <stdbool.h>
#include <string.h>

#include "common/format/namespace.h"

#define EACH_BYTE 0x0101010101010101ULL

/* The sums of `base` with each subset of the terms, in the order of binary counting. */
#define SUMS1(base, a) (base), (base) ^ (a)
#define SUMS2(base, a, b) SUMS1(base, a), SUMS1((base) ^ (b), a)
#define SUMS3(base, a, b, c) SUMS2(base, a, b), SUMS2((base) ^ (c), a, b)
#define SUMS4(base, a, b, c, d) SUMS3(base, a, b, c), SUMS3((base) ^ (d), a, b, c)
#define SUMS5(base, a, b, c, d, e) SUMS4(base, a, b, c, d), SUMS4((base) ^ (e), a, b, c, d)
#define SUMS6(base, a, b, c, d, e, f) SUMS5(base, a, b, c, d, e), SUMS5((base) ^ (f), a, b, c, d, e)
#define SUMS7(base, a, b, c, d, e, f, g)                                                           \
    SUMS6(base, a, b, c, d, e, f), SUMS6((base) ^ (g), a, b, c, d, e, f)
#define BYTES(a, b, c, d, e, f, g, h) SUMS7(0, a, b, c, d, e, f, g), SUMS7(h, a, b, c, d, e, f, g)

/* Row n has the CRC of each byte followed by n zeros. The terms are x^16 to x^79, modulo
 * x^16 + x^12 + x^5 + 1, as in XMODEM. */
static const uint16_t remainders[8][256] = {
    {BYTES(0x1021, 0x2042, 0x4084, 0x8108, 0x1231, 0x2462, 0x48c4, 0x9188)},
    {BYTES(0x3331, 0x6662, 0xccc4, 0x89a9, 0x0373, 0x06e6, 0x0dcc, 0x1b98)},
    {BYTES(0x3730, 0x6e60, 0xdcc0, 0xa9a1, 0x4363, 0x86c6, 0x1dad, 0x3b5a)},
    {BYTES(0x76b4, 0xed68, 0xcaf1, 0x85c3, 0x1ba7, 0x374e, 0x6e9c, 0xdd38)},
    {BYTES(0xaa51, 0x4483, 0x8906, 0x022d, 0x045a, 0x08b4, 0x1168, 0x22d0)},
    {BYTES(0x45a0, 0x8b40, 0x06a1, 0x0d42, 0x1a84, 0x3508, 0x6a10, 0xd420)},
    {BYTES(0xb861, 0x60e3, 0xc1c6, 0x93ad, 0x377b, 0x6ef6, 0xddec, 0xabf9)},
    {BYTES(0x47d3, 0x8fa6, 0x0f6d, 0x1eda, 0x3db4, 0x7b68, 0xf6d0, 0xfd81)},
};

static inline unsigned crc_of_word(uint64_t word)
{
    return remainders[7][(uint8_t)word] ^ remainders[6][(uint8_t)(word >> 8)] ^
           remainders[5][(uint8_t)(word >> 16)] ^ remainders[4][(uint8_t)(word >> 24)] ^
           remainders[3][(uint8_t)(word >> 32)] ^ remainders[2][(uint8_t)(word >> 40)] ^
           remainders[1][(uint8_t)(word >> 48)] ^ remainders[0][word >> 56];
}

static inline bool has_brace(uint64_t word)
{
    word ^= '{' * EACH_BYTE;
    return ((word - EACH_BYTE) & ~word & 0x80 * EACH_BYTE) != 0;
}

/* Sets *braced if there is a '{'. */
static inline unsigned crc_of(const uint8_t *bytes, size_t size, bool *braced)
{
    unsigned crc = 0;
    size_t odd = size % sizeof(uint64_t);
    for (size_t i = 0; i < odd; i++) {
        *braced |= bytes[i] == '{';
        crc ^= remainders[odd - 1 - i][bytes[i]];
    }
    for (size_t at = odd; at < size; at += sizeof(uint64_t)) {
        uint64_t word;
        memcpy(&word, bytes + at, sizeof word);
        *braced |= has_brace(word);
        crc = crc_of_word(word ^ __builtin_bswap16((uint16_t)crc));
    }
    return crc;
}

__attribute__((noinline)) static unsigned crc_of_tag(struct rkv_bytes key, unsigned crc_of_key)
{
    const uint8_t *bytes = key.data;
    const uint8_t *open = memchr(bytes, '{', key.size);
    const uint8_t *close = open ? memchr(open, '}', key.size - (size_t)(open - bytes)) : NULL;
    bool braced = false;
    return close && close > open + 1 ? crc_of(open + 1, (size_t)(close - open - 1), &braced)
                                     : crc_of_key;
}

unsigned rkv_slot_of(struct rkv_bytes key)
{
    /* So a key has the same slot in every namespace. */
    key = rkv_key_shown(key);
    bool braced = false;
    unsigned crc = crc_of(key.data, key.size, &braced);
    return (braced ? crc_of_tag(key, crc) : crc) % RKV_SLOTS;
}
