/* Servers that stop, die, come back or run full, and clients that fork. */
#include <errno.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "tests/integration/client/fixture.h"

#define WORKERS 8

static int serve(void **state)
{
    (void)state;
    rkv_fixture_serve("--memory 16M");
    return 0;
}

static long sleeps(void)
{
    struct rusage usage;
    assert_int_equal(getrusage(RUSAGE_THREAD, &usage), 0);
    return usage.ru_nvcsw;
}

TEST(timeouts_against_a_stopped_server_leave_one_sided_reads_working)
{
    EXPECT(RKV_OK, rkv_put(rkv_client, text("k"), text("v")));
    rkv_test_server_pause(&rkv_server);
    rkv_set_timeout(rkv_client, 200);
    long before = sleeps();
    EXPECT_ERROR(RKV_TIMEOUT, "200 ms", rkv_ping(rkv_client));
    assert_true(sleeps() - before < 20); /* It slept through, and did not poll. */
    rkv_set_timeout(rkv_client, 20);
    EXPECT_ERROR(RKV_OUTCOME_UNKNOWN, "was sent", run(OP(INCREMENT, text("n"), .delta = 1)).status);
    if (on("tcp")) {
        EXPECT(RKV_TIMEOUT, run(OP(GET, text("k"))).status);
    } else {
        rkv_set_timeout(rkv_client, PATIENCE_MS);
        EXPECT_VALUE(text("k"), text("v"));
        EXPECT_MISS(text("absent"));
    }
    struct rkv_options hasty = {.size = sizeof hasty, .timeout_ms = 50};
    struct rkv_client *other = NULL;
    EXPECT(RKV_TIMEOUT, rkv_connect(rkv_server.url, &hasty, &other));
    assert_null(other);

    /* The late replies are dropped, and the write was applied once. */
    rkv_test_server_resume(&rkv_server);
    rkv_set_timeout(rkv_client, PATIENCE_MS);
    assert_int_equal(run(OP(INCREMENT, text("n"), .delta = 10)).counter, 11);
    assert_int_equal(rkv_fixture_stats(rkv_client).reconnects, 0);
}

TEST(of_many_writes_that_time_out_only_those_in_doubt_are_applied)
{
    static struct rkv_op ops[3000];
    for (size_t i = 0; i < 3000; i++)
        ops[i] = OP(INCREMENT, text("n"), .delta = 1);
    rkv_test_server_pause(&rkv_server);
    rkv_set_timeout(rkv_client, 50);
    EXPECT(RKV_OUTCOME_UNKNOWN, rkv_run(rkv_client, ops, 3000));
    size_t sent = 0;
    while (sent < 3000 && ops[sent].result.status == RKV_OUTCOME_UNKNOWN)
        sent++;
    assert_in_range(sent, 1, 2999);
    for (size_t i = sent; i < 3000; i++)
        EXPECT(RKV_TIMEOUT, ops[i].result.status);
    rkv_test_server_resume(&rkv_server);
    rkv_set_timeout(rkv_client, PATIENCE_MS);
    assert_int_equal(run(OP(INCREMENT, text("n"))).counter, sent);
}

TEST(a_write_whose_server_dies_is_in_doubt_and_is_not_sent_again)
{
    uint8_t *bytes = rkv_fixture_bytes(6 * MIB, 1);
    struct rkv_op writes[] = {OP(PUT, text("sent")),
                              OP(PUT, text("behind"), .value = {bytes, 6 * MIB})};
    struct rkv_op later = OP(PUT, text("later"), .value = text("v"));
    rkv_test_server_pause(&rkv_server);
    EXPECT(RKV_OK, rkv_submit(rkv_client, writes, 2, writes));
    EXPECT(RKV_OK, rkv_submit(rkv_client, &later, 1, &later));
    rkv_test_server_kill(&rkv_server);
    assert_ptr_equal(rkv_fixture_reap(rkv_client).tag, writes);
    EXPECT_ERROR(RKV_OUTCOME_UNKNOWN, "reply was lost", writes[0].result.status);
    EXPECT(RKV_UNAVAILABLE, writes[1].result.status);

    rkv_test_server_restart(&rkv_server);
    EXPECT(RKV_OK, rkv_fixture_reap(rkv_client).status);
    EXPECT_VALUE(text("later"), text("v"));
    assert_int_equal(rkv_fixture_server_count("keys"), 1);
    free(bytes);
}

