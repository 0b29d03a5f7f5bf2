#include "tests/unit/engine/rig.h"

#define LANES 4
#define BLOCKS 4096

static struct rkv_heap *open_heap(void)
{
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB, .lanes = LANES});
    return engine->cache.heap;
}

static uint32_t page_of(uint64_t location)
{
    return (uint32_t)(location / RKV_PAGE_BYTES);
}

static void blocks_never_overlap_and_every_page_comes_back(void **state)
{
    (void)state;
    struct rkv_heap *heap = open_heap();
    uint8_t *base = engine->cache.arena.base;
    static struct {
        uint64_t location;
        uint32_t bytes;
    } blocks[BLOCKS];
    uint64_t chance = 1, used = 0, refusals = 0;
    for (unsigned turn = 0; turn < 50 * BLOCKS; turn++) {
        chance = chance * 6364136223846793005U + 1442695040888963407U;
        bool emptying = turn >= 49 * BLOCKS;
        unsigned i = (emptying ? turn : (unsigned)(chance >> 40)) % BLOCKS,
                 lane = (chance >> 32) % LANES;
        uint64_t at = blocks[i].location;
        for (uint32_t byte = 0; at && byte < blocks[i].bytes; byte += 8)
            assert_int_equal(base[at + byte], (uint8_t)i);
        if (at) {
            if (turn % 16 == 0)
                rkv_heap_adopt(heap, lane, page_of(at));
            rkv_heap_free(heap, at, blocks[i].bytes);
            used -= blocks[i].bytes;
        }
        uint32_t bytes = blocks[i].bytes =
            RKV_BLOCK_BYTES_MIN + 8 * (uint32_t)((chance >> 16) % (turn % 8 ? 64 : 8192));
        at = blocks[i].location = emptying ? 0 : rkv_heap_allocate(heap, lane, bytes);
        refusals += !at && !emptying;
        if (at) {
            assert_int_equal(page_of(at), page_of(at + bytes - 1));
            memset(base + at, (uint8_t)i, bytes);
            used += bytes;
        }
        assert_int_equal(rkv_heap_free_bytes(heap), rkv_heap_capacity_bytes(heap) - used);
    }
    assert_true(refusals > 0);
    for (uint64_t left = rkv_heap_capacity_bytes(heap); left; left -= RKV_PAGE_BYTES)
        assert_true(rkv_heap_take_page(heap));
}

static void an_adopted_page_brings_its_holes(void **state)
{
    (void)state;
    struct rkv_heap *heap = open_heap();
    uint64_t first = rkv_heap_allocate(heap, 0, 1024);
    assert_int_equal(rkv_heap_share(heap, 0).free_bytes - rkv_heap_share(heap, 1).free_bytes,
                     RKV_PAGE_BYTES - 1024);
    rkv_heap_adopt(heap, 1, page_of(first));
    assert_int_equal(rkv_heap_share(heap, 1).free_bytes - rkv_heap_share(heap, 0).free_bytes,
                     RKV_PAGE_BYTES - 1024);
    assert_int_equal(rkv_heap_allocate(heap, 1, 1024), first + 1024);
    assert_int_not_equal(page_of(rkv_heap_allocate(heap, 0, 1024)), page_of(first));
}

static void the_spare_page_is_only_for_moves(void **state)
{
    (void)state;
    struct rkv_heap *heap = open_heap();
    while (rkv_heap_allocate(heap, 0, RKV_PAGE_BYTES / 8))
        continue;
    assert_false(rkv_heap_has_room(heap, RKV_BLOCK_BYTES_MIN));
    assert_int_equal(rkv_heap_take_page(heap), 0);
    assert_true(rkv_heap_allocate_for_move(heap, RKV_BLOCK_BYTES_MIN));
}

static void a_fenced_page_gives_out_nothing(void **state)
{
    (void)state;
    struct rkv_heap *heap = open_heap();
    uint64_t first = rkv_heap_allocate(heap, 0, 64);
    uint32_t page;
    rkv_heap_begin_round(heap);
    assert_true(rkv_heap_fence_sparsest(heap, RKV_PAGE_BYTES / 2, &page));
    assert_int_equal(page, page_of(first));
    assert_int_not_equal(page_of(rkv_heap_allocate(heap, 0, 64)), page);
    rkv_heap_unfence(heap, page);
    assert_int_equal(rkv_heap_allocate(heap, 0, 64), first + 64);
}

static atomic_bool churned;

static void *churn(void *heap)
{
    /* The first block takes a page from the pool, and the last free gives it back. */
    for (unsigned turn = 0; turn < 200000; turn++) {
        uint64_t first = rkv_heap_allocate(heap, 0, 64), second = rkv_heap_allocate(heap, 0, 64);
        rkv_heap_adopt(heap, 1, page_of(first));
        rkv_heap_free(heap, first, 64);
        rkv_heap_free(heap, second, 64);
    }
    churned = true;
    return NULL;
}

/* Evictions, refusals and the end of warming all go by this count. */
static void free_memory_never_looks_scarce_while_another_thread_allocates(void **state)
{
    (void)state;
    struct rkv_heap *heap = open_heap();
    uint64_t least = UINT64_MAX;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, churn, heap), 0);
    while (!churned)
        least = rkv_min(least, rkv_heap_free_bytes(heap));
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_true(least >= rkv_heap_capacity_bytes(heap) - 128);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(blocks_never_overlap_and_every_page_comes_back),
        ENGINE_TEST(an_adopted_page_brings_its_holes),
        ENGINE_TEST(the_spare_page_is_only_for_moves),
        ENGINE_TEST(a_fenced_page_gives_out_nothing),
        ENGINE_TEST(free_memory_never_looks_scarce_while_another_thread_allocates),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
