/* What copies of another server's changes do to the cache. */
#include "common/base/clock.h"
#include "server/engine/handover.h"
#include "server/engine/wanted.h"
#include "server/engine/warm.h"
#include "server/storage/copies.h"
#include "tests/unit/engine/rig.h"

#define PATIENCE_NS (120 * RKV_NS_PER_S)
#define LONG_BYTES (300 * RKV_KIB)

/* Polls as a worker does, until it holds. */
#define AWAIT(condition)                                                                           \
    for (uint64_t until_ns = rkv_now_ns() + PATIENCE_NS; !(condition); rkv_nap()) {                \
        assert_true(rkv_now_ns() < until_ns);                                                      \
        rkv_engine_poll(engine, 0);                                                                \
    }

static uint64_t last_version;

static void open_copy(uint64_t mib)
{
    open_engine(
        (struct rkv_engine_options){.memory_bytes = mib * RKV_MIB, .lanes = 2, .sync = true});
    last_version = 0;
}

static void start_janitor(void)
{
    struct rkv_error error;
    assert_int_equal(rkv_engine_start_janitor(engine, &error), RKV_OK);
}

static void copy(struct rkv_change change)
{
    change.keeps_version = true;
    change.version = change.version ? change.version : ++last_version;
    uint64_t end;
    struct rkv_error error;
    enum rkv_status status;
    AWAIT((status = rkv_engine_apply(engine, &change, 1, &end, &error)) != RKV_BUSY);
    assert_int_equal(status, RKV_OK);
}

static void copy_put(struct rkv_bytes key, const char *value, uint64_t expiry_ms)
{
    copy((struct rkv_change){
        .kind = RKV_CHANGE_PUT, .key = key, .value = text(value), .expiry_ms = expiry_ms});
}

static void await_commit(void)
{
    uint64_t end = rkv_disk_positions(engine->options.disk).appended;
    AWAIT(rkv_disk_positions(engine->options.disk).committed >= end);
}

struct blob_job {
    struct rkv_disk_job job;
    atomic_bool ended;
};

static void end_blob_job(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    (void)status, (void)cause;
    RKV_CONTAINER(job, struct blob_job, job)->ended = true;
}

static void copy_long(struct rkv_bytes key)
{
    static char bytes[LONG_BYTES];
    struct iovec piece = {bytes, sizeof bytes};
    struct blob_job write = {.job = {.kind = RKV_JOB_WRITE_BLOB,
                                     .key = key,
                                     .pieces = &piece,
                                     .piece_count = 1,
                                     .done = end_blob_job}};
    for (uint64_t until_ns = rkv_now_ns() + PATIENCE_NS; !write.job.blob;) {
        assert_true(rkv_now_ns() < until_ns);
        rkv_disk_start(engine->options.disk, &write.job);
        await(0, &write.ended);
    }
    copy((struct rkv_change){.kind = RKV_CHANGE_PUT, .key = key, .blob = write.job.blob});
    rkv_blob_release(write.job.blob);
}

/* The key must exist. */
static struct rkv_key_state state_of(struct rkv_bytes key)
{
    struct call get;
    begin(&get, RKV_REQUEST_GET, 0, key);
    assert_int_equal(run(&get), RKV_OK);
    rkv_request_finish(&get.request);
    return (struct rkv_key_state){.version = get.request.version,
                                  .value_bytes = get.request.value_bytes,
                                  .expiry_ms = get.request.ttl_ms};
}

static void short_values_and_their_changes_reach_memory_at_once(void **state)
{
    (void)state;
    open_copy(8);
    copy_put(text("key"), "first", 0);
    copy_put(text("key"), "second", 0);
    copy_put(text("empty"), "", 0);
    assert_string_equal(cached(text("key")), "second");
    assert_true(is_cached(text("empty")));

    copy((struct rkv_change){
        .kind = RKV_CHANGE_EXPIRY, .key = text("key"), .expiry_ms = rkv_server_ms() + 1000000});
    assert_string_equal(cached(text("key")), "second");
    assert_int_equal(state_of(text("key")).version, last_version);
    assert_in_range(state_of(text("key")).expiry_ms, 1, 1000000);

    copy((struct rkv_change){.kind = RKV_CHANGE_DELETE, .key = text("key")});
    assert_int_equal(ask(RKV_REQUEST_GET, text("key")), RKV_NOT_FOUND);
    assert_int_equal(stat_of("disk_loads"), 0);
}

/* The primary took the change in time, and it was slow to arrive. */
static void a_key_that_has_expired_from_memory_returns_with_a_new_ttl(void **state)
{
    (void)state;
    open_copy(8);
    rkv_disk_forbid_reaping(engine->options.disk);
    copy_put(text("key"), "value", rkv_server_ms() - 1);
    assert_int_equal(ask(RKV_REQUEST_GET, text("key")), RKV_NOT_FOUND);
    assert_false(is_cached(text("key")));
    copy((struct rkv_change){.kind = RKV_CHANGE_EXPIRY, .key = text("key")});
    await_commit();
    assert_int_equal(state_of(text("key")).value_bytes, strlen("value"));
}

