#include "server/cache/heap.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/util.h"

#define SPARE_PAGES 1
#define EXACT_CLASSES 128 /* one for each size under 1 KiB, then 16 to each doubling */
#define CLASSES (EXACT_CLASSES + 10 * 16 + 1)
#define CLASS_WORDS ((CLASSES + 63) / 64)
#define PAGES_PER_SEARCH 4096

/* The start of a free block, in the arena. Its last word repeats `bytes`. A block too short for the
 * links is in no list, and waits for a neighbour to be freed. */
struct hole {
    uint64_t bytes, next, previous;
};

struct lane {
    _Alignas(64) pthread_mutex_t mutex;
    _Atomic uint64_t free_bytes, allocations;
    _Atomic uint64_t bytes_allocated, bytes_freed; /* ever, under this lock */
    uint64_t occupied[CLASS_WORDS];
    uint64_t first[CLASSES];
};

/* Neighbours belong to different workers, so each has its own cache line. */
struct page {
    _Alignas(64) struct lane
        *_Atomic lane; /* whose lock guards the page; NULL in the pool and the index */
    _Atomic uint32_t used_bytes;
    uint32_t next_in_pool;
    uint32_t round; /* the last in which it was no candidate */
    atomic_bool fenced;
};

struct rkv_heap {
    uint8_t *base;
    struct rkv_pager *pager;
    uint32_t page_count;
    unsigned lane_count;
    struct page *pages;
    struct lane *lanes;
    uint64_t *edges; /* a bit for each 8 bytes, set at the first and last of a free block */
    uint32_t round, search_from;

    _Alignas(64) pthread_mutex_t pool_mutex;
    uint32_t first_in_pool;
    _Atomic uint32_t pool_pages, index_pages;
};

static size_t edge_bytes(const struct rkv_heap *heap)
{
    return (size_t)heap->page_count * (RKV_PAGE_BYTES / 64);
}

static struct hole *hole_at(const struct rkv_heap *heap, uint64_t location)
{
    return (struct hole *)(void *)(heap->base + location);
}

static uint64_t *word_before(const struct rkv_heap *heap, uint64_t location)
{
    return (uint64_t *)(void *)(heap->base + location - 8);
}

static struct page *page_at(const struct rkv_heap *heap, uint64_t location)
{
    return &heap->pages[location / RKV_PAGE_BYTES];
}

static bool is_edge(const struct rkv_heap *heap, uint64_t location)
{
    return heap->edges[location / 512] >> (location / 8 % 64) & 1;
}

static void set_edges(struct rkv_heap *heap, uint64_t location, uint64_t bytes, bool set)
{
    const uint64_t ends[] = {location, location + bytes - 8};
    for (int i = 0; i < 2; i++) {
        uint64_t bit = 1ULL << (ends[i] / 8 % 64), *word = &heap->edges[ends[i] / 512];
        *word = set ? *word | bit : *word & ~bit;
    }
}

static unsigned class_of(uint64_t bytes)
{
    if (bytes < 1024)
        return (unsigned)bytes / 8;
    unsigned doubling = 63 - (unsigned)__builtin_clzll(bytes);
    return EXACT_CLASSES + (doubling - 10) * 16 + (unsigned)(bytes >> (doubling - 4)) % 16;
}

static void list_hole(struct rkv_heap *heap, struct lane *lane, uint64_t location)
{
    struct hole *hole = hole_at(heap, location);
    if (hole->bytes < RKV_BLOCK_BYTES_MIN || page_at(heap, location)->fenced)
        return;
    unsigned class = class_of(hole->bytes);
    hole->previous = 0;
    hole->next = lane->first[class];
    if (hole->next)
        hole_at(heap, hole->next)->previous = location;
    lane->first[class] = location;
    lane->occupied[class / 64] |= 1ULL << class % 64;
}

static void unlist_hole(struct rkv_heap *heap, struct lane *lane, uint64_t location)
{
    const struct hole *hole = hole_at(heap, location);
    if (hole->bytes < RKV_BLOCK_BYTES_MIN || page_at(heap, location)->fenced)
        return;
    unsigned class = class_of(hole->bytes);
    if (hole->next)
        hole_at(heap, hole->next)->previous = hole->previous;
    if (hole->previous)
        hole_at(heap, hole->previous)->next = hole->next;
    else
        lane->first[class] = hole->next;
    if (!lane->first[class])
        lane->occupied[class / 64] &= ~(1ULL << class % 64);
}

