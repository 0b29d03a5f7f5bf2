/* A setting's value as people write it. A wrong one is answered with the nearest that is right. */
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/config/cpus.h"
#include "server/config/settings.h"

#define WORD_BYTES_MAX 40
#define SWITCH_WORDS "no|yes|false|true|off|on|0|1"

struct word {
    char text[WORD_BYTES_MAX + 1];
};

/* Empty past the last. */
static struct word word_at(const char *words, uint64_t index)
{
    for (; index > 0 && *words; index--) {
        words += strcspn(words, "|");
        words += *words == '|';
    }
    struct word word;
    rkv_format(word.text, sizeof word.text, "%.*s", (int)strcspn(words, "|"), words);
    return word;
}

/* A word that `value` begins, as in "warn", counts as one letter away. Returns the distance. */
static size_t find_nearest(const char *words, const char *value, uint64_t *index)
{
    size_t least = SIZE_MAX;
    struct word word;
    for (uint64_t i = 0; *(word = word_at(words, i)).text; i++) {
        size_t distance = rkv_edit_distance(value, word.text);
        if (strncasecmp(value, word.text, strlen(value)) == 0)
            distance = rkv_min(distance, 1);
        if (distance < least) {
            least = distance;
            *index = i;
        }
    }
    return least;
}

/* Exact, and with no space, so that it can be typed back. */
static struct word size_word(uint64_t bytes)
{
    static const char *const units[] = {"", "K", "M", "G", "T"};
    size_t unit = 0;
    for (; bytes && bytes % RKV_KIB == 0 && unit + 1 < RKV_COUNT(units); unit++)
        bytes /= RKV_KIB;
    struct word word;
    rkv_format(word.text, sizeof word.text, "%" PRIu64 "%s", bytes, units[unit]);
    return word;
}

static uint64_t clamp(const struct rkv_setting *setting, uint64_t number)
{
    return rkv_min(rkv_max(number, setting->min), setting->max);
}

/* `nearest` is empty where any guess would mislead. */
static enum rkv_status refuse(const struct rkv_setting *setting, const char *value,
                              const char *allowed, const char *nearest, struct rkv_error *error)
{
    return rkv_fail(error, RKV_INVALID, "%s is \"%.60s\"; use %s%s%s%s", setting->name, value,
                    allowed, *nearest ? "; the nearest is \"" : "", nearest, *nearest ? "\"" : "");
}

static enum rkv_status parse_count(const struct rkv_setting *setting, const char *value,
                                   uint64_t *number, struct rkv_error *error)
{
    if (rkv_parse_count(value, number) && *number == clamp(setting, *number))
        return RKV_OK;
    char allowed[80];
    struct word nearest = {""};
    rkv_format(allowed, sizeof allowed, "a whole number from %" PRIu64 " to %" PRIu64, setting->min,
               setting->max);
    const char *digits = value + (*value == '-');
    if (*digits && !digits[strspn(digits, "0123456789")])
        rkv_format(nearest.text, sizeof nearest.text, "%" PRIu64,
                   clamp(setting, *value == '-' ? 0 : strtoull(digits, NULL, 10)));
    return refuse(setting, value, allowed, nearest.text, error);
}

/* Reads "4 gigs" as 4G and "1,5G" as 1.5G. A bare number that is far too small lacks its unit. */
static bool guess_size(const struct rkv_setting *setting, const char *value, uint64_t *bytes)
{
    size_t digits = strspn(value, "0123456789., ");
    struct word guess;
    rkv_format(guess.text, sizeof guess.text, "%.*s", (int)digits + 1, value);
    char *comma = strchr(guess.text, ',');
    if (comma && strspn(comma + 1, "0123456789") < 3)
        *comma = '.';
    if (!rkv_parse_size(guess.text, bytes))
        return false;
    if (!value[digits] && *bytes < 64 * RKV_KIB)
        *bytes *= RKV_MIB;
    *bytes = clamp(setting, *bytes);
    return true;
}

