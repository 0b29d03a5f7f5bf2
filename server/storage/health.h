/* Whether the disk has failed. Once it has, nothing more is accepted or acknowledged. */
#ifndef RKV_SERVER_DISK_HEALTH_H
#define RKV_SERVER_DISK_HEALTH_H

#include "server/storage/parts.h"

enum rkv_status rkv_health_open(struct rkv_disk *disk, struct rkv_error *error);
void rkv_health_close(struct rkv_disk_health *health);

void rkv_health_fail(struct rkv_disk_health *health, const struct rkv_error *cause);

/* The first cause, or NULL. */
const char *rkv_health_failure(const struct rkv_disk_health *health);

/* RKV_IO if it has failed. */
enum rkv_status rkv_health_check(const struct rkv_disk_health *health, struct rkv_error *error);

/* Writes and syncs of an open file go on succeeding after it is deleted, moved or replaced, but the
 * next start would not find them. So that is a failure too. The log checks its own files. */
void rkv_health_check_files(struct rkv_disk_health *health);
void rkv_health_fail_for_file(struct rkv_disk_health *health, const struct rkv_folder *folder,
                              const char *name);

/* Whether a name in the directory may have gone since the last call. Looking names up can wait for
 * the disk, which a worker must not do as a matter of course; this does not. */
bool rkv_health_names_changed(struct rkv_disk_health *health);

#endif
