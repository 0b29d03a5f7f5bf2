#include "common/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((format(printf, 3, 0))) static void
describe(struct rkv_error *error, const char *cause, const char *format, va_list arguments)
{
    /* Built aside, because the cause or an argument may be the text being replaced. */
    struct rkv_error built;
    if (vsnprintf(built.text, sizeof built.text, format, arguments) < 0)
        built.text[0] = '\0';
    size_t used = strlen(built.text);
    if (cause)
        (void)snprintf(built.text + used, sizeof built.text - used, ": %s", cause);
    *error = built;
}

enum rkv_status rkv_fail(struct rkv_error *error, enum rkv_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (error)
        describe(error, NULL, format, arguments);
    va_end(arguments);
    return status;
}

enum rkv_status rkv_fail_errno(struct rkv_error *error, enum rkv_status status, int code,
                               const char *format, ...)
{
    char space[128];
    va_list arguments;
    va_start(arguments, format);
    if (error)
        describe(error, strerror_r(code, space, sizeof space), format, arguments);
    va_end(arguments);
    return status;
}

enum rkv_status rkv_fail_within(struct rkv_error *error, enum rkv_status status, const char *format,
                                ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (error)
        describe(error, error->text, format, arguments);
    va_end(arguments);
    return status;
}

static void (*_Atomic report_abort)(const char *message);

void rkv_on_abort(void (*report)(const char *message))
{
    report_abort = report;
}

void rkv_abort(const char *file, int line, const char *condition)
{
    char message[RKV_ERROR_BYTES];
    (void)snprintf(message, sizeof message, "%s:%d: broken invariant: %s", file, line, condition);
    void (*report)(const char *) = report_abort;
    if (report)
        report(message);
    else
        (void)fprintf(stderr, "rdmakv: %s\n", message);
    abort();
}
