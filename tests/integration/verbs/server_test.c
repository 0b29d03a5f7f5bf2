/* A real kvserver, and clients that break the rules of its RDMA transport. */
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "tests/integration/verbs/rig.h"
#include "tests/integration/verbs/stats.h"
#include "tests/support/server.h"

#define BUFFER_BYTES ((size_t)RKV_RDMA_MESSAGE_BYTES)
#define LINK_HEADER_BYTES sizeof(struct rkv_rdma_header)
#define FRAME_HEADER_BYTES sizeof(struct rkv_frame_header)
#define IWARP_PORT 7476
#define TEXT(text) ((struct rkv_bytes){text, sizeof(text) - 1})

static struct rkv_test_server server;
static struct rkv_client *bystander;
static int rdma_port; /* the server's own, but on iWARP */

/* A client with a bare queue pair, which can send anything. */
static struct {
    struct rkv_test_end end;
    struct rkv_region *region;
    struct rkv_slice out;
    const uint8_t *first_message;
    struct rkv_token token;
} rogue;

/* There a send completes once TCP has it, a fault ends the connection with no completion to say
 * why, and a client first makes a TCP connection, to learn the port. */
static bool on_iwarp(void)
{
    const char *driver = getenv("RKV_TEST_DRIVER");
    return driver && strcmp(driver, "siw") == 0;
}

static void start(const char *flags)
{
    char all[128];
    /* The bare client would not follow the server to a port of its choice. */
    rkv_format(all, sizeof all, "%s --iwarp-port %d", flags, IWARP_PORT);
    rkv_test_server_start(&server, "rdma", all);
    rdma_port = on_iwarp() ? IWARP_PORT : server.port;
    assert_int_equal(rkv_connect(server.url, NULL, &bystander), RKV_OK);
    rkv_set_timeout(bystander, 60000);
    assert_int_equal(rkv_put(bystander, TEXT("kept"), TEXT("intact")), RKV_OK);
}

static int start_server(void **state)
{
    (void)state;
    start("--durability none --memory 4M --threads 1");
    return 0;
}

static int stop_server(void **state)
{
    (void)state;
    rkv_close(bystander);
    bystander = NULL;
    rkv_test_server_stop(&server);
    return 0;
}

static void request_connection(struct rkv_bytes offer)
{
    struct rkv_test_end *end = &rogue.end;
    rkv_test_approach(end, rdma_port);
    struct rkv_queue_pair_options options = {
        .sends = 100, .receives = RKV_RDMA_RECEIVES, .remote_access = IBV_ACCESS_REMOTE_WRITE};
    RKV_TEST_OK(rkv_queue_pair_open(end->cq, end->id, &options, &end->pair, &rkv_test_error));
    RKV_TEST_OK(rkv_region_allocate(end->domain, (RKV_RDMA_RECEIVES + 2) * BUFFER_BYTES,
                                    RKV_REGION_LANDING, &rogue.region, &rkv_test_error));
    rogue.first_message = rogue.region->memory;
    for (int i = 0; i < RKV_RDMA_RECEIVES; i++) {
        struct rkv_slice buffer;
        assert_true(rkv_region_carve(rogue.region, BUFFER_BYTES, 8, &buffer));
        rkv_test_post_receive(end->pair, buffer);
    }
    assert_true(rkv_region_carve(rogue.region, 2 * BUFFER_BYTES, 8, &rogue.out));
    RKV_TEST_OK(rkv_queue_pair_connect(end->pair, end->id, offer, &rkv_test_error));
}

static void connect_rogue(void)
{
    struct rkv_rdma_terms offer = rkv_rdma_offer();
    request_connection((struct rkv_bytes){&offer, sizeof offer});
    rkv_test_establish(&rogue.end, rogue.end.pair, NULL);
}

static void close_rogue(void)
{
    /* First, since its receives lie in the region. */
    rkv_queue_pair_close(rogue.end.pair);
    rogue.end.pair = NULL;
    rkv_region_close(rogue.region);
    rkv_test_close(&rogue.end);
}

static struct rkv_slice out(size_t bytes)
{
    struct rkv_slice slice = rogue.out;
    slice.bytes = bytes;
    return slice;
}

static void send_bytes(size_t bytes)
{
    rkv_test_post(rogue.end.pair, IBV_WR_SEND, out(bytes), (struct rkv_token){0});
}

/* Returns the length of the message. */
static size_t compose(uint8_t type, struct rkv_bytes data)
{
    memset(rogue.out.memory, 0, rogue.out.bytes);
    rkv_copy(rkv_frame_begin(rogue.out.memory + LINK_HEADER_BYTES,
                             (struct rkv_frame_header){.type = type, .id = 1},
                             (struct rkv_bytes){0}, data.size),
             data);
    return LINK_HEADER_BYTES + FRAME_HEADER_BYTES + data.size;
}

