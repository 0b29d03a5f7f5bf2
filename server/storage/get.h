/* One thread's gets, and its reads of long values. Many are at the device at a time. */
#ifndef RKV_SERVER_DISK_GET_H
#define RKV_SERVER_DISK_GET_H

#include "server/storage/read.h"

#define RKV_BLOB_READS_MAX 8

struct rkv_getter {
    struct rkv_disk *disk;
    struct rkv_range_reader reader;
    /* For each of the reader's reads that is running. */
    struct {
        struct rkv_disk_job *job;
        struct rkv_disk_item item;
        uint32_t sum;
    } waiting[RKV_IO_DEPTH];
};

/* Calls a job's done(). */
void rkv_job_end(struct rkv_disk *disk, struct rkv_disk_job *job, enum rkv_status status,
                 const struct rkv_error *error);

/* Looks the keys up, which may wait. Ends the gets that need no more, and starts the reads of the
 * others; the reader must have room for those. It overwrites `jobs`. */
void rkv_gets_start(struct rkv_getter *getter, struct rkv_disk_job **jobs, size_t count);

/* Ends a get whose read has ended, and returns whether there was one. */
bool rkv_gets_advance(struct rkv_getter *getter, bool wait);

/* Waits: runs up to RKV_BLOB_READS_MAX jobs of the kind RKV_JOB_READ_BLOB. */
void rkv_blob_reads_run(struct rkv_getter *getter, struct rkv_disk_job *const *jobs, size_t count);

#endif
