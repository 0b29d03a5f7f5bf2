/* Hands out the arena in blocks of any multiple of 8 bytes, none of which crosses a page.
 *
 * Each lane (a worker, in practice) keeps the free blocks of its pages in lists by size, and merges
 * neighbours. A page that empties goes back to a pool from which any lane, or the index, can take
 * it. One page of the pool is a spare for moving records out of a sparse page. */
#ifndef RKV_SERVER_HEAP_H
#define RKV_SERVER_HEAP_H

#include "server/cache/arena.h"

#define RKV_BLOCK_BYTES_MIN 32

struct rkv_heap;

/* The first `index_pages` are the index's from the start. */
enum rkv_status rkv_heap_open(struct rkv_arena *arena, uint32_t index_pages, unsigned lanes,
                              struct rkv_heap **heap, struct rkv_error *error);
void rkv_heap_close(struct rkv_heap *heap);
void rkv_heap_carry(struct rkv_heap *heap, struct rkv_image *image);

/* These three return a location, or 0 if there is no room. */
uint64_t rkv_heap_allocate(struct rkv_heap *heap, unsigned lane, uint32_t bytes);
/* May use the spare page. */
uint64_t rkv_heap_allocate_for_move(struct rkv_heap *heap, uint32_t bytes);
/* A page for the index. */
uint64_t rkv_heap_take_page(struct rkv_heap *heap);

void rkv_heap_return_page(struct rkv_heap *heap, uint32_t page);

void rkv_heap_free(struct rkv_heap *heap, uint64_t location, uint32_t bytes);

/* Asks the processor for what freeing the block would look at. */
void rkv_heap_prefetch(const struct rkv_heap *heap, uint64_t location);

/* Whether a block, or with RKV_PAGE_BYTES a page, could be had just now. */
bool rkv_heap_has_room(struct rkv_heap *heap, uint32_t bytes);

/* Both leave out the spare page. While other threads allocate, the free bytes may be too high, but
 * never too low. */
uint64_t rkv_heap_free_bytes(const struct rkv_heap *heap);
uint64_t rkv_heap_capacity_bytes(const struct rkv_heap *heap);

struct rkv_heap_share {
    uint64_t free_bytes;  /* the holes in its pages, and its part of the pool */
    uint64_t allocations; /* ever */
};

/* An estimate, which reads nothing that other lanes often write. */
struct rkv_heap_share rkv_heap_share(const struct rkv_heap *heap, unsigned lane);

/* Makes a page with blocks the lane's, with its holes and all that is freed in it from now on. */
void rkv_heap_adopt(struct rkv_heap *heap, unsigned lane, uint32_t page);

/* 0 for a page of the pool or the index. */
uint32_t rkv_heap_page_used_bytes(const struct rkv_heap *heap, uint32_t page);

/* While a page is locked, none of its blocks is freed. Returns NULL for a page without blocks. */
pthread_mutex_t *rkv_heap_lock_page(struct rkv_heap *heap, uint32_t page);

/* ---- Emptying a page, for one thread at a time */

/* Makes every page a candidate again. */
void rkv_heap_begin_round(struct rkv_heap *heap);

/* Picks the page with the most free bytes, at least `free_bytes_min`, that this round has neither
 * picked nor filled from the spare, and stops allocating from it. */
bool rkv_heap_fence_sparsest(struct rkv_heap *heap, uint32_t free_bytes_min, uint32_t *page);

/* False once the page has emptied. */
bool rkv_heap_is_fenced(const struct rkv_heap *heap, uint32_t page);

/* Allocates from the page again, if it did not empty. */
void rkv_heap_unfence(struct rkv_heap *heap, uint32_t page);

#endif
