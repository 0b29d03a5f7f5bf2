/* What the RDMA link promises beyond the link contract: credits, signalling, READs and probes. */
#include <sched.h>

#include "common/base/util.h"
#include "tests/integration/verbs/rig.h"

#define WINDOW (RKV_RDMA_RECEIVES - RKV_RDMA_SPARE_RECEIVES)
#define SMALL 64

static struct rkv_test_end ends[2];
static struct rkv_test_end *const client = &ends[0];
static struct rkv_test_end *const server = &ends[1];
static uint64_t deadline_ns;

static int connect_ends(void **state)
{
    (void)state;
    rkv_test_connect_links(ends, rkv_rdma_offer());
    deadline_ns = rkv_test_deadline();
    return 0;
}

static int close_ends(void **state)
{
    (void)state;
    rkv_test_close(client);
    rkv_test_close(server);
    return 0;
}

static void pump(struct rkv_test_end *end)
{
    assert_true(rkv_now_ns() < deadline_ns);
    rkv_test_pump(end);
    sched_yield();
}

static void flush(struct rkv_test_end *end)
{
    RKV_TEST_OK(end->link->ops->flush(end->link, &rkv_test_error));
}

static bool append(struct rkv_test_end *end, uint32_t id, size_t bytes)
{
    void *frame = end->link->ops->append(end->link, bytes);
    if (frame)
        rkv_frame_begin(frame, (struct rkv_frame_header){.id = id}, (struct rkv_bytes){0},
                        bytes - sizeof(struct rkv_frame_header));
    return frame;
}

static bool take(struct rkv_test_end *end, uint32_t id)
{
    struct rkv_frame frame;
    enum rkv_status status = end->link->ops->peek(end->link, &frame, &rkv_test_error);
    if (status == RKV_NOT_FOUND)
        return false;
    RKV_TEST_OK(status);
    assert_int_equal(frame.header.id, id);
    end->link->ops->consume(end->link);
    return true;
}

static void pass(struct rkv_test_end *from, struct rkv_test_end *to, uint32_t id, size_t bytes)
{
    while (!append(from, id, bytes))
        pump(from);
    do {
        flush(from);
        pump(from);
        pump(to);
    } while (!take(to, id));
    flush(to);
}

/* Each end sends a message a frame for as long as it can, and reads only when it cannot. */
static void flood(uint32_t frames, size_t bytes)
{
    uint32_t sent[2] = {0};
    uint32_t taken[2] = {0};
    while (taken[0] < frames || taken[1] < frames) {
        for (int i = 0; i < 2; i++) {
            while (sent[i] < frames && !ends[i].link->ops->backlogged(ends[i].link) &&
                   append(&ends[i], sent[i], bytes)) {
                sent[i]++;
                flush(&ends[i]);
            }
        }
        for (int i = 0; i < 2; i++) {
            pump(&ends[i]);
            while (take(&ends[i], taken[i]))
                taken[i]++;
            flush(&ends[i]);
        }
    }
}

static void many_times_the_queue_depth_causes_no_rnr_event(void **state)
{
    (void)state;
    uint64_t before = rkv_test_rnr_events(client);
    flood(30 * RKV_RDMA_RECEIVES, SMALL);
    flood(10 * RKV_RDMA_RECEIVES, client->link->frame_bytes_max);
    assert_true(client->counters.messages_out >= 30 * RKV_RDMA_RECEIVES);
    assert_int_equal(rkv_test_rnr_events(client), before);
}

static void the_smallest_terms_still_flow(void **state)
{
    struct rkv_rdma_terms offer = rkv_rdma_offer();
    offer.message_bytes = RKV_FRAME_BYTES_MIN + sizeof(struct rkv_rdma_header);
    for (offer.receives = 4; offer.receives <= 5; offer.receives++) {
        close_ends(state);
        rkv_test_connect_links(ends, offer);
        assert_int_equal(server->link->frame_bytes_max, RKV_FRAME_BYTES_MIN);
        flood(60, RKV_FRAME_BYTES_MIN);
    }
}

