#include "server/report.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define LINES_PER_SECOND_MAX 100
#define TEXT_BYTES 1024
#define ESCAPE_BYTES 5 /* \\xHH, in JSON */

static const char *const names[] = {"debug", "info", "warning", "error"};

static _Atomic enum rkv_level threshold = RKV_INFO;
static atomic_bool as_json;
static _Atomic uint64_t dropped;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct allowance {
    uint64_t second, lines;
} allowances[RKV_COUNT(names)];

void rkv_report_from(enum rkv_level level)
{
    threshold = level;
}

void rkv_report_as_json(bool json)
{
    as_json = json;
}

uint64_t rkv_reports_dropped(void)
{
    return dropped;
}

/* No key or path can then forge a line, or drive the reader's terminal. */
static void escape(const char *text, bool json, char *out)
{
    const uint8_t *next = (const uint8_t *)text;
    for (size_t left = strlen(text), length; left; next += length, left -= length) {
        length = rkv_printable_length(next, left);
        if (json && (!length || *next == '"' || *next == '\\'))
            *out++ = '\\';
        if (length) {
            out = mempcpy(out, next, length);
        } else {
            out += rkv_format(out, ESCAPE_BYTES, "\\x%02x", *next);
            length = 1;
        }
    }
    *out = '\0';
}

static void print(enum rkv_level level, const char *text)
{
    time_t now = time(NULL);
    struct tm parts;
    char stamp[32], safe[TEXT_BYTES * ESCAPE_BYTES];
    if (!gmtime_r(&now, &parts) || !strftime(stamp, sizeof stamp, "%FT%TZ", &parts))
        stamp[0] = '\0';
    escape(text, as_json, safe);
    /* There is nowhere to report a failure to report. */
    if (as_json)
        (void)fprintf(stderr, "{\"time\":\"%s\",\"level\":\"%s\",\"message\":\"%s\"}\n", stamp,
                      names[level], safe);
    else
        (void)fprintf(stderr, "%s %s: %s\n", stamp, names[level], safe);
}

void rkv_report(enum rkv_level level, const char *format, ...)
{
    if (level < threshold)
        return;
    char text[TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(text, sizeof text, format, arguments) < 0)
        rkv_format(text, sizeof text, "%s", format);
    va_end(arguments);

    rkv_lock(&mutex);
    uint64_t second = rkv_now_ns() / RKV_NS_PER_S;
    struct allowance *allowance = &allowances[level];
    if (second != allowance->second)
        *allowance = (struct allowance){.second = second};
    if (++allowance->lines <= LINES_PER_SECOND_MAX) {
        print(level, text);
    } else {
        dropped++;
        if (allowance->lines == LINES_PER_SECOND_MAX + 1)
            print(level, "too many messages at this level; dropping the rest of this second's");
    }
    rkv_unlock(&mutex);
}
