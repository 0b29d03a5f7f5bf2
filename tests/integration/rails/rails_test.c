/* Long values on rails, over the model of two adapters. The model sees where every byte goes, and
 * can cut a cable in the middle of a value. test_rails.py does the like on real verbs. */
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/format/layout.h"
#include "tests/integration/client/fixture.h"
#include "tests/support/drivers/pattern.h"
#include "tests/support/model/model.h"

#define VALUE_BYTES (16 * MIB + 28)
#define POOL_BYTES (2 * VALUE_BYTES)

struct rkv_client *rkv_client;
static uint8_t *pool, *landing; /* the second is the pool's upper half */
static char warning[256];

static void note_warning(void *context, const char *message)
{
    (void)context;
    rkv_format(warning, sizeof warning, "%s", message);
}

static void connect_client(uint32_t flags)
{
    char url[64];
    struct rkv_options options = {
        .size = sizeof options, .flags = flags, .timeout_ms = PATIENCE_MS, .warn = note_warning};
    rkv_format(url, sizeof url, "rdma://%s", MODEL_ADDRESSES[0]);
    rkv_close(rkv_client);
    EXPECT(RKV_OK, rkv_connect(url, &options, &rkv_client));
    EXPECT(RKV_OK, rkv_register(rkv_client, pool, POOL_BYTES));
}

static struct rkv_client_stats counts(void)
{
    struct rkv_client_stats stats = RKV_CLIENT_STATS_INIT;
    EXPECT(RKV_OK, rkv_get_client_stats(rkv_client, &stats));
    return stats;
}

static uint64_t server_count(const char *name)
{
    const char *lines;
    char start[64];
    EXPECT(RKV_OK, rkv_server_stats(rkv_client, &lines));
    size_t length = rkv_format(start, sizeof start, "\n%s ", name);
    assert_non_null(strstr(lines, start));
    return strtoull(strstr(lines, start) + length, NULL, 10);
}

static void await_server_count(const char *name, uint64_t count)
{
    for (int ms = 0; server_count(name) != count; ms++) {
        assert_true(ms < PATIENCE_MS);
        usleep(1000);
    }
}

static void start(const char *flags)
{
    model_serve(MODEL_RAILS, flags);
    pattern_fill(pool, VALUE_BYTES, 1);
    connect_client(0);
}

static int serve(void **state)
{
    (void)state;
    start("--threads 2 --memory 96M --slice-size 16M");
    return 0;
}

static int stop(void **state)
{
    (void)state;
    rkv_close(rkv_client);
    rkv_client = NULL;
    for (unsigned rail = 0; rail < MODEL_RAILS; rail++)
        model_set_fault(rail, MODEL_WORKS, 0);
    model_stop_serving();
    assert_string_equal(warning, "");
    return 0;
}

static struct rkv_op put_op(const char *key)
{
    return OP(PUT, text(key), .value = {pool, VALUE_BYTES});
}

static struct rkv_op get_op(const char *key)
{
    static struct rkv_buffer buffer;
    buffer = (struct rkv_buffer){landing, VALUE_BYTES};
    memset(landing, 0, VALUE_BYTES);
    return OP(GET, text(key), .buffers = &buffer, .buffer_count = 1);
}

static void put(const char *key)
{
    EXPECT(RKV_OK, run(put_op(key)).status);
}

static void get(const char *key)
{
    EXPECT(RKV_OK, run(get_op(key)).status);
    assert_true(memcmp(landing, pool, VALUE_BYTES) == 0);
}

static uint64_t carried(void)
{
    return model_counts().bytes[0] + model_counts().bytes[1];
}

/* Returns with some of the value moved, and most of it not. */
static void start_moving(struct rkv_op *op)
{
    uint64_t before = carried();
    EXPECT(RKV_OK, rkv_submit(rkv_client, op, 1, op));
    for (size_t count; carried() < before + MIB;) {
        EXPECT(RKV_OK, rkv_reap(rkv_client, 0, &(struct rkv_completion){0}, 1, &count));
        assert_int_equal(count, 0);
    }
}

static enum rkv_status reap(void)
{
    struct rkv_completion done;
    size_t count;
    EXPECT(RKV_OK, rkv_reap(rkv_client, PATIENCE_MS, &done, 1, &count));
    assert_int_equal(count, 1);
    return done.status;
}

