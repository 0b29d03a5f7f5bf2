/* Keys in order: the trees and the memtables, merged. Values are read ahead of the visits. */
#ifndef RKV_SERVER_DISK_SCAN_H
#define RKV_SERVER_DISK_SCAN_H

#include "server/storage/read.h"

/* A key that has been found, and awaits its value or its turn. */
struct rkv_scanned_key {
    struct rkv_resolved resolved;
    bool reading;
    enum rkv_status status;
    struct rkv_error error;
    uint8_t key[RKV_KEY_BYTES_MAX];
};

/* Memory for one scan at a time. It need not be cleared. */
struct rkv_scanner {
    struct rkv_key_cursor cursors[RKV_TREES_MAX];
    struct rkv_scanned_key ahead[RKV_IO_DEPTH];
    size_t resume_bytes; /* if not 0: the segment of this key was dropped, and it ended there */
    uint8_t resume[RKV_KEY_BYTES_MAX];
};

/* Both wait, and leave it to the caller to end the job. The second is for a snapshot whose segments
 * are all kept. */
enum rkv_status rkv_scan_job(struct rkv_scanner *scanner, struct rkv_range_reader *reader,
                             struct rkv_disk *disk, struct rkv_disk_job *job,
                             struct rkv_error *error);
enum rkv_status rkv_scan_snapshot(struct rkv_scanner *scanner, struct rkv_range_reader *reader,
                                  struct rkv_disk_snapshot *snapshot, struct rkv_disk_job *job,
                                  struct rkv_error *error);

#endif
