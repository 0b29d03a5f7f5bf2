/* Emptying a sparse page by moving what is left in it. A moved record keeps its version. */
#ifndef RKV_SERVER_COMPACT_H
#define RKV_SERVER_COMPACT_H

#include "server/cache/cache.h"

/* It starts as zeros, and is for one thread at a time. */
struct rkv_compaction {
    uint64_t from; /* in the page that is being emptied, as rkv_mark_next() takes it; or 0 */
};

/* Begins on the page with the most free bytes that this round of the heap has not tried. False if
 * none has `free_bytes_min`. */
bool rkv_compaction_begin(struct rkv_cache *cache, struct rkv_compaction *compaction,
                          uint32_t free_bytes_min);

/* Moves a few blocks of a compaction that is under way. */
void rkv_compaction_step(struct rkv_cache *cache, struct rkv_compaction *compaction);

#endif
