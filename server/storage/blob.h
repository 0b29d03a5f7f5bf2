/* Writing long values. They go to segments of their own kind before their puts go to the log, so
 * that none holds up the commits of others. Those that wait together share one write and one sync.
 */
#ifndef RKV_SERVER_DISK_BLOB_H
#define RKV_SERVER_DISK_BLOB_H

#include "server/storage/packer.h"
#include "server/storage/parts.h"

struct rkv_blob {
    struct rkv_reference reference;
    struct rkv_segment *segment;
    bool was_written;      /* so the segment is held for writing, and otherwise for reading */
    bool unclaimed;        /* no change refers to it yet */
    uint64_t needed_until; /* the position after the one that does */
};

enum rkv_status rkv_blobs_open(struct rkv_disk *disk, struct rkv_error *error);
void rkv_blobs_close(struct rkv_blobs *blobs);

/* How many bytes of values are best written together. */
uint64_t rkv_blobs_round_bytes(struct rkv_blobs *blobs);

/* Waits: writes the value of each job, and sets its `blob`; all or none. They are durable on
 * return, or on a disk without `sync` after the next rkv_blobs_sync(). */
enum rkv_status rkv_blobs_write(struct rkv_blobs *blobs, struct rkv_packer *packer,
                                struct rkv_disk_job *const *jobs, size_t count,
                                struct rkv_error *error);

/* Waits. A failure fails the disk. */
enum rkv_status rkv_blobs_sync(struct rkv_blobs *blobs);

/* For a reader, who gives up its hold of the segment. NULL if there is no memory. */
struct rkv_blob *rkv_blob_keep(struct rkv_segment *segment);

#endif
