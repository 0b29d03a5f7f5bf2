/* The client's RDMA transport, against a real kvserver. */
#include <dirent.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#include "common/base/util.h"
#include "common/transport/transport.h"
#include "common/verbs/memlock.h"
#include "tests/integration/verbs/stats.h"
#include "tests/support/server.h"

#define TEXT(text) ((struct rkv_bytes){text, sizeof(text) - 1})
#define CHILDREN 8
#define CROWD 50

static struct rkv_test_server server;
static struct rkv_client *client;

static enum rkv_status connect_to(const char *url, uint32_t timeout_ms, struct rkv_client **made)
{
    struct rkv_options options = RKV_OPTIONS_INIT;
    options.timeout_ms = timeout_ms;
    return rkv_connect(url, &options, made);
}

static bool works(struct rkv_client *which)
{
    struct rkv_bytes value;
    return rkv_put(which, TEXT("key"), TEXT("value")) == RKV_OK &&
           rkv_get(which, TEXT("key"), &value) == RKV_OK && rkv_bytes_equal(value, TEXT("value"));
}

static struct rkv_client *working_client(void)
{
    struct rkv_client *made = NULL;
    if (connect_to(server.url, 60000, &made) != RKV_OK || !works(made))
        fail_msg("%s", rkv_last_error());
    return made;
}

static void start(const char *flags)
{
    rkv_test_server_start(&server, "rdma", flags);
    client = working_client();
}

static int stop(void **state)
{
    (void)state;
    rkv_close(client);
    client = NULL;
    rkv_test_server_stop(&server);
    return 0;
}

