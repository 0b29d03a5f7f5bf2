/* What the header promises of each blocking call. */
#include "tests/integration/client/fixture.h"

#define SERVER "--memory 32M --when-full refuse"
#define HOUR_MS 3600000

static int serve(void **state)
{
    (void)state;
    rkv_fixture_serve(SERVER);
    return 0;
}

TEST(binary_keys_and_values_are_put_got_and_deleted)
{
    uint8_t longest[RKV_KEY_BYTES_MAX] = {0};
    struct rkv_bytes keys[] = {{"\0", 1}, {"a\0\xff", 3}, {longest, sizeof longest}};
    for (size_t i = 0; i < 3; i++) {
        struct rkv_bytes untouched = text("untouched");
        EXPECT(RKV_NOT_FOUND, rkv_get(rkv_client, keys[i], &untouched));
        assert_true(same(untouched, text("untouched")));
        EXPECT(RKV_OK, rkv_put(rkv_client, keys[i], keys[2 - i]));
        EXPECT_VALUE(keys[i], keys[2 - i]);
        EXPECT(RKV_OK, rkv_put(rkv_client, keys[i], (struct rkv_bytes){0}));
        EXPECT_VALUE(keys[i], text(""));
        EXPECT(RKV_OK, rkv_delete(rkv_client, keys[i]));
        EXPECT(RKV_NOT_FOUND, rkv_delete(rkv_client, keys[i]));
        EXPECT_MISS(keys[i]);
    }
    assert_string_equal(rkv_fixture_stats(rkv_client).transport, rkv_transport_name);
}

TEST(long_keys_that_differ_in_their_last_byte_are_told_apart)
{
    const size_t key_sizes[] = {501, 1024, RKV_KEY_BYTES_MAX};
    const size_t value_sizes[] = {0, 100, 65536, 65537, 3 * MIB};
    enum {
        COUNT = sizeof value_sizes / sizeof *value_sizes
    };
    static uint8_t keys[COUNT][RKV_KEY_BYTES_MAX];
    uint8_t *bytes = rkv_fixture_bytes(3 * MIB, 1);
    for (size_t k = 0; k < sizeof key_sizes / sizeof *key_sizes; k++) {
        struct rkv_op puts[COUNT], gets[COUNT];
        for (size_t i = 0; i < COUNT; i++) {
            struct rkv_bytes key = {keys[i], key_sizes[k]};
            keys[i][key.size - 1] = (uint8_t)i;
            puts[i] = OP(PUT, key, .value = {bytes, value_sizes[i]}, .ttl_ms = HOUR_MS);
            gets[i] = OP(GET, key);
        }
        EXPECT(RKV_OK, rkv_run(rkv_client, puts, COUNT));
        uint64_t requests = rkv_fixture_stats(rkv_client).requests;
        EXPECT(RKV_OK, rkv_run(rkv_client, gets, COUNT));
        assert_int_equal(rkv_fixture_stats(rkv_client).requests - requests, on("tcp") ? COUNT : 0);
        for (size_t i = 0; i < COUNT; i++) {
            EXPECT(RKV_OK, gets[i].result.status);
            assert_true(same(gets[i].result.value, puts[i].value));
        }
        for (size_t i = 0; i < COUNT; i++) {
            EXPECT_VALUE(puts[i].key, puts[i].value);
            EXPECT(RKV_OK, rkv_delete(rkv_client, puts[i].key));
            EXPECT_MISS(puts[i].key);
        }
    }
    free(bytes);
}

TEST(a_value_may_be_an_argument_of_the_next_call)
{
    EXPECT(RKV_OK, rkv_put(rkv_client, text("first"), text("second")));
    EXPECT(RKV_OK, rkv_put(rkv_client, text("second"), text("third")));
    struct rkv_bytes value = text("first");
    EXPECT(RKV_OK, rkv_get(rkv_client, value, &value));
    EXPECT(RKV_OK, rkv_get(rkv_client, value, &value));
    struct rkv_op ops[] = {OP(GET, text("first")), OP(PUT, value, .value = value)};
    EXPECT(RKV_OK, rkv_run(rkv_client, ops, 2));
    EXPECT_VALUE(text("third"), text("third"));
}

