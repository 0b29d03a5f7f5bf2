/* What the RDMA link promises beyond the link contract: credits, signalling, READs and probes. */
#include <sched.h>
#include <unistd.h>

#include "common/base/util.h"
#include "tests/integration/verbs/rig.h"

#define WINDOW (RKV_RDMA_RECEIVES - RKV_RDMA_SPARE_RECEIVES)
#define SMALL 64

static struct rkv_test_end ends[2];
static struct rkv_test_end *const client = &ends[0];
static struct rkv_test_end *const server = &ends[1];
static struct rkv_region *regions[2];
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
    for (int i = 0; i < 2; i++) {
        rkv_rdma_link_close(ends[i].link);
        ends[i].link = NULL;
        rkv_region_close(regions[i]);
        regions[i] = NULL;
        rkv_test_close(&ends[i]);
    }
    return 0;
}

/* A page for that end, until the test is over. */
static struct rkv_slice allocate(struct rkv_test_end *end, enum rkv_region_use use)
{
    struct rkv_region **region = &regions[end - ends];
    RKV_TEST_OK(rkv_region_allocate(end->domain, 4096, use, region, &rkv_test_error));
    return rkv_region_whole(*region);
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

static void send_one(struct rkv_test_end *end, uint32_t id)
{
    assert_true(append(end, id, SMALL));
    flush(end);
}

/* Sends messages until one has to wait, and returns how many did not. The server takes them all. */
static uint32_t measure_window(void)
{
    uint32_t sent = 0;
    pass(server, client, 0, SMALL); /* which returns every credit */
    for (; !client->link->ops->backlogged(client->link); sent++) {
        send_one(client, sent);
        pump(client);
    }
    for (uint32_t id = 0; id < sent; id += take(server, id)) {
        pump(server);
        flush(server);
        pump(client);
        flush(client);
    }
    flush(server);
    return sent - 1;
}

static void a_window_widens_when_it_is_too_narrow_and_lapses_when_idle(void **state)
{
    (void)state;
    pass(client, server, 0, SMALL);
    assert_int_equal(measure_window(), RKV_RDMA_NARROW_WINDOW);
    uint64_t began_ns = rkv_now_ns();
    uint32_t wide = measure_window();
    /* Unless the machine stalled for as long as a window takes to lapse. */
    assert_true(wide == WINDOW || rkv_now_ns() - began_ns > RKV_RDMA_LAPSE_MS * RKV_NS_PER_MS / 2);
    usleep(RKV_RDMA_LAPSE_MS * 1100);
    assert_int_equal(measure_window(), RKV_RDMA_NARROW_WINDOW);
}

/* This also shows that the counter behind the first test can move. */
static void sending_without_credit_fails_the_link(void **state)
{
    (void)state;
    uint64_t before = rkv_test_rnr_events(client);
    struct rkv_slice message = allocate(client, RKV_REGION_MESSAGES);
    message.bytes = sizeof(struct rkv_rdma_header) + SMALL;
    rkv_frame_begin(message.memory + sizeof(struct rkv_rdma_header), (struct rkv_frame_header){0},
                    (struct rkv_bytes){0}, SMALL - sizeof(struct rkv_frame_header));
    /* So that the server has a spare receive posted, for the credits that these earn. */
    for (uint32_t id = 0; id < WINDOW / 2; id++)
        send_one(server, id);
    for (int i = 0; i < RKV_RDMA_NARROW_WINDOW + 2; i++)
        rkv_test_post(rkv_rdma_link_pair(client->link), IBV_WR_SEND, message,
                      (struct rkv_token){0});
    while (rkv_rdma_link_status(client->link, NULL) == RKV_OK ||
           (!client->domain->iwarp && rkv_test_rnr_events(client) == before))
        pump(client);
    while (rkv_rdma_link_status(server->link, NULL) == RKV_OK)
        pump(server);
    for (int i = 0; i < RKV_RDMA_NARROW_WINDOW; i++)
        assert_true(take(server, 0));
    struct rkv_frame frame;
    assert_int_equal(server->link->ops->peek(server->link, &frame, &rkv_test_error), RKV_PROTOCOL);
    RKV_TEST_SAYS(rkv_test_error.text, "without a credit");
}

static void a_small_request_and_its_reply_are_one_inline_send_each(void **state)
{
    (void)state;
    for (uint32_t id = 0; id < 160; id++) {
        pass(client, server, id, 48);
        pass(server, client, id, 48);
    }
    for (int i = 0; i < 2; i++) {
        bool fits = rkv_rdma_link_pair(ends[i].link)->granted.max_inline_data >= 56;
        assert_int_equal(ends[i].counters.messages_out, 160);
        assert_int_equal(ends[i].counters.doorbells, 160);
        assert_int_equal(ends[i].counters.inline_sends, fits ? 160 : 0);
    }
    assert_int_equal(client->counters.signalled_sends, 160 / (RKV_RDMA_SEND_SLOTS / 2));
    assert_int_equal(server->counters.signalled_sends, 160 / (RKV_RDMA_SERVER_SEND_SLOTS / 2));
}

static void frames_share_messages_and_messages_share_a_doorbell(void **state)
{
    (void)state;
    pass(client, server, 0, SMALL);
    for (uint32_t id = 0; id < 600; id++)
        assert_true(append(server, id, SMALL));
    flush(server);
    assert_int_equal(server->counters.messages_out, 3);
    assert_int_equal(server->counters.doorbells, 1);
    for (uint32_t id = 0; id < 600; id += take(client, id))
        pump(client);
}

static void credits_come_back_in_batches_that_are_not_answered(void **state)
{
    (void)state;
    pass(client, server, 0, SMALL);
    for (uint32_t id = 0; id < 10 * WINDOW; id++)
        pass(server, client, id, 1000);
    while (server->counters.messages_in < 1 + 20)
        pump(server);
    flush(server);
    assert_int_equal(client->counters.messages_out, 1 + 20);
    assert_int_equal(server->counters.messages_out, 10 * WINDOW);
}

static void an_idle_peer_has_room_for_every_credit_message(void **state)
{
    (void)state;
    /* The server fills its window and goes quiet; the client uses all its own credits too. */
    for (uint32_t id = 0; id < RKV_RDMA_NARROW_WINDOW; id++)
        send_one(client, id);
    while (server->counters.messages_in < RKV_RDMA_NARROW_WINDOW)
        pump(server);
    for (uint32_t id = 0; id < WINDOW; id++)
        send_one(server, id);
    for (uint32_t id = 0; id < WINDOW; id += take(client, id)) {
        flush(client);
        pump(client);
    }
    flush(client);
    assert_int_equal(client->counters.messages_out, RKV_RDMA_NARROW_WINDOW + 2);
    while (server->counters.messages_in < client->counters.messages_out)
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
    while (rkv_rdma_link_status(server->link, NULL) == RKV_OK)
        pump(server);
    assert_int_equal(rkv_rdma_link_status(server->link, &rkv_test_error), RKV_UNAVAILABLE);
    if (!server->domain->iwarp)
        RKV_TEST_SAYS(rkv_test_error.text, "stopped answering");
}

static void reads_go_in_chains_and_never_crowd_out_sends(void **state)
{
    (void)state;
    struct rkv_slice source = allocate(server, RKV_REGION_EXPOSED);
    struct rkv_slice landing = allocate(client, RKV_REGION_LANDING);
    struct rkv_rdma_read read = {.rkey = source.rkey, .bytes = 1, .lkey = landing.lkey};
    for (uint32_t round = 0; round < 3; round++) {
        uint64_t doorbells = client->counters.doorbells;
        for (uint32_t i = 0; i < RKV_RDMA_READS_MAX; i++) {
            source.memory[i] = (uint8_t)(round + i + 1);
            read.address = (uintptr_t)&source.memory[i];
            read.into = read.context = &landing.memory[i];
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
                assert_ptr_equal(contexts[i], &landing.memory[reaped]);
                assert_int_equal(landing.memory[reaped], source.memory[reaped]);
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
}

static void a_lone_read_ends_once_and_loses_no_message(void **state)
{
    (void)state;
    struct rkv_slice source = allocate(server, RKV_REGION_EXPOSED);
    struct rkv_slice landing = allocate(client, RKV_REGION_LANDING);
    struct rkv_rdma_read read = {.address = (uintptr_t)source.memory,
                                 .rkey = source.rkey,
                                 .bytes = 1,
                                 .into = landing.memory,
                                 .lkey = landing.lkey};
    void *context;
    pass(client, server, 0, SMALL);
    for (uint32_t i = 1; i <= RKV_RDMA_READS_MAX + 1; i++) {
        source.memory[0] = (uint8_t)i;
        while (!append(server, i, SMALL))
            pump(server);
        flush(server);
        if (!rkv_rdma_link_read_alone(client->link, client->cq, &read)) {
            while (rkv_rdma_link_reap(client->link, &context, 1) == 0)
                pump(client);
        }
        assert_int_equal(landing.memory[0], i);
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
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, connect_ends, close_ends)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(many_times_the_queue_depth_causes_no_rnr_event),
        CASE(the_smallest_terms_still_flow),
        CASE(a_window_widens_when_it_is_too_narrow_and_lapses_when_idle),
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
