#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/frontend/redis/protocol/words.h"

bool rkv_word_to_integer(struct rkv_bytes word, int64_t *number)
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

size_t rkv_integer_to_word(int64_t number, char *out)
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

bool rkv_word_to_float(struct rkv_bytes word, long double *number)
{
    char text[RKV_FLOAT_BYTES], *end;
    if (!word.size || word.size >= sizeof text)
        return false;
    memcpy(text, word.data, word.size);
    text[word.size] = '\0';
    errno = 0;
    *number = strtold(text, &end);
    return !isspace((unsigned char)text[0]) && end == text + word.size && !isnan(*number) &&
           !(errno == ERANGE && (isinf(*number) || *number == 0));
}

size_t rkv_float_to_word(long double number, char out[RKV_FLOAT_BYTES])
{
    size_t length = rkv_format(out, RKV_FLOAT_BYTES, "%.17Lf", number);
    while (out[length - 1] == '0')
        length--;
    length -= out[length - 1] == '.';
    if (length == 2 && memcmp(out, "-0", 2) == 0)
        return rkv_integer_to_word(0, out);
    return length;
}