TEST(bad_arguments_are_refused_by_name_without_a_request)
{
    uint64_t requests = rkv_fixture_stats(rkv_client).requests;
    struct rkv_bytes value;
    struct rkv_bytes key = text("k");
    EXPECT_ERROR(RKV_INVALID, "0 bytes", rkv_get(rkv_client, text(""), &value));
    EXPECT_ERROR(RKV_INVALID, "4097 bytes",
                 rkv_get(rkv_client, (struct rkv_bytes){"", 4097}, &value));
    EXPECT_ERROR(RKV_INVALID, "65537 bytes", rkv_delete(rkv_client, (struct rkv_bytes){"", 65537}));
    EXPECT_ERROR(RKV_INVALID, "NULL", rkv_get(rkv_client, (struct rkv_bytes){NULL, 1}, &value));
    EXPECT_ERROR(RKV_INVALID, "NULL", rkv_put(rkv_client, key, (struct rkv_bytes){NULL, 1}));
    EXPECT_ERROR(RKV_INVALID, "NULL", rkv_get(rkv_client, key, NULL));
    EXPECT_ERROR(RKV_INVALID, "NULL", rkv_ping(NULL));
    EXPECT_ERROR(RKV_INVALID, "NULL", rkv_run(rkv_client, NULL, 1));
    EXPECT_ERROR(RKV_INVALID, "kind", run((struct rkv_op)RKV_OP_INIT).status);
    EXPECT_ERROR(RKV_INVALID, "RKV_OP_INIT", rkv_run(rkv_client, &(struct rkv_op){0}, 1));
    EXPECT_ERROR(RKV_INVALID, "apply to get", run(OP(GET, key, .flags = RKV_IF_ABSENT)).status);
    EXPECT_ERROR(RKV_INVALID, "contradicts",
                 run(OP(PUT, key, .flags = RKV_IF_ABSENT | RKV_IF_PRESENT)).status);
    EXPECT_ERROR(RKV_INVALID, "TTL", run(OP(PUT, key, .ttl_ms = UINT64_MAX)).status);
    EXPECT_ERROR(RKV_INVALID, "TTL", run(OP(PUT, key, .flags = RKV_KEEP_TTL, .ttl_ms = 1)).status);
    EXPECT_ERROR(RKV_INVALID, "pieces", run(OP(PUT, key, .piece_count = 1)).status);
    EXPECT_ERROR(RKV_INVALID, "buffer", run(OP(GET, key, .buffer_count = 1)).status);
    EXPECT(RKV_OK, rkv_run(rkv_client, NULL, 0));
    assert_int_equal(rkv_fixture_stats(rkv_client).requests, requests);
}

TEST(operations_from_a_later_header_work_unless_they_use_its_fields)
{
    struct {
        struct rkv_op op;
        uint64_t later;
    } ops[] = {{OP(PUT, text("a"), .value = text("1")), 0},
               {OP(INCREMENT, text("a"), .delta = 1), 0}};
    ops[0].op.size = ops[1].op.size = sizeof *ops;
    EXPECT(RKV_OK, rkv_run(rkv_client, &ops[0].op, 2));
    assert_int_equal(ops[1].op.result.counter, 2);
    ops[1].later = 1;
    EXPECT_ERROR(RKV_UNSUPPORTED, "upgrade", rkv_run(rkv_client, &ops[0].op, 2));
}

TEST(a_batch_reports_its_first_failure_and_runs_the_rest)
{
    struct rkv_op ops[] = {OP(PUT, text("word"), .value = text("x")),
                           OP(INCREMENT, text("word"), .delta = 1), OP(GET, text("")),
                           OP(PUT, text("last"), .value = text("y"))};
    EXPECT(RKV_NOT_A_NUMBER, rkv_run(rkv_client, ops, 4));
    assert_null(strstr(rkv_last_error(), "the key has"));
    EXPECT(RKV_INVALID, ops[2].result.status);
    EXPECT_VALUE(text("last"), text("y"));
}

