#include "server/engine/hot_list.h"
#include "server/engine/hot_save.h"
#include "server/engine/warm.h"
#include "server/storage/hints.h"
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

static void a_list_of_hot_keys_that_is_out_of_date_brings_nothing_old_back(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 32 * RKV_MIB, .sync = true});
    for (unsigned i = 0; i < 3; i++) {
        assert_int_equal(put(key_of("z", i), i == 2 ? 10 * RKV_MIB : 10, 0), RKV_OK);
        assert_int_equal(ask(RKV_REQUEST_GET, key_of("z", i)), RKV_OK);
    }
    rkv_hot_save(engine->hot_saver);
    assert_int_equal(ask(RKV_REQUEST_DELETE, text("z0")), RKV_OK);
    reopen_engine((struct rkv_engine_options){.memory_bytes = 8 * RKV_MIB, .sync = true});
    assert_false(rkv_warm_shows_use(engine->warmer));
    while (!rkv_warm_shows_use(engine->warmer))
        assert_true(rkv_warm_some(engine->warmer, 0));
    assert_true(is_cached(text("z1")) && stat_of("keys") == 1 && stat_of("warm_keys") == 0);
    assert_int_equal(ask(RKV_REQUEST_GET, text("z0")), RKV_NOT_FOUND);
}

static void a_list_that_is_cut_short_under_a_sound_checksum_ends_there(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 8 * RKV_MIB, .sync = true});
    struct rkv_hot_list list = {0};
    for (unsigned i = 0; i < 2; i++) {
        struct rkv_hot_key hot = {.key = key_of("z", i), .uses = UINT16_MAX};
        assert_true(rkv_hot_list_add(&list, &hot, 100));
        assert_int_equal(put(hot.key, 10, 0), RKV_OK);
    }
    struct rkv_bytes cut = {list.data, list.bytes - 1};
    assert_int_equal(rkv_hints_write(engine->options.directory, cut, NULL), RKV_OK);
    rkv_hot_list_clear(&list);
    reopen_engine((struct rkv_engine_options){.memory_bytes = 8 * RKV_MIB, .sync = true});
    while (!rkv_warm_shows_use(engine->warmer))
        assert_true(rkv_warm_some(engine->warmer, 0));
    assert_true(is_cached(text("z0")) && !is_cached(text("z1")));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(a_list_of_hot_keys_that_is_out_of_date_brings_nothing_old_back),
        ENGINE_TEST(a_list_that_is_cut_short_under_a_sound_checksum_ends_there),
        ENGINE_TEST(several_ranges_load_every_key_once),
        ENGINE_TEST(long_values_side_by_side_neither_evict_nor_wait_for_ever),
        ENGINE_TEST(a_value_that_is_too_large_does_not_stop_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
