/* The backlog's older part. While a follower is away or far behind, the spans that are about to
 * leave the ring are written to the disk, each to a segment of its own.
 *
 * What they hold and their checksums are known only in memory. So they are never synced, and the
 * next start drops them like any segment that the index does not refer to. */
#ifndef RKV_SERVER_DISK_ARCHIVE_H
#define RKV_SERVER_DISK_ARCHIVE_H

#include "server/storage/parts.h"

/* Opens none unless `sharing` asks for one. Starts its thread. */
enum rkv_status rkv_archive_open(struct rkv_disk *disk, struct rkv_error *error);

/* The rest accept NULL. */
void rkv_archive_close(struct rkv_archive *archive);

/* The backlog has a span that is due. */
void rkv_archive_wake(struct rkv_archive *archive);

/* What its segments take. */
uint64_t rkv_archive_bytes(const struct rkv_archive *archive);

/* Waits: does the work of an RKV_JOB_READ_LOG. */
enum rkv_status rkv_archive_read(struct rkv_archive *archive, struct rkv_log_read *read,
                                 struct rkv_error *error);

#endif
