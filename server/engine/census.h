/* Clearing the marks of buckets whose keys are no longer on the disk alone, so that a miss there is
 * known for one again. A mark does not say which keys it stands for, so a census starts afresh: it
 * makes every mark provisional, marks the buckets of the keys that a scan finds outside memory, and
 * clears what is still provisional. It runs only when what it can save pays for that. */
#ifndef RKV_SERVER_CENSUS_H
#define RKV_SERVER_CENSUS_H

#include "server/engine/parts.h"

/* NULL if there is no memory. */
struct rkv_census *rkv_census_open(struct rkv_engine *engine);
void rkv_census_close(struct rkv_census *census);

/* From any thread: a mark has sent a request to the disk for nothing. */
void rkv_census_note_miss(struct rkv_census *census);

/* ---- For the warmer, on the janitor's thread */

/* Runs a round if one is due, and returns whether there is more to do. *cold is as in struct
 * rkv_warmth_report, and `removals` as in struct rkv_disk_use. */
bool rkv_census_some(struct rkv_census *census, uint64_t removals, atomic_bool *cold);

/* Gives up one that has begun. */
void rkv_census_abandon(struct rkv_census *census);

/* Once every key has been seen: clears some provisional marks, and returns the next position. */
uint32_t rkv_clear_unwarmed(struct rkv_cache *cache, uint32_t position);

#endif