TEST(nothing_of_a_dead_server_is_read_and_its_successor_is_found)
{
    struct rkv_client *writer = rkv_fixture_connect(0);
    EXPECT(RKV_OK, rkv_put(rkv_client, text("k"), text("old")));
    EXPECT_VALUE(text("k"), text("old"));
    rkv_test_server_kill(&rkv_server);
    rkv_set_timeout(rkv_client, 100);
    enum rkv_status status = run(OP(GET, text("k"))).status;
    assert_true(status == RKV_UNAVAILABLE || (on("rdma") && status == RKV_TIMEOUT));

    struct rkv_options patient = {.size = sizeof patient, .timeout_ms = UINT32_MAX};
    struct rkv_client *lazy = NULL;
    EXPECT_ERROR(RKV_UNAVAILABLE, "kvserver", rkv_connect(rkv_server.url, &patient, &lazy));
    lazy = rkv_fixture_connect(RKV_LAZY_CONNECT);
    assert_string_equal(rkv_fixture_stats(lazy).transport, "none");
    rkv_set_timeout(lazy, 20);
    EXPECT(RKV_UNAVAILABLE, rkv_put(lazy, text("k"), text("never")));

    rkv_test_server_restart(&rkv_server);
    rkv_set_timeout(rkv_client, PATIENCE_MS);
    rkv_set_timeout(lazy, PATIENCE_MS);
    EXPECT(RKV_OK, rkv_ping(lazy));
    EXPECT_MISS(text("k"));
    /* This one slept through it all, and its write must not be left in doubt. */
    EXPECT(RKV_OK, rkv_put(writer, text("k"), text("new")));
    EXPECT_VALUE(text("k"), text("new"));
    assert_int_equal(rkv_fixture_stats(rkv_client).reconnects, 1);
    assert_int_equal(rkv_fixture_stats(lazy).reconnects, 0);
    rkv_close(lazy);
    rkv_close(writer);
}

TEST(a_miss_is_not_believed_after_a_clean_exit_either)
{
    EXPECT_MISS(text("k"));
    assert_int_equal(kill(rkv_server.pid, SIGTERM), 0);
    assert_int_equal(waitpid(rkv_server.pid, NULL, 0), rkv_server.pid);
    rkv_server.pid = 0;
    rkv_test_server_restart(&rkv_server);
    struct rkv_client *writer = rkv_fixture_connect(0);
    EXPECT(RKV_OK, rkv_put(writer, text("k"), text("new")));
    rkv_close(writer);
    EXPECT_VALUE(text("k"), text("new"));
}

/* Returns the number of the step that failed, since cmocka cannot report from a child. */
static int work(bool closes_late)
{
    struct rkv_bytes value;
    struct rkv_op op = OP(INCREMENT, text("workers"), .delta = 1);
    size_t count;
    if (rkv_get(rkv_client, text("k"), &value) != RKV_FORKED || !strstr(rkv_last_error(), "fork") ||
        rkv_submit(rkv_client, &op, 1, NULL) != RKV_FORKED ||
        rkv_reap(rkv_client, 0, NULL, 0, &count) != RKV_FORKED || rkv_descriptor(rkv_client) != -1)
        return 1;
    if (!closes_late)
        rkv_close(rkv_client);
    struct rkv_options options = {.size = sizeof options, .timeout_ms = PATIENCE_MS};
    struct rkv_client *own;
    if (rkv_connect(rkv_server.url, &options, &own) != RKV_OK)
        return 2;
    if (closes_late)
        rkv_close(rkv_client);
    bool worked = rkv_get(own, text("k"), &value) == RKV_OK && same(value, text("v")) &&
                  rkv_run(own, &op, 1) == RKV_OK;
    rkv_close(own);
    return worked ? 0 : 3;
}

