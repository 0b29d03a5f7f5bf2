#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/frontend/redis/protocol/words.h"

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
        return rkv_format_integer(0, out);
    return length;
}