static struct rkv_frame frame_in(const uint8_t *message)
{
    struct rkv_frame frame;
    RKV_TEST_OK(rkv_frame_parse(
        (struct rkv_bytes){message + LINK_HEADER_BYTES, BUFFER_BYTES - LINK_HEADER_BYTES}, &frame,
        &rkv_test_error));
    return frame;
}

static void greet(void)
{
    struct rkv_hello hello = {.magic = RKV_PROTOCOL_MAGIC,
                              .version_min = RKV_PROTOCOL_VERSION,
                              .version_max = RKV_PROTOCOL_VERSION};
    connect_rogue();
    send_bytes(compose(RKV_FRAME_HELLO, (struct rkv_bytes){&hello, sizeof hello}));
    struct rkv_completions found;
    for (unsigned completions = 0; completions < 2; completions += found.count)
        RKV_TEST_OK(rkv_test_wait(rogue.end.cq, rkv_test_deadline(), &found, &rkv_test_error));
    struct rkv_frame welcome = frame_in(rogue.first_message);
    assert_int_equal(welcome.header.status, RKV_OK);
    memcpy(&rogue.token,
           (const uint8_t *)welcome.data.data + welcome.data.size - sizeof rogue.token,
           sizeof rogue.token);
}

static void expect_disconnection(void)
{
    struct rdma_cm_event *event = rkv_test_next_event(&rogue.end);
    assert_string_equal(rdma_event_str(event->event), "RDMA_CM_EVENT_DISCONNECTED");
    assert_int_equal(rdma_ack_cm_event(event), 0);
}

static void expect_no_harm(void)
{
    close_rogue();
    struct rkv_bytes value;
    assert_int_equal(rkv_put(bystander, TEXT("more"), TEXT("fine")), RKV_OK);
    assert_int_equal(rkv_get(bystander, TEXT("kept"), &value), RKV_OK);
    assert_true(rkv_bytes_equal(value, TEXT("intact")));
    rkv_test_await_stat(bystander, "rdma_queue_pairs", 1);
    assert_int_equal(rkv_test_reconnects(bystander), 0);
}

/* The server must end the connection, and say `why` in the message after the welcome. */
static void expect_goodbye(const char *why)
{
    expect_disconnection();
    struct rkv_frame goodbye = frame_in(rogue.first_message + BUFFER_BYTES);
    assert_int_equal(goodbye.header.type, RKV_FRAME_GOODBYE);
    RKV_TEST_SAYS((const char *)goodbye.data.data, why); /* the buffer's zeros end it */
    expect_no_harm();
}

static void a_remote_write_to_the_arena_is_refused(void **state)
{
    (void)state;
    greet();
    /* The same key finds the value by READ, so only the right to write is missing. */
    struct rkv_token place = rogue.token;
    const uint8_t *found = NULL;
    for (; !found; place.address += BUFFER_BYTES) {
        assert_true(place.address + BUFFER_BYTES <= rogue.token.address + rogue.token.bytes);
        rkv_test_post(rogue.end.pair, IBV_WR_RDMA_READ, out(BUFFER_BYTES), place);
        assert_int_equal(rkv_test_completion(&rogue.end).status, IBV_WC_SUCCESS);
        found = memmem(rogue.out.memory, BUFFER_BYTES, "keptintact", 10);
    }
    place.address += (uint64_t)(found - rogue.out.memory) - BUFFER_BYTES;
    memcpy(rogue.out.memory, "keptbroken", 10);
    rkv_test_post(rogue.end.pair, IBV_WR_RDMA_WRITE, out(10), place);
    struct rkv_completions failed; /* the WRITE, among the receives that its failure flushes */
    enum ibv_wc_status status = IBV_WC_WR_FLUSH_ERR;
    while (status == IBV_WC_WR_FLUSH_ERR) {
        RKV_TEST_OK(rkv_test_wait(rogue.end.cq, rkv_test_deadline(), &failed, &rkv_test_error));
        for (unsigned i = 0; i < failed.count && status == IBV_WC_WR_FLUSH_ERR; i++)
            status = failed.entries[i].status;
    }
    assert_true(on_iwarp() || status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR);
    expect_disconnection();
    expect_no_harm();
}

static void a_message_shorter_than_its_header_ends_that_connection(void **state)
{
    (void)state;
    for (size_t bytes = 0; bytes < LINK_HEADER_BYTES; bytes += 7) {
        greet();
        send_bytes(bytes);
        expect_goodbye("a message has");
    }
}

static void a_truncated_frame_ends_that_connection(void **state)
{
    (void)state;
    greet();
    send_bytes(compose(RKV_FRAME_PING, TEXT("")) - 1);
    expect_goodbye("cut short");
    greet();
    send_bytes(compose(RKV_FRAME_PUT, TEXT("some data")) - 1);
    expect_goodbye("claims");
}