/* Only the holder of the lane's lock changes these counts; others read them as estimates. */
static void count_free(struct lane *lane, uint64_t more, uint64_t fewer)
{
    uint64_t bytes = atomic_load_explicit(&lane->free_bytes, memory_order_relaxed);
    atomic_store_explicit(&lane->free_bytes, bytes + more - fewer, memory_order_relaxed);
}

static void count_used(struct page *page, uint32_t more, uint32_t fewer)
{
    uint32_t bytes = atomic_load_explicit(&page->used_bytes, memory_order_relaxed);
    atomic_store_explicit(&page->used_bytes, bytes + more - fewer, memory_order_relaxed);
}

static void add_hole(struct rkv_heap *heap, struct lane *lane, uint64_t location, uint64_t bytes)
{
    hole_at(heap, location)->bytes = bytes;
    *word_before(heap, location + bytes) = bytes;
    set_edges(heap, location, bytes, true);
    list_hole(heap, lane, location);
    count_free(lane, bytes, 0);
}

static uint64_t remove_hole(struct rkv_heap *heap, struct lane *lane, uint64_t location)
{
    uint64_t bytes = hole_at(heap, location)->bytes;
    unlist_hole(heap, lane, location);
    set_edges(heap, location, bytes, false);
    count_free(lane, 0, bytes);
    return bytes;
}

static uint64_t find_hole(const struct rkv_heap *heap, const struct lane *lane, uint32_t bytes)
{
    /* Its own class first: an overwrite usually leaves a hole of just the right size. */
    unsigned class = class_of(bytes);
    if (lane->first[class] && hole_at(heap, lane->first[class])->bytes >= bytes)
        return lane->first[class];
    class += 1;
    for (unsigned word = class / 64; word < CLASS_WORDS; word++) {
        uint64_t bits = lane->occupied[word] & (word == class / 64 ? ~0ULL << class % 64 : ~0ULL);
        if (bits)
            return lane->first[word * 64 + (unsigned)__builtin_ctzll(bits)];
    }
    return 0;
}

static uint64_t pop_page(struct rkv_heap *heap, uint32_t leave)
{
    if (heap->pool_pages <= leave)
        return 0;
    uint32_t page = 0;
    rkv_lock(&heap->pool_mutex);
    if (heap->pool_pages > leave) {
        page = heap->first_in_pool;
        heap->first_in_pool = heap->pages[page].next_in_pool;
        heap->pool_pages--;
    }
    rkv_unlock(&heap->pool_mutex);
    rkv_pager_note_use(heap->pager, (uint64_t)(page + 1) * RKV_PAGE_BYTES);
    return (uint64_t)page * RKV_PAGE_BYTES;
}

static void push_page(struct rkv_heap *heap, uint32_t page)
{
    rkv_lock(&heap->pool_mutex);
    heap->pages[page].next_in_pool = heap->first_in_pool;
    heap->first_in_pool = page;
    heap->pool_pages++;
    rkv_unlock(&heap->pool_mutex);
}

/* Takes a new page only if the pool then keeps `leave`. */
static uint64_t allocate_in(struct rkv_heap *heap, struct lane *lane, uint32_t bytes,
                            uint32_t leave)
{
    rkv_lock(&lane->mutex);
    uint64_t location = find_hole(heap, lane, bytes), found_bytes = RKV_PAGE_BYTES;
    if (location) {
        found_bytes = remove_hole(heap, lane, location);
    } else {
        location = pop_page(heap, leave);
        if (location)
            page_at(heap, location)->lane = lane;
    }
    if (location) {
        if (found_bytes > bytes)
            add_hole(heap, lane, location + bytes, found_bytes - bytes);
        count_used(page_at(heap, location), bytes, 0);
        rkv_bump(&lane->allocations, 1);
        rkv_bump(&lane->bytes_allocated, bytes);
    }
    rkv_unlock(&lane->mutex);
    return location;
}

