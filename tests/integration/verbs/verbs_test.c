/* The verbs layer, and the ways in which such layers commonly go wrong. */
#include <errno.h>
#include <linux/capability.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/verbs/discovery.h"
#include "common/verbs/memlock.h"
#include "tests/integration/verbs/rig.h"

static struct rkv_test_end ends[2];
static struct rkv_test_end *const client = &ends[0];
static struct rkv_test_end *const server = &ends[1];
static struct rkv_region *regions[4];
static size_t region_count;
static const struct rkv_token no_token;

static int connect_ends(void **state)
{
    (void)state;
    rkv_test_connect_pairs(ends);
    return 0;
}

static int close_ends(void **state)
{
    (void)state;
    while (region_count > 0)
        rkv_region_close(regions[--region_count]);
    rkv_test_close(client);
    rkv_test_close(server);
    return 0;
}

static struct rkv_slice allocate(struct rkv_test_end *end, size_t bytes, enum rkv_region_use use)
{
    struct rkv_slice slice;
    struct rkv_region **region = &regions[region_count++];
    RKV_TEST_OK(rkv_region_allocate(end->domain, bytes, use, region, &rkv_test_error));
    assert_true(rkv_region_carve(*region, bytes, 1, &slice));
    return slice;
}

static void assert_filled(const uint8_t *memory, size_t bytes, uint8_t value)
{
    for (size_t i = 0; i < bytes; i++)
        assert_int_equal(memory[i], value);
}

