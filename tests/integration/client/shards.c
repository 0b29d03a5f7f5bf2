/* The parts of the library that kvctl does not reach, against three shards. "local" is rkv://. */
#include "tests/integration/client/fixture.h"

#define SHARDS 3
#define KEYS 90
#define LONG_BYTES ((size_t)256 << 10)

/* A key of each shard. */
static const char *const keys[SHARDS] = {"bar", "demo:3", "foo"};
static struct rkv_test_server shards[SHARDS];
static char url[128];
static char names[KEYS][8];

static int start_shards(void **state)
{
    (void)state;
    char map[256] = "";
    for (int i = 0; i < SHARDS; i++) {
        rkv_test_server_start(&shards[i], rkv_transport_name,
                              "--memory 16M --threads 1 --data-dir @/data --log-size 1M");
        size_t used = strlen(map);
        assert_true(
            snprintf(map + used, sizeof map - used, "%s:%d,", shards[i].host, shards[i].port) > 0);
    }
    for (int i = 0; i < SHARDS; i++) {
        char **end = shards[i].arguments;
        while (*end)
            end++;
        assert_true(asprintf(end, "--shards=%s", map) > 0);
        rkv_test_server_kill(&shards[i]);
        rkv_test_server_restart(&shards[i]);
    }
    assert_true(snprintf(url, sizeof url, "%s://%s:%d", on("local") ? "rkv" : rkv_transport_name,
                         shards[1].host, shards[1].port) > 0);
    for (int i = 0; i < KEYS; i++)
        assert_true(snprintf(names[i], sizeof names[i], "k%02d", i) > 0);
    return 0;
}

static int stop_shards(void **state)
{
    (void)state;
    rkv_close(rkv_client);
    for (int i = 0; i < SHARDS; i++)
        rkv_test_server_stop(&shards[i]);
    return 0;
}

static void reconnect(uint32_t flags)
{
    struct rkv_options options = RKV_OPTIONS_INIT;
    options.timeout_ms = PATIENCE_MS;
    options.flags = flags;
    rkv_close(rkv_client);
    rkv_client = NULL;
    EXPECT(RKV_OK, rkv_connect(url, &options, &rkv_client));
}

static int connect_and_flush(void **state)
{
    (void)state;
    reconnect(0);
    EXPECT(RKV_OK, rkv_delete_all(rkv_client));
    return 0;
}

static void put_names(void)
{
    struct rkv_op ops[KEYS];
    for (int i = 0; i < KEYS; i++)
        ops[i] = OP(PUT, text(names[i]), .value = text(names[i]));
    EXPECT(RKV_OK, rkv_run(rkv_client, ops, KEYS));
}

static void await_return(void)
{
    for (int waited_ms = 0; rkv_ping(rkv_client) != RKV_OK; waited_ms += 20) {
        assert_true(waited_ms < PATIENCE_MS);
        usleep(20000);
    }
}

TEST(a_frozen_shard_holds_up_no_other_part_of_a_batch)
{
    struct rkv_op puts[SHARDS];
    for (int i = 0; i < SHARDS; i++)
        puts[i] = OP(PUT, text(keys[i]), .value = text("new"));
    assert_true(rkv_descriptor(rkv_client) >= 0);
    rkv_test_server_pause(&shards[0]);
    EXPECT(RKV_OK, rkv_submit(rkv_client, puts, SHARDS, puts));
    /* A connection's writes are applied in order, so these come after the batch's. */
    for (int i = 1; i < SHARDS; i++) {
        struct rkv_op later = OP(PUT, text(keys[i]), .value = text("x"), .flags = RKV_IF_ABSENT);
        EXPECT(RKV_OK, rkv_submit(rkv_client, &later, 1, &later));
        assert_ptr_equal(rkv_fixture_reap(rkv_client).tag, &later);
        EXPECT(RKV_CONDITION_FAILED, later.result.status);
    }
    rkv_test_server_resume(&shards[0]);
    EXPECT(RKV_OK, rkv_fixture_reap(rkv_client).status);
    for (int i = 0; i < SHARDS; i++)
        EXPECT_VALUE(text(keys[i]), text("new"));
}

TEST(cancelling_leaves_only_the_frozen_shards_write_in_doubt)
{
    struct rkv_op puts[] = {OP(PUT, text(keys[0]), .value = text("v")),
                            OP(PUT, text(keys[2]), .value = text("v"))};
    rkv_test_server_pause(&shards[0]);
    EXPECT(RKV_OK, rkv_submit(rkv_client, puts, 2, puts));
    EXPECT(RKV_OK, rkv_put(rkv_client, text(keys[2]), text("later")));
    EXPECT(RKV_OK, rkv_cancel(rkv_client, puts));
    EXPECT(RKV_OUTCOME_UNKNOWN, rkv_fixture_reap(rkv_client).status);
    EXPECT(RKV_OK, puts[1].result.status);
    rkv_test_server_resume(&shards[0]);
    EXPECT(RKV_OK, rkv_put(rkv_client, text(keys[0]), text("later")));
}

