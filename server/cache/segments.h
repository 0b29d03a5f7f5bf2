/* The index's memory: pages of the heap, cut into segments of 16 KiB. A page whose segments are all
 * free goes back to the heap. Any thread may make these calls. */
#ifndef RKV_SERVER_SEGMENTS_H
#define RKV_SERVER_SEGMENTS_H

#include "server/cache/heap.h"

struct rkv_segments;

/* It begins with the arena's first `pages`, less the `used_bytes` at their start. NULL if there is
 * no memory. */
struct rkv_segments *rkv_segments_open(struct rkv_heap *heap, uint64_t arena_bytes, uint32_t pages,
                                       uint64_t used_bytes);
void rkv_segments_close(struct rkv_segments *segments);
void rkv_segments_carry(struct rkv_segments *segments, uint64_t arena_bytes,
                        struct rkv_image *image);

/* Returns a location, or 0 if there is no room. */
uint64_t rkv_segments_take(struct rkv_segments *segments);
void rkv_segments_give(struct rkv_segments *segments, uint64_t location);

/* Makes sure that one is free, and returns whether that worked. */
bool rkv_segments_stock(struct rkv_segments *segments);

/* Whether the index has lacked a page since the last call of rkv_segments_refill(), which takes one
 * if the heap has it. */
bool rkv_segments_lack_a_page(const struct rkv_segments *segments);
void rkv_segments_refill(struct rkv_segments *segments);

uint64_t rkv_segments_used_bytes(const struct rkv_segments *segments);

#endif