TEST(conditions_compare_versions)
{
    struct rkv_bytes key = text("k");
    EXPECT(RKV_CONDITION_FAILED, run(OP(PUT, key, .flags = RKV_IF_PRESENT)).status);
    uint64_t first = run(OP(PUT, key, .value = text("1"), .flags = RKV_IF_ABSENT)).version;
    struct rkv_result refused = run(OP(PUT, key, .flags = RKV_IF_ABSENT));
    EXPECT(RKV_CONDITION_FAILED, refused.status);
    assert_true(first != 0 && refused.version == first);

    struct rkv_result unchanged = run(OP(GET, key, .flags = RKV_IF_CHANGED, .version = first));
    EXPECT(RKV_UNCHANGED, unchanged.status);
    assert_int_equal(unchanged.value.size, 0);
    struct rkv_op swap =
        OP(PUT, key, .value = text("2"), .flags = RKV_IF_VERSION, .version = first);
    uint64_t second = run(swap).version;
    EXPECT(RKV_CONDITION_FAILED, run(swap).status);
    assert_true(
        same(run(OP(GET, key, .flags = RKV_IF_CHANGED, .version = first)).value, text("2")));
    EXPECT(RKV_CONDITION_FAILED,
           run(OP(DELETE, key, .flags = RKV_IF_VERSION, .version = first)).status);
    EXPECT(RKV_OK, run(OP(DELETE, key, .flags = RKV_IF_VERSION, .version = second)).status);
}

TEST(a_ttl_is_set_kept_changed_and_removed)
{
    struct rkv_bytes key = text("k");
    EXPECT(RKV_NOT_FOUND, run(OP(EXPIRE, key, .ttl_ms = HOUR_MS)).status);
    EXPECT(RKV_OK, run(OP(PUT, key, .ttl_ms = HOUR_MS)).status);
    EXPECT(RKV_OK, run(OP(PUT, key, .value = text("v"), .flags = RKV_KEEP_TTL)).status);
    uint64_t requests = rkv_fixture_stats(rkv_client).requests;
    assert_in_range(run(OP(GET, key)).ttl_ms, HOUR_MS - PATIENCE_MS, HOUR_MS);
    assert_int_equal(rkv_fixture_stats(rkv_client).requests, requests + on("tcp"));
    EXPECT(RKV_OK, run(OP(EXPIRE, key, .ttl_ms = 2 * HOUR_MS)).status);
    assert_in_range(run(OP(EXISTS, key)).ttl_ms, 2 * HOUR_MS - PATIENCE_MS, 2 * HOUR_MS);
    EXPECT(RKV_OK, run(OP(EXPIRE, key)).status);
    assert_int_equal(run(OP(EXISTS, key)).ttl_ms, 0);
    EXPECT_VALUE(key, text("v"));
}

TEST(an_expired_value_is_not_returned_even_if_the_server_cannot_remove_it)
{
    EXPECT(RKV_OK, run(OP(PUT, text("k"), .value = text("v"), .ttl_ms = 100)).status);
    run(OP(GET, text("k")));
    rkv_test_server_pause(&rkv_server);
    usleep(102000);
    rkv_set_timeout(rkv_client, 50);
    enum rkv_status status = run(OP(GET, text("k"))).status;
    assert_true(status == RKV_TIMEOUT || status == RKV_NOT_FOUND);
    rkv_test_server_resume(&rkv_server);
    rkv_set_timeout(rkv_client, PATIENCE_MS);
    EXPECT_MISS(text("k"));
}

TEST(a_range_is_cut_at_the_end_and_spread_over_buffers)
{
    struct rkv_bytes key = text("k");
    struct rkv_bytes pieces[] = {text("012"), {NULL, 0}, text("3456789")};
    EXPECT(RKV_OK, run(OP(PUT, key, .pieces = pieces, .piece_count = 3)).status);
    struct rkv_op get = OP(GET, key, .flags = RKV_RANGE, .offset = 7, .length = UINT64_MAX);
    assert_true(same(run(get).value, text("789")));
    get.offset = UINT64_MAX;
    struct rkv_result past = run(get);
    assert_true(past.status == RKV_OK && past.value.size == 0 && past.value_size == 10);

    char out[] = "......";
    struct rkv_buffer buffers[] = {{out + 4, 2}, {NULL, 0}, {out, 3}};
    get = OP(GET, key, .buffers = buffers, .buffer_count = 3);
    struct rkv_result small = run(get);
    EXPECT_ERROR(RKV_BUFFER_TOO_SMALL, "needs 10 bytes", small.status);
    assert_int_equal(small.value_size, 10);
    get.flags = RKV_RANGE;
    get.offset = 2;
    get.length = 5;
    struct rkv_result part = run(get);
    assert_true(part.status == RKV_OK && !part.value.data && part.value.size == 5);
    assert_string_equal(out, "456.23");
}

