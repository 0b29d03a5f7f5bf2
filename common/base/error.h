/* A failure's description. Whoever first recognises it writes it; callers add context. */
#ifndef RKV_COMMON_ERROR_H
#define RKV_COMMON_ERROR_H

#include "rdmakv.h"

#define RKV_ERROR_BYTES 512

struct rkv_error {
    char text[RKV_ERROR_BYTES];
};

/* Each of these returns `status`, and accepts a NULL `error`. */
enum rkv_status rkv_fail(struct rkv_error *error, enum rkv_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Appends ": " and the text of the positive errno value `code`. */
enum rkv_status rkv_fail_errno(struct rkv_error *error, enum rkv_status status, int code,
                               const char *format, ...) __attribute__((format(printf, 4, 5)));

/* Puts the context and ": " in front of what `error` says. */
enum rkv_status rkv_fail_within(struct rkv_error *error, enum rkv_status status, const char *format,
                                ...) __attribute__((format(printf, 3, 4)));

/* Stops the process on a broken internal invariant. Never for bytes from a peer or a disk. */
#define RKV_ASSERT(condition)                                                                      \
    (__builtin_expect(!!(condition), 1) ? (void)0 : rkv_abort(__FILE__, __LINE__, #condition))

_Noreturn void rkv_abort(const char *file, int line, const char *condition);

/* From now on, a failed assertion's message goes to `report` in place of standard error. */
void rkv_on_abort(void (*report)(const char *message));

#endif
