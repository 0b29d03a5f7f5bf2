/* Submitting, the descriptor, reaping and cancelling. */
#include <poll.h>

#include "tests/integration/client/fixture.h"

#define BATCHES_MAX 4096
/* More than one step moves, or than the adapter is asked for at once. */
#define LONG_BYTES (on("rdma") ? 5 * MIB / 2 : 6 * MIB)

static int serve(void **state)
{
    (void)state;
    rkv_fixture_serve("--memory 48M --when-full refuse");
    return 0;
}

static bool readable(void)
{
    return poll(&(struct pollfd){.fd = rkv_descriptor(rkv_client), .events = POLLIN}, 1, 0) == 1;
}

static void expect_reaped(enum rkv_status status, const void *tag)
{
    struct rkv_completion completion = rkv_fixture_reap(rkv_client);
    EXPECT(status, completion.status);
    assert_ptr_equal(completion.tag, tag);
}

TEST(the_descriptor_is_readable_for_work_and_then_falls_quiet)
{
    struct rkv_op ops[] = {OP(PUT, text("k"), .value = text("v")), OP(GET, text("k")),
                           OP(GET, text(""))};
    for (size_t i = 0; i < 3; i++) {
        EXPECT(RKV_OK, rkv_submit(rkv_client, &ops[i], 1, &ops[i]));
        expect_reaped(i < 2 ? RKV_OK : RKV_INVALID, &ops[i]);
        assert_true(i != 1 || same(ops[1].result.value, text("v")));
    }
    assert_non_null(strstr(rkv_last_error(), "the key has 0 bytes"));
    EXPECT(RKV_OK, rkv_submit(rkv_client, NULL, 0, ops));
    assert_true(readable());
    expect_reaped(RKV_OK, ops);

    size_t count = 1;
    for (int wakes = 0; readable(); wakes++) {
        assert_true(wakes < 10);
        EXPECT(RKV_OK, rkv_reap(rkv_client, 0, NULL, 0, &count));
    }
    EXPECT(RKV_OK, rkv_reap(rkv_client, 5, &(struct rkv_completion){0}, 1, &count));
    assert_int_equal(count, 0);
}

TEST(batches_up_to_the_limit_are_applied_in_order_and_each_reaped_once)
{
    static struct rkv_op ops[BATCHES_MAX];
    for (size_t i = 0; i < BATCHES_MAX; i++) {
        ops[i] = OP(INCREMENT, text("n"), .delta = 1);
        EXPECT(RKV_OK, rkv_submit(rkv_client, &ops[i], 1, &ops[i]));
    }
    struct rkv_op extra = OP(INCREMENT, text("n"), .delta = 1);
    EXPECT_ERROR(RKV_BUSY, "reap", rkv_submit(rkv_client, &extra, 1, NULL));
    assert_int_equal(run(extra).counter, BATCHES_MAX + 1);
    for (size_t reaped = 0, count = 0; reaped < BATCHES_MAX; reaped += count) {
        struct rkv_completion completions[100];
        EXPECT(RKV_OK, rkv_reap(rkv_client, PATIENCE_MS, completions, 100, &count));
        assert_in_range(count, 1, 100);
        for (size_t i = 0; i < count; i++) {
            struct rkv_op *op = completions[i].tag;
            assert_int_equal(op->result.counter, op - ops + 1);
            op->result.counter = 0;
        }
    }
}

TEST(a_submitted_batch_keeps_the_value_that_it_was_given)
{
    uint8_t *bytes = rkv_fixture_bytes(LONG_BYTES + 1, 1);
    struct rkv_bytes first = {bytes, LONG_BYTES};
    struct rkv_bytes second = {bytes + 1, LONG_BYTES};
    EXPECT(RKV_OK, rkv_put(rkv_client, text("first"), first));
    EXPECT(RKV_OK, rkv_put(rkv_client, text("second"), second));
    struct rkv_op ops[] = {OP(PUT, text("copy")), OP(GET, text("second"))};
    EXPECT(RKV_OK, rkv_get(rkv_client, text("first"), &ops[0].value));
    /* The put cannot finish before the get has needed memory of the same size. */
    rkv_test_server_pause(&rkv_server);
    EXPECT(RKV_OK, rkv_submit(rkv_client, &ops[0], 1, NULL));
    EXPECT(RKV_OK, rkv_submit(rkv_client, &ops[1], 1, NULL));
    if (!on("tcp"))
        expect_reaped(RKV_OK, NULL);
    rkv_test_server_resume(&rkv_server);
    expect_reaped(RKV_OK, NULL);
    if (on("tcp"))
        expect_reaped(RKV_OK, NULL);
    EXPECT_VALUE(text("copy"), first);
    free(bytes);
}

TEST(the_descriptor_wakes_for_a_deadline)
{
    struct rkv_op ops[] = {OP(PUT, text("slow")), OP(PUT, text("hasty"))};
    rkv_test_server_pause(&rkv_server);
    EXPECT(RKV_OK, rkv_submit(rkv_client, &ops[0], 1, &ops[0]));
    assert_true(rkv_descriptor(rkv_client) >= 0);
    rkv_set_timeout(rkv_client, 30);
    EXPECT(RKV_OK, rkv_submit(rkv_client, &ops[1], 1, &ops[1]));
    expect_reaped(RKV_OUTCOME_UNKNOWN, &ops[1]);
    rkv_test_server_resume(&rkv_server);
    expect_reaped(RKV_OK, &ops[0]);
}

