/* Reads a key's whole value from the disk, for a repair. Damage that it meets starts no other. */
#ifndef RKV_SERVER_REPLICATION_VALUE_READ_H
#define RKV_SERVER_REPLICATION_VALUE_READ_H

#include "server/storage/disk.h"

struct rkv_value_read {
    /* Set by the caller; the rest starts as zeros. */
    struct rkv_disk *disk;
    struct rkv_bytes key;
    uint64_t version;                          /* that the key must have; 0 for any */
    void (*done)(struct rkv_value_read *read); /* on a thread of the disk's */

    /* RKV_NOT_FOUND if the key is gone, has another version, or changed while it was read. An
     * expired key counts, since a change of TTL may be on its way. */
    enum rkv_status status;
    struct rkv_error error;
    bool has_head; /* so after RKV_CORRUPT, only the value is damaged */
    struct rkv_disk_item head;
    struct iovec value; /* for the caller to free, whatever the status */
    uint64_t digest;    /* rkv_value_digest(), with the seed 0 */

    struct rkv_disk_job job;
};

void rkv_value_read_start(struct rkv_value_read *read);

#endif
