/* Checkpoints ahead of a stop, so that clients wait only for a short last one. */
#ifndef RKV_SERVER_DISK_SETTLE_H
#define RKV_SERVER_DISK_SETTLE_H

#include "server/storage/disk.h"

/* Waits, on a thread that is no worker, while writes go on. A failure is left for the closing. */
void rkv_disk_settle(struct rkv_disk *disk);

#endif