TEST(cancelling_tells_writes_that_were_sent_from_those_that_were_not)
{
    uint8_t *bytes = rkv_fixture_bytes(16 * MIB, 2);
    struct rkv_op ops[] = {OP(PUT, text("sent"), .value = text("v")),
                           OP(PUT, text("half"), .value = {bytes, 16 * MIB}),
                           OP(PUT, text("unsent"))};
    rkv_test_server_pause(&rkv_server);
    EXPECT(RKV_OK, rkv_submit(rkv_client, ops, 3, ops));
    EXPECT(RKV_NOT_FOUND, rkv_cancel(rkv_client, NULL));
    EXPECT(RKV_OK, rkv_cancel(rkv_client, ops));
    free(bytes);
    expect_reaped(RKV_OUTCOME_UNKNOWN, ops);
    EXPECT(RKV_CANCELLED, ops[1].result.status);
    EXPECT(RKV_CANCELLED, ops[2].result.status);
    rkv_test_server_resume(&rkv_server);
    EXPECT(RKV_OK, rkv_put(rkv_client, text("after"), text("")));
    EXPECT_VALUE(text("sent"), text("v"));
    EXPECT_MISS(text("half"));
    EXPECT_MISS(text("unsent"));
    assert_int_equal(rkv_fixture_stats(rkv_client).reconnects, 0);
}

/* Starts a get of LONG_BYTES, and returns with it half done. */
static void start_long_get(struct rkv_op *get)
{
    uint64_t reads = rkv_fixture_stats(rkv_client).rdma_reads;
    if (on("tcp"))
        rkv_test_server_pause(&rkv_server);
    EXPECT(RKV_OK, rkv_submit(rkv_client, get, 1, get));
    if (on("tcp"))
        rkv_test_server_resume(&rkv_server);
    for (size_t count = 0; on("rdma") && rkv_fixture_stats(rkv_client).rdma_reads < reads + 6;) {
        EXPECT(RKV_OK, rkv_reap(rkv_client, 0, &(struct rkv_completion){0}, 1, &count));
        assert_int_equal(count, 0);
    }
}

TEST(a_cancelled_get_is_not_sent_to_its_end)
{
    /* Only over TCP does the server send it, and there it must be far more than sockets hold. */
    size_t size = on("tcp") ? 96 * MIB : MIB;
    rkv_fixture_serve(on("tcp") ? "--memory 256M" : "--memory 16M");
    uint8_t *bytes = rkv_fixture_bytes(size, 3);
    struct rkv_op get = OP(GET, text("k"));
    EXPECT(RKV_OK, rkv_put(rkv_client, text("k"), (struct rkv_bytes){bytes, size}));
    rkv_test_server_pause(&rkv_server);
    EXPECT(RKV_OK, rkv_submit(rkv_client, &get, 1, &get));
    EXPECT(RKV_OK, rkv_cancel(rkv_client, &get));
    rkv_test_server_resume(&rkv_server);
    (void)rkv_fixture_reap(rkv_client);
    for (int tries = 0; rkv_fixture_server_count("requests_cancel") != on("tcp"); tries++)
        assert_true(tries < 10000);
    EXPECT_VALUE(text("k"), ((struct rkv_bytes){bytes, size}));
    assert_int_equal(rkv_fixture_stats(rkv_client).reconnects, 0);
    free(bytes);
}

TEST(nothing_touches_the_buffer_of_a_get_that_was_cancelled_or_closed)
{
    uint8_t *bytes = rkv_fixture_bytes(LONG_BYTES, 3);
    uint8_t *pattern = rkv_fixture_bytes(LONG_BYTES, 4);
    uint8_t *pool = rkv_fixture_bytes(LONG_BYTES, 5);
    struct rkv_op get =
        OP(GET, text("k"), .buffers = &(struct rkv_buffer){pool, LONG_BYTES}, .buffer_count = 1);
    struct rkv_op head = OP(GET, text("k"), .flags = RKV_RANGE, .length = MIB / 2);
    EXPECT(RKV_OK, rkv_put(rkv_client, text("k"), (struct rkv_bytes){bytes, LONG_BYTES}));

    for (int registered = 0; registered <= 1; registered++) {
        if (registered)
            EXPECT(RKV_OK, rkv_register(rkv_client, pool, LONG_BYTES));
        start_long_get(&get);
        if (registered)
            EXPECT(RKV_BUSY, rkv_unregister(rkv_client, pool));
        EXPECT(RKV_OK, rkv_cancel(rkv_client, &get));
        memcpy(pool, pattern, LONG_BYTES);
        expect_reaped(RKV_CANCELLED, &get);
        assert_true(same(run(head).value, (struct rkv_bytes){bytes, MIB / 2}));
        assert_true(memcmp(pool, pattern, LONG_BYTES) == 0);
        assert_int_equal(rkv_fixture_stats(rkv_client).reconnects, 0);
    }

    /* The registration has outlived the rail. */
    uint64_t direct = rkv_fixture_stats(rkv_client).direct_bytes;
    EXPECT(RKV_OK, run(get).status);
    assert_true(memcmp(pool, bytes, LONG_BYTES) == 0);
    assert_int_equal(rkv_fixture_stats(rkv_client).direct_bytes - direct,
                     on("rdma") ? LONG_BYTES : 0);

    start_long_get(&get);
    rkv_close(rkv_client);
    memcpy(pool, pattern, LONG_BYTES);
    rkv_client = NULL;
    rkv_client = rkv_fixture_connect(0);
    EXPECT(RKV_OK, run(head).status);
    assert_true(memcmp(pool, pattern, LONG_BYTES) == 0);
    free(pool);
    free(pattern);
    free(bytes);
}

