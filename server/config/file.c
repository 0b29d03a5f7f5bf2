#include "server/config/file.h"

#include <ctype.h>
#include <errno.h>
#include <ini.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/config/settings.h"

#define LINE_BYTES_MAX (RKV_SETTING_BYTES + 256)
#define BOM "\xef\xbb\xbf"

struct reading {
    FILE *file;
    struct rkv_config *config;
    struct rkv_error *error;
    unsigned line;
    char first_word[64]; /* of that line */
    enum rkv_status status;
};

/* inih drops whatever follows a section's name. */
static enum rkv_status check_section(const char *line, struct rkv_error *error)
{
    const char *end = strchr(line, ']');
    if (!end)
        return rkv_fail(error, RKV_INVALID, "the section's [ is not closed");
    if (memchr(line, '=', (size_t)(end - line)))
        return rkv_fail(error, RKV_INVALID, "\"%.*s\" is within [ ], which only names a section",
                        (int)strcspn(line + 1, "="), line + 1);
    const char *rest = end + 1 + strspn(end + 1, " \t");
    if (*rest && *rest != '#' && *rest != ';')
        return rkv_fail(error, RKV_INVALID,
                        "\"%.*s\" follows a section's name; put each setting on a line of its own",
                        (int)strcspn(rest + 1, " \t=") + 1, rest);
    return RKV_OK;
}

/* Returns the line, or NULL if it is refused. */
static char *inspect_line(char *line, struct reading *reading)
{
    /* Files that were joined have one on a later line too. */
    if (strncmp(line, BOM, strlen(BOM)) == 0)
        memset(line, ' ', strlen(BOM));
    const char *start = line + strspn(line, " \t\f\v");
    rkv_format(reading->first_word, sizeof reading->first_word, "%.*s",
               (int)strcspn(start, " \t=:"), start);
    if (*start == '[')
        reading->status = check_section(start, reading->error);
    return reading->status == RKV_OK ? line : NULL;
}

/* Like fgets, but it counts lines, takes any line ending, and refuses what is not text. */
static char *next_line(char *line, int capacity, void *context)
{
    struct reading *reading = context;
    if (reading->status != RKV_OK || feof(reading->file) || ferror(reading->file))
        return NULL;
    reading->line++;
    int length = 0, letter;
    while ((letter = getc(reading->file)) != EOF && letter != '\n' && letter != '\r') {
        if (letter == 0)
            reading->status = rkv_fail(reading->error, RKV_INVALID,
                                       "this is not UTF-8 text; save the file as UTF-8");
        else if (length == capacity - 1)
            reading->status =
                rkv_fail(reading->error, RKV_INVALID, "the line is over %d bytes long", length);
        if (reading->status != RKV_OK)
            return NULL;
        if (letter == 0xa0 && length > 0 && line[length - 1] == '\xc2')
            line[length - 1] = ' '; /* a no-break space, as web pages have */
        else
            line[length++] = (char)letter;
    }
    if (letter == '\r' && (letter = getc(reading->file)) != '\n' && letter != EOF)
        RKV_ASSERT(ungetc(letter, reading->file) == letter);
    line[length] = '\0';
    return inspect_line(line, reading);
}

/* Takes the quotes and the comment off a value. inih's own comments would cut one inside quotes. */
static enum rkv_status unwrap(const char *name, char *text, char **value, struct rkv_error *error)
{
    /* The curly ones come with text that was pasted from a document. */
    static const char *const quotes[][2] = {
        {"\"", "\""}, {"'", "'"}, {"\u201c", "\u201d"}, {"\u2018", "\u2019"}};
    for (size_t i = 0; i < RKV_COUNT(quotes); i++) {
        if (strncmp(text, quotes[i][0], strlen(quotes[i][0])) != 0)
            continue;
        *value = text + strlen(quotes[i][0]);
        char *end = strstr(*value, quotes[i][1]);
        if (!end)
            return rkv_fail(error, RKV_INVALID, "the quote in %s's value is not closed", name);
        const char *rest = end + strlen(quotes[i][1]);
        rest += strspn(rest, " \t");
        if (*rest && *rest != '#' && *rest != ';')
            return rkv_fail(error, RKV_INVALID,
                            "%s has \"%.60s\" after its closing quote; quote the whole value", name,
                            rest);
        *end = '\0';
        return RKV_OK;
    }
    size_t length = 0;
    while (text[length] && !(strchr("#;", text[length]) &&
                             (length == 0 || isspace((unsigned char)text[length - 1]))))
        length++;
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        length--;
    text[length] = '\0';
    *value = text;
    return RKV_OK;
}

