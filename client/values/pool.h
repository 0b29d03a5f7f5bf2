/* The client's memory for values. A pool hands out bytes and lets go of them all at once. Its
 * blocks return to a cache, so that a steady run of calls needs no allocation and no page fault. */
#ifndef RKV_CLIENT_POOL_H
#define RKV_CLIENT_POOL_H

#include <stddef.h>
#include <stdint.h>

#define RKV_BLOCK_ORDERS 31

struct rkv_pool_block;

/* All zeros is an empty cache. It keeps at most 256 MiB, and frees blocks that go unused. */
struct rkv_block_cache {
    struct rkv_pool_block *blocks[RKV_BLOCK_ORDERS]; /* of 2^n bytes, the latest used first */
    size_t bytes;
    uint64_t clears;
};

/* All zeros but for `cache` is an empty pool. It may be moved. */
struct rkv_pool {
    struct rkv_block_cache *cache;
    struct rkv_pool_block *blocks;
    uint8_t *next;
    size_t left;
};

void rkv_block_cache_free(struct rkv_block_cache *cache);

void *rkv_pool_grow(struct rkv_pool *pool, size_t bytes);
void rkv_pool_clear(struct rkv_pool *pool);

/* Moves the blocks of `from` to `pool`. */
void rkv_pool_absorb(struct rkv_pool *pool, struct rkv_pool *from);

/* What rkv_pool_take() would return for these bytes, without taking them. */
static inline void *rkv_pool_room(struct rkv_pool *pool, size_t bytes)
{
    return bytes <= pool->left ? pool->next : rkv_pool_grow(pool, bytes);
}

/* `bytes` is 1 to 1 GiB. The result is aligned to 16, or NULL without memory. */
static inline void *rkv_pool_take(struct rkv_pool *pool, size_t bytes)
{
    void *room = rkv_pool_room(pool, bytes);
    if (room) {
        size_t taken = (bytes + 15) & ~(size_t)15;
        pool->next += taken;
        pool->left -= taken;
    }
    return room;
}

#endif
