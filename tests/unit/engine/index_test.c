/* An index that grows and shrinks, and the flushes and scans that go with that. */
#include <stdlib.h>

#include "common/base/text.h"
#include "tests/unit/engine/rig.h"

#define STAYING 2000
#define PASSING 100000

static void open_store(uint64_t mib)
{
    open_engine((struct rkv_engine_options){.memory_bytes = mib * RKV_MIB});
}

static unsigned fill(const char *prefix, size_t value_bytes, unsigned most)
{
    unsigned count = 0;
    for (; count < most && put(key_of(prefix, count), value_bytes, 0) == RKV_OK; count++)
        rkv_engine_poll(engine, 0);
    return count;
}

static void erase(const char *prefix, unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        assert_int_equal(ask(RKV_REQUEST_DELETE, key_of(prefix, i)), RKV_OK);
}

static void flush(void)
{
    assert_int_equal(ask(RKV_REQUEST_FLUSH, text("")), RKV_OK);
}

static void a_flush_of_tiny_keys_gives_all_the_room_back(void **state)
{
    (void)state;
    open_store(16);
    uint64_t index_bytes = stat_of("index_bytes");
    unsigned at_first = fill("long", 100000, UINT32_MAX);
    flush();
    sweep();
    assert_true(fill("", 1, UINT32_MAX) > 150000 && stat_of("index_bytes") > 4 * RKV_MIB);
    flush();
    sweep();
    assert_int_equal(stat_of("index_bytes"), index_bytes);
    assert_int_equal(fill("long", 100000, UINT32_MAX), at_first);
}

static void deletes_give_back_most_of_it(void **state)
{
    (void)state;
    open_store(32);
    uint64_t capacity = rkv_heap_capacity_bytes(engine->cache.heap);
    fill("passing", 1, 3 * PASSING);
    fill("staying", 1, STAYING);
    assert_true(rkv_heap_capacity_bytes(engine->cache.heap) <= capacity - 8 * RKV_MIB);
    erase("passing", 3 * PASSING);
    sweep();
    assert_true(rkv_heap_capacity_bytes(engine->cache.heap) >= capacity - 2 * RKV_MIB);
    for (unsigned i = 0; i < STAYING; i++)
        assert_true(is_cached(key_of("staying", i)));
}

static void check_overflow(void *context, struct rkv_cursor *cursor)
{
    if (cursor->chain.count <= RKV_BUCKET_ENTRIES)
        return;
    const struct rkv_bucket *bucket =
        (const void *)(engine->cache.arena.base + cursor->chain.buckets[1]);
    assert_false(rkv_scope_covers(bucket->scope, cursor->hash));
    ++*(unsigned *)context;
}

/* A reader whose directory is old may look for a home bucket just there. */
static void an_overflow_bucket_answers_for_no_key(void **state)
{
    (void)state;
    open_store(8);
    fill("key", 1, 5000);
    unsigned checked = 0;
    for (uint32_t position = 0; position < RKV_WALK_END;)
        position = rkv_cache_walk(&engine->cache, position, check_overflow, &checked);
    assert_true(checked > 0);
}

static unsigned seen[STAYING], listed, without_values;

static bool list(struct rkv_scan_page *page, const struct rkv_disk_item *item)
{
    (void)page;
    char key[32];
    rkv_format(key, sizeof key, "%.*s", (int)item->key.size, (const char *)item->key.data);
    if (key[0] == 's')
        seen[strtoul(key + 1, NULL, 10)]++;
    without_values += item->value.size != item->value_bytes;
    return ++listed < 50;
}

static void a_scan_lists_each_key_once_with_its_value_through_splits_and_merges(void **state)
{
    (void)state;
    open_store(32);
    fill("s", 100, STAYING);
    struct rkv_scan_page page = {.any_order = true, .with_values = true, .add = list};
    unsigned pages = 0;
    do {
        if (pages % 8 == 1)
            fill("passing", 1, PASSING / 5);
        if (pages++ % 8 == 3) {
            erase("passing", PASSING / 5);
            sweep();
        }
        struct call call;
        listed = 0;
        begin(&call, RKV_REQUEST_SCAN, 0, text(""))->page = &page;
        assert_int_equal(run(&call), RKV_OK);
        rkv_request_finish(&call.request);
    } while (page.cursor_bytes);
    assert_true(stat_of("index_merges") > 50);
    assert_int_equal(without_values, 0);
    for (unsigned i = 0; i < STAYING; i++)
        assert_int_equal(seen[i], 1);
}

static uint32_t stale_word(void)
{
    return *(const uint32_t *)(const void *)((const char *)engine->cache.arena.life +
                                             RKV_STALE_WORD_OFFSET);
}

static void a_flush_replies_before_its_sweep(void **state)
{
    (void)state;
    open_store(4);
    unsigned count = fill("old", 1000, UINT32_MAX);
    flush();
    assert_true(is_cached(key_of("old", 0)) && stale_word());
    assert_int_equal(stat_of("keys"), 0);
    assert_int_equal(ask(RKV_REQUEST_GET, key_of("old", 0)), RKV_NOT_FOUND);
    assert_int_equal(put(key_of("old", 1), 1000, 0), RKV_OK);
    /* Not RKV_FULL, since room is on its way. */
    struct call call;
    static const char value[RKV_INLINE_BYTES_MAX];
    begin(&call, RKV_REQUEST_PUT, 0, text("new"))->value = (struct rkv_bytes){value, sizeof value};
    assert_int_equal(rkv_request_step(&call.request), RKV_STEP_BUSY);
    sweep();
    assert_int_equal(run(&call), RKV_OK);
    rkv_request_finish(&call.request);
    assert_true(stat_of("keys") == 2 && is_cached(key_of("old", 1)) && !stale_word());
    assert_false(is_cached(key_of("old", count - 1)));
}

static void but_after_it_where_readers_cannot_be_told(void **state)
{
    (void)state;
    open_store(128);
    rkv_engine_expect_remote_readers(engine);
    struct call first, second;
    assert_int_equal(rkv_request_step(begin(&first, RKV_REQUEST_FLUSH, 0, text(""))),
                     RKV_STEP_ORDERED);
    /* A sweep that has passed a key does not count for a later flush of it. */
    assert_true(rkv_sweep_some(engine->sweeper));
    fill("key", 1, 1000);
    assert_int_equal(rkv_request_step(begin(&second, RKV_REQUEST_FLUSH, 0, text(""))),
                     RKV_STEP_ORDERED);
    while (!first.notified)
        assert_true(rkv_sweep_some(engine->sweeper));
    assert_false(second.notified);
    sweep();
    assert_true(second.notified && second.request.status == RKV_OK);
    assert_int_equal(stat_of("record_bytes"), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(a_flush_of_tiny_keys_gives_all_the_room_back),
        ENGINE_TEST(deletes_give_back_most_of_it),
        ENGINE_TEST(a_scan_lists_each_key_once_with_its_value_through_splits_and_merges),
        ENGINE_TEST(an_overflow_bucket_answers_for_no_key),
        ENGINE_TEST(a_flush_replies_before_its_sweep),
        ENGINE_TEST(but_after_it_where_readers_cannot_be_told),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
