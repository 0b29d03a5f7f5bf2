#include "tests/unit/engine/rig.h"

static void open_cache(uint64_t mib)
{
    open_engine((struct rkv_engine_options){.memory_bytes = mib * RKV_MIB, .evict = true});
}

/* Returns how many keys it took. */
static unsigned fill(size_t value_bytes)
{
    unsigned count = 0;
    for (; rkv_heap_free_bytes(engine->cache.heap) > 16 * value_bytes; count++)
        assert_int_equal(put(key_of("old", count), value_bytes, 0), RKV_OK);
    return count;
}

static uint64_t count_marks(enum rkv_warmth warmth)
{
    uint64_t count = 0;
    for (uint64_t page = 0; page < engine->cache.arena.geometry.arena_bytes; page += RKV_PAGE_BYTES)
        for (uint64_t at = page;
             (at = rkv_mark_next(engine->cache.marks, at, page + RKV_PAGE_BYTES)); at++)
            count += rkv_mark_get(engine->cache.marks, at) == warmth;
    return count;
}

static void a_writer_does_not_lap_an_arena_of_warm_keys(void **state)
{
    (void)state;
    open_cache(32);
    unsigned count = fill(200);
    for (unsigned i = 0; i < count; i++)
        ask(RKV_REQUEST_GET, key_of("old", i));
    uint64_t used = count_marks(RKV_USED), evictions = stat_of("evictions");
    assert_true(used > 100000);
    for (unsigned i = 0; stat_of("evictions") == evictions; i++)
        assert_int_equal(put(key_of("new", i), 200, 0), RKV_OK);
    assert_in_range(used - count_marks(RKV_USED), 1, 5000);
}

static void room_is_made_between_requests_even_if_all_keys_are_warm(void **state)
{
    (void)state;
    open_cache(8);
    unsigned count = fill(200);
    rest(0);
    for (unsigned i = 0; i < count; i++)
        ask(RKV_REQUEST_GET, key_of("old", i));
    for (unsigned i = 0; i < 2 * count; i++) {
        uint64_t evictions = stat_of("evictions");
        assert_int_equal(put(key_of("new", i), 200, 0), RKV_OK);
        assert_int_equal(stat_of("evictions"), evictions);
        rkv_engine_poll(engine, 0);
    }
    assert_true(stat_of("evictions") > count);
    assert_true(stat_of("arena_free_bytes") < 8 * RKV_MIB / 64);
}

static void flood(uint64_t mib, size_t value_bytes, unsigned hot)
{
    open_cache(mib);
    unsigned count = fill(value_bytes);
    for (unsigned i = 0; i < 4 * count; i++) {
        for (unsigned read = 0; i % (count / 4 + 1) == 0 && read < hot; read++)
            assert_int_equal(ask(RKV_REQUEST_GET, key_of("old", read * 3)), RKV_OK);
        assert_int_equal(put(key_of("new", i), value_bytes, 0), RKV_OK);
        rest(0);
    }
    assert_false(is_cached(key_of("old", 1)));
    for (unsigned i = 1; i <= count / 8; i++)
        assert_true(is_cached(key_of("new", 4 * count - i)));
}

static void a_flood_of_short_values_spares_the_used_and_the_newest(void **state)
{
    (void)state;
    flood(8, 500, 1000);
}

static void so_does_a_flood_of_long_ones(void **state)
{
    (void)state;
    flood(64, 500000, 10);
}

static void churn(const char *prefix, unsigned count)
{
    for (unsigned i = 0; i < count; i++) {
        assert_int_equal(put(key_of(prefix, i), 4000, 0), RKV_OK);
        rest(0);
    }
}

static unsigned count_cached(const char *prefix, unsigned count)
{
    unsigned found = 0;
    for (unsigned i = 0; i < count; i++)
        found += is_cached(key_of(prefix, i));
    return found;
}

static void a_chain_that_returns_has_no_holes(void **state)
{
    (void)state;
    open_cache(8);
    unsigned count = fill(4000);
    churn("chain", 50);
    churn("a", 3 * count);
    assert_int_equal(count_cached("chain", 50), 0);
    churn("chain", 50);
    churn("once", 50);
    churn("b", count * 3 / 2);
    assert_int_equal(count_cached("chain", 50), 50);
    assert_int_equal(count_cached("once", 50), 0);
}

static void the_head_of_a_chain_outlasts_the_tail_that_was_used_less(void **state)
{
    (void)state;
    open_cache(8);
    unsigned count = fill(4000);
    churn("head", 50);
    for (unsigned turn = 0; turn < 3; turn++) {
        if (turn)
            churn(turn == 1 ? "a" : "b", count);
        for (unsigned i = 0; i < 50; i++)
            assert_int_equal(ask(RKV_REQUEST_GET, key_of("head", i)), RKV_OK);
    }
    churn("tail", 50);
    for (unsigned i = 0; i < 50; i++)
        assert_int_equal(ask(RKV_REQUEST_GET, key_of("tail", i)), RKV_OK);
    for (unsigned i = 0; count_cached("tail", 50); i++) {
        assert_int_equal(put(key_of("d", i), 4000, 0), RKV_OK);
        rest(0);
    }
    assert_int_equal(count_cached("head", 50), 50);
    churn("e", RKV_LAPS_MAX * count);
    assert_int_equal(count_cached("head", 50), 0);
}

static void a_few_keys_that_just_fit_are_left_alone(void **state)
{
    (void)state;
    open_cache(64);
    assert_int_equal(put(text("all"), rkv_engine_value_bytes_max(engine), 0), RKV_OK);
    rest(0);
    assert_int_equal(stat_of("evictions"), 0);
}

static void a_page_for_the_index_does_not_drain_the_cache(void **state)
{
    (void)state;
    open_cache(32);
    unsigned count = fill(1000);
    for (unsigned i = 0; i < count; i += 10)
        assert_int_equal(ask(RKV_REQUEST_DELETE, key_of("old", i)), RKV_OK);
    uint64_t capacity = rkv_heap_capacity_bytes(engine->cache.heap);
    for (unsigned i = 0; rkv_heap_capacity_bytes(engine->cache.heap) > capacity - 2 * RKV_MIB;
         i++) {
        assert_int_equal(put(key_of("", i), 1, 0), RKV_OK);
        rest(0);
        if (i % 64 == 0)
            assert_true(stat_of("arena_free_bytes") < 6 * RKV_MIB);
    }
    assert_true(stat_of("arena_free_bytes") < 6 * RKV_MIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(a_writer_does_not_lap_an_arena_of_warm_keys),
        ENGINE_TEST(room_is_made_between_requests_even_if_all_keys_are_warm),
        ENGINE_TEST(a_flood_of_short_values_spares_the_used_and_the_newest),
        ENGINE_TEST(so_does_a_flood_of_long_ones),
        ENGINE_TEST(a_page_for_the_index_does_not_drain_the_cache),
        ENGINE_TEST(a_chain_that_returns_has_no_holes),
        ENGINE_TEST(the_head_of_a_chain_outlasts_the_tail_that_was_used_less),
        ENGINE_TEST(a_few_keys_that_just_fit_are_left_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