TEST(a_long_value_that_is_replaced_during_its_get_still_comes_whole)
{
    uint8_t *bytes = rkv_fixture_bytes(LONG_BYTES + 3, 6);
    struct rkv_client *writer = rkv_fixture_connect(0);
    struct rkv_op get = OP(GET, text("k"));
    EXPECT(RKV_OK, rkv_put(writer, text("k"), (struct rkv_bytes){bytes, LONG_BYTES}));
    start_long_get(&get);
    /* The second of these takes over the memory that the get is reading. */
    for (size_t i = 1; i <= 2; i++)
        EXPECT(RKV_OK, rkv_put(writer, text("k"), (struct rkv_bytes){bytes + i, LONG_BYTES - i}));
    expect_reaped(RKV_OK, &get);
    size_t shift = LONG_BYTES - get.result.value.size;
    assert_in_range(shift, 0, 2);
    assert_true(same(get.result.value, (struct rkv_bytes){bytes + shift, LONG_BYTES - shift}));
    assert_true(on("tcp") || rkv_fixture_stats(rkv_client).retries > 0);
    rkv_close(writer);
    free(bytes);
}

TEST(with_send_on_reap_batches_wait_for_the_next_reap)
{
    struct rkv_client *client = rkv_fixture_connect(RKV_SEND_ON_REAP);
    struct rkv_op ops[] = {OP(INCREMENT, text("n"), .delta = 1),
                           OP(INCREMENT, text("n"), .delta = 1)};
    for (size_t i = 0; i < 2; i++)
        EXPECT(RKV_OK, rkv_submit(client, &ops[i], 1, &ops[i]));
    assert_int_equal(rkv_fixture_stats(client).requests, 0);
    for (size_t i = 0; i < 2; i++)
        EXPECT(RKV_OK, rkv_fixture_reap(client).status);
    assert_int_equal(ops[1].result.counter, 2);
    rkv_close(client);
}

TEST(the_reads_of_an_idle_event_loop_reach_the_servers_figures)
{
    struct rkv_client *idle = rkv_fixture_connect(0);
    struct pollfd watched = {.fd = rkv_descriptor(idle), .events = POLLIN};
    uint64_t before = rkv_fixture_server_count("keyspace_misses");
    for (int i = 0; i < 5; i++) {
        struct rkv_op op = OP(GET, text("absent"));
        EXPECT(RKV_OK, rkv_submit(idle, &op, 1, NULL));
        EXPECT(RKV_OK, rkv_fixture_reap(idle).status);
    }
    for (int waited_ms = 0; rkv_fixture_server_count("keyspace_misses") != before + 5;
         waited_ms += 10) {
        size_t count;
        assert_true(waited_ms < PATIENCE_MS);
        if (poll(&watched, 1, 10) == 1)
            EXPECT(RKV_OK, rkv_reap(idle, 0, NULL, 0, &count));
    }
    rkv_close(idle);
}

int main(int argc, char **argv)
{
    rkv_fixture_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(the_descriptor_is_readable_for_work_and_then_falls_quiet, serve),
        cmocka_unit_test_setup(batches_up_to_the_limit_are_applied_in_order_and_each_reaped_once,
                               serve),
        cmocka_unit_test_setup(a_submitted_batch_keeps_the_value_that_it_was_given, serve),
        cmocka_unit_test_setup(the_reads_of_an_idle_event_loop_reach_the_servers_figures, serve),
        cmocka_unit_test_setup(with_send_on_reap_batches_wait_for_the_next_reap, serve),
        cmocka_unit_test_setup(the_descriptor_wakes_for_a_deadline, serve),
        cmocka_unit_test_setup(cancelling_tells_writes_that_were_sent_from_those_that_were_not,
                               serve),
        cmocka_unit_test_setup(nothing_touches_the_buffer_of_a_get_that_was_cancelled_or_closed,
                               serve),
        cmocka_unit_test_setup(a_long_value_that_is_replaced_during_its_get_still_comes_whole,
                               serve),
        cmocka_unit_test(a_cancelled_get_is_not_sent_to_its_end),
    };
    return cmocka_run_group_tests(tests, NULL, rkv_fixture_end);
}