TEST(a_value_goes_both_ways_on_both_rails_with_no_copy)
{
    assert_int_equal(counts().rails, 2);
    for (int getting = 0; getting <= 1; getting++) {
        struct model_counts before = model_counts();
        (getting ? get : put)("k");
        assert_int_equal(model_counts().direct_bytes - before.direct_bytes, VALUE_BYTES);
        for (unsigned rail = 0; rail < MODEL_RAILS; rail++)
            assert_true(model_counts().bytes[rail] - before.bytes[rail] > VALUE_BYTES / 8);
    }
    assert_int_equal(counts().direct_sent_bytes, VALUE_BYTES);
    assert_int_equal(counts().direct_bytes, VALUE_BYTES);
    assert_int_equal(server_count("rdma_rail_bytes_in"), VALUE_BYTES);
}

TEST(a_header_is_all_that_is_copied_of_a_value_in_layers)
{
    enum {
        HEADER = 28,
        LAYERS = 512,
        LAYER = (VALUE_BYTES - HEADER) / LAYERS
    };
    uint8_t header[HEADER];
    struct rkv_bytes pieces[2 + LAYERS] = {{memcpy(header, pool, HEADER), HEADER}};
    struct rkv_buffer buffers[1 + LAYERS] = {{landing, HEADER}};
    /* In the other order, so that no two lie side by side. */
    for (size_t i = 0; i < LAYERS; i++) {
        size_t at = HEADER + (LAYERS - 1 - i) * LAYER;
        pieces[2 + i] = (struct rkv_bytes){pool + at, LAYER};
        buffers[1 + i] = (struct rkv_buffer){landing + at, LAYER};
    }
    uint64_t before = model_counts().direct_bytes;
    EXPECT(RKV_OK, run(OP(PUT, text("k"), .pieces = pieces, .piece_count = 2 + LAYERS)).status);
    assert_int_equal(model_counts().direct_bytes - before, VALUE_BYTES - HEADER);
    EXPECT(RKV_OK, run(OP(GET, text("k"), .buffers = buffers, .buffer_count = 1 + LAYERS)).status);
    assert_true(memcmp(landing, pool, VALUE_BYTES) == 0);
    assert_int_equal(model_counts().direct_bytes - before, 2 * VALUE_BYTES - HEADER);
}

TEST(pieces_too_small_or_too_many_to_gather_arrive_whole)
{
    static struct rkv_bytes pieces[VALUE_BYTES / 100];
    uint8_t *elsewhere = memcpy(test_malloc(VALUE_BYTES), pool, VALUE_BYTES);
    size_t count = 0;
    uint64_t chance = 1;
    for (size_t at = 0; at < VALUE_BYTES; at += pieces[count++].size) {
        uint64_t word = pattern_next(&chance);
        size_t bytes = rkv_min(word % (count % 1000 ? 3000 : 300000), VALUE_BYTES - at);
        pieces[count] = (struct rkv_bytes){(word >> 62 ? pool : elsewhere) + at, bytes};
    }
    EXPECT(RKV_OK, run(OP(PUT, text("k"), .pieces = pieces, .piece_count = count)).status);
    assert_int_equal(server_count("rdma_rail_bytes_in"), VALUE_BYTES);
    get("k");
    test_free(elsewhere);
}

TEST(staged_puts_keep_their_place_among_other_writes)
{
    struct rkv_op ops[120];
    for (size_t i = 0; i < RKV_COUNT(ops); i++)
        ops[i] = OP(PUT, text("k"), .value = {pool + i, i % 50 == 7 ? 10 : 65537 + 3000 * i});
    ops[60] = OP(DELETE, text("k"));
    ops[61].flags = ops[62].flags = RKV_IF_ABSENT;
    EXPECT(RKV_OK, rkv_run(rkv_client, ops, RKV_COUNT(ops)));
    for (size_t i = 0; i < RKV_COUNT(ops); i++) {
        EXPECT(i == 62 ? RKV_CONDITION_FAILED : RKV_OK, ops[i].result.status);
        if (i > 0 && i != 60 && i != 62)
            assert_true(ops[i].result.version > ops[i - 1].result.version);
    }
    EXPECT_VALUE(text("k"), ops[RKV_COUNT(ops) - 1].value);
    assert_true(counts().direct_sent_bytes > 100 * 65537);
}

TEST(one_rail_is_all_that_the_variable_allows)
{
    assert_int_equal(setenv("RDMAKV_RAILS", "1", 1), 0);
    connect_client(0);
    uint64_t before = model_counts().bytes[1];
    put("k");
    get("k");
    assert_int_equal(model_counts().bytes[1], before);

    struct rkv_client *other;
    assert_int_equal(setenv("RDMAKV_RAILS", "two", 1), 0);
    EXPECT_ERROR(RKV_INVALID, "RDMAKV_RAILS", rkv_connect("rdma://192.0.2.1", NULL, &other));
    assert_int_equal(unsetenv("RDMAKV_RAILS"), 0);
}

