#include "client/tools/shared/options.h"

#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base/text.h"
#include "common/base/util.h"

static bool parse_duration(const char *text, uint64_t *ms)
{
    static const struct {
        const char *name;
        uint64_t ms;
    } units[] = {{"ms", 1},      {"s", 1000},    {"m", 60000},
                 {"min", 60000}, {"h", 3600000}, {"d", 86400000}};
    char digits[24];
    size_t length = strspn(text, "0123456789");
    uint64_t count;
    if (length >= sizeof digits)
        return false;
    memcpy(digits, text, length);
    digits[length] = '\0';
    if (!rkv_parse_count(digits, &count))
        return false;
    /* No unit is the default: some would mean seconds by it, and others milliseconds. */
    if (!text[length]) {
        *ms = 0;
        return count == 0;
    }
    for (size_t i = 0; i < RKV_COUNT(units); i++)
        if (strcasecmp(text + length, units[i].name) == 0)
            return !__builtin_mul_overflow(count, units[i].ms, ms);
    return false;
}

enum rkv_status rkv_option_number(const struct rkv_option *option, struct rkv_word word,
                                  uint64_t *number, struct rkv_error *error)
{
    static const struct {
        bool (*parse)(const char *text, uint64_t *number);
        const char *wanted, *unit;
    } kinds[] = {
        [RKV_OPTION_COUNT] = {rkv_parse_count, "a whole number in digits", ""},
        [RKV_OPTION_SIZE] = {rkv_parse_size, "a size such as 100, 4K or 32M", " bytes"},
        [RKV_OPTION_DURATION] = {parse_duration,
                                 "a time with a unit, such as 250ms, 30s, 5m, 2h or 7d", " ms"},
    };
    RKV_ASSERT(kinds[option->kind].parse);
    if (strlen(word.text) != word.size || !kinds[option->kind].parse(word.text, number))
        return rkv_fail(error, RKV_INVALID, "%s takes %s, not '%.60s'", option->name,
                        kinds[option->kind].wanted, word.text);
    if (*number < option->min)
        return rkv_fail(error, RKV_INVALID, "%s must be at least %" PRIu64 "%s", option->name,
                        option->min, kinds[option->kind].unit);
    if (option->max && *number > option->max)
        return rkv_fail(error, RKV_INVALID, "%s must be at most %" PRIu64 "%s", option->name,
                        option->max, kinds[option->kind].unit);
    return RKV_OK;
}

static bool looks_like_option(struct rkv_option_set set, struct rkv_word word)
{
    return !word.quoted && word.size > 1 && word.text[0] == '-' &&
           (set.letters || word.text[1] == '-');
}

static const struct rkv_option *find(struct rkv_option_set set, struct rkv_word name)
{
    for (size_t i = 0; i < set.count; i++) {
        const struct rkv_option *option = &set.table[i];
        bool by_letter = name.size == 2 && option->letter && name.text[1] == option->letter;
        if ((set.allowed >> i & 1) && (by_letter || rkv_word_is(name, option->name)))
            return option;
    }
    return NULL;
}

/* Takes the option at words[*at], and moves *at to its last word. */
static enum rkv_status take_option(struct rkv_option_set set, const struct rkv_word *words,
                                   size_t count, size_t *at, struct rkv_option_value *values,
                                   struct rkv_error *error)
{
    struct rkv_word word = words[*at], name = word;
    char *equals = memchr(word.text, '=', word.size);
    if (equals)
        name.size = (size_t)(equals - word.text);
    const struct rkv_option *option = find(set, name);
    if (!option)
        return rkv_fail(error, RKV_INVALID, "unknown option %.*s", (int)rkv_min(name.size, 60),
                        name.text);

    struct rkv_option_value *value = &values[option - set.table];
    value->given = true;
    if (option->kind == RKV_OPTION_FLAG)
        return equals ? rkv_fail(error, RKV_INVALID, "%s takes no value", option->name) : RKV_OK;
    if (equals)
        value->word = (struct rkv_word){equals + 1, word.size - name.size - 1, false};
    else if (*at + 1 < count)
        value->word = words[++*at];
    else
        return rkv_fail(error, RKV_INVALID, "%s needs its %s", option->name, option->placeholder);
    if (option->kind == RKV_OPTION_TEXT)
        return RKV_OK;
    return rkv_option_number(option, value->word, &value->number, error);
}

enum rkv_status rkv_options_parse(struct rkv_option_set set, struct rkv_word *words, size_t *count,
                                  struct rkv_option_value *values, struct rkv_error *error)
{
    size_t operands = 0;
    bool ended = false;
    for (size_t at = 0; at < *count; at++) {
        if (ended || !looks_like_option(set, words[at])) {
            words[operands++] = words[at];
            ended |= set.leading;
        } else if (rkv_word_is(words[at], "--")) {
            ended = true;
        } else if (take_option(set, words, *count, &at, values, error) != RKV_OK) {
            return RKV_INVALID;
        }
    }
    *count = operands;
    return RKV_OK;
}

void rkv_options_print(struct rkv_option_set set, FILE *out)
{
    for (size_t i = 0; i < set.count; i++) {
        const struct rkv_option *option = &set.table[i];
        if (!(set.allowed >> i & 1))
            continue;
        char form[64];
        size_t length = option->letter ? rkv_format(form, sizeof form, "-%c, ", option->letter) : 0;
        rkv_format(form + length, sizeof form - length, "%s %s", option->name,
                   option->placeholder ? option->placeholder : "");
        (void)fprintf(out, "  %-25s %s\n", form, option->help);
    }
}

const char *rkv_option_url(const struct rkv_option_value *value)
{
    if (value->given)
        return value->word.text;
    const char *url = getenv("RDMAKV_URL");
    return url && *url ? url : RKV_DEFAULT_URL;
}
