/* Importing an RDB file. */
#ifndef RKV_KVCTL_IMPORT_FILE_H
#define RKV_KVCTL_IMPORT_FILE_H

#include "client/tools/kvctl/import/target.h"

/* A `path` of "-" is standard input. It stops writing once rkv_import_must_stop(), and still gives
 * RKV_OK. */
enum rkv_status rkv_import_file(struct rkv_import_target *target, const char *path);

#endif
