#include "server/cache/segments.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/util.h"

#define PER_PAGE 64
_Static_assert(PER_PAGE *RKV_SEGMENT_BYTES == RKV_PAGE_BYTES, "a word has a bit for each");

struct rkv_segments {
    struct rkv_heap *heap;
    atomic_bool lacking;
    _Atomic uint64_t used_bytes;

    pthread_mutex_t mutex;
    uint64_t free_count;
    uint32_t lowest_page; /* no lower one has a free segment */
    uint64_t free_bits[]; /* of each page of the arena */
};

static void add_free(struct rkv_segments *segments, uint32_t page, uint64_t bits)
{
    if (!segments->free_count || page < segments->lowest_page)
        segments->lowest_page = page;
    segments->free_bits[page] |= bits;
    segments->free_count += (uint64_t)__builtin_popcountll(bits);
}

struct rkv_segments *rkv_segments_open(struct rkv_heap *heap, uint64_t arena_bytes, uint32_t pages,
                                       uint64_t used_bytes)
{
    struct rkv_segments *made =
        calloc(1, sizeof *made + arena_bytes / RKV_PAGE_BYTES * sizeof *made->free_bits);
    if (!made)
        return NULL;
    made->heap = heap;
    made->used_bytes = used_bytes;
    made->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    for (uint64_t i = used_bytes / RKV_SEGMENT_BYTES; i < (uint64_t)pages * PER_PAGE; i++)
        add_free(made, (uint32_t)(i / PER_PAGE), 1ULL << i % PER_PAGE);
    return made;
}

void rkv_segments_close(struct rkv_segments *segments)
{
    free(segments);
}

void rkv_segments_carry(struct rkv_segments *segments, uint64_t arena_bytes,
                        struct rkv_image *image)
{
    RKV_CARRY(image, "segments.used_bytes", segments->used_bytes);
    RKV_CARRY(image, "segments.free_count", segments->free_count);
    RKV_CARRY(image, "segments.lowest_page", segments->lowest_page);
    rkv_image_carry(image, "segments.free_bits", segments->free_bits,
                    arena_bytes / RKV_PAGE_BYTES * sizeof *segments->free_bits, 1, 0);
}

/* The mutex is held. */
static bool stock(struct rkv_segments *segments)
{
    uint64_t page = segments->free_count ? 0 : rkv_heap_take_page(segments->heap);
    if (page)
        add_free(segments, (uint32_t)(page / RKV_PAGE_BYTES), UINT64_MAX);
    if (!segments->free_count)
        segments->lacking = true;
    return segments->free_count;
}

uint64_t rkv_segments_take(struct rkv_segments *segments)
{
    uint64_t location = 0;
    rkv_lock(&segments->mutex);
    if (stock(segments)) {
        /* The lowest, so that the higher pages get a chance to empty. */
        while (!segments->free_bits[segments->lowest_page])
            segments->lowest_page++;
        uint64_t *bits = &segments->free_bits[segments->lowest_page];
        location = (uint64_t)segments->lowest_page * RKV_PAGE_BYTES +
                   (uint64_t)__builtin_ctzll(*bits) * RKV_SEGMENT_BYTES;
        *bits &= *bits - 1;
        segments->free_count--;
        segments->used_bytes += RKV_SEGMENT_BYTES;
    }
    rkv_unlock(&segments->mutex);
    return location;
}

void rkv_segments_give(struct rkv_segments *segments, uint64_t location)
{
    uint32_t page = (uint32_t)(location / RKV_PAGE_BYTES);
    rkv_lock(&segments->mutex);
    add_free(segments, page, 1ULL << location / RKV_SEGMENT_BYTES % PER_PAGE);
    segments->used_bytes -= RKV_SEGMENT_BYTES;
    segments->lacking = false;
    if (segments->free_bits[page] == UINT64_MAX) {
        segments->free_bits[page] = 0;
        segments->free_count -= PER_PAGE;
        rkv_heap_return_page(segments->heap, page);
    }
    rkv_unlock(&segments->mutex);
}

bool rkv_segments_stock(struct rkv_segments *segments)
{
    rkv_lock(&segments->mutex);
    bool stocked = stock(segments);
    rkv_unlock(&segments->mutex);
    return stocked;
}

bool rkv_segments_lack_a_page(const struct rkv_segments *segments)
{
    return atomic_load_explicit(&segments->lacking, memory_order_relaxed);
}

void rkv_segments_refill(struct rkv_segments *segments)
{
    rkv_lock(&segments->mutex);
    stock(segments);
    segments->lacking = false;
    rkv_unlock(&segments->mutex);
}

uint64_t rkv_segments_used_bytes(const struct rkv_segments *segments)
{
    return segments->used_bytes;
}
