#include "tests/unit/engine/rig.h"

#define HOUR_MS 3600000

static uint64_t visited[8];
static unsigned visits;

static void note_visit(struct rkv_expiry_sweep *pass, uint64_t start)
{
    (void)pass;
    visited[visits++ % RKV_COUNT(visited)] = start;
}

static void only_due_leaves_are_visited_in_the_largest_arena(void **state)
{
    (void)state;
    size_t table_bytes = rkv_expiry_table_bytes(RKV_ARENA_BYTES_MAX);
    void *table = rkv_map_zeros(table_bytes);
    struct rkv_expiry *expiry = rkv_expiry_open(RKV_ARENA_BYTES_MAX, table);
    assert_non_null(expiry);
    const uint64_t last = RKV_ARENA_BYTES_MAX - RKV_EXPIRY_LEAF_BYTES;
    rkv_expiry_note(expiry, last + 64, 10);
    rkv_expiry_note(expiry, RKV_MIB, 30);
    rkv_expiry_note(expiry, RKV_GIB, 20);
    assert_int_equal(rkv_expiry_first_ms(expiry), 10);
    rkv_expiry_sweep(expiry, &(struct rkv_expiry_sweep){20, 1, note_visit});
    assert_true(visits == 1 && visited[0] == RKV_GIB && rkv_expiry_first_ms(expiry) == 10);
    rkv_expiry_sweep(expiry, &(struct rkv_expiry_sweep){29, 100, note_visit});
    assert_true(visits == 2 && visited[1] == last && rkv_expiry_first_ms(expiry) == 30);
    rkv_expiry_sweep(expiry, &(struct rkv_expiry_sweep){30, 100, note_visit});
    assert_true(visits == 3 && visited[2] == RKV_MIB && rkv_expiry_first_ms(expiry) == 0);
    rkv_expiry_close(expiry);
    rkv_unmap(table, table_bytes);
}

static void mixed_ttls_free_just_the_keys_that_are_due(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB});
    for (unsigned i = 0; i < 20000; i++)
        assert_int_equal(put(key_of("key", i), 64, (uint64_t)(i % 10) * HOUR_MS), RKV_OK);
    assert_int_equal(put(key_of("key", 1), 64, 0), RKV_OK);
    for (unsigned hour = 1; hour < 10; hour++) {
        rkv_server_clock_step(HOUR_MS);
        while (rkv_reclaim_expired(engine->reclaimer))
            continue;
        assert_int_equal(stat_of("expirations"), 2000 * hour - 1);
        assert_false(is_cached(key_of("key", 10 + hour)));
        assert_true(is_cached(key_of("key", 11 + hour)) && is_cached(key_of("key", 1)));
    }
    assert_int_equal(rkv_expiry_first_ms(engine->cache.expiry), 0);
}

static void a_full_arena_takes_a_write_once_keys_have_expired(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 4 * RKV_MIB});
    for (unsigned i = 0; put(key_of("key", i), 1000, HOUR_MS) == RKV_OK; i++)
        continue;
    assert_int_equal(put(text("late"), 100000, 0), RKV_FULL);
    rkv_server_clock_step(HOUR_MS);
    assert_int_equal(put(text("late"), 100000, 0), RKV_OK);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_due_leaves_are_visited_in_the_largest_arena),
        ENGINE_TEST(mixed_ttls_free_just_the_keys_that_are_due),
        ENGINE_TEST(a_full_arena_takes_a_write_once_keys_have_expired),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
