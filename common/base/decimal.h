/* 64-bit integers in decimal, as counters are stored and as RESP sends them. These are on the path
 * of every Redis reply, where printf would cost more than the command. */
#ifndef RKV_COMMON_DECIMAL_H
#define RKV_COMMON_DECIMAL_H

#include <stdbool.h>

#include "rdmakv.h"

#define RKV_INTEGER_BYTES 20 /* "-9223372036854775808" */

/* Only the shortest spelling counts, as in Redis: no "+1", "01" or "-0". */
static inline bool rkv_parse_integer(struct rkv_bytes word, int64_t *number)
{
    const char *text = word.data;
    bool negative = word.size && text[0] == '-';
    if (word.size == negative || (text[negative] == '0' && word.size > 1))
        return false;
    int64_t sum = 0;
    for (size_t i = negative; i < word.size; i++)
        if (text[i] < '0' || text[i] > '9' || __builtin_mul_overflow(sum, 10, &sum) ||
            __builtin_add_overflow(sum, negative ? '0' - text[i] : text[i] - '0', &sum))
            return false;
    *number = sum;
    return true;
}

/* Returns the length, and adds no NUL. */
static inline size_t rkv_format_integer(int64_t number, char *out)
{
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    size_t length = 1 + (number < 0);
    for (uint64_t high = rest; high >= 10; high /= 10)
        length++;
    out[0] = '-';
    char *digit = out + length;
    do
        *--digit = (char)('0' + rest % 10);
    while (rest /= 10);
    return length;
}

#endif