TEST(workers_forked_during_traffic_connect_anew_and_leave_the_parent_alone)
{
    pid_t workers[WORKERS];
    struct rkv_op ops[100];
    EXPECT(RKV_OK, rkv_put(rkv_client, text("k"), text("v")));
    assert_true(rkv_descriptor(rkv_client) >= 0);
    for (size_t round = 0; round <= WORKERS; round++) {
        for (size_t i = 0; i < 100; i++)
            ops[i] = i % 2 ? OP(GET, text("k")) : OP(INCREMENT, text("parent"), .delta = 1);
        EXPECT(RKV_OK, rkv_submit(rkv_client, ops, 100, NULL));
        if (round < WORKERS) {
            workers[round] = fork();
            assert_true(workers[round] >= 0);
            if (workers[round] == 0)
                _exit(work(round % 2));
        }
        for (size_t i = 0; round == WORKERS && i < WORKERS; i++) {
            int status;
            assert_int_equal(waitpid(workers[i], &status, 0), workers[i]);
            assert_int_equal(status, 0);
        }
        EXPECT(RKV_OK, rkv_fixture_reap(rkv_client).status);
        for (size_t i = 1; i < 100; i += 2)
            assert_true(same(ops[i].result.value, text("v")));
    }
    EXPECT_VALUE(text("workers"), text("8"));
    EXPECT_VALUE(text("parent"), text("450"));
    assert_int_equal(rkv_fixture_stats(rkv_client).reconnects, 0);
}

static int print_into_closed_streams(void)
{
    struct rkv_client *own;
    for (int stream = 0; stream <= 2; stream++)
        close(stream);
    if (rkv_connect(rkv_server.url, NULL, &own) != RKV_OK)
        return 1;
    close(0);
    if (rkv_descriptor(own) <= 2)
        return 2;
    for (int stream = 0; stream <= 2; stream++)
        if (write(stream, "noise", 5) != -1 || errno != EBADF)
            return 3;
    bool worked = rkv_put(own, text("k"), text("v")) == RKV_OK;
    rkv_close(own);
    return worked ? 0 : 4;
}

TEST(a_program_that_closed_its_standard_streams_cannot_print_into_a_connection)
{
    int status;
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0)
        _exit(print_into_closed_streams());
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

TEST(keys_that_are_only_read_survive_eviction)
{
    rkv_fixture_serve("--memory 4M");
    uint8_t *bytes = rkv_fixture_bytes(50000, 2);
    struct rkv_bytes value = {bytes, 50000};
    struct rkv_client *steady = rkv_fixture_connect(0);
    const char *keys[] = {"steady", "brief", "unread"};
    for (size_t i = 0; i < 3; i++)
        EXPECT(RKV_OK, rkv_put(rkv_client, text(keys[i]), value));
    for (uint32_t i = 0; i < 160; i++) {
        struct rkv_bytes got;
        if (i % 4 == 0)
            EXPECT(RKV_OK, rkv_get(steady, text("steady"), &got));
        if (i % 20 == 0) {
            /* Its first read is reported at once, and the others only as it closes. */
            struct rkv_client *brief = rkv_fixture_connect(0);
            EXPECT(RKV_OK, rkv_get(brief, text("steady"), &got));
            EXPECT(RKV_OK, rkv_get(brief, text("brief"), &got));
            EXPECT(RKV_OK, rkv_get(brief, text("brief"), &got));
            rkv_close(brief);
        }
        EXPECT(RKV_OK, rkv_put(rkv_client, (struct rkv_bytes){&i, sizeof i}, value));
    }
    EXPECT_VALUE(text("steady"), value);
    EXPECT_VALUE(text("brief"), value);
    EXPECT_MISS(text("unread"));
    assert_true(on("tcp") || rkv_fixture_stats(steady).one_sided > 0);
    rkv_close(steady);
    free(bytes);
}

static int interrupt_at_zero(void *countdown)
{
    return --*(int *)countdown == 0;
}

TEST(an_interrupted_call_ends_early_and_the_client_goes_on)
{
    int countdown = -1;
    struct rkv_options options = RKV_OPTIONS_INIT;
    options.timeout_ms = PATIENCE_MS;
    options.interrupted = interrupt_at_zero;
    options.interrupted_context = &countdown;
    struct rkv_client *client, *other = NULL;
    EXPECT(RKV_OK, rkv_connect(rkv_server.url, &options, &client));
    rkv_test_server_pause(&rkv_server);
    countdown = 2;
    EXPECT_ERROR(RKV_CANCELLED, "interrupted", rkv_ping(client));
    assert_int_equal(countdown, 0);
    countdown = 1;
    EXPECT(RKV_OUTCOME_UNKNOWN, rkv_put(client, text("k"), text("v")));
    countdown = 1;
    EXPECT(RKV_CANCELLED, rkv_connect(rkv_server.url, &options, &other));
    assert_null(other);
    rkv_test_server_resume(&rkv_server);
    EXPECT(RKV_OK, rkv_delete(client, text("k")));
    rkv_close(client);
}

