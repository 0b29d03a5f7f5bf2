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
 * next start would not find them. So that is a failure too. This looks, and may wait. */
void rkv_health_check_files(struct rkv_disk_health *health);

/* The same for a worker, which must not wait for the disk as a matter of course: it looks only at
 * what the kernel says has changed. */
void rkv_health_watch(struct rkv_disk_health *health);

#endif
