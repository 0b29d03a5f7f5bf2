#include "server/frontend/redis/protocol/words.h"

/* *at is just past the '['. A class that is never closed runs to the pattern's end. */
static bool in_class(const uint8_t *pattern, size_t size, size_t *at, uint8_t letter)
{
    size_t i = *at;
    bool negated = i < size && pattern[i] == '^', found = false;
    for (i += negated; i < size && pattern[i] != ']'; i++) {
        uint8_t from = pattern[i], to = from;
        if (from == '\\' && i + 1 < size) {
            from = to = pattern[++i];
        } else if (i + 2 < size && pattern[i + 1] == '-') {
            i += 2;
            to = pattern[i];
        }
        found |= (from <= letter && letter <= to) || (to <= letter && letter <= from);
    }
    *at = i + (i < size);
    return found != negated;
}

static bool matches_one(const uint8_t *pattern, size_t size, size_t *at, uint8_t letter)
{
    uint8_t first = pattern[(*at)++];
    if (first == '[')
        return in_class(pattern, size, at, letter);
    if (first == '\\' && *at < size)
        return pattern[(*at)++] == letter;
    return first == '?' || first == letter;
}

/* Only the latest star ever has to take more, so this never costs more than the two lengths'
 * product. */
bool rkv_glob_matches(struct rkv_bytes pattern, struct rkv_bytes text)
{
    const uint8_t *wanted = pattern.data, *letters = text.data;
    size_t at = 0, letter = 0, after_star = 0, star_end = 0;
    while (letter < text.size) {
        if (at < pattern.size && wanted[at] == '*') {
            after_star = ++at;
            star_end = letter;
        } else if (at < pattern.size && matches_one(wanted, pattern.size, &at, letters[letter])) {
            letter++;
        } else if (after_star) {
            at = after_star;
            letter = ++star_end;
        } else {
            return false;
        }
    }
    while (at < pattern.size && wanted[at] == '*')
        at++;
    return at == pattern.size;
}

struct rkv_bytes rkv_glob_prefix(struct rkv_bytes pattern)
{
    const char *letters = pattern.data;
    size_t size = 0;
    while (size < pattern.size && !strchr("*?[\\", letters[size]))
        size++;
    return (struct rkv_bytes){letters, size};
}
