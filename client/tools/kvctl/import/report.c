#include "client/tools/kvctl/import/report.h"

#include <stdarg.h>
#include <unistd.h>

#include "client/tools/shared/progress.h"
#include "client/tools/shared/words.h"
#include "common/base/clock.h"

#define LINE_PERIOD_NS (5 * RKV_NS_PER_S)

void rkv_import_say(const char *format, ...)
{
    char text[2 * RKV_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    rkv_progress_clear();
    (void)fputs("kvctl: ", stderr);
    rkv_prose_print(stderr, text);
    (void)fputc('\n', stderr);
}

void rkv_import_progress(const char *format, ...)
{
    static uint64_t last_line_ns;
    char text[128];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    rkv_progress("%s", text);

    uint64_t now_ns = rkv_now_ns();
    if (last_line_ns && now_ns - last_line_ns < LINE_PERIOD_NS)
        return;
    if (last_line_ns && !isatty(STDERR_FILENO))
        (void)fprintf(stderr, "kvctl: %s\n", text);
    last_line_ns = now_ns;
}