static enum rkv_status parse_size(const struct rkv_setting *setting, const char *value,
                                  uint64_t *bytes, struct rkv_error *error)
{
    bool power = setting->type == RKV_SETTING_POWER_OF_TWO;
    bool zero = setting->type == RKV_SETTING_SIZE_OR_ZERO;
    if (rkv_parse_size(value, bytes) && (*bytes == clamp(setting, *bytes) || (zero && !*bytes)) &&
        !(power && (*bytes & (*bytes - 1))))
        return RKV_OK;
    char allowed[160];
    rkv_format(allowed, sizeof allowed, "%sa %s from %s to %s, such as 512M or 4GiB",
               zero ? "0, or " : "", power ? "power of two" : "size",
               rkv_size_text(setting->min).text, rkv_size_text(setting->max).text);
    uint64_t near;
    if (!guess_size(setting, value, &near))
        return refuse(setting, value, allowed, "", error);
    if (power)
        near = (uint64_t)1 << (63 - __builtin_clzll(near + near / 3));
    return refuse(setting, value, allowed, size_word(near).text, error);
}

static enum rkv_status parse_word(const struct rkv_setting *setting, const char *value,
                                  uint64_t *index, struct rkv_error *error)
{
    bool is_switch = setting->type == RKV_SETTING_SWITCH;
    const char *words = is_switch ? SWITCH_WORDS : setting->form;
    size_t distance = find_nearest(words, value, index);
    struct word nearest = word_at(words, *index);
    if (is_switch)
        *index %= 2;
    if (distance == 0)
        return RKV_OK;
    char allowed[160];
    rkv_format(allowed, sizeof allowed, "one of %s", is_switch ? "yes|no" : words);
    /* "on" is no slip of the finger for "off". */
    bool close = distance <= rkv_max(strlen(value), strlen(nearest.text)) / 2;
    return refuse(setting, value, allowed, close ? nearest.text : "", error);
}

static enum rkv_status apply_text(const struct rkv_setting *setting, const char *value, bool again,
                                  char *text, struct rkv_error *error)
{
    if (rkv_setting_check_literal(setting, value, error) != RKV_OK)
        return RKV_INVALID;
    /* No shell has seen a line of the file, and a folder named "~" is never what was meant. */
    const char *home = "";
    if (setting->type != RKV_SETTING_LIST && *value == '~') {
        home = getenv("HOME");
        if (!home || !*home)
            return refuse(setting, value, "a full path, since HOME is not set", "", error);
        value++;
    }
    size_t used = again && setting->type == RKV_SETTING_LIST ? strlen(text) : 0;
    if (used + 1 + strlen(home) + strlen(value) >= RKV_SETTING_BYTES)
        return rkv_fail(error, RKV_INVALID, "%s is over %d bytes long", setting->name,
                        RKV_SETTING_BYTES - 2);
    rkv_format(text + used, RKV_SETTING_BYTES - used, "%s%s%s", used ? "," : "", home, value);
    /* A list in a variable may have a line for each item, as YAML writes it. */
    for (char *end = text; setting->type == RKV_SETTING_LIST && (end = strpbrk(end, "\r\n"));)
        *end = ' ';
    return RKV_OK;
}

static enum rkv_status apply_path(const struct rkv_setting *setting, const char *value, bool again,
                                  char (*paths)[RKV_SETTING_BYTES], struct rkv_error *error)
{
    size_t used = 0;
    while (again && used < RKV_PATHS_MAX && *paths[used])
        used++;
    if (used == RKV_PATHS_MAX)
        return rkv_fail(error, RKV_INVALID, "%s may be given %d times", setting->name,
                        RKV_PATHS_MAX);
    for (size_t i = used; i < RKV_PATHS_MAX; i++)
        *paths[i] = '\0';
    return apply_text(setting, value, false, paths[used], error);
}