/* A call that had waited for its deadline would say "no connection within". */
static void expect_fast_failure(enum rkv_status status)
{
    EXPECT(RKV_UNAVAILABLE, status);
    assert_null(strstr(rkv_last_error(), "within"));
}

TEST(a_client_that_fails_fast_waits_for_no_dead_server)
{
    struct rkv_bytes value;
    struct rkv_client *clients[] = {rkv_fixture_connect(RKV_FAIL_FAST),
                                    rkv_fixture_connect(RKV_FAIL_FAST | RKV_LAZY_CONNECT)};
    rkv_test_server_kill(&rkv_server);
    for (size_t i = 0; i < 2; i++) {
        expect_fast_failure(rkv_get(clients[i], text("k"), &value));
        expect_fast_failure(rkv_put(clients[i], text("k"), text("v")));
        expect_fast_failure(rkv_ping(clients[i]));
    }
    rkv_test_server_restart(&rkv_server);
    for (size_t i = 0; i < 2; i++) {
        for (int ms = 0; ms < PATIENCE_MS && rkv_ping(clients[i]) != RKV_OK; ms++)
            usleep(1000);
        EXPECT(RKV_NOT_FOUND, rkv_get(clients[i], text("k"), &value));
        rkv_close(clients[i]);
    }
}

TEST(a_tried_read_is_done_only_if_it_is_short_and_mapped)
{
    uint8_t *bytes = rkv_fixture_bytes(65537, 1);
    EXPECT(RKV_OK, rkv_put(rkv_client, text("short"), (struct rkv_bytes){bytes, 65536}));
    EXPECT(RKV_OK, rkv_put(rkv_client, text("long"), (struct rkv_bytes){bytes, 65537}));
    rkv_test_server_pause(&rkv_server);
    assert_false(rkv_try_read(rkv_client, &OP(GET, text("long"))));
    assert_false(rkv_try_read(rkv_client, &OP(PUT, text("short"))));
    assert_false(rkv_try_read(rkv_client, &OP(GET, text("short"), .flags = RKV_IF_ABSENT)));
    struct rkv_op miss = OP(EXISTS, text("absent")), hit = OP(GET, text("short"));
    assert_int_equal(rkv_try_read(rkv_client, &miss), on("local"));
    assert_int_equal(rkv_try_read(rkv_client, &hit), on("local"));
    if (on("local")) {
        EXPECT(RKV_NOT_FOUND, miss.result.status);
        assert_true(same(hit.result.value, (struct rkv_bytes){bytes, 65536}));
    }
    rkv_test_server_resume(&rkv_server);
    free(bytes);
}

int main(int argc, char **argv)
{
    rkv_fixture_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(timeouts_against_a_stopped_server_leave_one_sided_reads_working,
                               serve),
        cmocka_unit_test_setup(of_many_writes_that_time_out_only_those_in_doubt_are_applied, serve),
        cmocka_unit_test_setup(a_write_whose_server_dies_is_in_doubt_and_is_not_sent_again, serve),
        cmocka_unit_test_setup(nothing_of_a_dead_server_is_read_and_its_successor_is_found, serve),
        cmocka_unit_test_setup(a_miss_is_not_believed_after_a_clean_exit_either, serve),
        cmocka_unit_test_setup(
            workers_forked_during_traffic_connect_anew_and_leave_the_parent_alone, serve),
        cmocka_unit_test_setup(
            a_program_that_closed_its_standard_streams_cannot_print_into_a_connection, serve),
        cmocka_unit_test_setup(keys_that_are_only_read_survive_eviction, serve),
        cmocka_unit_test_setup(an_interrupted_call_ends_early_and_the_client_goes_on, serve),
        cmocka_unit_test_setup(a_client_that_fails_fast_waits_for_no_dead_server, serve),
        cmocka_unit_test_setup(a_tried_read_is_done_only_if_it_is_short_and_mapped, serve),
    };
    return cmocka_run_group_tests(tests, NULL, rkv_fixture_end);
}
