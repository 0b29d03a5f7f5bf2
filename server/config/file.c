/* The configuration file: lines of "key = value", parsed by inih. */
#include <errno.h>
#include <ini.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/config/settings.h"

#define LINE_BYTES_MAX (RKV_SETTING_BYTES + 256)

struct reading {
    FILE *file;
    struct rkv_config *config;
    struct rkv_error *error;
    unsigned line;
    unsigned set_on_line[RKV_SETTINGS_MAX];
    enum rkv_status status;
};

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
        line[length++] = (char)letter;
    }
    if (letter == '\r' && (letter = getc(reading->file)) != '\n' && letter != EOF)
        RKV_ASSERT(ungetc(letter, reading->file) == letter);
    line[length] = '\0';
    return line;
}

static enum rkv_status take_setting(struct reading *reading, const char *name, const char *value)
{
    const struct rkv_setting *setting = rkv_setting_find(name, reading->error);
    if (!setting)
        return RKV_INVALID;
    unsigned *earlier = &reading->set_on_line[setting - rkv_settings];
    if (*earlier && setting->type != RKV_SETTING_LIST)
        return rkv_fail(reading->error, RKV_INVALID, "%s is already set on line %u", setting->name,
                        *earlier);
    bool again = *earlier;
    *earlier = reading->line;

    char bare[LINE_BYTES_MAX];
    size_t length = strlen(value);
    if (*value == '"' || *value == '\'') {
        if (length < 2 || value[length - 1] != *value)
            return rkv_fail(reading->error, RKV_INVALID, "the quote in %s's value is not closed",
                            setting->name);
        rkv_format(bare, sizeof bare, "%.*s", (int)length - 2, value + 1);
        value = bare;
    }
    return rkv_setting_apply(setting, value, again, reading->config, reading->error);
}

static int take_line(void *context, const char *section, const char *name, const char *value)
{
    (void)section; /* they only group lines for the reader */
    struct reading *reading = context;
    reading->status = take_setting(reading, name, value);
    return reading->status == RKV_OK;
}

enum rkv_status rkv_config_read_file(const char *path, struct rkv_config *config,
                                     struct rkv_error *error)
{
    struct reading reading = {.file = fopen(path, "re"), .config = config, .error = error};
    if (!reading.file)
        return rkv_fail_errno(error, RKV_INVALID, errno, "open the configuration file %s", path);
    /* Debian's inih takes at run time what upstream's takes when it is compiled. */
    static char comment_marks[] = "#;";
    ini_allow_multiline = false;
    ini_stop_on_first_error = true;
    ini_inline_comment_prefixes = comment_marks;
    ini_max_line = LINE_BYTES_MAX;
    int result = ini_parse_stream(next_line, &reading, take_line, &reading);
    if (ferror(reading.file))
        reading.status = rkv_fail_errno(error, RKV_INVALID, errno, "read");
    else if (result && reading.status == RKV_OK)
        reading.status = rkv_fail(error, RKV_INVALID, "write each setting as \"key = value\"");
    (void)fclose(reading.file); /* it was only read */
    if (reading.status != RKV_OK)
        rkv_fail_within(error, reading.status, "%s, line %u", path, reading.line);
    return reading.status;
}
