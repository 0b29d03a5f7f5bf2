#include "common/base/text.h"
#include "common/base/util.h"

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

/* The length of the UTF-8 character at `at`, or 0 if there is none. */
static size_t decode(const uint8_t *at, size_t left, uint32_t *point)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    *point = *at;
    if (*at < 0x80)
        return 1;
    size_t length = *at >= 0xf0 ? 4 : *at >= 0xe0 ? 3 : 2;
    if (*at < 0xc2 || *at > 0xf4 || length > left)
        return 0;
    *point &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((at[i] & 0xc0) != 0x80)
            return 0;
        *point = *point << 6 | (at[i] & 0x3fU);
    }
    bool surrogate = *point >= 0xd800 && *point <= 0xdfff;
    return *point < smallest[length] || *point > 0x10ffff || surrogate ? 0 : length;
}

size_t rkv_printable_length(const uint8_t *at, size_t left)
{
    /* Controls, odd spaces, and marks that are invisible or reorder their neighbours. */
    static const uint32_t hidden[][2] = {
        {0, 0x1f},        {0x7f, 0xa0},       {0xad, 0xad},     {0x34f, 0x34f},   {0x61c, 0x61c},
        {0x115f, 0x1160}, {0x1680, 0x1680},   {0x180e, 0x180e}, {0x2000, 0x200f}, {0x2028, 0x202f},
        {0x205f, 0x206f}, {0x3000, 0x3000},   {0x3164, 0x3164}, {0xfeff, 0xfeff}, {0xffa0, 0xffa0},
        {0xfff9, 0xfffb}, {0xe0000, 0xe007f},
    };
    if (*at >= ' ' && *at <= '~')
        return 1;
    uint32_t point;
    size_t length = decode(at, left, &point);
    for (size_t i = 0; i < RKV_COUNT(hidden); i++)
        if (point >= hidden[i][0] && point <= hidden[i][1])
            return 0;
    return length;
}

size_t rkv_escape(char *out, size_t capacity, struct rkv_bytes bytes)
{
    const uint8_t *data = bytes.data;
    size_t used = 0;
    for (size_t at = 0; at < bytes.size;) {
        size_t length = rkv_printable_length(data + at, bytes.size - at);
        if (used + (length ? length : RKV_ESCAPE_GROWTH) >= capacity)
            break;
        if (length) {
            memcpy(out + used, data + at, length);
            used += length;
            at += length;
        } else {
            used += rkv_format(out + used, capacity - used, "\\x%02x", data[at++]);
        }
    }
    out[used] = '\0';
    return used;
}

bool rkv_is_text(struct rkv_bytes bytes)
{
    const uint8_t *data = bytes.data;
    for (size_t at = 0; at < bytes.size;) {
        uint32_t point;
        size_t length = decode(data + at, bytes.size - at, &point);
        if (!length || point == 0x7f ||
            (point < ' ' && point != '\t' && point != '\n' && point != '\r'))
            return false;
        at += length;
    }
    return true;
}

bool rkv_is_plain_text(struct rkv_bytes bytes)
{
    const uint8_t *data = bytes.data;
    for (size_t at = 0, length; at < bytes.size; at += length) {
        bool crlf = data[at] == '\r' && at + 1 < bytes.size && data[at + 1] == '\n';
        bool spacing = crlf || data[at] == '\n' || data[at] == '\t';
        length = spacing ? 1 : rkv_printable_length(data + at, bytes.size - at);
        if (!length)
            return false;
    }
    return true;
}

static int fold(char letter)
{
    return letter == '_' || letter == ' ' ? '-' : tolower((unsigned char)letter);
}

size_t rkv_edit_distance(const char *typed, const char *known)
{
    size_t row[64 + 1], length = rkv_min(strlen(known), RKV_COUNT(row) - 1);
    for (size_t j = 0; j < RKV_COUNT(row); j++)
        row[j] = j;
    for (; *typed; typed++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t change = diagonal + (fold(*typed) != fold(known[j - 1]));
            diagonal = row[j];
            row[j] = rkv_min(change, rkv_min(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}
