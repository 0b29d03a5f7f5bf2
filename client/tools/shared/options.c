#include "client/tools/shared/options.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "client/tools/shared/misread.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define OPTIONS_MAX 64      /* the bits of `allowed` */
#define OPERAND_CODE 1      /* from getopt_long() */
#define FIRST_LONG_CODE 256 /* for options that have no letter */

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

/* The part of "--ttl=5s" or "-s" that names an option. */
static struct rkv_word name_in(struct rkv_word word)
{
    const char *equals = memchr(word.text, '=', word.size);
    if (equals)
        word.size = (size_t)(equals - word.text);
    return word;
}

static bool is_spelled(const struct rkv_option *option, struct rkv_word name)
{
    return rkv_word_is(name, option->name) ||
           (option->letter && rkv_word_is(name, (char[]){'-', option->letter, '\0'}));
}

static bool set_has(struct rkv_option_set set, struct rkv_word word)
{
    for (size_t i = 0; !word.quoted && i < set.count; i++)
        if ((set.allowed >> i & 1) && is_spelled(&set.table[i], name_in(word)))
            return true;
    return false;
}

/* A set of options as getopt_long() takes it. */
struct grammar {
    char letters[2 * OPTIONS_MAX + 3];
    struct option names[OPTIONS_MAX + 1];
    const struct rkv_option *by_code[FIRST_LONG_CODE + OPTIONS_MAX];
};

static void make_grammar(struct rkv_option_set set, struct grammar *grammar)
{
    RKV_ASSERT(set.count <= OPTIONS_MAX);
    *grammar = (struct grammar){.letters = "-:"}; /* keep the words' order, and print nothing */
    char *letter = grammar->letters + 2;
    struct option *name = grammar->names;
    for (size_t i = 0; i < set.count; i++) {
        const struct rkv_option *option = &set.table[i];
        if (!(set.allowed >> i & 1))
            continue;
        bool flag = option->kind == RKV_OPTION_FLAG;
        int code = option->letter ? option->letter : FIRST_LONG_CODE + (int)i;
        grammar->by_code[code] = option;
        *name++ =
            (struct option){option->name + 2, flag ? no_argument : required_argument, NULL, code};
        if (option->letter)
            *letter++ = option->letter;
        if (option->letter && !flag)
            *letter++ = ':';
    }
}

static const char *data_advice(struct rkv_option_set set)
{
    return set.takes_data ? " (if it is data, put -- before it)" : "";
}

static enum rkv_status refuse_unknown(struct rkv_option_set set, struct rkv_word word,
                                      struct rkv_error *error)
{
    struct rkv_word name = name_in(word);
    int shown = (int)rkv_min(name.size, 60);
    if (set.outer && set_has(*set.outer, word))
        return rkv_fail(error, RKV_INVALID, "%.*s goes before the command", shown, name.text);
    return rkv_fail(error, RKV_INVALID, "unknown option %.*s%s", shown, name.text,
                    data_advice(set));
}

/* `words` are the `count` that getopt_long() took for `option`. */
static enum rkv_status take_option(struct rkv_option_set set, const struct rkv_option *option,
                                   const struct rkv_word *words, size_t count,
                                   struct rkv_option_value *value, struct rkv_error *error)
{
    size_t name_size = name_in(words[0]).size;
    bool joined = name_size < words[0].size;
    value->given = true;
    if (option->kind == RKV_OPTION_FLAG)
        return joined ? rkv_fail(error, RKV_INVALID, "%s takes no value", option->name) : RKV_OK;
    if (joined)
        value->word =
            (struct rkv_word){words[0].text + name_size + 1, words[0].size - name_size - 1, false};
    else if (count == 2 && !set_has(set, words[1]))
        value->word = words[1];
    else
        return rkv_fail(error, RKV_INVALID, "%s needs its %s", option->name, option->placeholder);
    if (option->kind == RKV_OPTION_TEXT)
        return RKV_OK;
    return rkv_option_number(option, value->word, &value->number, error);
}

/* arguments[i + 1] stands for words[i]. */
static enum rkv_status parse(struct rkv_option_set set, char **arguments, struct rkv_word *words,
                             size_t *count, struct rkv_option_value *values,
                             struct rkv_error *error)
{
    struct grammar grammar;
    make_grammar(set, &grammar);
    size_t operands = 0, at = 0;
    optind = 0; /* starts afresh */
    for (; !(set.leading && operands); at = (size_t)optind - 1) {
        int code = getopt_long((int)*count + 1, arguments, grammar.letters, grammar.names, NULL);
        if (code == -1)
            break;
        if (code == OPERAND_CODE) {
            if (!words[at].quoted && rkv_begins_with_typeset_dash(rkv_word_bytes(words[at])))
                return rkv_fail(
                    error, RKV_INVALID,
                    "'%.60s' begins with a typographic dash; type - or -- in its place%s",
                    words[at].text, data_advice(set));
            words[operands++] = words[at];
            continue;
        }
        /* getopt_long() would take "--if" for "--if-version", and "-ttl" for "-t tl". */
        code = code == '?' || code == ':' ? optopt : code;
        const struct rkv_option *option = code > 0 ? grammar.by_code[code] : NULL;
        if (!option || !is_spelled(option, name_in(words[at])))
            return refuse_unknown(set, words[at], error);
        if (take_option(set, option, &words[at], (size_t)optind - 1 - at,
                        &values[option - set.table], error) != RKV_OK)
            return RKV_INVALID;
    }
    for (at = (size_t)optind - 1; at < *count; at++) {
        words[operands] = words[at];
        words[operands++].quoted |= !set.leading; /* it follows "--" */
    }
    *count = operands;
    return RKV_OK;
}

enum rkv_status rkv_options_parse(struct rkv_option_set set, struct rkv_word *words, size_t *count,
                                  struct rkv_option_value *values, struct rkv_error *error)
{
    /* getopt_long() knows nothing of quotes, zero bytes or negative numbers, so it is shown only
     * the words that look like options, and a blank for each of the others. */
    static char blank[] = "";
    char **arguments = calloc(*count + 2, sizeof *arguments);
    if (!arguments)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    arguments[0] = blank;
    for (size_t i = 0; i < *count; i++) {
        struct rkv_word word = words[i];
        bool shown = !word.quoted && rkv_looks_like_option(rkv_word_bytes(word));
        arguments[i + 1] = shown ? word.text : blank;
    }
    enum rkv_status status = parse(set, arguments, words, count, values, error);
    free(arguments);
    return status;
}

#define FORM_COLUMNS 25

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
        bool fits = strlen(form) <= FORM_COLUMNS;
        if (!fits)
            (void)fprintf(out, "  %s\n", form);
        (void)fprintf(out, "  %-*s %s\n", FORM_COLUMNS, fits ? form : "", option->help);
    }
}

const char *rkv_option_url(const struct rkv_option_value *value)
{
    if (value->given)
        return value->word.text;
    const char *url = getenv("RDMAKV_URL");
    return url && *url ? url : RKV_DEFAULT_URL;
}