/* For a line that is not "key = value". It quotes no value, which may be a password. */
static enum rkv_status refuse_form(const struct reading *reading)
{
    const struct rkv_setting *setting = rkv_setting_find(reading->first_word, reading->error);
    if (!setting && rkv_setting_meant(reading->first_word))
        return RKV_INVALID;
    return rkv_fail(reading->error, RKV_INVALID,
                    "write each setting as \"key = value\", and begin a comment with #");
}

/* Sections only group lines, so `port` under [metrics] would be the native port. */
static enum rkv_status check_scope(const char *section, const struct rkv_setting *setting,
                                   struct rkv_error *error)
{
    char name[128];
    rkv_format(name, sizeof name, "%s-%s", strcasecmp(section, "redis") == 0 ? "resp" : section,
               setting->name);
    const struct rkv_setting *scoped = rkv_setting_find(name, NULL);
    if (!scoped)
        return RKV_OK;
    return rkv_fail(error, RKV_INVALID,
                    "%s is under [%s], but sections only group lines; write %s, or move the line",
                    setting->name, section, scoped->name);
}

static enum rkv_status take_setting(struct reading *reading, const char *section, const char *name,
                                    const char *written)
{
    const struct rkv_setting *setting = rkv_setting_find(name, reading->error);
    /* In redis.conf's form, "key value", inih's name runs up to a ':' or '=' in the value. */
    if (!setting && strpbrk(name, " \t"))
        return refuse_form(reading);
    if (!setting || check_scope(section, setting, reading->error) != RKV_OK)
        return RKV_INVALID;
    unsigned *earlier = &reading->config->line_of[setting - rkv_settings];
    if (*earlier && setting->type != RKV_SETTING_LIST && setting->type != RKV_SETTING_PATHS)
        return rkv_fail(reading->error, RKV_INVALID, "%s is already set on line %u", setting->name,
                        *earlier);
    char text[LINE_BYTES_MAX], *value = text;
    rkv_format(text, sizeof text, "%s", written);
    enum rkv_status status = unwrap(setting->name, text, &value, reading->error);
    if (status == RKV_OK && !rkv_is_text((struct rkv_bytes){value, strlen(value)}))
        status = rkv_fail(reading->error, RKV_INVALID,
                          "%s's value is not UTF-8 text; save the file as UTF-8", setting->name);
    if (status == RKV_OK)
        status = rkv_setting_apply(setting, value, *earlier, reading->config, reading->error);
    *earlier = reading->line;
    return status;
}

static int take_line(void *context, const char *section, const char *name, const char *value)
{
    struct reading *reading = context;
    reading->status = take_setting(reading, section, name, value);
    return reading->status == RKV_OK;
}

enum rkv_status rkv_config_read_file(const char *path, struct rkv_config *config,
                                     struct rkv_error *error)
{
    struct reading reading = {.file = fopen(path, "re"), .config = config, .error = error};
    if (!reading.file)
        return rkv_fail_errno(error, RKV_INVALID, errno, "open the configuration file %s", path);
    config->file = path;
    /* Debian's inih takes at run time what upstream's takes when it is compiled. */
    ini_allow_multiline = false;
    ini_stop_on_first_error = true;
    ini_allow_inline_comments = false;
    ini_max_line = LINE_BYTES_MAX;
    int result = ini_parse_stream(next_line, &reading, take_line, &reading);
    if (ferror(reading.file))
        reading.status = rkv_fail_errno(error, RKV_INVALID, errno, "read");
    else if (result && reading.status == RKV_OK)
        reading.status = refuse_form(&reading);
    (void)fclose(reading.file); /* it was only read */
    if (reading.status != RKV_OK)
        rkv_fail_within(error, reading.status, "%s, line %u", path, reading.line);
    return reading.status;
}
