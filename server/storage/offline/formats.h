/* The formats of a directory that a source can read. */
#ifndef RKV_SERVER_DISK_FORMATS_H
#define RKV_SERVER_DISK_FORMATS_H

#include "server/storage/offline/source.h"

extern const struct rkv_source_format rkv_format_1, rkv_format_2;

static inline const struct rkv_source_format *rkv_format_of(const struct rkv_directory *directory)
{
    return directory->format == 1 ? &rkv_format_1 : &rkv_format_2;
}

#endif
