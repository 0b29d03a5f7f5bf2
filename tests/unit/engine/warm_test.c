#include "server/engine/warm.h"
#include "tests/unit/engine/rig.h"

#define KEYS 40000
#define AT_ONCE 1000

static const char *const prefixes[] = {"user:0000", "\xff\xff\xff", "a", "user:0001"};

static struct rkv_bytes key_at(unsigned number)
{
    return key_of(prefixes[number % RKV_COUNT(prefixes)], number);
}

static void restart_and_warm(uint64_t mib, unsigned lanes)
{
    reopen_engine(
        (struct rkv_engine_options){.memory_bytes = mib * RKV_MIB, .lanes = lanes, .sync = true});
    while (rkv_warm_some(engine->warmer, 0))
        continue;
}

static void several_ranges_load_every_key_once(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB, .sync = true});
    static struct call calls[AT_ONCE];
    for (unsigned first = 0; first < KEYS; first += AT_ONCE) {
        enum rkv_step steps[AT_ONCE];
        for (unsigned i = 0; i < AT_ONCE; i++)
            steps[i] = rkv_request_step(begin(&calls[i], RKV_REQUEST_PUT, 0, key_at(first + i)));
        for (unsigned i = 0; i < AT_ONCE; i++) {
            if (steps[i] == RKV_STEP_ORDERED)
                await(0, &calls[i].notified);
            assert_int_equal(run(&calls[i]), RKV_OK);
        }
    }
    for (unsigned lanes = 2; lanes <= 17; lanes += 5) {
        restart_and_warm(16, lanes);
        uint64_t keys;
        assert_true(rkv_engine_count_keys(engine, &keys));
        assert_int_equal(keys, KEYS);
        assert_int_equal(stat_of("warm_keys"), KEYS);
    }
}

static void a_value_that_is_too_large_does_not_stop_it(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 32 * RKV_MIB, .sync = true});
    assert_int_equal(put(text("a"), 10 * RKV_MIB, 0), RKV_OK);
    assert_int_equal(put(text("b"), RKV_MIB, 0), RKV_OK);
    assert_int_equal(put(text("c"), 10, 0), RKV_OK);
    restart_and_warm(8, 3);
    assert_true(!is_cached(text("a")) && is_cached(text("b")) && is_cached(text("c")));
    assert_int_equal(ask(RKV_REQUEST_GET, text("a")), RKV_OK);
}

static void long_values_side_by_side_neither_evict_nor_wait_for_ever(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 32 * RKV_MIB, .sync = true});
    for (unsigned first = 1; first < 256; first += 12)
        assert_int_equal(put((struct rkv_bytes){&(uint8_t){(uint8_t)first}, 1}, 3 * RKV_MIB, 0),
                         RKV_OK);
    restart_and_warm(16, 17);
    assert_true(stat_of("keys") == 4 && stat_of("evictions") == 0 && stat_of("upload_bytes") == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(several_ranges_load_every_key_once),
        ENGINE_TEST(long_values_side_by_side_neither_evict_nor_wait_for_ever),
        ENGINE_TEST(a_value_that_is_too_large_does_not_stop_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