/* This also shows that the counter behind the test above can move. */
static void sending_without_credit_fails_the_link(void **state)
{
    (void)state;
    uint64_t before = rkv_test_rnr_events(client);
    struct rkv_region *region;
    struct rkv_slice message;
    RKV_TEST_OK(
        rkv_region_allocate(client->domain, 1, RKV_REGION_MESSAGES, &region, &rkv_test_error));
    assert_true(rkv_region_carve(region, sizeof(struct rkv_rdma_header) + SMALL, 8, &message));
    rkv_frame_begin(message.memory + sizeof(struct rkv_rdma_header), (struct rkv_frame_header){0},
                    (struct rkv_bytes){0}, SMALL - sizeof(struct rkv_frame_header));
    for (int i = 0; i <= RKV_RDMA_RECEIVES; i++)
        rkv_test_post(rkv_rdma_link_pair(client->link), IBV_WR_SEND, message,
                      (struct rkv_token){0});
    while (rkv_rdma_link_status(client->link, NULL) == RKV_OK ||
           rkv_test_rnr_events(client) == before)
        pump(client);
    while (rkv_rdma_link_status(server->link, NULL) == RKV_OK)
        pump(server);
    for (int i = 0; i < WINDOW; i++)
        assert_true(take(server, 0));
    struct rkv_frame frame;
    assert_int_equal(server->link->ops->peek(server->link, &frame, &rkv_test_error), RKV_PROTOCOL);
    RKV_TEST_SAYS(rkv_test_error.text, "without a credit");
    rkv_region_close(region);
}

static void a_small_request_and_its_reply_are_one_inline_send_each(void **state)
{
    (void)state;
    for (uint32_t id = 0; id < 160; id++) {
        pass(client, server, id, 48);
        pass(server, client, id, 48);
    }
    for (int i = 0; i < 2; i++) {
        assert_int_equal(ends[i].counters.messages_out, 160);
        assert_int_equal(ends[i].counters.doorbells, 160);
        assert_int_equal(ends[i].counters.inline_sends, 160);
        assert_int_equal(ends[i].counters.signalled_sends, 10);
    }
}

static void frames_share_messages_and_messages_share_a_doorbell(void **state)
{
    (void)state;
    for (uint32_t id = 0; id < 600; id++)
        assert_true(append(client, id, SMALL));
    flush(client);
    assert_int_equal(client->counters.messages_out, 3);
    assert_int_equal(client->counters.doorbells, 1);
    for (uint32_t id = 0; id < 600; id += take(server, id))
        pump(server);
}

static void credits_come_back_in_batches_that_are_not_answered(void **state)
{
    (void)state;
    for (uint32_t id = 0; id < 10 * WINDOW; id++)
        pass(client, server, id, 1000);
    while (client->counters.messages_in < 20)
        pump(client);
    flush(client);
    assert_int_equal(server->counters.messages_out, 20);
    assert_int_equal(client->counters.messages_out, 10 * WINDOW);
}

static void an_idle_peer_has_room_for_every_credit_message(void **state)
{
    (void)state;
    /* The client fills the window and goes quiet; the server uses all its own credits too. */
    for (uint32_t id = 0; id < WINDOW; id++) {
        assert_true(append(client, id, SMALL) && append(server, id, SMALL));
        flush(client);
        flush(server);
    }
    for (uint32_t id = 0; id < WINDOW; id += take(server, id)) {
        flush(server);
        pump(server);
    }
    flush(server);
    assert_int_equal(server->counters.messages_out, RKV_RDMA_RECEIVES);
    assert_true(rkv_rdma_link_probe(server->link));
    while (!rkv_rdma_link_settled(server->link))
        pump(server);
    RKV_TEST_OK(rkv_rdma_link_status(server->link, &rkv_test_error));
}

static void a_probe_needs_nothing_of_the_peer_but_its_adapter(void **state)
{
    (void)state;
    assert_false(rkv_rdma_link_probe(server->link));
    pass(client, server, 0, SMALL);
    for (int i = 0; i < 3 * RKV_RDMA_SEND_SLOTS; i++) {
        assert_true(rkv_rdma_link_probe(server->link));
        while (!rkv_rdma_link_settled(server->link))
            pump(server);
    }
    RKV_TEST_OK(rkv_rdma_link_status(server->link, &rkv_test_error));

    /* Its queue pair vanishes with no word from the connection manager, as when a host dies. */
    rkv_rdma_link_close(client->link);
    client->link = NULL;
    rkv_rdma_link_probe(server->link);
    while (!rkv_rdma_link_settled(server->link))
        pump(server);
    assert_int_equal(rkv_rdma_link_status(server->link, &rkv_test_error), RKV_UNAVAILABLE);
    RKV_TEST_SAYS(rkv_test_error.text, "stopped answering");
}

