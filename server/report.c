#include "server/report.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "common/base/clock.h"
#include "common/base/util.h"

#define LINES_PER_SECOND_MAX 100

static _Atomic enum rkv_level threshold = RKV_INFO;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static uint64_t second, lines;

void rkv_report_from(enum rkv_level level)
{
    threshold = level;
}

static void print(enum rkv_level level, const char *text)
{
    static const char *const names[] = {"debug", "info", "warning", "error"};
    time_t now = time(NULL);
    struct tm parts;
    char stamp[32];
    if (!gmtime_r(&now, &parts) || !strftime(stamp, sizeof stamp, "%FT%TZ", &parts))
        stamp[0] = '\0';
    /* There is nowhere to report a failure to report. */
    (void)fprintf(stderr, "%s %s: %s\n", stamp, names[level], text);
}

void rkv_report(enum rkv_level level, const char *format, ...)
{
    if (level < threshold)
        return;
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    uint64_t now = rkv_now_ns() / RKV_NS_PER_S;
    rkv_lock(&mutex);
    if (now != second) {
        second = now;
        lines = 0;
    }
    if (++lines <= LINES_PER_SECOND_MAX || level == RKV_ERROR)
        print(level, length < 0 ? format : text);
    else if (lines == LINES_PER_SECOND_MAX + 1)
        print(RKV_WARNING, "too many messages; dropping the rest of this second's");
    rkv_unlock(&mutex);
}
