#include "client/values/heap.h"

#include <stdlib.h>

#include "common/base/util.h"

#define ORDER_MIN 12
#define ORDER_GROWN_MAX 20 /* a heap's blocks double up to this */
#define STOCK_BYTES_MAX (256 * RKV_MIB)
#define SWEEP_EVERY 1024 /* clears; a block that went unused for so many is freed */

/* Sizes are powers of two so that blocks are easy to reuse. The untouched pages cost nothing. */
struct rkv_block {
    struct rkv_block *next;
    uint64_t used_at;
    unsigned order;
    _Alignas(64) uint8_t bytes[];
};

static void free_list(struct rkv_stock *stock, struct rkv_block **list)
{
    while (*list) {
        struct rkv_block *block = *list;
        *list = block->next;
        stock->bytes -= (size_t)1 << block->order;
        free(block);
    }
}

void rkv_stock_free(struct rkv_stock *stock)
{
    for (unsigned order = 0; order < RKV_BLOCK_ORDERS; order++)
        free_list(stock, &stock->blocks[order]);
}

static void sweep(struct rkv_stock *stock)
{
    for (unsigned order = ORDER_MIN; order < RKV_BLOCK_ORDERS; order++) {
        struct rkv_block **list = &stock->blocks[order];
        while (*list && stock->clears - (*list)->used_at <= SWEEP_EVERY)
            list = &(*list)->next;
        free_list(stock, list);
    }
}

void *rkv_heap_grow(struct rkv_heap *heap, size_t bytes)
{
    unsigned order =
        heap->blocks ? (unsigned)rkv_min(heap->blocks->order + 1, ORDER_GROWN_MAX) : ORDER_MIN;
    while ((size_t)1 << order < bytes)
        order++;
    RKV_ASSERT(order < RKV_BLOCK_ORDERS);
    size_t capacity = (size_t)1 << order;
    struct rkv_block *block = heap->stock->blocks[order];
    if (block) {
        heap->stock->blocks[order] = block->next;
        heap->stock->bytes -= capacity;
    } else {
        block = aligned_alloc(_Alignof(struct rkv_block), sizeof *block + capacity);
        if (!block)
            return NULL;
        block->order = order;
    }
    block->next = heap->blocks;
    heap->blocks = block;
    heap->next = block->bytes;
    heap->left = capacity;
    return heap->next;
}

void rkv_heap_clear(struct rkv_heap *heap)
{
    struct rkv_stock *stock = heap->stock;
    while (heap->blocks) {
        struct rkv_block *block = heap->blocks;
        size_t capacity = (size_t)1 << block->order;
        heap->blocks = block->next;
        if (stock->bytes + capacity > STOCK_BYTES_MAX) {
            free(block);
            continue;
        }
        block->used_at = stock->clears;
        block->next = stock->blocks[block->order];
        stock->blocks[block->order] = block;
        stock->bytes += capacity;
    }
    heap->next = NULL;
    heap->left = 0;
    if (++stock->clears % SWEEP_EVERY == 0)
        sweep(stock);
}

void rkv_heap_absorb(struct rkv_heap *heap, struct rkv_heap *from)
{
    while (from->blocks) {
        struct rkv_block *block = from->blocks;
        from->blocks = block->next;
        block->next = heap->blocks;
        heap->blocks = block;
    }
    from->next = NULL;
    from->left = 0;
}
