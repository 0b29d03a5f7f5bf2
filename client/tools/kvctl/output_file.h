/* A file that takes its name only when it is complete, so that a failure keeps the old one.
 * It holds values, so only its owner may read it, whoever could read the one that it replaces. */
#ifndef RKV_KVCTL_OUTPUT_FILE_H
#define RKV_KVCTL_OUTPUT_FILE_H

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

#include "common/base/error.h"

struct rkv_output_file {
    FILE *stream;
    char path[PATH_MAX];
    char draft[PATH_MAX + 16]; /* empty for a device or pipe, which is written in place */
};

/* Such a path is not for rkv_output_open(). */
bool rkv_output_is_stdout(const char *path);

/* One at a time. */
enum rkv_status rkv_output_open(struct rkv_output_file *file, const char *path,
                                struct rkv_error *error);

/* Keeps the file if `status` is RKV_OK and every write succeeded. Returns the first failure. */
enum rkv_status rkv_output_close(struct rkv_output_file *file, enum rkv_status status,
                                 struct rkv_error *error);

#endif