static size_t descriptors(pid_t pid)
{
    char path[64];
    rkv_format(path, sizeof path, "/proc/%d/fd", pid);
    DIR *folder = opendir(path);
    RKV_ASSERT(folder);
    size_t count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static size_t device_mappings(void)
{
    FILE *file = fopen("/proc/self/maps", "re");
    RKV_ASSERT(file);
    size_t count = 0;
    char line[512];
    while (fgets(line, sizeof line, file))
        count += strstr(line, "/dev/infiniband") != NULL;
    assert_int_equal(fclose(file), 0);
    return count;
}

/* Half close what they inherited, and half of each kind end without closing their own. */
static _Noreturn void be_a_child(int number)
{
    struct rkv_client *own;
    if (rkv_ping(client) != RKV_FORKED)
        _exit(1);
    if (number & 1)
        rkv_close(client);
    if (connect_to(server.url, 60000, &own) != RKV_OK)
        _exit(2);
    for (int i = 0; i < 20; i++)
        if (!works(own))
            _exit(3);
    if (number & 2)
        rkv_close(own);
    _exit(0);
}

static void forked_children_connect_anew_and_leave_the_parent_alone(void **state)
{
    (void)state;
    start("--durability none --memory 4M --threads 2");
    pid_t children[CHILDREN];
    for (int i = 0; i < CHILDREN; i++) {
        children[i] = fork();
        assert_true(children[i] >= 0);
        if (children[i] == 0)
            be_a_child(i);
        assert_true(works(client));
    }
    for (int i = 0; i < CHILDREN; i++) {
        int status = -1;
        while (waitpid(children[i], &status, WNOHANG) == 0)
            assert_true(works(client));
        assert_int_equal(status, 0);
    }
    rkv_test_await_stat(client, "rdma_queue_pairs", 1);
    assert_int_equal(rkv_test_reconnects(client), 0);
    rkv_close(working_client());
}

static void reconnecting_leaks_nothing(void **state)
{
    (void)state;
    const char *text = getenv("RKV_ROUNDS");
    uint64_t rounds = 150;
    assert_true(!text || rkv_parse_count(text, &rounds));
    start("--durability none --memory 4M --threads 1");
    for (int i = 0; i < 20; i++)
        rkv_close(working_client());
    rkv_test_await_stat(client, "rdma_queue_pairs", 1);
    size_t own_descriptors = descriptors(getpid());
    size_t server_descriptors = descriptors(server.pid);
    size_t mappings = device_mappings();
    uint64_t pinned = rkv_memlock_used();
    size_t heap = mallinfo2().uordblks;
    assert_in_range(pinned, RKV_RDMA_LINK_BYTES, 2 * RKV_MIB);

    for (uint64_t i = 0; i < rounds; i++)
        rkv_close(working_client());
    rkv_test_await_stat(client, "rdma_queue_pairs", 1);
    assert_int_equal(descriptors(getpid()), own_descriptors);
    assert_int_equal(descriptors(server.pid), server_descriptors);
    assert_int_equal(device_mappings(), mappings);
    assert_int_equal(rkv_memlock_used(), pinned);
    /* librdmacm's table of ids grows by 8 KiB now and then. */
    assert_in_range(mallinfo2().uordblks, 0, heap + 16 * RKV_KIB);
}

static void one_worker_serves_more_clients_than_one_completion_queue_holds(void **state)
{
    (void)state;
    struct rkv_client *crowd[CROWD];
    start("--durability none --memory 4M --threads 1");
    for (size_t i = 0; i < CROWD; i++)
        crowd[i] = working_client();
    assert_int_equal(rkv_test_stat(client, "rdma_queue_pairs"), CROWD + 1);
    /* Newcomers take the seats of those that left, whose flushed receives may still be queued. */
    for (size_t i = 0; i < CROWD; i += 2) {
        rkv_close(crowd[i]);
        crowd[i] = working_client();
    }
    for (size_t i = 0; i < CROWD; i++) {
        assert_true(works(crowd[i]));
        assert_int_equal(rkv_test_reconnects(crowd[i]), 0);
    }
    for (size_t i = 0; i < CROWD; i++)
        rkv_close(crowd[i]);
    rkv_test_await_stat(client, "rdma_queue_pairs", 1);
}

static void an_idle_client_outlasts_heartbeats_and_a_stopped_server(void **state)
{
    (void)state;
    start("--durability none --memory 4M --threads 1 --heartbeat-ms 250 --stall-timeout-ms 2000");
    struct rkv_client *idle = working_client();
    rkv_test_server_pause(&server);
    sleep(5);
    rkv_test_server_resume(&server);
    uint64_t deadline_ns = rkv_test_deadline();
    uint64_t heartbeats = rkv_test_stat(client, "rdma_heartbeats");
    while (rkv_test_stat(client, "rdma_heartbeats") < heartbeats + 4) {
        assert_true(rkv_now_ns() < deadline_ns);
        usleep(20000);
    }
    assert_true(works(idle));
    assert_int_equal(rkv_test_reconnects(idle) + rkv_test_reconnects(client), 0);
    rkv_close(idle);
}

static void a_full_server_says_so(void **state)
{
    (void)state;
    struct rkv_client *refused;
    start("--durability none --memory 4M --max-connections 1");
    assert_int_not_equal(connect_to(server.url, 3000, &refused), RKV_OK);
    RKV_TEST_SAYS(rkv_last_error(), "--max-connections");
    assert_true(works(client));
}

static void a_server_on_loopback_cannot_be_reached_through_the_device(void **state)
{
    (void)state;
    struct rkv_client *refused;
    char url[128];
    rkv_test_server_start(&server, "tcp", "--durability none --memory 4M");
    struct sockaddr_in address = rkv_test_address(server.port);
    rkv_format(url, sizeof url, "rdma://%s", rkv_cm_name((struct sockaddr *)&address).text);
    assert_int_equal(connect_to(url, 3000, &refused), RKV_UNAVAILABLE);
    RKV_TEST_SAYS(rkv_last_error(), "no server accepts RDMA");

    rkv_format(url, sizeof url, "rdma://127.0.0.1:%d", server.port);
    assert_int_equal(connect_to(url, 3000, &refused), RKV_UNSUPPORTED);
    RKV_TEST_SAYS(rkv_last_error(), "has no RDMA device");
}

static void tokens_must_match_the_geometry(void **state)
{
    (void)state;
    struct rkv_transport *transport;
    start("--durability none --memory 4M");
    struct sockaddr_in address = rkv_test_address(server.port);
    RKV_TEST_OK(rkv_rdma_transport_open((struct sockaddr *)&address, rkv_test_deadline(), NULL,
                                        &transport, &rkv_test_error));
    struct {
        struct rkv_geometry geometry;
        struct rkv_token tokens[2];
        size_t bytes;
    } cases[7] = {{{.arena_bytes = 3 * RKV_MIB, .slice_count = 2, .slice_shift = 21},
                   {{.bytes = 2 * RKV_MIB}, {.bytes = RKV_MIB}},
                   sizeof cases->tokens}};
    for (size_t i = 1; i < RKV_COUNT(cases); i++)
        cases[i] = cases[0];
    cases[1].bytes--;
    cases[2].tokens[1].bytes--;
    cases[3].tokens[0].address = UINT64_MAX - RKV_MIB;
    cases[4].geometry.slice_shift = 64;
    cases[5].geometry.slice_count = 1;
    cases[5].bytes /= 2;
    cases[6].geometry.arena_bytes = 2 * RKV_MIB;
    for (size_t i = 0; i < RKV_COUNT(cases); i++)
        assert_int_equal(transport->ops->attach(transport, &cases[i].geometry,
                                                (struct rkv_bytes){cases[i].tokens, cases[i].bytes},
                                                NULL),
                         i == 0 ? RKV_OK : RKV_PROTOCOL);
    transport->ops->close(transport, false);
}

#define CASE(name) cmocka_unit_test_teardown(name, stop)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(forked_children_connect_anew_and_leave_the_parent_alone),
        CASE(reconnecting_leaks_nothing),
        CASE(one_worker_serves_more_clients_than_one_completion_queue_holds),
        CASE(an_idle_client_outlasts_heartbeats_and_a_stopped_server),
        CASE(a_full_server_says_so),
        CASE(a_server_on_loopback_cannot_be_reached_through_the_device),
        CASE(tokens_must_match_the_geometry),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