static bool readable(const struct rkv_channel *channel, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = channel->verbs->fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

/* On return the server's queue has a completion, since the client's came after it. */
static void send_one(struct rkv_slice from, struct rkv_slice into)
{
    rkv_test_post_receive(server->pair, into);
    rkv_test_post(client->pair, IBV_WR_SEND, from, no_token);
    assert_int_equal(rkv_test_completion(client).status, IBV_WC_SUCCESS);
}

static void arming_finds_a_completion_that_came_before_it(void **state)
{
    (void)state;
    struct rkv_slice from = allocate(client, 8, RKV_REGION_MESSAGES);
    struct rkv_slice into = allocate(server, 8, RKV_REGION_MESSAGES);
    send_one(from, into);
    usleep(100000);
    /* A caller that armed, found nothing and slept must be woken. */
    struct rkv_completions found;
    RKV_TEST_OK(rkv_cq_arm(server->cq, &found, &rkv_test_error));
    assert_true(found.count == 1 || readable(server->channel, 10000));
    if (found.count == 0)
        rkv_test_completion(server);

    RKV_TEST_OK(rkv_channel_drain(server->channel, &rkv_test_error));
    RKV_TEST_OK(rkv_cq_arm(server->cq, &found, &rkv_test_error));
    assert_int_equal(found.count, 0);
    send_one(from, into);
    assert_true(readable(server->channel, 60000));
}

static void events_are_acknowledged_to_the_queue_that_fired(void **state)
{
    (void)state;
    struct rkv_slice from = allocate(client, 8, RKV_REGION_MESSAGES);
    struct rkv_slice into = allocate(server, 8, RKV_REGION_MESSAGES);
    struct rkv_cq *quiet;
    struct rkv_completions found;
    RKV_TEST_OK(rkv_cq_open(server->channel, 8, 1, &quiet, &rkv_test_error));
    for (int i = 0; i < 70; i++) {
        RKV_TEST_OK(rkv_cq_arm(server->cq, &found, &rkv_test_error));
        send_one(from, into);
        assert_true(readable(server->channel, 60000));
        /* Waiting on one queue takes the events of the other. */
        while (server->cq->armed)
            assert_int_equal(rkv_test_wait(quiet, rkv_now_ns() + RKV_NS_PER_MS, &found, NULL),
                             RKV_TIMEOUT);
        rkv_test_completion(server);
    }
    assert_true(quiet->armed);
    assert_int_equal(quiet->verbs->comp_events_completed, 0);
    assert_int_equal(server->cq->verbs->comp_events_completed, 64);
    assert_int_equal(server->cq->unacked, 6);
    rkv_cq_close(quiet); /* this, or the teardown, would hang on a wrong count */
}

static void each_kind_of_failure_keeps_its_own_cause(void **state)
{
    (void)state;
    /* A post returns its code, and leaves errno alone. */
    struct ibv_sge pieces[64] = {0};
    struct ibv_recv_wr request = {.sg_list = pieces, .num_sge = RKV_COUNT(pieces)};
    errno = EXDEV;
    assert_int_not_equal(rkv_queue_pair_receive(client->pair, &request, &rkv_test_error), RKV_OK);
    RKV_TEST_SAYS(rkv_test_error.text, strerror(EINVAL));
    /* siw's codes are negative. */
    assert_int_equal(rkv_verbs_fail(&rkv_test_error, -ENOSPC, "post", "siw0"), RKV_NO_RESOURCES);
    RKV_TEST_SAYS(rkv_test_error.text, strerror(ENOSPC));
    /* A constructor gives NULL and sets errno. */
    struct rkv_region *region = NULL;
    assert_int_equal(rkv_region_borrow(client->domain, (void *)4096, 4096, RKV_REGION_LANDING,
                                       &region, &rkv_test_error),
                     RKV_INVALID);
    RKV_TEST_SAYS(rkv_test_error.text, "unmapped");
    assert_null(region);
    /* An event getter gives -1, and EAGAIN is no failure. */
    struct ibv_async_event event;
    struct rdma_cm_event *connection_event;
    assert_int_equal(rkv_domain_next_event(client->domain, &event, NULL), RKV_NOT_FOUND);
    assert_int_equal(rkv_cm_next_event(client->events, &connection_event, NULL), RKV_NOT_FOUND);
    assert_int_equal(rkv_channel_drain(client->channel, NULL), RKV_OK);
}

static void a_buffer_given_back_while_in_flight_is_never_written(void **state)
{
    (void)state;
    static uint8_t buffer[4096];
    struct rkv_region *region;
    RKV_TEST_OK(rkv_region_borrow(server->domain, buffer, sizeof buffer, RKV_REGION_MESSAGES,
                                  &region, &rkv_test_error));
    rkv_test_post_receive(server->pair, rkv_region_whole(region));
    rkv_region_close(region);
    memset(buffer, 0x5a, sizeof buffer);

    rkv_test_post(client->pair, IBV_WR_SEND, allocate(client, 512, RKV_REGION_MESSAGES), no_token);
    assert_int_not_equal(rkv_test_completion(server).status, IBV_WC_SUCCESS);
    assert_filled(buffer, sizeof buffer, 0x5a);
}

static void a_closed_queue_pair_touches_no_buffer(void **state)
{
    (void)state;
    struct rkv_slice exposed = allocate(server, RKV_MIB, RKV_REGION_EXPOSED);
    struct rkv_slice landing = allocate(client, RKV_MIB, RKV_REGION_LANDING);
    for (int i = 0; i < 32; i++)
        rkv_test_post(client->pair, IBV_WR_RDMA_READ, landing, rkv_slice_token(exposed));
    rkv_queue_pair_close(client->pair);
    client->pair = NULL;
    memset(landing.memory, 0x5a, landing.bytes);
    usleep(300000);
    assert_filled(landing.memory, landing.bytes, 0x5a);
}

static void a_peer_reads_only_zeros_from_a_new_region(void **state)
{
    (void)state;
    struct rkv_slice landing = allocate(client, 65536, RKV_REGION_LANDING);
    for (int round = 0; round < 3; round++) {
        struct rkv_region *region;
        RKV_TEST_OK(
            rkv_region_allocate(server->domain, 100, RKV_REGION_EXPOSED, &region, &rkv_test_error));
        landing.bytes = region->bytes; /* all that the key admits to, not only the 100 bytes */
        memset(landing.memory, 1, landing.bytes);
        rkv_test_post(client->pair, IBV_WR_RDMA_READ, landing,
                      rkv_slice_token(rkv_region_whole(region)));
        assert_int_equal(rkv_test_completion(client).status, IBV_WC_SUCCESS);
        assert_filled(landing.memory, landing.bytes, 0);
        memset(region->memory, 0xee, region->bytes);
        rkv_region_close(region);
    }
}

static void an_exposed_region_refuses_writes(void **state)
{
    (void)state;
    struct rkv_slice exposed = allocate(server, 64, RKV_REGION_EXPOSED);
    memset(exposed.memory, 7, exposed.bytes);
    rkv_test_post(client->pair, IBV_WR_RDMA_WRITE, allocate(client, 64, RKV_REGION_MESSAGES),
                  rkv_slice_token(exposed));
    /* On iWARP the WRITE is complete once it is sent, and the server then ends the connection. */
    if (client->domain->iwarp)
        assert_int_equal(rdma_ack_cm_event(rkv_test_next_event(client)), 0);
    else
        assert_int_equal(rkv_test_completion(client).status, IBV_WC_REM_ACCESS_ERR);
    assert_filled(exposed.memory, exposed.bytes, 7);
}

static void slices_are_aligned_and_their_tokens_lead_to_them(void **state)
{
    (void)state;
    struct rkv_slice landing = allocate(client, 5, RKV_REGION_LANDING);
    struct rkv_slice first = allocate(server, 3, RKV_REGION_EXPOSED);
    struct rkv_region *region = regions[region_count - 1];
    struct rkv_slice second;
    assert_true(rkv_region_carve(region, 5, 256, &second));
    assert_ptr_equal(second.memory, first.memory + 256);
    memcpy(second.memory, "slice", 5);
    rkv_test_post(client->pair, IBV_WR_RDMA_READ, landing, rkv_slice_token(second));
    assert_int_equal(rkv_test_completion(client).status, IBV_WC_SUCCESS);
    assert_memory_equal(landing.memory, "slice", 5);

    assert_false(rkv_region_carve(region, region->bytes - 260, 1, &second));
    assert_false(rkv_region_carve(region, SIZE_MAX, 1, &second));
    assert_true(rkv_region_carve(region, region->bytes - 261, 1, &second));
}

static void queues_keep_their_grants_and_respect_the_device(void **state)
{
    (void)state;
    struct ibv_qp_attr attributes;
    struct ibv_qp_init_attr initial;
    assert_int_equal(
        ibv_query_qp(client->pair->verbs, &attributes,
                     IBV_QP_CAP | IBV_QP_TIMEOUT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
                     &initial),
        0);
    assert_in_range(client->pair->granted.max_send_wr, 100, initial.cap.max_send_wr);
    assert_in_range(client->pair->granted.max_inline_data,
                    client->domain->iwarp ? 1 : initial.cap.max_inline_data,
                    initial.cap.max_inline_data);
    assert_true(client->pair->granted.max_inline_data > 0);
    assert_int_equal(attributes.timeout, client->domain->iwarp ? 0 : RKV_ACK_TIMEOUT);
    assert_int_equal(attributes.rnr_retry, 0);
    /* siw reports the two depths in each other's place. */
    assert_true((client->domain->iwarp ? attributes.max_dest_rd_atomic : attributes.max_rd_atomic) >
                1);

    struct rkv_cq *cq;
    uint32_t too_many = (uint32_t)client->domain->limits.max_cqe + 1;
    assert_int_equal(rkv_cq_open(client->channel, too_many, 0, &cq, NULL), RKV_INVALID);
    struct rkv_queue_pair *pair;
    struct rkv_queue_pair_options options = {.sends = client->cq->capacity, .receives = 1};
    assert_int_equal(rkv_queue_pair_open(client->cq, client->id, &options, &pair, &rkv_test_error),
                     RKV_INVALID);
    RKV_TEST_SAYS(rkv_test_error.text, "overrun");
}

static void a_wait_ends_at_its_deadline(void **state)
{
    (void)state;
    struct rkv_completions found;
    uint64_t deadline_ns = rkv_now_ns() + 30 * RKV_NS_PER_MS;
    assert_int_equal(rkv_test_wait(client->cq, deadline_ns, &found, NULL), RKV_TIMEOUT);
    assert_true(rkv_now_ns() >= deadline_ns);
}

static void a_low_memlock_limit_is_named_with_the_need_and_the_fix(void **state)
{
    (void)state;
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_MEMLOCK, &limit), 0);
    assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){2 * RKV_MIB, limit.rlim_max}), 0);

    allocate(client, RKV_MIB - rkv_memlock_used(), RKV_REGION_LANDING);
    struct rkv_region *region;
    enum rkv_status status = rkv_region_allocate(client->domain, 3 * RKV_MIB, RKV_REGION_LANDING,
                                                 &region, &rkv_test_error);
    assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    assert_int_equal(status, RKV_NO_RESOURCES);
    const char *parts[] = {"limit is 2 MiB", "at least 4 MiB", "ulimit -l",
                           "LimitMEMLOCK=", "--ulimit"};
    for (size_t i = 0; i < RKV_COUNT(parts); i++)
        RKV_TEST_SAYS(rkv_test_error.text, parts[i]);
}

