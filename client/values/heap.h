/* The client's memory for values. A heap hands out bytes and lets go of them all at once. Its
 * blocks return to a stock, so that a steady run of calls needs no allocation and no page fault. */
#ifndef RKV_CLIENT_HEAP_H
#define RKV_CLIENT_HEAP_H

#include <stddef.h>
#include <stdint.h>

#define RKV_BLOCK_ORDERS 31

struct rkv_block;

/* All zeros is an empty stock. It keeps at most 256 MiB, and frees blocks that go unused. */
struct rkv_stock {
    struct rkv_block *blocks[RKV_BLOCK_ORDERS]; /* of 2^n bytes, the latest used first */
    size_t bytes;
    uint64_t clears;
};

/* All zeros but for `stock` is an empty heap. It may be moved. */
struct rkv_heap {
    struct rkv_stock *stock;
    struct rkv_block *blocks;
    uint8_t *next;
    size_t left;
};

void rkv_stock_free(struct rkv_stock *stock);

void *rkv_heap_grow(struct rkv_heap *heap, size_t bytes);
void rkv_heap_clear(struct rkv_heap *heap);

/* Moves the blocks of `from` to `heap`. */
void rkv_heap_absorb(struct rkv_heap *heap, struct rkv_heap *from);

/* What rkv_heap_take() would return for these bytes, without taking them. */
static inline void *rkv_heap_room(struct rkv_heap *heap, size_t bytes)
{
    return bytes <= heap->left ? heap->next : rkv_heap_grow(heap, bytes);
}

/* `bytes` is 1 to 1 GiB. The result is aligned to 16, or NULL without memory. */
static inline void *rkv_heap_take(struct rkv_heap *heap, size_t bytes)
{
    void *room = rkv_heap_room(heap, bytes);
    if (room) {
        size_t taken = (bytes + 15) & ~(size_t)15;
        heap->next += taken;
        heap->left -= taken;
    }
    return room;
}

#endif
