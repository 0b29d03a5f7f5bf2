/* Subscriptions: what they are told, in what order, and when. */
#include "common/base/text.h"
#include "server/engine/events.h"
#include "server/storage/copies.h"
#include "tests/unit/engine/rig.h"

#define HOUR_MS 3600000
#define WRITERS 4
#define TURNS 20000

static struct rkv_subscription *subscription;
static atomic_bool notified;
static char told[4096]; /* the start of what was last taken */
static size_t told_bytes, room, counts[RKV_EVENT_MISSED];
static uint64_t versions[WRITERS];
static bool in_order;

static void notify(struct rkv_subscriber *unused)
{
    (void)unused;
    notified = true;
}

static bool add(struct rkv_subscriber *unused, const struct rkv_key_event *event)
{
    static const char *const signs[] = {"", "+", "-", "expired:", "evicted:", "flushed"};
    (void)unused;
    if (!room)
        return false;
    room--;
    counts[event->kind]++;
    const char *key = event->key.data;
    told_bytes += rkv_format(told + told_bytes, sizeof told - told_bytes, "%s%.*s ",
                             signs[event->kind], (int)event->key.size, key);
    if (event->key.size == 2 && key[0] == 'w') {
        in_order &= event->version > versions[key[1] - '0'];
        versions[key[1] - '0'] = event->version;
    }
    return true;
}

static void subscribe(const char *prefix)
{
    static struct rkv_subscriber subscriber = {notify, add};
    subscription = rkv_subscription_open(engine, text(prefix), &subscriber);
    assert_non_null(subscription);
    memset(counts, 0, sizeof counts);
    notified = false;
}

static enum rkv_events_left take_up_to(size_t events)
{
    told[told_bytes = 0] = '\0';
    room = events;
    return rkv_subscription_take(subscription);
}

static const char *take(void)
{
    assert_int_equal(take_up_to(SIZE_MAX), RKV_EVENTS_NONE);
    return told;
}

static int end(void **state)
{
    rkv_subscription_close(subscription);
    return close_engine(state);
}

static void expire(void)
{
    rkv_server_clock_step(HOUR_MS);
    while (rkv_reclaim_expired(engine->reclaimer))
        continue;
}

static void each_change_under_the_prefix_is_told_once(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB});
    subscribe("key");
    assert_int_equal(put(text("ke"), 1, 0), RKV_OK);
    assert_int_equal(put(text("other"), 1, 0), RKV_OK);
    assert_int_equal(ask(RKV_REQUEST_DELETE, text("key")), RKV_NOT_FOUND);
    assert_string_equal(take(), "");
    assert_int_equal(put(text("key"), 200000, 0), RKV_OK);
    assert_int_equal(ask(RKV_REQUEST_DELETE, text("key")), RKV_OK);
    assert_int_equal(put(text("key"), 1, HOUR_MS), RKV_OK);
    rkv_server_clock_step(HOUR_MS);
    assert_int_equal(put(text("key"), 1, HOUR_MS), RKV_OK);
    expire();
    assert_string_equal(take(), "+key -key +key expired:key +key expired:key ");
}

static void a_flush_parts_the_events_of_all_keys_however_they_are_paged(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 64 * RKV_MIB});
    subscribe("");
    for (unsigned flush = 0; flush < 100; flush++) {
        for (unsigned i = 0; i < 50; i++)
            assert_int_equal(put(key_of("key", i), 1, HOUR_MS), RKV_OK);
        assert_int_equal(ask(RKV_REQUEST_FLUSH, text("")), RKV_OK);
    }
    expire();
    sweep();
    for (unsigned flush = 0; flush < 100; flush++) {
        assert_int_equal(take_up_to(7), RKV_EVENTS_READY);
        assert_int_equal(take_up_to(43), RKV_EVENTS_READY);
        assert_int_equal(counts[RKV_EVENT_FLUSHED], flush);
        take_up_to(1);
        assert_string_equal(told, "flushed ");
    }
    assert_string_equal(take(), "");
}

static void a_write_is_told_only_once_it_is_durable_and_never_if_it_fails(void **state)
{
    (void)state;
    open_engine(
        (struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB, .lanes = 3, .sync = true});
    subscribe("");
    struct call kept, lost;
    begin(&kept, RKV_REQUEST_PUT, 1, text("kept"));
    assert_int_equal(rkv_request_step(&kept.request), RKV_STEP_ORDERED);
    assert_string_equal(take(), "");
    await(1, &kept.notified);
    assert_string_equal(take(), "+kept ");
    begin(&lost, RKV_REQUEST_PUT, 1, text("lost"));
    assert_int_equal(rkv_request_step(&lost.request), RKV_STEP_ORDERED);
    rkv_disk_abandon(engine->options.disk, "for the test");
    await(1, &lost.notified);
    assert_int_equal(lost.request.status, RKV_OUTCOME_UNKNOWN);
    assert_string_equal(take(), "");
}

