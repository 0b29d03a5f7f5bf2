/* The thread that gets back the space of overwritten and deleted values. It copies what is live out
 * of the sparsest segments, and a checkpoint points the index at the copies. A segment with nothing
 * live needs no collector: the checkpoint drops it.
 *
 * It rests as long as it has worked, so it takes at most half of the device's time. Only when
 * garbage passes its limit does it stop resting, and then writers are held to its pace. */
#ifndef RKV_SERVER_DISK_COLLECTOR_H
#define RKV_SERVER_DISK_COLLECTOR_H

#include "server/storage/parts.h"

/* Starts the thread. */
enum rkv_status rkv_collector_open(struct rkv_disk *disk, struct rkv_error *error);
void rkv_collector_close(struct rkv_collector *collector);

void rkv_collector_wake(struct rkv_collector *collector);

/* The disk is full: it takes every segment that is worth it, without rest. */
void rkv_collector_hurry(struct rkv_collector *collector);

/* Whether hurrying will make room. */
bool rkv_collector_is_hopeful(struct rkv_collector *collector);

/* How many bytes may have been written since the start, to the stream and as long values, before a
 * writer must wait. */
uint64_t rkv_collector_allowance(const struct rkv_collector *collector);

#endif
