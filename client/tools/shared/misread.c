#include "client/tools/shared/misread.h"

#include <ctype.h>

#include "common/base/util.h"

static bool begins_with_any(struct rkv_bytes word, const char *const *marks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (word.size >= strlen(marks[i]) && memcmp(word.data, marks[i], strlen(marks[i])) == 0)
            return true;
    return false;
}

static bool begins_with_ascii(struct rkv_bytes word)
{
    return !word.size || *(const uint8_t *)word.data < 0x80;
}

bool rkv_begins_with_typeset_dash(struct rkv_bytes word)
{
    static const char *const dashes[] = {"\u2010", "\u2011", "\u2012", "\u2013", "\u2014",
                                         "\u2015", "\u2212", "\ufe58", "\ufe63", "\uff0d"};
    return !begins_with_ascii(word) && begins_with_any(word, dashes, RKV_COUNT(dashes));
}

bool rkv_begins_with_typeset_quote(struct rkv_bytes word)
{
    static const char *const quotes[] = {"\u2018", "\u2019", "\u201a",
                                         "\u201c", "\u201d", "\u201e"};
    return !begins_with_ascii(word) && begins_with_any(word, quotes, RKV_COUNT(quotes));
}

bool rkv_looks_like_option(struct rkv_bytes word)
{
    const uint8_t *text = word.data;
    if (word.size < 2 || text[0] != '-')
        return false;
    return text[1] == '-' || text[1] == '?' || isalpha(text[1]) ||
           rkv_begins_with_typeset_dash((struct rkv_bytes){text + 1, word.size - 1});
}

bool rkv_looks_like_remark(struct rkv_bytes word)
{
    static const char *const marks[] = {"-", "//", "/*", "<-", "->", "<",
                                        ">", ">>", "|",  "&",  "&&"};
    const uint8_t *text = word.data;
    if (word.size && (text[0] == '#' || text[word.size - 1] == ';'))
        return true;
    for (size_t i = 0; word.size <= 2 && i < RKV_COUNT(marks); i++)
        if (rkv_bytes_equal(word, (struct rkv_bytes){marks[i], strlen(marks[i])}))
            return true;
    return false;
}

const char *rkv_false_blank(struct rkv_bytes word)
{
    static const struct {
        const char *bytes, *name;
    } blanks[] = {
        {"\r", "a CR with no LF"},
        {"\u00a0", "a no-break space"},
        {"\u202f", "a no-break space"},
        {"\u200b", "a zero-width space"},
    };
    for (size_t i = 0; i < RKV_COUNT(blanks); i++)
        if (memmem(word.data, word.size, blanks[i].bytes, strlen(blanks[i].bytes)))
            return blanks[i].name;
    return NULL;
}