/* The rig's log moves only when it is polled, which stands for an `async` one that is slow. */
static void an_event_waits_until_the_log_is_synced_to_its_position(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB, .sync = true});
    subscribe("key");
    uint64_t position = rkv_disk_synced(engine->options.disk) + 1;
    struct rkv_key_event event = {RKV_EVENT_DELETED, text("key"), .position = position};
    rkv_partitions_lock(&engine->cache, NULL);
    rkv_events_report(&engine->cache.partitions[1], &event);
    rkv_events_report_flush(engine, position);
    rkv_partitions_unlock(&engine->cache, NULL);
    assert_int_equal(take_up_to(SIZE_MAX), RKV_EVENTS_UNSYNCED);
    assert_string_equal(told, "");
    assert_int_equal(put(text("other"), 1, 0), RKV_OK);
    assert_string_equal(take(), "-key flushed ");
}

static void with_no_disk_each_key_that_is_gone_was_told_as_evicted(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 4 * RKV_MIB, .evict = true});
    subscribe("");
    for (unsigned i = 0; i < 1000; i++)
        assert_int_equal(put(key_of("key", i), i % 50 ? 10000 : 200000, 0), RKV_OK);
    take();
    assert_true(counts[RKV_EVENT_STORED] == 1000 && counts[RKV_EVENT_EVICTED] > 0);
    assert_int_equal(counts[RKV_EVENT_EVICTED], 1000 - stat_of("keys"));
}

static void with_a_disk_a_key_out_of_memory_is_neither_evicted_nor_seen_to_expire(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 4 * RKV_MIB, .sync = true});
    subscribe("");
    for (unsigned i = 0; i < 100; i++)
        assert_int_equal(put(key_of("key", i), 60000, HOUR_MS), RKV_OK);
    uint64_t in_memory = stat_of("keys");
    assert_in_range(in_memory, 1, 99);
    expire();
    take();
    assert_true(counts[RKV_EVENT_STORED] == 100 && counts[RKV_EVENT_EVICTED] == 0);
    assert_int_equal(counts[RKV_EVENT_EXPIRED], in_memory);
}

static void only_a_subscription_that_is_not_read_overflows_and_writes_go_on(void **state)
{
    (void)state;
    static const char zeros[RKV_KEY_BYTES_MAX];
    const struct rkv_bytes key = {zeros, sizeof zeros};
    const size_t fitting = RKV_SUBSCRIPTION_BYTES_MAX / sizeof zeros;
    open_engine((struct rkv_engine_options){.memory_bytes = 16 * RKV_MIB});
    subscribe("");
    struct rkv_subscription *slow = subscription;
    subscribe("");
    for (size_t i = 0; i < 2 * fitting; i++) {
        if (i == fitting * 9 / 10 || i == fitting)
            assert_int_equal(rkv_subscription_has_overflowed(slow), i == fitting);
        assert_int_equal(put(key, 1, 0), RKV_OK);
        take();
    }
    assert_false(rkv_subscription_arm(slow));
    rkv_subscription_close(slow);
    assert_int_equal(counts[RKV_EVENT_STORED], 2 * fitting);
}

static void *write_own_key(void *argument)
{
    unsigned lane = (unsigned)((uint64_t *)argument - versions);
    for (unsigned turn = 0; turn < TURNS; turn++) {
        struct call call;
        begin(&call, RKV_REQUEST_PUT, lane, key_of("w", (lane + turn) % WRITERS));
        RKV_ASSERT(run(&call) == RKV_OK);
        rkv_request_finish(&call.request);
    }
    return NULL;
}

static void racing_writers_lose_no_event_no_order_and_no_wake_up(void **state)
{
    (void)state;
    open_engine((struct rkv_engine_options){.memory_bytes = 64 * RKV_MIB, .lanes = WRITERS + 1});
    subscribe("");
    in_order = true;
    pthread_t threads[WRITERS];
    for (unsigned i = 0; i < WRITERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, write_own_key, &versions[i]), 0);
    while (counts[RKV_EVENT_STORED] < (size_t)WRITERS * TURNS) {
        if (rkv_subscription_arm(subscription))
            await(WRITERS, &notified);
        take();
    }
    for (unsigned i = 0; i < WRITERS; i++)
        assert_int_equal(pthread_join(threads[i], NULL), 0);
    assert_true(in_order);
    assert_string_equal(take(), "");
}

#define TEST(test) cmocka_unit_test_teardown(test, end)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(each_change_under_the_prefix_is_told_once),
        TEST(a_flush_parts_the_events_of_all_keys_however_they_are_paged),
        TEST(a_write_is_told_only_once_it_is_durable_and_never_if_it_fails),
        TEST(an_event_waits_until_the_log_is_synced_to_its_position),
        TEST(with_no_disk_each_key_that_is_gone_was_told_as_evicted),
        TEST(with_a_disk_a_key_out_of_memory_is_neither_evicted_nor_seen_to_expire),
        TEST(only_a_subscription_that_is_not_read_overflows_and_writes_go_on),
        TEST(racing_writers_lose_no_event_no_order_and_no_wake_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
