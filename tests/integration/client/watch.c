/* Watching a real server from C. */
#include <poll.h>

#include "tests/integration/client/fixture.h"

#define FLAGS "--memory 16M"

static struct rkv_watcher *watch(const char *prefix, uint32_t timeout_ms)
{
    struct rkv_options connection = {.size = sizeof connection, .timeout_ms = timeout_ms};
    struct rkv_watcher_options options = {sizeof options, text(prefix)};
    struct rkv_watcher *watcher = NULL;
    EXPECT(RKV_OK, rkv_watcher_open(rkv_server.url, &connection, &options, &watcher));
    return watcher;
}

static struct rkv_event expect_event(struct rkv_watcher *watcher, enum rkv_event_kind kind,
                                     struct rkv_bytes key)
{
    struct rkv_event event = {0};
    EXPECT(RKV_OK, rkv_watcher_next(watcher, PATIENCE_MS, &event));
    assert_int_equal(event.kind, kind);
    assert_true(same(event.key, key));
    return event;
}

TEST(a_key_is_followed_through_its_life)
{
    rkv_fixture_serve(FLAGS);
    struct rkv_watcher *watcher = watch("k", PATIENCE_MS);
    struct rkv_event event;
    EXPECT(RKV_NOT_FOUND, rkv_watcher_next(watcher, 0, &event));
    run(OP(PUT, text("other"), .value = text("value")));
    uint64_t version = run(OP(PUT, text("k"), .value = text("value"), .ttl_ms = 900000)).version;
    event = expect_event(watcher, RKV_EVENT_STORED, text("k"));
    assert_true(event.version == version && event.value_size == 5);
    assert_in_range(event.ttl_ms, 1, 900000);
    run(OP(PUT, text("k"), .flags = RKV_IF_ABSENT));
    run(OP(DELETE, text("k"), .flags = 0));
    run(OP(INCREMENT, text("k"), .delta = 1, .ttl_ms = 1));
    expect_event(watcher, RKV_EVENT_DELETED, text("k"));
    expect_event(watcher, RKV_EVENT_STORED, text("k"));
    expect_event(watcher, RKV_EVENT_EXPIRED, text("k"));
    EXPECT(RKV_OK, rkv_delete_all(rkv_client));
    expect_event(watcher, RKV_EVENT_FLUSHED, text(""));
    rkv_watcher_close(watcher);
}

TEST(the_descriptor_alone_brings_many_pages_of_the_longest_keys)
{
    rkv_fixture_serve(FLAGS);
    struct rkv_watcher *watcher = watch("", PATIENCE_MS);
    uint8_t *bytes = rkv_fixture_bytes(RKV_KEY_BYTES_MAX, 1);
    struct rkv_bytes key = {bytes, RKV_KEY_BYTES_MAX};
    struct pollfd readable = {.fd = rkv_watcher_descriptor(watcher), .events = POLLIN};
    uint64_t versions[50];
    for (size_t i = 0; i < 50; i++)
        versions[i] = run(OP(PUT, key, .flags = 0)).version;
    for (size_t i = 0; i < 50; i++) {
        struct rkv_event event;
        enum rkv_status status;
        while ((status = rkv_watcher_next(watcher, 0, &event)) == RKV_NOT_FOUND)
            assert_int_equal(poll(&readable, 1, PATIENCE_MS), 1);
        EXPECT(RKV_OK, status);
        assert_true(same(event.key, key) && event.version == versions[i]);
    }
    free(bytes);
    rkv_watcher_close(watcher);
}

TEST(a_restart_is_missed_events_and_then_the_stream_goes_on)
{
    rkv_fixture_serve(FLAGS);
    struct rkv_watcher *watcher = watch("", PATIENCE_MS);
    rkv_test_server_kill(&rkv_server);
    rkv_test_server_restart(&rkv_server);
    expect_event(watcher, RKV_EVENT_MISSED, text(""));
    EXPECT(RKV_OK, rkv_ping(rkv_client));
    run(OP(PUT, text("k"), .flags = 0));
    expect_event(watcher, RKV_EVENT_STORED, text("k"));
    rkv_watcher_close(watcher);
}

TEST(mistakes_are_refused)
{
    struct rkv_watcher *watcher = NULL;
    struct rkv_watcher_options options = {sizeof options, {"", RKV_KEY_BYTES_MAX + 1}};
    EXPECT_ERROR(RKV_INVALID, "prefix", rkv_watcher_open(rkv_server.url, NULL, &options, &watcher));
    options = (struct rkv_watcher_options){0};
    EXPECT_ERROR(RKV_INVALID, "_INIT", rkv_watcher_open(rkv_server.url, NULL, &options, &watcher));
    EXPECT(RKV_INVALID, rkv_watcher_open(NULL, NULL, NULL, &watcher));
    EXPECT(RKV_INVALID, rkv_watcher_next(NULL, 0, &(struct rkv_event){0}));
    assert_int_equal(rkv_watcher_descriptor(NULL), -1);
    assert_null(watcher);
    rkv_watcher_close(NULL);
}

int main(int argc, char **argv)
{
    rkv_fixture_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_key_is_followed_through_its_life),
        cmocka_unit_test(the_descriptor_alone_brings_many_pages_of_the_longest_keys),
        cmocka_unit_test(a_restart_is_missed_events_and_then_the_stream_goes_on),
        cmocka_unit_test(mistakes_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, rkv_fixture_end);
}