TEST(only_the_deleted_fifth_of_ten_misses)
{
    struct rkv_bytes keys[10];
    struct rkv_op gets[10];
    for (size_t i = 0; i < 10; i++) {
        keys[i] = (struct rkv_bytes){&"0123456789"[i], 1};
        gets[i] = OP(GET, keys[i]);
        EXPECT(RKV_OK, rkv_put(rkv_client, keys[i], keys[i]));
    }
    size_t leading = 0;
    EXPECT(RKV_OK, rkv_count_leading(rkv_client, keys, 10, &leading));
    assert_int_equal(leading, 10);
    struct rkv_client *other = rkv_fixture_connect(0);
    EXPECT(RKV_OK, rkv_delete(other, keys[4]));
    rkv_close(other);
    EXPECT(RKV_OK, rkv_run(rkv_client, gets, 10));
    for (size_t i = 0; i < 10; i++) {
        EXPECT(i == 4 ? RKV_NOT_FOUND : RKV_OK, gets[i].result.status);
        assert_true(same(gets[i].result.value, i == 4 ? text("") : keys[i]));
    }
    EXPECT(RKV_OK, rkv_count_leading(rkv_client, keys, 10, &leading));
    assert_int_equal(leading, 4);
}

/* The reader looks ahead at the next record, and at its buffer. */
TEST(a_batch_of_mixed_lengths_fills_each_buffer_and_no_byte_past_it)
{
    static const size_t sizes[] = {3072, 0, 480, 481, 65536, 1, 5000, 65537, 1024};
    enum {
        COUNT = 40,
        ROOM = 66000
    };
    uint8_t *source = rkv_fixture_bytes(ROOM + COUNT, 1), *target = calloc(COUNT, ROOM);
    size_t numbers[COUNT];
    struct rkv_buffer buffers[COUNT];
    struct rkv_op ops[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        numbers[i] = i;
        struct rkv_bytes key = {&numbers[i], sizeof *numbers};
        buffers[i] = (struct rkv_buffer){target + i * ROOM, sizes[i % 9]};
        if (i % 7)
            EXPECT(RKV_OK, rkv_put(rkv_client, key, (struct rkv_bytes){source + i, sizes[i % 9]}));
        ops[i] = OP(GET, key, .buffers = &buffers[i], .buffer_count = 1);
    }
    EXPECT(RKV_OK, rkv_run(rkv_client, ops, COUNT));
    for (size_t i = 0; i < COUNT; i++) {
        size_t filled = i % 7 ? sizes[i % 9] : 0;
        assert_int_equal(ops[i].result.status, i % 7 ? RKV_OK : RKV_NOT_FOUND);
        assert_memory_equal(target + i * ROOM, source + i, filled);
        for (size_t at = filled; at < ROOM; at++)
            assert_int_equal(target[i * ROOM + at], 0);
    }
    free(target);
    free(source);
}

/* The client connects before the index grows, so its directory goes out of date. */
TEST(huge_batches_work_and_their_reads_need_no_request)
{
    size_t count = on("rdma") ? 10000 : 100000;
    uint64_t *numbers = calloc(count, sizeof *numbers);
    struct rkv_op *ops = calloc(count, sizeof *ops);
    struct rkv_bytes *keys = calloc(count, sizeof *keys);
    EXPECT_MISS(text("any"));
    for (size_t i = 0; i < count; i++) {
        numbers[i] = i;
        keys[i] = (struct rkv_bytes){&numbers[i], 8};
        ops[i] = OP(PUT, keys[i], .value = {&numbers[i], 1 + i % 8});
    }
    EXPECT(RKV_OK, rkv_run(rkv_client, ops, count));
    EXPECT(RKV_OK, rkv_delete(rkv_client, keys[2000]));

    struct rkv_client_stats before = rkv_fixture_stats(rkv_client);
    for (size_t i = 0; i < count; i++)
        ops[i].kind = RKV_OP_GET;
    EXPECT(RKV_OK, rkv_run(rkv_client, ops, count));
    for (size_t i = 0; i < count; i++)
        assert_true(i == 2000 ? ops[i].result.status == RKV_NOT_FOUND
                              : same(ops[i].result.value, ops[i].value));
    struct rkv_client_stats after = rkv_fixture_stats(rkv_client);
    assert_int_equal(after.reads - before.reads, count);
    assert_int_equal(after.one_sided - before.one_sided, on("tcp") ? 0 : count);
    assert_int_equal(after.requests - before.requests, on("tcp") ? count : 0);
    assert_true((after.doorbells - before.doorbells) * 16 <= after.rdma_reads - before.rdma_reads);

    size_t leading = 0;
    EXPECT(RKV_OK, rkv_count_leading(rkv_client, keys, count, &leading));
    assert_int_equal(leading, 2000);
    for (size_t i = 0; i < count; i++)
        ops[i].kind = RKV_OP_DELETE;
    EXPECT(RKV_OK, rkv_run(rkv_client, ops, count));
    assert_int_equal(rkv_fixture_server_count("keys"), 0);
    free(keys);
    free(ops);
    free(numbers);
}

