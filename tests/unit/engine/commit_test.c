/* The commit stream, with a log that syncs and several lanes. Lane 0 also serves the last, so the
 * tests that must leave a lane unserved use those between. */
#include "common/base/text.h"
#include "server/engine/handover.h"
#include "server/storage/copies.h"
#include "tests/unit/engine/rig.h"

#define WORKERS 16
#define TURNS 300

static void open_durable(void)
{
    open_engine((struct rkv_engine_options){
        .memory_bytes = 16 * RKV_MIB, .lanes = WORKERS + 1, .sync = true});
}

static void start_put(struct call *call, unsigned lane, const char *key, const char *value)
{
    begin(call, RKV_REQUEST_PUT, lane, text(key))->value = text(value);
    assert_int_equal(rkv_request_step(&call->request), RKV_STEP_ORDERED);
}

static void a_write_is_published_by_its_own_lane_once_it_is_durable(void **state)
{
    (void)state;
    open_durable();
    struct call mine, other;
    start_put(&mine, 1, "mine", "1");
    start_put(&other, 2, "other", "2");
    assert_int_equal(ask(RKV_REQUEST_GET, text("other")), RKV_NOT_FOUND);
    await(2, &other.notified);
    assert_string_equal(cached(text("other")), "2");
    assert_false(mine.notified || is_cached(text("mine")));
    await(1, &mine.notified);
    assert_string_equal(cached(text("mine")), "1");
}

static void writes_of_one_key_are_published_in_order_whichever_lane_looks_first(void **state)
{
    (void)state;
    open_durable();
    struct call calls[3];
    start_put(&calls[0], 3, "key", "first");
    start_put(&calls[1], 1, "key", "second");
    start_put(&calls[2], 2, "key", "third");
    await(2, &calls[2].notified);
    assert_true(calls[0].notified && calls[1].notified);
    assert_string_equal(cached(text("key")), "third");
    assert_true(calls[0].request.version < calls[1].request.version);
}

static void a_flush_comes_after_every_earlier_write_and_holds_up_later_ones(void **state)
{
    (void)state;
    open_durable();
    struct call before, flush, after;
    start_put(&before, 5, "before", "1");
    assert_int_equal(rkv_request_step(begin(&flush, RKV_REQUEST_FLUSH, 2, text(""))),
                     RKV_STEP_ORDERED);
    begin(&after, RKV_REQUEST_PUT, 1, text("after"))->value = text("2");
    assert_int_equal(rkv_request_step(&after.request), RKV_STEP_BUSY);
    await(2, &flush.notified);
    assert_true(before.notified);
    assert_int_equal(run(&after), RKV_OK);
    sweep();
    assert_true(!is_cached(text("before")) && is_cached(text("after")));
}

static void a_refusal_that_rests_on_a_pending_write_fails_with_it(void **state)
{
    (void)state;
    open_durable();
    uint64_t free_bytes = stat_of("arena_free_bytes");
    struct call write, refused;
    start_put(&write, 1, "key", "1");
    begin(&refused, RKV_REQUEST_PUT, 2, text("key"))->flags = RKV_IF_ABSENT;
    assert_int_equal(rkv_request_step(&refused.request), RKV_STEP_ORDERED);
    rkv_disk_abandon(engine->options.disk, "for the test");
    await(1, &write.notified);
    assert_int_equal(write.request.status, RKV_OUTCOME_UNKNOWN);
    assert_true(refused.notified && refused.request.status == RKV_IO);
    assert_false(is_cached(text("key")));
    assert_int_equal(stat_of("arena_free_bytes"), free_bytes);
    assert_int_equal(put(text("later"), 1, 0), RKV_OK);
}

static void a_copied_change_keeps_its_version_and_outlives_a_restart(void **state)
{
    (void)state;
    open_durable();
    struct rkv_change changes[] = {{.kind = RKV_CHANGE_PUT,
                                    .key = text("key"),
                                    .value = text("copied"),
                                    .keeps_version = true,
                                    .version = 7},
                                   {.kind = RKV_CHANGE_MARK}};
    uint64_t end = 0;
    struct rkv_error error;
    assert_int_equal(rkv_engine_apply(engine, changes, 2, &end, &error), RKV_OK);
    assert_int_equal(end, rkv_disk_positions(engine->options.disk).appended);
    assert_int_equal(put(text("later"), 1, 0), RKV_OK);
    reopen_engine(engine->options);
    struct call get;
    begin(&get, RKV_REQUEST_GET, 0, text("key"));
    assert_int_equal(run(&get), RKV_OK);
    assert_int_equal(get.request.version, 7);
    rkv_request_finish(&get.request);
    assert_string_equal(cached(text("key")), "copied");
}

static _Atomic unsigned lanes_taken, faults;

/* Adds one, and must then read at least the sum that it was given. */
static void *count(void *unused)
{
    unsigned lane = lanes_taken++;
    for (unsigned turn = 0; turn < TURNS; turn++) {
        struct call add, get;
        begin(&add, RKV_REQUEST_ADD, lane, key_of("counter", turn % 3))->counter = 1;
        faults += run(&add) != RKV_OK;
        begin(&get, RKV_REQUEST_GET, lane, key_of("counter", turn % 3));
        faults += run(&get) != RKV_OK || get.request.version < add.request.version;
        rkv_request_finish(&add.request);
        rkv_request_finish(&get.request);
    }
    return unused;
}

static void count_on_all_lanes(void)
{
    pthread_t threads[WORKERS];
    lanes_taken = 0;
    for (unsigned i = 0; i < WORKERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, count, NULL), 0);
    for (unsigned i = 0; i < WORKERS; i++)
        assert_int_equal(pthread_join(threads[i], NULL), 0);
    assert_int_equal(faults, 0);
    char total[16];
    rkv_format(total, sizeof total, "%d", WORKERS * TURNS / 3);
    for (unsigned i = 0; i < 3; i++)
        assert_string_equal(cached(key_of("counter", i)), total);
}

static void sixteen_workers_lose_no_increment_and_read_their_own(void **state)
{
    open_durable();
    count_on_all_lanes();
    close_engine(state);
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB, .lanes = WORKERS});
    count_on_all_lanes();
}

static void a_get_takes_no_lock(void **state)
{
    (void)state;
    open_durable();
    assert_int_equal(put(text("key"), 100, 0), RKV_OK);
    uint64_t hash = rkv_engine_hash(engine, text("key"));
    const struct rkv_partition *partition = rkv_partition_of(&engine->cache, hash);
    uint64_t sequence = partition->sequence;
    assert_int_equal(ask(RKV_REQUEST_GET, text("key")), RKV_OK);
    rkv_engine_note_use(engine, hash);
    assert_int_equal(partition->sequence, sequence);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(a_write_is_published_by_its_own_lane_once_it_is_durable),
        ENGINE_TEST(writes_of_one_key_are_published_in_order_whichever_lane_looks_first),
        ENGINE_TEST(a_flush_comes_after_every_earlier_write_and_holds_up_later_ones),
        ENGINE_TEST(a_refusal_that_rests_on_a_pending_write_fails_with_it),
        ENGINE_TEST(a_copied_change_keeps_its_version_and_outlives_a_restart),
        ENGINE_TEST(sixteen_workers_lose_no_increment_and_read_their_own),
        ENGINE_TEST(a_get_takes_no_lock),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