static void reads_go_in_chains_and_never_crowd_out_sends(void **state)
{
    (void)state;
    struct rkv_region *source;
    struct rkv_region *landing;
    RKV_TEST_OK(
        rkv_region_allocate(server->domain, 4096, RKV_REGION_EXPOSED, &source, &rkv_test_error));
    RKV_TEST_OK(
        rkv_region_allocate(client->domain, 4096, RKV_REGION_LANDING, &landing, &rkv_test_error));
    struct rkv_rdma_read read = {.rkey = source->mr->rkey, .bytes = 1, .lkey = landing->mr->lkey};
    for (uint32_t round = 0; round < 3; round++) {
        uint64_t doorbells = client->counters.doorbells;
        for (uint32_t i = 0; i < RKV_RDMA_READS_MAX; i++) {
            source->memory[i] = (uint8_t)(round + i + 1);
            read.address = (uintptr_t)&source->memory[i];
            read.into = read.context = &landing->memory[i];
            assert_true(rkv_rdma_link_read(client->link, &read));
            if (i == 4)
                RKV_TEST_OK(rkv_rdma_link_ring(client->link, &rkv_test_error));
        }
        assert_false(rkv_rdma_link_read(client->link, &read));
        RKV_TEST_OK(rkv_rdma_link_ring(client->link, &rkv_test_error));
        assert_int_equal(client->counters.doorbells, doorbells + 2);
        pass(client, server, round, SMALL);

        for (uint32_t reaped = 0; reaped < RKV_RDMA_READS_MAX; pump(client)) {
            void *contexts[50];
            size_t count = rkv_rdma_link_reap(client->link, contexts, RKV_COUNT(contexts));
            for (size_t i = 0; i < count; i++, reaped++) {
                assert_ptr_equal(contexts[i], &landing->memory[reaped]);
                assert_int_equal(landing->memory[reaped], source->memory[reaped]);
            }
        }
    }

    /* One that fails is never handed back as done. */
    read.rkey ^= 1;
    assert_true(rkv_rdma_link_read(client->link, &read));
    RKV_TEST_OK(rkv_rdma_link_ring(client->link, &rkv_test_error));
    while (rkv_rdma_link_status(client->link, NULL) == RKV_OK)
        pump(client);
    assert_int_equal(rkv_rdma_link_reap(client->link, &read.context, 1), 0);
    rkv_region_close(landing);
    rkv_region_close(source);
}

static void a_lone_read_ends_once_and_loses_no_message(void **state)
{
    (void)state;
    struct rkv_region *source;
    struct rkv_region *landing;
    RKV_TEST_OK(
        rkv_region_allocate(server->domain, 4096, RKV_REGION_EXPOSED, &source, &rkv_test_error));
    RKV_TEST_OK(
        rkv_region_allocate(client->domain, 4096, RKV_REGION_LANDING, &landing, &rkv_test_error));
    struct rkv_rdma_read read = {.address = (uintptr_t)source->memory,
                                 .rkey = source->mr->rkey,
                                 .bytes = 1,
                                 .into = landing->memory,
                                 .lkey = landing->mr->lkey};
    void *context;
    pass(client, server, 0, SMALL);
    for (uint32_t i = 1; i <= RKV_RDMA_READS_MAX + 1; i++) {
        source->memory[0] = (uint8_t)i;
        while (!append(server, i, SMALL))
            pump(server);
        flush(server);
        if (!rkv_rdma_link_read_alone(client->link, client->cq, &read)) {
            while (rkv_rdma_link_reap(client->link, &context, 1) == 0)
                pump(client);
        }
        assert_int_equal(landing->memory[0], i);
        assert_int_equal(rkv_rdma_link_reap(client->link, &context, 1), 0);
        while (!take(client, i)) {
            pump(server);
            flush(server);
            pump(client);
        }
        flush(client);
    }

    read.rkey ^= 1;
    assert_false(rkv_rdma_link_read_alone(client->link, client->cq, &read));
    while (rkv_rdma_link_status(client->link, NULL) == RKV_OK)
        pump(client);
    assert_int_equal(rkv_rdma_link_reap(client->link, &context, 1), 0);
    rkv_region_close(landing);
    rkv_region_close(source);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, connect_ends, close_ends)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(many_times_the_queue_depth_causes_no_rnr_event),
        CASE(the_smallest_terms_still_flow),
        CASE(sending_without_credit_fails_the_link),
        CASE(a_small_request_and_its_reply_are_one_inline_send_each),
        CASE(frames_share_messages_and_messages_share_a_doorbell),
        CASE(credits_come_back_in_batches_that_are_not_answered),
        CASE(an_idle_peer_has_room_for_every_credit_message),
        CASE(a_probe_needs_nothing_of_the_peer_but_its_adapter),
        CASE(reads_go_in_chains_and_never_crowd_out_sends),
        CASE(a_lone_read_ends_once_and_loses_no_message),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