TEST(a_warm_get_takes_one_round_trip_and_sees_another_clients_write)
{
    struct rkv_client *other = rkv_fixture_connect(RKV_NO_TOKEN_CACHE | RKV_NO_SPIN);
    struct rkv_bytes value;
    EXPECT(RKV_OK, rkv_put(other, text("k"), text("old")));
    EXPECT_VALUE(text("k"), text("old"));
    uint64_t trips = rkv_fixture_stats(rkv_client).round_trips;
    EXPECT_VALUE(text("k"), text("old"));
    assert_int_equal(rkv_fixture_stats(rkv_client).round_trips - trips, !on("local"));
    assert_int_equal(rkv_fixture_stats(rkv_client).warm, on("rdma"));

    EXPECT(RKV_OK, rkv_put(other, text("k"), text("new")));
    EXPECT_VALUE(text("k"), text("new"));
    EXPECT(RKV_OK, rkv_get(other, text("k"), &value));
    EXPECT(RKV_OK, rkv_get(other, text("k"), &value));
    assert_int_equal(rkv_fixture_stats(other).warm, 0);
    EXPECT(RKV_OK, rkv_delete_all(other));
    EXPECT_MISS(text("k"));
    rkv_close(other);
}

/* Marks up to `limit` keys "p\xff" + byte as seen, and returns how many it met. */
static size_t walk(struct rkv_scan *scan, size_t limit, bool *seen, const uint8_t *bytes)
{
    struct rkv_bytes key;
    struct rkv_result item;
    for (size_t count = 0; count < limit; count++) {
        enum rkv_status status = rkv_scan_next(scan, &key, &item);
        if (status == RKV_NOT_FOUND)
            return count;
        EXPECT(RKV_OK, status);
        assert_true(key.size == 3 && memcmp(key.data, "p\xff", 2) == 0);
        uint8_t number = ((const uint8_t *)key.data)[2];
        assert_int_equal(item.value_size, number == 7 ? 200000 : number);
        assert_true(same(item.value, (struct rkv_bytes){bytes, bytes ? item.value_size : 0}));
        seen[number] = true;
        EXPECT_MISS(text("the client may be used between items"));
    }
    return limit;
}

TEST(a_scan_keeps_to_its_prefix_and_resumes_from_a_cursor)
{
    uint8_t *bytes = rkv_fixture_bytes(200000, 1);
    for (uint8_t i = 0; i < 60; i++) {
        uint8_t key[] = {'p', 0xff, i};
        EXPECT(RKV_OK, rkv_put(rkv_client, (struct rkv_bytes){key, 3},
                               (struct rkv_bytes){bytes, i == 7 ? 200000 : i}));
    }
    EXPECT(RKV_OK, rkv_put(rkv_client, text("p"), text("")));
    EXPECT(RKV_OK, rkv_put(rkv_client, text("q"), text("")));
    struct rkv_scan_options options = {
        .size = sizeof options, .page_items = 8, .prefix = text("p\xff")};
    struct rkv_scan *scan = NULL;
    struct rkv_scan *resumed = NULL;
    EXPECT(RKV_OK, rkv_scan_open(rkv_client, &options, &scan));
    EXPECT(RKV_UNSUPPORTED, rkv_scan_next(scan, &(struct rkv_bytes){0}, NULL));
    rkv_scan_close(scan);

    bool seen[256] = {0};
    options.flags = RKV_SCAN_ANY_ORDER;
    EXPECT(RKV_OK, rkv_scan_open(rkv_client, &options, &scan));
    assert_int_equal(walk(scan, 1000, seen, bytes), 60);
    rkv_scan_close(scan);

    memset(seen, 0, sizeof seen);
    options.flags |= RKV_SCAN_KEYS_ONLY;
    EXPECT(RKV_OK, rkv_scan_open(rkv_client, &options, &scan));
    assert_int_equal(walk(scan, 35, seen, NULL), 35);
    options.cursor = rkv_scan_cursor(scan);
    EXPECT(RKV_OK, rkv_scan_open(rkv_client, &options, &resumed));
    rkv_scan_close(scan);
    assert_in_range(walk(resumed, 1000, seen, NULL), 25, 60);
    rkv_scan_close(resumed);
    assert_ptr_equal(memchr(seen, false, sizeof seen), &seen[60]);
    free(bytes);
}