TEST(a_lazy_client_routes_the_batch_that_it_took_before_it_knew_the_map)
{
    put_names();
    rkv_test_server_kill(&shards[1]);
    reconnect(RKV_LAZY_CONNECT);
    struct rkv_op ops[KEYS];
    for (int i = 0; i < KEYS; i++)
        ops[i] = OP(GET, text(names[i]));
    EXPECT(RKV_OK, rkv_submit(rkv_client, ops, KEYS, ops));
    rkv_test_server_restart(&shards[1]);
    EXPECT(RKV_OK, rkv_fixture_reap(rkv_client).status);
    for (int i = 0; i < KEYS; i++)
        assert_true(same(ops[i].result.value, text(names[i])));
}

TEST(a_submitted_batch_that_begins_with_a_foreign_key_ends_once_and_whole)
{
    char alone[160];
    assert_true(snprintf(alone, sizeof alone, "%s/alone", url) > 0);
    struct rkv_options options = {.size = sizeof options, .timeout_ms = PATIENCE_MS};
    struct rkv_client *client;
    EXPECT(RKV_OK, rkv_connect(alone, &options, &client));
    struct rkv_op puts[] = {OP(PUT, text(keys[0])), OP(PUT, text(keys[1]))};
    for (size_t length = 2; length > 0; length--) {
        struct rkv_completion completions[2];
        size_t count;
        rkv_test_server_pause(&shards[1]);
        EXPECT(RKV_OK, rkv_submit(client, puts, length, puts));
        EXPECT(RKV_OK, rkv_reap(client, 0, completions, 2, &count));
        rkv_test_server_resume(&shards[1]);
        assert_int_equal(count, length == 1);
        if (count == 0)
            completions[0] = rkv_fixture_reap(client);
        EXPECT(RKV_WRONG_SHARD, completions[0].status);
        assert_int_not_equal(puts[1].result.version, 0);
    }
    rkv_close(client);
}

TEST(registered_memory_takes_values_from_every_shard)
{
    uint8_t *value = rkv_fixture_bytes(SHARDS * LONG_BYTES, 1);
    uint8_t *pool = rkv_fixture_bytes(SHARDS * LONG_BYTES, 2);
    reconnect(RKV_LAZY_CONNECT); /* so that the shards' nodes are made after the region */
    EXPECT(RKV_OK, rkv_register(rkv_client, pool, SHARDS * LONG_BYTES));
    struct rkv_buffer buffers[SHARDS];
    struct rkv_op gets[SHARDS];
    for (size_t i = 0; i < SHARDS; i++) {
        EXPECT(RKV_OK, rkv_put(rkv_client, text(keys[i]),
                               (struct rkv_bytes){value + i * LONG_BYTES, LONG_BYTES}));
        buffers[i] = (struct rkv_buffer){pool + i * LONG_BYTES, LONG_BYTES};
        gets[i] = OP(GET, text(keys[i]), .buffers = &buffers[i], .buffer_count = 1);
    }
    for (size_t round = 1; round <= 2; round++) {
        memset(pool, 0, SHARDS * LONG_BYTES);
        EXPECT(RKV_OK, rkv_run(rkv_client, gets, SHARDS));
        assert_memory_equal(pool, value, SHARDS * LONG_BYTES);
        assert_int_equal(rkv_fixture_stats(rkv_client).direct_bytes,
                         on("rdma") ? round * SHARDS * LONG_BYTES : 0);
        EXPECT(RKV_OK, rkv_unregister(rkv_client, pool));
        EXPECT(RKV_OK, rkv_register(rkv_client, pool, SHARDS * LONG_BYTES));
    }
    EXPECT(RKV_OK, rkv_unregister(rkv_client, pool));
    free(pool);
    free(value);
}

