/* The manifest says where the log begins. Its file has two copies in separate blocks, which are
 * written one after the other, so neither a crash nor damage to one of them loses it. */
#ifndef RKV_SERVER_DISK_MANIFEST_H
#define RKV_SERVER_DISK_MANIFEST_H

#include "server/storage/directory.h"

enum rkv_status rkv_manifest_read(const struct rkv_folder *root, struct rkv_manifest *manifest,
                                  struct rkv_error *error);

/* Durably. `fd` is its file, which needs no new room after the first time. */
enum rkv_status rkv_manifest_write(const struct rkv_folder *root, int fd,
                                   struct rkv_manifest *manifest, struct rkv_error *error);

#endif
