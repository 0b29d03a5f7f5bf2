#include "client/values/pool.h"

#include <stdlib.h>

#include "common/base/util.h"

#define ORDER_MIN 12
#define ORDER_GROWN_MAX 20 /* a pool's blocks double up to this */
#define CACHE_BYTES_MAX (256 * RKV_MIB)
#define SWEEP_EVERY 1024 /* clears; a block that went unused for so many is freed */

/* Sizes are powers of two so that blocks are easy to reuse. The untouched pages cost nothing. */
struct rkv_pool_block {
    struct rkv_pool_block *next;
    uint64_t used_at;
    unsigned order;
    _Alignas(64) uint8_t bytes[];
};

static void free_list(struct rkv_block_cache *cache, struct rkv_pool_block **list)
{
    while (*list) {
        struct rkv_pool_block *block = *list;
        *list = block->next;
        cache->bytes -= (size_t)1 << block->order;
        free(block);
    }
}

void rkv_block_cache_free(struct rkv_block_cache *cache)
{
    for (unsigned order = 0; order < RKV_BLOCK_ORDERS; order++)
        free_list(cache, &cache->blocks[order]);
}

static void sweep(struct rkv_block_cache *cache)
{
    for (unsigned order = ORDER_MIN; order < RKV_BLOCK_ORDERS; order++) {
        struct rkv_pool_block **list = &cache->blocks[order];
        while (*list && cache->clears - (*list)->used_at <= SWEEP_EVERY)
            list = &(*list)->next;
        free_list(cache, list);
    }
}

void *rkv_pool_grow(struct rkv_pool *pool, size_t bytes)
{
    unsigned order =
        pool->blocks ? (unsigned)rkv_min(pool->blocks->order + 1, ORDER_GROWN_MAX) : ORDER_MIN;
    while ((size_t)1 << order < bytes)
        order++;
    RKV_ASSERT(order < RKV_BLOCK_ORDERS);
    size_t capacity = (size_t)1 << order;
    struct rkv_pool_block *block = pool->cache->blocks[order];
    if (block) {
        pool->cache->blocks[order] = block->next;
        pool->cache->bytes -= capacity;
    } else {
        block = aligned_alloc(_Alignof(struct rkv_pool_block), sizeof *block + capacity);
        if (!block)
            return NULL;
        block->order = order;
    }
    block->next = pool->blocks;
    pool->blocks = block;
    pool->next = block->bytes;
    pool->left = capacity;
    return pool->next;
}

void rkv_pool_clear(struct rkv_pool *pool)
{
    struct rkv_block_cache *cache = pool->cache;
    while (pool->blocks) {
        struct rkv_pool_block *block = pool->blocks;
        size_t capacity = (size_t)1 << block->order;
        pool->blocks = block->next;
        if (cache->bytes + capacity > CACHE_BYTES_MAX) {
            free(block);
            continue;
        }
        block->used_at = cache->clears;
        block->next = cache->blocks[block->order];
        cache->blocks[block->order] = block;
        cache->bytes += capacity;
    }
    pool->next = NULL;
    pool->left = 0;
    if (++cache->clears % SWEEP_EVERY == 0)
        sweep(cache);
}

void rkv_pool_absorb(struct rkv_pool *pool, struct rkv_pool *from)
{
    while (from->blocks) {
        struct rkv_pool_block *block = from->blocks;
        from->blocks = block->next;
        block->next = pool->blocks;
        pool->blocks = block;
    }
    from->next = NULL;
    from->left = 0;
}
