#include "client/tools/shared/progress.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/clock.h"

static uint64_t next_ns;
static bool shown;

void rkv_progress(const char *format, ...)
{
    uint64_t now_ns = rkv_now_ns();
    if (now_ns < next_ns)
        return;
    next_ns = now_ns + 100 * RKV_NS_PER_MS;
    if (!isatty(STDERR_FILENO))
        return;
    va_list arguments;
    va_start(arguments, format);
    (void)fputs("\r\033[K", stderr);
    (void)vfprintf(stderr, format, arguments);
    va_end(arguments);
    shown = true;
}

void rkv_progress_clear(void)
{
    if (shown)
        (void)fputs("\r\033[K", stderr);
    shown = false;
    next_ns = 0;
}