enum rkv_status rkv_setting_apply(const struct rkv_setting *setting, const char *value, bool again,
                                  struct rkv_config *config, struct rkv_error *error)
{
    void *field = (char *)config + setting->offset;
    struct rkv_cpus cpus;
    config->line_of[setting - rkv_settings] = 0;
    config->given |= (uint64_t)1 << (setting - rkv_settings);
    if (!*value)
        return rkv_fail(error, RKV_INVALID, "%s needs a value", setting->name);
    switch (setting->type) {
    case RKV_SETTING_CPUS:
        if (strlen(value) >= RKV_SETTING_BYTES || !rkv_cpus_parse(value, &cpus))
            return refuse(setting, value, "up to 256 different processors, such as 0-3,8", "",
                          error);
        rkv_format(field, RKV_SETTING_BYTES, "%s", value);
        return RKV_OK;
    case RKV_SETTING_TEXT:
    case RKV_SETTING_LIST:
        return apply_text(setting, value, again, field, error);
    case RKV_SETTING_PATHS:
        return apply_path(setting, value, again, field, error);
    case RKV_SETTING_COUNT:
        return parse_count(setting, value, field, error);
    case RKV_SETTING_SIZE:
    case RKV_SETTING_SIZE_OR_ZERO:
    case RKV_SETTING_POWER_OF_TWO:
        return parse_size(setting, value, field, error);
    case RKV_SETTING_CHOICE:
    case RKV_SETTING_SWITCH:
        break;
    }
    return parse_word(setting, value, field, error);
}

bool rkv_setting_is_given(const struct rkv_setting *setting, const struct rkv_config *config)
{
    return config->given >> (setting - rkv_settings) & 1;
}

/* How many texts its field has. */
static size_t count_texts(const struct rkv_setting *setting)
{
    if (setting->type == RKV_SETTING_PATHS)
        return RKV_PATHS_MAX;
    return setting->type == RKV_SETTING_TEXT || setting->type == RKV_SETTING_LIST ||
           setting->type == RKV_SETTING_CPUS;
}

/* What keeps a comment's sign, or a space at the end, in the value. NULL if nothing can. */
static const char *quote_for(const char *text)
{
    if (!strpbrk(text, "#;") && text[strlen(text) - 1] != ' ')
        return "";
    if (!strchr(text, '"'))
        return "\"";
    return strchr(text, '\'') ? NULL : "'";
}

enum rkv_status rkv_setting_check_printable(const struct rkv_setting *setting,
                                            const struct rkv_config *config,
                                            struct rkv_error *error)
{
    const char *text = (const char *)config + setting->offset;
    for (size_t i = 0; i < count_texts(setting) && *text; i++, text += RKV_SETTING_BYTES)
        if (!quote_for(text) || strpbrk(text, "\r\n") ||
            !rkv_is_text((struct rkv_bytes){text, strlen(text)}))
            return rkv_fail(error, RKV_INVALID,
                            "--%s is \"%.120s\", which no line of a file can hold", setting->name,
                            text);
    return RKV_OK;
}

void rkv_setting_format(const struct rkv_setting *setting, uint64_t number, char *out,
                        size_t capacity)
{
    struct word word = size_word(number);
    if (setting->type == RKV_SETTING_COUNT)
        rkv_format(word.text, sizeof word.text, "%" PRIu64, number);
    else if (setting->type == RKV_SETTING_CHOICE)
        word = word_at(setting->form, number);
    else if (setting->type == RKV_SETTING_SWITCH)
        word = word_at(SWITCH_WORDS, number);
    rkv_format(out, capacity, "%s", word.text);
}

bool rkv_setting_print(const struct rkv_setting *setting, const struct rkv_config *config,
                       FILE *out)
{
    const void *field = (const char *)config + setting->offset;
    const char *text = field;
    for (size_t i = 0; i < count_texts(setting) && *text; i++, text += RKV_SETTING_BYTES)
        if (fprintf(out, "%s = %s%s%s\n", setting->name, quote_for(text), text, quote_for(text)) <
            0)
            return false;
    if (count_texts(setting))
        return true;
    uint64_t number = *(const uint64_t *)field;
    if (number == 0 && !setting->initial && setting->type != RKV_SETTING_SWITCH)
        return true;
    struct word word;
    rkv_setting_format(setting, number, word.text, sizeof word.text);
    return fprintf(out, "%s = %s\n", setting->name, word.text) >= 0;
}