static void a_malformed_message_ends_that_connection(void **state)
{
    (void)state;
    greet();
    memset(rogue.out.memory, 0xff, BUFFER_BYTES);
    send_bytes(BUFFER_BYTES);
    expect_goodbye("malformed");
}

static void an_oversized_message_ends_that_connection(void **state)
{
    (void)state;
    greet();
    compose(RKV_FRAME_PING, TEXT(""));
    send_bytes(BUFFER_BYTES + 1);
    expect_disconnection();
    expect_no_harm();
    assert_true(on_iwarp() || rkv_test_stat(bystander, "rdma_completion_errors") > 0);
}

static void inventing_credits_ends_that_connection(void **state)
{
    (void)state;
    greet();
    size_t bytes = compose(RKV_FRAME_PING, TEXT(""));
    rogue.out.memory[0] = 2; /* it has had one message */
    send_bytes(bytes);
    expect_goodbye("returns 2 credits");
    greet();
    memset(rogue.out.memory, 0, LINK_HEADER_BYTES);
    send_bytes(LINK_HEADER_BYTES);
    expect_goodbye("without frames");
}

static void sending_without_credit_ends_that_connection(void **state)
{
    (void)state;
    greet();
    size_t bytes = compose(RKV_FRAME_PING, TEXT(""));
    rkv_test_server_pause(&server);
    for (int i = 0; i < RKV_RDMA_NARROW_WINDOW; i++) {
        send_bytes(bytes);
        assert_int_equal(rkv_test_completion(&rogue.end).status, IBV_WC_SUCCESS);
    }
    /* This one takes the bystander's receive, where the two share a queue. */
    struct rkv_completions found;
    send_bytes(bytes);
    RKV_TEST_OK(rkv_test_wait(rogue.end.cq, rkv_test_deadline(), &found, &rkv_test_error));
    rkv_test_server_resume(&server);
    expect_disconnection();
    expect_no_harm();
}

static void receives_that_a_broken_connection_took_are_posted_again(void **state)
{
    (void)state;
    greet();
    /* After this, nothing of the bystander's makes the server post one. */
    usleep(RKV_RDMA_LAPSE_MS * 2600);
    size_t bytes = compose(RKV_FRAME_PING, TEXT(""));
    rkv_test_server_pause(&server);
    int receives = (on_iwarp() ? 1 : 2) * RKV_RDMA_NARROW_WINDOW; /* there they are not shared */
    for (int i = 1; i <= receives; i++) {
        struct rkv_completions found;
        send_bytes(i < receives ? bytes : BUFFER_BYTES + 1);
        RKV_TEST_OK(rkv_test_wait(rogue.end.cq, rkv_test_deadline(), &found, &rkv_test_error));
        if (found.entries[0].status != IBV_WC_SUCCESS)
            break;
    }
    rkv_test_server_resume(&server);
    expect_disconnection();
    expect_no_harm();
}

static void a_rail_of_no_connection_is_refused(void **state)
{
    (void)state;
    struct rkv_rdma_terms offer = rkv_rdma_offer();
    offer.number = 0x12345600;
    request_connection((struct rkv_bytes){&offer, sizeof offer});
    struct rdma_cm_event *event = rkv_test_next_event(&rogue.end);
    assert_int_equal(rkv_rdma_read_refusal(rkv_cm_private_data(event), &rkv_test_error),
                     RKV_UNAVAILABLE);
    RKV_TEST_SAYS(rkv_test_error.text, "wants this rail");
    assert_int_equal(rdma_ack_cm_event(event), 0);
    expect_no_harm();
}

static void a_malformed_stage_ends_that_connection(void **state)
{
    (void)state;
    greet();
    send_bytes(compose(RKV_FRAME_STAGE, TEXT("odd")));
    expect_goodbye("stage frame is malformed");
}

static void another_protocol_is_refused_with_a_reason(void **state)
{
    (void)state;
    request_connection(TEXT("GET / HTTP/1.1"));
    struct rdma_cm_event *event = rkv_test_next_event(&rogue.end);
    assert_int_equal(event->event, RDMA_CM_EVENT_REJECTED);
    assert_int_equal(rkv_rdma_read_refusal(rkv_cm_private_data(event), &rkv_test_error),
                     RKV_PROTOCOL);
    RKV_TEST_SAYS(rkv_test_error.text, "does not speak");
    assert_int_equal(rdma_ack_cm_event(event), 0);
    expect_no_harm();
}

static void a_client_that_gives_up_halfway_leaves_nothing(void **state)
{
    (void)state;
    struct rkv_rdma_terms offer = rkv_rdma_offer();
    for (useconds_t delay_us = 0; delay_us < 20000; delay_us += 1000) {
        request_connection((struct rkv_bytes){&offer, sizeof offer});
        usleep(delay_us);
        expect_no_harm();
    }
}