static void discovery_finds_the_device_and_its_address(void **state)
{
    (void)state;
    struct rkv_discovery *discovery;
    struct sockaddr_in expected = rkv_test_address(0);
    RKV_TEST_OK(rkv_discover(client->events, &discovery, &rkv_test_error));
    unsigned matches = 0;
    for (unsigned i = 0; i < discovery->count; i++) {
        const struct rkv_device_address *found = &discovery->found[i];
        if (memcmp(&found->address, &expected, sizeof expected) != 0)
            continue;
        matches++;
        assert_string_equal(ibv_get_device_name(found->device), client->domain->name);
        assert_int_equal(found->port, client->id->port_num);
        assert_true(found->active);
    }
    assert_int_equal(matches, 1);
    rkv_discovery_free(discovery);
}

/* Before any channel is opened, since the kernel refuses one whose owner's rights have changed. */
static int obey_the_memlock_limit(void **state)
{
    (void)state;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct rights[2];
    assert_int_equal(syscall(SYS_capget, &header, rights), 0);
    rights[0].effective &= ~(1U << CAP_IPC_LOCK);
    return (int)syscall(SYS_capset, &header, rights);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, connect_ends, close_ends)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(arming_finds_a_completion_that_came_before_it),
        CASE(events_are_acknowledged_to_the_queue_that_fired),
        CASE(each_kind_of_failure_keeps_its_own_cause),
        CASE(a_buffer_given_back_while_in_flight_is_never_written),
        CASE(a_closed_queue_pair_touches_no_buffer),
        CASE(a_peer_reads_only_zeros_from_a_new_region),
        CASE(an_exposed_region_refuses_writes),
        CASE(slices_are_aligned_and_their_tokens_lead_to_them),
        CASE(queues_keep_their_grants_and_respect_the_device),
        CASE(a_wait_ends_at_its_deadline),
        CASE(a_low_memlock_limit_is_named_with_the_need_and_the_fix),
        CASE(discovery_finds_the_device_and_its_address),
    };
    return cmocka_run_group_tests(tests, obey_the_memlock_limit, NULL);
}