uint64_t rkv_heap_allocate(struct rkv_heap *heap, unsigned lane, uint32_t bytes)
{
    RKV_ASSERT(bytes >= RKV_BLOCK_BYTES_MIN && bytes % 8 == 0 && lane < heap->lane_count);
    uint64_t location = 0;
    for (unsigned tried = 0; !location && tried < heap->lane_count; tried++) {
        location = allocate_in(heap, &heap->lanes[lane], bytes, SPARE_PAGES);
        lane = lane + 1 == heap->lane_count ? 0 : lane + 1;
    }
    return location;
}

uint64_t rkv_heap_allocate_for_move(struct rkv_heap *heap, uint32_t bytes)
{
    uint64_t location = rkv_heap_allocate(heap, 0, bytes);
    if (!location) {
        location = allocate_in(heap, &heap->lanes[0], bytes, 0);
        /* Or two half-empty pages would be moved into each other for ever. */
        if (location)
            page_at(heap, location)->round = heap->round;
    }
    return location;
}

uint64_t rkv_heap_take_page(struct rkv_heap *heap)
{
    uint64_t location = pop_page(heap, SPARE_PAGES);
    if (location)
        heap->index_pages++;
    return location;
}

void rkv_heap_return_page(struct rkv_heap *heap, uint32_t page)
{
    push_page(heap, page);
    heap->index_pages--;
}

/* Returns the page's lane, locked, or NULL for a page without blocks. */
static struct lane *lock_owner(struct page *page)
{
    for (struct lane *lane; (lane = page->lane);) {
        rkv_lock(&lane->mutex);
        if (page->lane == lane)
            return lane;
        rkv_unlock(&lane->mutex);
    }
    return NULL;
}

void rkv_heap_free(struct rkv_heap *heap, uint64_t location, uint32_t bytes)
{
    struct page *page = page_at(heap, location);
    struct lane *lane = lock_owner(page);
    uint64_t start = location, end = location + bytes;
    RKV_ASSERT(lane && !is_edge(heap, location) && page->used_bytes >= bytes);
    if (start % RKV_PAGE_BYTES && is_edge(heap, start - 8))
        start -= remove_hole(heap, lane, start - *word_before(heap, start));
    if (end % RKV_PAGE_BYTES && is_edge(heap, end))
        end += remove_hole(heap, lane, end);
    count_used(page, 0, bytes);
    rkv_bump(&lane->bytes_freed, bytes);
    if (end - start < RKV_PAGE_BYTES) {
        add_hole(heap, lane, start, end - start);
    } else {
        page->fenced = false;
        page->lane = NULL;
        push_page(heap, (uint32_t)(start / RKV_PAGE_BYTES));
    }
    rkv_unlock(&lane->mutex);
}

void rkv_heap_prefetch(const struct rkv_heap *heap, uint64_t location)
{
    __builtin_prefetch(&heap->edges[location / 512]);
}

bool rkv_heap_has_room(struct rkv_heap *heap, uint32_t bytes)
{
    bool found = heap->pool_pages > SPARE_PAGES;
    for (unsigned i = 0; !found && i < heap->lane_count; i++) {
        rkv_lock(&heap->lanes[i].mutex);
        found = find_hole(heap, &heap->lanes[i], bytes);
        rkv_unlock(&heap->lanes[i].mutex);
    }
    return found;
}

/* A sum of the holes would miss one that is being split, or a page between the pool and a lane.
 * These counts only rise, and frees are read last, so the result is never too low. */
uint64_t rkv_heap_free_bytes(const struct rkv_heap *heap)
{
    uint64_t allocated = 0, freed = 0;
    for (unsigned i = 0; i < heap->lane_count; i++)
        allocated += heap->lanes[i].bytes_allocated;
    for (unsigned i = 0; i < heap->lane_count; i++)
        freed += heap->lanes[i].bytes_freed;
    uint64_t capacity = rkv_heap_capacity_bytes(heap);
    return capacity - rkv_min(capacity, allocated - rkv_min(allocated, freed));
}

uint64_t rkv_heap_capacity_bytes(const struct rkv_heap *heap)
{
    return (uint64_t)(heap->page_count - heap->index_pages - SPARE_PAGES) * RKV_PAGE_BYTES;
}

struct rkv_heap_share rkv_heap_share(const struct rkv_heap *heap, unsigned lane)
{
    uint64_t pooled = (rkv_max(heap->pool_pages, SPARE_PAGES) - SPARE_PAGES) * RKV_PAGE_BYTES;
    return (struct rkv_heap_share){heap->lanes[lane].free_bytes + pooled / heap->lane_count,
                                   heap->lanes[lane].allocations};
}

