/* Making room within --disk-budget, where that is allowed, by deleting keys as a client would.
 *
 * Victims come from a sample of neighbouring keys, round and round the key space: first those that
 * are not in memory, then those not lately used, and among equals the longest unwritten. */
#ifndef RKV_SERVER_DISK_EVICT_H
#define RKV_SERVER_DISK_EVICT_H

#include "server/engine/parts.h"

/* For the janitor. Returns whether there is more to do at once. */
bool rkv_disk_evict_some(struct rkv_engine *engine, struct rkv_disk_use use);

#endif