TEST(rkv_addresses_take_the_mapping_of_a_server_on_this_host)
{
    char url[128];
    struct rkv_options options = {.size = sizeof options, .timeout_ms = PATIENCE_MS};
    struct rkv_client *client = NULL;
    snprintf(url, sizeof url, "rkv://%s:%d", on("tcp") ? "localhost" : rkv_server.host,
             rkv_server.port);
    EXPECT(RKV_OK, rkv_connect(url, &options, &client));
    assert_string_equal(rkv_fixture_stats(client).transport, "local");
    assert_non_null(strstr(rkv_fixture_stats(client).reason, "this host"));
    EXPECT(RKV_OK, rkv_ping(client));
    rkv_close(client);
}

static void count_warning(void *context, const char *message)
{
    *(int *)context += strstr(message, "falls back to TCP") != NULL;
}

TEST(rkv_addresses_pass_over_the_socket_of_another_server)
{
    struct rkv_test_server stranger;
    rkv_test_server_start(&stranger, "local", "--memory 4M");
    assert_int_equal(rename(stranger.socket, rkv_server.socket), 0);
    EXPECT(RKV_OK, rkv_put(rkv_client, text("k"), text("v")));

    char url[128];
    int warnings = 0;
    struct rkv_options options = {.size = sizeof options,
                                  .timeout_ms = PATIENCE_MS,
                                  .warn = count_warning,
                                  .warn_context = &warnings};
    snprintf(url, sizeof url, "rkv://%s:%d", rkv_server.host, rkv_server.port);
    rkv_close(rkv_client);
    rkv_client = NULL;
    EXPECT(RKV_OK, rkv_connect(url, &options, &rkv_client));
    assert_string_equal(rkv_fixture_stats(rkv_client).transport, on("rdma") ? "rdma" : "tcp");
    assert_non_null(strstr(rkv_fixture_stats(rkv_client).reason, "not local"));
    EXPECT_VALUE(text("k"), text("v"));
    assert_int_equal(warnings, !on("rdma"));
    rkv_test_server_stop(&stranger);
    rkv_test_server_stop(&rkv_server);
}

int main(int argc, char **argv)
{
    rkv_fixture_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(binary_keys_and_values_are_put_got_and_deleted, serve),
        cmocka_unit_test_setup(long_keys_that_differ_in_their_last_byte_are_told_apart, serve),
        cmocka_unit_test_setup(a_value_may_be_an_argument_of_the_next_call, serve),
        cmocka_unit_test_setup(bad_arguments_are_refused_by_name_without_a_request, serve),
        cmocka_unit_test_setup(operations_from_a_later_header_work_unless_they_use_its_fields,
                               serve),
        cmocka_unit_test_setup(a_batch_reports_its_first_failure_and_runs_the_rest, serve),
        cmocka_unit_test_setup(conditions_compare_versions, serve),
        cmocka_unit_test_setup(a_ttl_is_set_kept_changed_and_removed, serve),
        cmocka_unit_test_setup(an_expired_value_is_not_returned_even_if_the_server_cannot_remove_it,
                               serve),
        cmocka_unit_test_setup(a_range_is_cut_at_the_end_and_spread_over_buffers, serve),
        cmocka_unit_test_setup(only_the_deleted_fifth_of_ten_misses, serve),
        cmocka_unit_test_setup(a_batch_of_mixed_lengths_fills_each_buffer_and_no_byte_past_it,
                               serve),
        cmocka_unit_test_setup(huge_batches_work_and_their_reads_need_no_request, serve),
        cmocka_unit_test_setup(a_warm_get_takes_one_round_trip_and_sees_another_clients_write,
                               serve),
        cmocka_unit_test_setup(a_scan_keeps_to_its_prefix_and_resumes_from_a_cursor, serve),
        cmocka_unit_test_setup(rkv_addresses_take_the_mapping_of_a_server_on_this_host, serve),
        cmocka_unit_test_setup(rkv_addresses_pass_over_the_socket_of_another_server, serve),
    };
    return cmocka_run_group_tests(tests, NULL, rkv_fixture_end);
}