uint32_t rkv_heap_page_used_bytes(const struct rkv_heap *heap, uint32_t page)
{
    return heap->pages[page].used_bytes;
}

pthread_mutex_t *rkv_heap_lock_page(struct rkv_heap *heap, uint32_t page)
{
    struct lane *lane = lock_owner(&heap->pages[page]);
    return lane ? &lane->mutex : NULL;
}

/* The page is locked. */
static void each_hole(struct rkv_heap *heap, uint32_t page,
                      void (*visit)(struct rkv_heap *, struct lane *, uint64_t))
{
    uint64_t location = (uint64_t)page * RKV_PAGE_BYTES, end = location + RKV_PAGE_BYTES;
    while (location < end) {
        uint64_t bits = heap->edges[location / 512] >> (location / 8 % 64);
        if (!bits) {
            location = location / 512 * 512 + 512;
            continue;
        }
        location += 8 * (uint64_t)__builtin_ctzll(bits);
        visit(heap, heap->pages[page].lane, location);
        location += hole_at(heap, location)->bytes;
    }
}

static void withdraw_hole(struct rkv_heap *heap, struct lane *lane, uint64_t location)
{
    unlist_hole(heap, lane, location);
    count_free(lane, 0, hole_at(heap, location)->bytes);
}

static void deposit_hole(struct rkv_heap *heap, struct lane *lane, uint64_t location)
{
    list_hole(heap, lane, location);
    count_free(lane, hole_at(heap, location)->bytes, 0);
}

void rkv_heap_adopt(struct rkv_heap *heap, unsigned lane, uint32_t page)
{
    struct lane *from = heap->pages[page].lane, *to = &heap->lanes[lane];
    if (!from || from == to)
        return;
    /* In the order of their addresses, as everyone who takes two does. */
    rkv_lock(from < to ? &from->mutex : &to->mutex);
    rkv_lock(from < to ? &to->mutex : &from->mutex);
    if (heap->pages[page].lane == from) {
        each_hole(heap, page, withdraw_hole);
        heap->pages[page].lane = to;
        each_hole(heap, page, deposit_hole);
    }
    rkv_unlock(&from->mutex);
    rkv_unlock(&to->mutex);
}

void rkv_heap_begin_round(struct rkv_heap *heap)
{
    heap->round++;
}

bool rkv_heap_fence_sparsest(struct rkv_heap *heap, uint32_t free_bytes_min, uint32_t *page)
{
    uint32_t best = 0, best_used = RKV_PAGE_BYTES - free_bytes_min + 1;
    for (uint32_t seen = 0; seen < heap->page_count && !(best && seen >= PAGES_PER_SEARCH);
         seen++) {
        heap->search_from = (heap->search_from + 1) % heap->page_count;
        const struct page *candidate = &heap->pages[heap->search_from];
        uint32_t used = candidate->used_bytes;
        if (used && used < best_used && candidate->round != heap->round) {
            best = heap->search_from;
            best_used = used;
        }
    }
    pthread_mutex_t *mutex = best ? rkv_heap_lock_page(heap, best) : NULL;
    if (!mutex)
        return false;
    each_hole(heap, best, unlist_hole);
    heap->pages[best].fenced = true;
    heap->pages[best].round = heap->round;
    *page = best;
    rkv_unlock(mutex);
    return true;
}

bool rkv_heap_is_fenced(const struct rkv_heap *heap, uint32_t page)
{
    return heap->pages[page].fenced;
}

void rkv_heap_unfence(struct rkv_heap *heap, uint32_t page)
{
    pthread_mutex_t *mutex = rkv_heap_lock_page(heap, page);
    if (!mutex)
        return;
    if (heap->pages[page].fenced) {
        heap->pages[page].fenced = false;
        each_hole(heap, page, list_hole);
    }
    rkv_unlock(mutex);
}

static unsigned lanes_in(const struct rkv_image *image)
{
    return (unsigned)(rkv_image_find(image, "heap.lane.free_bytes").size / sizeof(uint64_t));
}