TEST(a_rail_that_is_lost_in_mid_value_costs_only_bandwidth_and_comes_back)
{
    put("k");
    for (enum model_fault fault = MODEL_FAILS; fault <= MODEL_SILENT; fault++)
        for (int getting = 0; getting <= 1; getting++) {
            model_set_fault(1, fault, 3 * MIB);
            (getting ? get : put)("k");
            assert_int_equal(counts().rails, 1);
            get("k");
            model_set_fault(1, MODEL_WORKS, 0);
            /* One that was connecting meanwhile would wait for its answer for seconds. */
            connect_client(0);
        }
    model_set_fault(1, MODEL_FAILS, 0);
    get("k");
    model_set_fault(1, MODEL_WORKS, 0);
    for (uint64_t until_ns = rkv_now_ns() + PATIENCE_MS * RKV_NS_PER_MS; counts().rails < 2;) {
        assert_true(rkv_now_ns() < until_ns);
        get("k");
    }
    assert_int_equal(counts().reconnects, 0);
}

TEST(with_its_own_cable_cut_a_connection_moves_to_another_rail)
{
    put("k");
    model_set_fault(0, MODEL_FAILS, 3 * MIB);
    get("k");
    put("other");
    get("other");
    RKV_ASSERT(counts().reconnects == 1 && strstr(counts().reason, "another of its addresses"));
}

TEST(a_pool_is_pinned_once_for_each_device)
{
    uint64_t before = model_counts().registrations;
    connect_client(0);
    assert_int_equal(model_counts().registrations - before, MODEL_RAILS);
    model_stop_serving();
    model_serve(MODEL_RAILS, "--threads 1 --memory 64M");
    EXPECT(RKV_OK, rkv_ping(rkv_client));
    put("k");
    get("k");
    assert_int_equal(counts().reconnects, 1);
    assert_int_equal(counts().direct_sent_bytes + counts().direct_bytes, 2 * VALUE_BYTES);
    assert_int_equal(model_counts().registrations - before, MODEL_RAILS);

    /* Before there is a connection, the route names the device. */
    connect_client(RKV_LAZY_CONNECT);
    assert_int_equal(model_counts().registrations - before, MODEL_RAILS + 1);
}

TEST(a_cancelled_put_stores_nothing_and_keeps_the_connection)
{
    struct rkv_op op = put_op("k");
    start_moving(&op);
    EXPECT(RKV_OK, rkv_cancel(rkv_client, &op));
    EXPECT(RKV_CANCELLED, reap());
    await_server_count("upload_bytes", 0);
    EXPECT_MISS(text("k"));
    put("k");
    get("k");
    assert_int_equal(counts().reconnects, 0);
}

TEST(a_put_goes_on_when_its_memory_is_unregistered)
{
    struct rkv_op op = put_op("k");
    start_moving(&op);
    EXPECT(RKV_OK, rkv_unregister(rkv_client, pool));
    EXPECT(RKV_OK, reap());
    get("k");
}

TEST(unregistering_other_memory_leaves_a_put_alone)
{
    static uint8_t other[4096];
    struct rkv_op op = put_op("k");
    EXPECT(RKV_OK, rkv_register(rkv_client, other, sizeof other));
    start_moving(&op);
    EXPECT(RKV_OK, rkv_unregister(rkv_client, other));
    EXPECT(RKV_OK, reap());
    assert_int_equal(server_count("rdma_rail_bytes_in"), VALUE_BYTES);
}

TEST(an_event_loop_is_woken_until_a_value_has_gone_both_ways)
{
    struct pollfd wake = {.fd = rkv_descriptor(rkv_client), .events = POLLIN};
    for (int getting = 0; getting <= 1; getting++) {
        struct rkv_op op = getting ? get_op("k") : put_op("k");
        struct rkv_completion done;
        EXPECT(RKV_OK, rkv_submit(rkv_client, &op, 1, &op));
        for (size_t count = 0; count == 0;) {
            assert_int_equal(poll(&wake, 1, PATIENCE_MS / 2), 1);
            EXPECT(RKV_OK, rkv_reap(rkv_client, 0, &done, 1, &count));
        }
        EXPECT(RKV_OK, done.status);
    }
    assert_true(memcmp(landing, pool, VALUE_BYTES) == 0);
    assert_int_equal(counts().direct_sent_bytes + counts().direct_bytes, 2 * VALUE_BYTES);
}

