/* The file HOT: bytes that the engine leaves for its next start. It is never synced, and nothing
 * else in the directory depends on it, so it may be lost or damaged at any time. */
#ifndef RKV_SERVER_DISK_HINTS_H
#define RKV_SERVER_DISK_HINTS_H

#include "common/base/util.h"

#define RKV_HINTS_BYTES_MAX (16 * RKV_MIB)

/* With no bytes, it removes the file. */
enum rkv_status rkv_hints_write(const char *directory, struct rkv_bytes hints,
                                struct rkv_error *error);

/* RKV_NOT_FOUND with no file, and RKV_CORRUPT with a damaged one. After RKV_OK, free *hints. */
enum rkv_status rkv_hints_read(const char *directory, uint8_t **hints, size_t *bytes,
                               struct rkv_error *error);

#endif