/* As a number from 1, with 0 for none. */
static void carry_owners(struct rkv_heap *heap, struct rkv_image *image)
{
    uint32_t *owners = calloc(heap->page_count, sizeof *owners), used_pages = 0;
    if (!owners) {
        rkv_image_fail(image, "heap.page.lane");
        return;
    }
    for (uint32_t i = 0; i < heap->page_count; i++)
        owners[i] = heap->pages[i].lane ? (uint32_t)(heap->pages[i].lane - heap->lanes) + 1 : 0;
    rkv_image_carry(image, "heap.page.lane", owners, heap->page_count * sizeof *owners, 1, 0);
    for (uint32_t i = 0; rkv_image_is_loading(image) && i < heap->page_count; i++) {
        if (owners[i] > heap->lane_count) {
            rkv_image_fail(image, "heap.page.lane");
        } else if (owners[i]) {
            heap->pages[i].lane = &heap->lanes[owners[i] - 1];
            used_pages = i + 1;
        }
    }
    if (used_pages)
        rkv_pager_note_use(heap->pager, (uint64_t)used_pages * RKV_PAGE_BYTES);
    free(owners);
}

void rkv_heap_carry(struct rkv_heap *heap, struct rkv_image *image)
{
    unsigned lanes = rkv_image_is_loading(image) ? lanes_in(image) : heap->lane_count;
    /* A compaction does not go on in the next server. */
    for (uint32_t i = 0; i < heap->page_count; i++)
        if (heap->pages[i].fenced)
            rkv_heap_unfence(heap, i);
    RKV_CARRY(image, "heap.first_in_pool", heap->first_in_pool);
    RKV_CARRY(image, "heap.pool_pages", heap->pool_pages);
    RKV_CARRY(image, "heap.index_pages", heap->index_pages);
    RKV_CARRY_EACH(image, "heap.page.used_bytes", heap->pages, heap->page_count, used_bytes);
    RKV_CARRY_EACH(image, "heap.page.next_in_pool", heap->pages, heap->page_count, next_in_pool);
    carry_owners(heap, image);
    RKV_CARRY_EACH(image, "heap.lane.free_bytes", heap->lanes, lanes, free_bytes);
    RKV_CARRY_EACH(image, "heap.lane.bytes_allocated", heap->lanes, lanes, bytes_allocated);
    RKV_CARRY_EACH(image, "heap.lane.bytes_freed", heap->lanes, lanes, bytes_freed);
    RKV_CARRY_EACH(image, "heap.lane.occupied", heap->lanes, lanes, occupied);
    RKV_CARRY_EACH(image, "heap.lane.first", heap->lanes, lanes, first);
}

enum rkv_status rkv_heap_open(struct rkv_arena *arena, uint32_t index_pages, unsigned lanes,
                              struct rkv_heap **heap, struct rkv_error *error)
{
    /* If the last server had more, those stay until their pages have been adopted. */
    if (arena->image)
        lanes = (unsigned)rkv_max(lanes, lanes_in(arena->image));
    struct rkv_heap *made = aligned_alloc(_Alignof(struct rkv_heap), sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the allocator");
    *made = (struct rkv_heap){
        .base = arena->base,
        .pager = arena->pager,
        .page_count = (uint32_t)(arena->geometry.arena_bytes / RKV_PAGE_BYTES),
        .lane_count = lanes,
        .pool_mutex = PTHREAD_MUTEX_INITIALIZER,
        .index_pages = index_pages,
    };
    made->pages = rkv_map_zeros(made->page_count * sizeof *made->pages);
    made->lanes = aligned_alloc(_Alignof(struct lane), lanes * sizeof *made->lanes);
    made->edges = rkv_arena_table(arena, "table.edges", edge_bytes(made));
    if (!made->pages || !made->lanes || !made->edges) {
        rkv_heap_close(made);
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the allocator's tables");
    }
    for (unsigned i = 0; i < lanes; i++)
        made->lanes[i] = (struct lane){.mutex = PTHREAD_MUTEX_INITIALIZER};
    for (uint32_t page = made->page_count; page-- > index_pages;)
        push_page(made, page);
    rkv_pager_note_use(made->pager, (uint64_t)index_pages * RKV_PAGE_BYTES);
    *heap = made;
    return RKV_OK;
}

void rkv_heap_close(struct rkv_heap *heap)
{
    if (!heap)
        return;
    free(heap->lanes);
    rkv_unmap(heap->pages, heap->page_count * sizeof *heap->pages);
    free(heap);
}