TEST(short_calls_and_shorter_values_pass_a_long_transfer)
{
    struct rkv_bytes medium = {pool, 200000};
    put("long");
    EXPECT(RKV_OK, rkv_put(rkv_client, text("medium"), medium));
    EXPECT(RKV_OK, rkv_put(rkv_client, text("short"), text("v")));
    for (int getting = 0; getting <= 1; getting++) {
        /* More of them than there are lookups at a time. */
        struct rkv_op ops[150];
        for (size_t i = 0; i < RKV_COUNT(ops); i++)
            ops[i] = i ? ops[0] : getting ? get_op("long") : put_op("long");
        uint64_t before = carried();
        EXPECT(RKV_OK, rkv_submit(rkv_client, ops, RKV_COUNT(ops), ops));
        EXPECT_VALUE(text("short"), text("v"));
        EXPECT_VALUE(text("medium"), medium);
        EXPECT(RKV_OK, rkv_ping(rkv_client));
        assert_true(carried() - before < RKV_COUNT(ops) * VALUE_BYTES / 4);
        EXPECT(RKV_OK, rkv_cancel(rkv_client, ops));
        (void)reap();
    }
}

TEST(a_refused_put_has_the_cause_and_the_others_go_on)
{
    start("--threads 1 --memory 40M --when-full refuse");
    struct rkv_op ops[] = {put_op("a"), put_op("b"), put_op("c"),
                           OP(PUT, text("d"), .value = {pool, MIB})};
    EXPECT_ERROR(RKV_FULL, "--memory", rkv_run(rkv_client, ops, RKV_COUNT(ops)));
    for (size_t i = 0; i < RKV_COUNT(ops); i++)
        EXPECT(i == 2 ? RKV_FULL : RKV_OK, ops[i].result.status);
    get("b");
    assert_int_equal(counts().reconnects, 0);
}

TEST(a_value_that_stalls_loses_its_memory_and_is_sent_again)
{
    start("--threads 1 --memory 64M --stall-timeout-ms 500");
    struct rkv_op op = put_op("k");
    struct rkv_client *stalled = rkv_client;
    start_moving(&op);
    (void)model_end(); /* or the model's time would stand still for its completions */
    rkv_client = NULL;
    connect_client(0);
    await_server_count("stalled_transfers", 1);
    assert_int_equal(server_count("upload_bytes"), 0);
    rkv_close(rkv_client);
    rkv_client = stalled;
    EXPECT(RKV_OK, reap());
    get("k");
}

TEST(both_ends_agree_on_their_adapters_options)
{
    uint64_t before = model_counts().ece_agreements;
    connect_client(0);
    assert_int_equal(model_counts().ece_agreements - before, 1 + MODEL_RAILS);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, serve, stop)

int main(int argc, char **argv)
{
    model_enter(argv, (struct model_link){11.5, 3000, 0.02, 16});
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    pool = malloc(POOL_BYTES);
    RKV_ASSERT(pool);
    landing = pool + VALUE_BYTES;
    model_watch(pool, POOL_BYTES);
    const struct CMUnitTest tests[] = {
        CASE(a_value_goes_both_ways_on_both_rails_with_no_copy),
        CASE(a_header_is_all_that_is_copied_of_a_value_in_layers),
        CASE(pieces_too_small_or_too_many_to_gather_arrive_whole),
        CASE(staged_puts_keep_their_place_among_other_writes),
        CASE(one_rail_is_all_that_the_variable_allows),
        CASE(a_rail_that_is_lost_in_mid_value_costs_only_bandwidth_and_comes_back),
        CASE(with_its_own_cable_cut_a_connection_moves_to_another_rail),
        CASE(a_pool_is_pinned_once_for_each_device),
        CASE(a_cancelled_put_stores_nothing_and_keeps_the_connection),
        CASE(a_put_goes_on_when_its_memory_is_unregistered),
        CASE(unregistering_other_memory_leaves_a_put_alone),
        CASE(an_event_loop_is_woken_until_a_value_has_gone_both_ways),
        CASE(short_calls_and_shorter_values_pass_a_long_transfer),
        cmocka_unit_test_teardown(a_refused_put_has_the_cause_and_the_others_go_on, stop),
        cmocka_unit_test_teardown(a_value_that_stalls_loses_its_memory_and_is_sent_again, stop),
        CASE(both_ends_agree_on_their_adapters_options),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    free(pool);
    return failures;
}
