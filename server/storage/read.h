/* Gets and scans: the memtables, laid over a snapshot of LMDB. */
#ifndef RKV_SERVER_DISK_READ_H
#define RKV_SERVER_DISK_READ_H

#include "server/storage/parts.h"

/* Waits. `buffer` has RKV_INLINE_BYTES_MAX. */
enum rkv_status rkv_read_job(struct rkv_disk *disk, struct rkv_disk_job *job, char *buffer,
                             struct rkv_error *error);

#endif
