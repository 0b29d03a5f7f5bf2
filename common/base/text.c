#include "common/base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

size_t rkv_format(char *out, size_t capacity, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(out, capacity, format, arguments);
    va_end(arguments);
    if (length < 0) {
        out[0] = '\0';
        return 0;
    }
    return (size_t)length < capacity ? (size_t)length : capacity - 1;
}

/* Returns what follows the digits, or NULL if there are none or they overflow. */
static const char *take_digits(const char *text, uint64_t *number)
{
    if (!isdigit((unsigned char)*text))
        return NULL;
    for (*number = 0; isdigit((unsigned char)*text); text++)
        if (__builtin_mul_overflow(*number, 10, number) ||
            __builtin_add_overflow(*number, *text - '0', number))
            return NULL;
    return text;
}

bool rkv_parse_count(const char *text, uint64_t *count)
{
    uint64_t number;
    text = take_digits(text, &number);
    if (!text || *text)
        return false;
    *count = number;
    return true;
}

bool rkv_parse_size(const char *text, uint64_t *bytes)
{
    uint64_t whole, fraction = 0, scale = 1;
    text = take_digits(text, &whole);
    if (!text)
        return false;
    if (*text == '.') {
        const char *digits = text + 1;
        text = take_digits(digits, &fraction);
        if (!text || text - digits > 6)
            return false;
        for (; digits < text; digits++)
            scale *= 10;
    }
    text += strspn(text, " ");

    static const char units[] = "kmgt";
    const char *unit = *text ? strchr(units, tolower((unsigned char)*text)) : NULL;
    uint64_t factor = unit ? 1ULL << (10 * (unit - units + 1)) : 1;
    if (unit)
        text += tolower((unsigned char)text[1]) == 'i' ? 2 : 1;
    if ((*text && strcasecmp(text, "b") != 0) || (!unit && scale > 1))
        return false;
    if (__builtin_mul_overflow(whole, factor, &whole))
        return false;
    *bytes = whole + fraction * factor / scale;
    return true;
}

struct rkv_size_text rkv_size_text(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    unsigned unit = 0;
    while (unit < 4 && bytes >> (10 * (unit + 1)))
        unit++;
    uint64_t factor = 1ULL << (10 * unit);
    struct rkv_size_text size;
    if (bytes % factor)
        rkv_format(size.text, sizeof size.text, "%.1f %s", (double)bytes / (double)factor,
                   units[unit]);
    else
        rkv_format(size.text, sizeof size.text, "%" PRIu64 " %s", bytes / factor, units[unit]);
    return size;
}

size_t rkv_printable_length(const uint8_t *text, size_t size)
{
    static const uint32_t least[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};
    if (*text < 0xc0 || *text > 0xf4)
        return *text >= ' ' && *text <= '~';
    size_t length = *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
    uint32_t code = *text & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if (i == size || (text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3fU);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code < least[length] || code > 0x10ffff || surrogate ? 0 : length;
}
