/* The standard streams of a program. Not for the library, whose caller owns them. */
#ifndef RKV_COMMON_STREAMS_H
#define RKV_COMMON_STREAMS_H

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/error.h"

/* The first call of main(). If descriptor 0, 1 or 2 is closed, the next socket or file would take
 * its number, and receive what the program prints. This fills it with one that fails every read
 * and write, as the closed one did; /dev/null would let lost output pass for written. */
static inline enum rkv_status rkv_streams_reserve(struct rkv_error *error)
{
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0 && open("/", O_PATH) != descriptor)
            return rkv_fail_errno(error, RKV_IO, errno, "reserve the closed descriptor %d",
                                  descriptor);
    return RKV_OK;
}

/* Closes standard output, and fails if anything printed there was lost. Call it straight after the
 * last write, while errno still has that one's cause. */
static inline enum rkv_status rkv_stdout_close(struct rkv_error *error)
{
    bool lost = ferror(stdout);
    if (fclose(stdout) != 0 || lost)
        return rkv_fail_errno(error, RKV_IO, errno, "write standard output");
    return RKV_OK;
}

#endif