TEST(a_leading_count_needs_only_the_shards_before_its_first_miss)
{
    struct rkv_bytes asked[] = {text(keys[0]), text(keys[1]), text(keys[2])};
    size_t leading = 0;
    EXPECT(RKV_OK, rkv_put(rkv_client, asked[0], text("v")));
    EXPECT(RKV_OK, rkv_put(rkv_client, asked[2], text("v")));
    rkv_test_server_kill(&shards[2]);
    EXPECT(RKV_OK, rkv_count_leading(rkv_client, asked, SHARDS, &leading));
    assert_int_equal(leading, 1);
    EXPECT(RKV_OK, rkv_put(rkv_client, asked[1], text("v")));
    EXPECT(RKV_UNAVAILABLE, rkv_count_leading(rkv_client, asked, SHARDS, &leading));
    rkv_test_server_restart(&shards[2]);
    await_return();
    EXPECT(RKV_OK, rkv_count_leading(rkv_client, asked, SHARDS, &leading));
    assert_int_equal(leading, SHARDS);
}

/* Takes five keys from each scan, and goes on with a new one. Returns how many it saw in all. */
static size_t scan_by_cursors(uint32_t flags, unsigned seen[KEYS])
{
    uint8_t cursor[1024];
    struct rkv_scan_options options = RKV_SCAN_OPTIONS_INIT;
    options.flags = flags;
    options.page_items = 4;
    size_t count = 0;
    for (enum rkv_status status = RKV_OK; status == RKV_OK;) {
        struct rkv_scan *scan;
        struct rkv_bytes key;
        struct rkv_result item;
        EXPECT(RKV_OK, rkv_scan_open(rkv_client, &options, &scan));
        for (int i = 0; i < 5 && (status = rkv_scan_next(scan, &key, &item)) == RKV_OK; i++) {
            const char *name = key.data;
            size_t number = (size_t)(name[1] - '0') * 10 + (size_t)(name[2] - '0');
            assert_true(same(item.value, key) && number < KEYS && count < 10 * (size_t)KEYS);
            assert_true(flags & RKV_SCAN_ANY_ORDER || number == count);
            seen[number]++;
            count++;
        }
        assert_true(status == RKV_OK || status == RKV_NOT_FOUND);
        struct rkv_bytes next = rkv_scan_cursor(scan);
        options.cursor = (struct rkv_bytes){memcpy(cursor, next.data, next.size), next.size};
        rkv_scan_close(scan);
    }
    return count;
}

TEST(scans_resume_from_their_cursors_and_miss_no_key)
{
    put_names();
    unsigned ordered[KEYS] = {0}, unordered[KEYS] = {0};
    assert_int_equal(scan_by_cursors(0, ordered), KEYS);
    scan_by_cursors(RKV_SCAN_ANY_ORDER, unordered);
    for (int i = 0; i < KEYS; i++)
        assert_in_range(unordered[i], 1, 2);
}

TEST(an_ordered_scan_stops_at_a_dead_shard_and_goes_on_when_it_is_back)
{
    put_names();
    struct rkv_scan_options options = RKV_SCAN_OPTIONS_INIT;
    options.page_items = 4;
    struct rkv_scan *scan;
    struct rkv_bytes key;
    EXPECT(RKV_OK, rkv_scan_open(rkv_client, &options, &scan));
    for (int i = 0; i < KEYS; i++) {
        if (i == 10)
            rkv_test_server_kill(&shards[1]);
        enum rkv_status status = rkv_scan_next(scan, &key, NULL);
        if (status == RKV_UNAVAILABLE && !shards[1].pid) {
            rkv_test_server_restart(&shards[1]);
            await_return();
            status = rkv_scan_next(scan, &key, NULL);
        }
        EXPECT(RKV_OK, status);
        assert_true(same(key, text(names[i])));
    }
    assert_true(shards[1].pid);
    EXPECT(RKV_NOT_FOUND, rkv_scan_next(scan, &key, NULL));
    rkv_scan_close(scan);
}

#define CLUSTER_TEST(name) cmocka_unit_test_setup(name, connect_and_flush)

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CLUSTER_TEST(a_frozen_shard_holds_up_no_other_part_of_a_batch),
        CLUSTER_TEST(cancelling_leaves_only_the_frozen_shards_write_in_doubt),
        CLUSTER_TEST(a_lazy_client_routes_the_batch_that_it_took_before_it_knew_the_map),
        CLUSTER_TEST(a_submitted_batch_that_begins_with_a_foreign_key_ends_once_and_whole),
        CLUSTER_TEST(registered_memory_takes_values_from_every_shard),
        CLUSTER_TEST(a_leading_count_needs_only_the_shards_before_its_first_miss),
        CLUSTER_TEST(scans_resume_from_their_cursors_and_miss_no_key),
        CLUSTER_TEST(an_ordered_scan_stops_at_a_dead_shard_and_goes_on_when_it_is_back),
    };
    rkv_fixture_init(argc, argv);
    return cmocka_run_group_tests(tests, start_shards, stop_shards);
}