static void a_client_that_never_greets_is_dropped(void **state)
{
    (void)state;
    start("--durability none --memory 4M --threads 2 --stall-timeout-ms 2000");
    connect_rogue();
    expect_disconnection();
    expect_no_harm();
}

static void a_heartbeat_finds_a_client_whose_host_died(void **state)
{
    (void)state;
    start("--durability none --memory 4M --threads 2 --heartbeat-ms 250");
    greet();
    rkv_queue_pair_close(rogue.end.pair); /* the connection manager says nothing of it */
    rogue.end.pair = NULL;
    expect_disconnection();
    expect_no_harm();
    assert_true(on_iwarp() || rkv_test_stat(bystander, "rdma_heartbeats") > 1);
}

/* Makes the offer, which must be rejected. Returns why, and gives the challenge if it is one. */
static enum rkv_status be_rejected(const struct rkv_rdma_terms *offer,
                                   struct rkv_rdma_challenge *asked)
{
    request_connection((struct rkv_bytes){offer, sizeof *offer});
    struct rdma_cm_event *event = rkv_test_next_event(&rogue.end);
    assert_int_equal(event->event, RDMA_CM_EVENT_REJECTED);
    struct rkv_bytes reject = rkv_cm_private_data(event);
    enum rkv_status status = rkv_rdma_read_refusal(reject, &rkv_test_error);
    assert_int_equal(rkv_rdma_read_challenge(reject, asked), offer->serial == 0);
    assert_int_equal(rdma_ack_cm_event(event), 0);
    close_rogue();
    return status;
}

static void only_a_fresh_and_right_proof_earns_a_queue_pair(void **state)
{
    (void)state;
    char path[] = "/tmp/rkv-secret-XXXXXX";
    struct rkv_bytes text = TEXT("correct-horse-battery-staple");
    int fd = mkstemp(path);
    assert_int_equal(write(fd, text.data, text.size), text.size);
    assert_int_equal(close(fd), 0);
    /* The server and the bystander both take it from here. */
    assert_int_equal(setenv("RDMAKV_SECRET_FILE", path, 1), 0);
    start("--durability none --memory 4M --threads 1");
    assert_int_equal(unsetenv("RDMAKV_SECRET_FILE") | unlink(path), 0);

    struct rkv_rdma_terms offer = rkv_rdma_offer();
    struct rkv_rdma_challenge asked, none;
    struct rkv_secret right = rkv_secret_derive(text), wrong = rkv_secret_derive(TEXT("guess"));
    assert_int_equal(be_rejected(&offer, &asked), RKV_DENIED);
    offer.serial = asked.serial;
    offer.proof = rkv_secret_prove(&wrong, "rdma", &asked.challenge);
    assert_int_equal(be_rejected(&offer, &none), RKV_DENIED);
    assert_int_equal(rkv_test_stat(bystander, "rdma_queue_pairs"), 1);
    assert_int_equal(rkv_test_stat(bystander, "connections_total"), 1 + on_iwarp());

    offer = rkv_rdma_offer();
    assert_int_equal(be_rejected(&offer, &asked), RKV_DENIED);
    offer.serial = asked.serial;
    offer.proof = rkv_secret_prove(&right, "rdma", &asked.challenge);
    request_connection((struct rkv_bytes){&offer, sizeof offer});
    rkv_test_establish(&rogue.end, rogue.end.pair, NULL);
    close_rogue();

    assert_int_equal(be_rejected(&offer, &none), RKV_UNAVAILABLE);
    RKV_TEST_SAYS(rkv_test_error.text, "expired or been used");
    assert_int_equal(rkv_test_stat(bystander, "connections_total"), 2 + on_iwarp());
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, start_server, stop_server)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_remote_write_to_the_arena_is_refused),
        CASE(a_message_shorter_than_its_header_ends_that_connection),
        CASE(a_truncated_frame_ends_that_connection),
        CASE(a_malformed_message_ends_that_connection),
        CASE(an_oversized_message_ends_that_connection),
        CASE(inventing_credits_ends_that_connection),
        CASE(sending_without_credit_ends_that_connection),
        CASE(receives_that_a_broken_connection_took_are_posted_again),
        CASE(a_rail_of_no_connection_is_refused),
        CASE(a_malformed_stage_ends_that_connection),
        CASE(another_protocol_is_refused_with_a_reason),
        CASE(a_client_that_gives_up_halfway_leaves_nothing),
        cmocka_unit_test_teardown(only_a_fresh_and_right_proof_earns_a_queue_pair, stop_server),
        cmocka_unit_test_teardown(a_client_that_never_greets_is_dropped, stop_server),
        cmocka_unit_test_teardown(a_heartbeat_finds_a_client_whose_host_died, stop_server),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