static void a_clock_that_is_set_back_brings_expired_keys_back(void **state)
{
    (void)state;
    open_copy(8);
    rkv_disk_forbid_reaping(engine->options.disk);
    copy_put(text("key"), "value", rkv_server_ms() + 1000000);
    rkv_server_clock_step(2000000);
    assert_int_equal(ask(RKV_REQUEST_GET, text("key")), RKV_NOT_FOUND);
    rkv_server_clock_step(-2000000);
    assert_true(rkv_engine_is_discarding(engine));
    start_janitor();
    AWAIT(is_cached(text("key")) && !rkv_engine_is_discarding(engine));
}

static void copies_evict_and_lose_nothing(void **state)
{
    (void)state;
    open_copy(4);
    char value[2000] = "";
    memset(value, 'x', sizeof value - 1);
    for (unsigned i = 0; i < 4000; i++)
        copy_put(key_of("key", i), value, 0);
    await_commit();
    assert_true(stat_of("evictions") > 0 && is_cached(key_of("key", 3999)));
    for (unsigned i = 0; i < 4000; i += 7)
        assert_int_equal(state_of(key_of("key", i)).version, i + 1);
}

static void a_long_value_replaces_the_old_at_once_and_comes_into_memory_later(void **state)
{
    (void)state;
    open_copy(8);
    copy_put(text("key"), "old", 0);
    copy_long(text("key"));
    assert_false(is_cached(text("key")));
    start_janitor();
    AWAIT(is_cached(text("key")));

    copy((struct rkv_change){
        .kind = RKV_CHANGE_EXPIRY, .key = text("key"), .expiry_ms = rkv_server_ms() + 1000000});
    assert_true(is_cached(text("key")));
    copy((struct rkv_change){.kind = RKV_CHANGE_APPEND,
                             .key = text("key"),
                             .offset = LONG_BYTES,
                             .value = text("more")});
    AWAIT(is_cached(text("key")));
    assert_int_equal(state_of(text("key")).value_bytes, LONG_BYTES + strlen("more"));
}

static void each_key_is_wanted_once_and_the_oldest_make_way(void **state)
{
    (void)state;
    open_copy(4);
    for (unsigned i = 0; i < 100; i++) {
        struct rkv_wanted_key key = {i % 50, RKV_MIB - RKV_KIB, key_of("key", i % 50), false};
        rkv_wanted_add(engine->wanted, &key);
        rkv_wanted_add(engine->wanted, &key);
    }
    uint8_t space[RKV_KEY_BYTES_MAX];
    struct rkv_wanted_key key;
    for (unsigned i = 46; i < 50; i++) {
        assert_true(rkv_wanted_take(engine->wanted, space, &key));
        assert_true(rkv_bytes_equal(key.key, key_of("key", i)));
    }
    assert_false(rkv_wanted_take(engine->wanted, space, &key));
}

/* As a snapshot does, it follows the flush with keys that are older than that. */
static void a_flush_drops_what_came_before_it_whatever_the_versions(void **state)
{
    (void)state;
    open_copy(8);
    last_version = 100;
    copy_put(text("before"), "value", 0);
    copy((struct rkv_change){.kind = RKV_CHANGE_FLUSH});
    last_version = 0;
    copy_put(text("after"), "value", 0);
    assert_true(rkv_engine_is_discarding(engine));
    start_janitor();
    AWAIT(!rkv_engine_is_discarding(engine) &&
          rkv_warm_report(engine->warmer).state == RKV_WARM_DONE);
    assert_string_equal(cached(text("after")), "value");
    uint64_t loads = stat_of("disk_loads");
    assert_int_equal(ask(RKV_REQUEST_GET, text("before")), RKV_NOT_FOUND);
    assert_int_equal(stat_of("disk_loads"), loads);
}

static void a_key_that_moves_here_may_be_older_than_the_last_flush(void **state)
{
    (void)state;
    open_copy(8);
    assert_int_equal(put(text("flushed"), 1, 0), RKV_OK);
    assert_int_equal(ask(RKV_REQUEST_FLUSH, text("")), RKV_OK);
    start_janitor();
    copy_put(text("moved"), "value", 0);
    assert_int_equal(state_of(text("moved")).version, 1);
    assert_int_equal(ask(RKV_REQUEST_GET, text("flushed")), RKV_NOT_FOUND);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ENGINE_TEST(short_values_and_their_changes_reach_memory_at_once),
        ENGINE_TEST(a_key_that_has_expired_from_memory_returns_with_a_new_ttl),
        ENGINE_TEST(a_clock_that_is_set_back_brings_expired_keys_back),
        ENGINE_TEST(copies_evict_and_lose_nothing),
        ENGINE_TEST(a_long_value_replaces_the_old_at_once_and_comes_into_memory_later),
        ENGINE_TEST(each_key_is_wanted_once_and_the_oldest_make_way),
        ENGINE_TEST(a_flush_drops_what_came_before_it_whatever_the_versions),
        ENGINE_TEST(a_key_that_moves_here_may_be_older_than_the_last_flush),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
