#include "tests/integration/verbs/rig.h"

#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "common/base/util.h"

#define PATIENCE_MS 60000

struct rkv_error rkv_test_error;

struct sockaddr_in rkv_test_address(int port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    const char *host = getenv("RKV_TEST_ADDR");
    if (!host || inet_pton(AF_INET, host, &address.sin_addr) != 1)
        fail_msg("RKV_TEST_ADDR must be an RDMA device's IPv4 address; run this under ./dev lab");
    return address;
}

struct rdma_cm_event *rkv_test_next_event(struct rkv_test_end *end)
{
    struct pollfd watch = {.fd = end->events->fd, .events = POLLIN};
    struct rdma_cm_event *event = NULL;
    assert_int_equal(poll(&watch, 1, PATIENCE_MS), 1);
    RKV_TEST_OK(rkv_cm_next_event(end->events, &event, &rkv_test_error));
    return event;
}

static void expect_event(struct rkv_test_end *end, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event = rkv_test_next_event(end);
    assert_string_equal(rdma_event_str(event->event), rdma_event_str(type));
    assert_int_equal(rdma_ack_cm_event(event), 0);
}

static void equip(struct rkv_test_end *end)
{
    RKV_TEST_OK(rkv_domain_open(end->id->verbs->device, &end->domain, &rkv_test_error));
    RKV_TEST_OK(rkv_channel_open(end->domain, &end->channel, &rkv_test_error));
    RKV_TEST_OK(rkv_cq_open(end->channel, 255, 0, &end->cq, &rkv_test_error));
}

void rkv_test_approach(struct rkv_test_end *client, int port)
{
    struct sockaddr_in address = rkv_test_address(port);
    *client = (struct rkv_test_end){0};
    RKV_TEST_OK(rkv_cm_open(&client->events, &rkv_test_error));
    assert_int_equal(rdma_create_id(client->events, &client->id, NULL, RDMA_PS_TCP), 0);
    assert_int_equal(rdma_resolve_addr(client->id, NULL, (void *)&address, PATIENCE_MS), 0);
    expect_event(client, RDMA_CM_EVENT_ADDR_RESOLVED);
    assert_int_equal(rdma_resolve_route(client->id, PATIENCE_MS), 0);
    expect_event(client, RDMA_CM_EVENT_ROUTE_RESOLVED);
    equip(client);
}

void rkv_test_establish(struct rkv_test_end *client, struct rkv_queue_pair *pair,
                        struct rkv_rdma_terms *terms)
{
    struct rdma_cm_event *event = rkv_test_next_event(client);
    assert_int_equal(event->event, client->domain->iwarp ? RDMA_CM_EVENT_ESTABLISHED
                                                         : RDMA_CM_EVENT_CONNECT_RESPONSE);
    struct rkv_rdma_acceptance accepted;
    RKV_TEST_OK(rkv_rdma_check_answer(rkv_cm_private_data(event), &accepted, &rkv_test_error));
    if (terms)
        *terms = accepted.terms;
    assert_int_equal(rdma_ack_cm_event(event), 0);
    if (!client->domain->iwarp)
        RKV_TEST_OK(rkv_queue_pair_establish(pair, client->id, &rkv_test_error));
}

static struct rkv_queue_pair *furnish(struct rkv_test_end *end, bool link, bool client)
{
    if (link) {
        struct rkv_rdma_link_options options = {
            .cq = end->cq, .id = end->id, .client = client, .counters = &end->counters};
        RKV_TEST_OK(rkv_rdma_link_open(&options, &end->link, &rkv_test_error));
        return rkv_rdma_link_pair(end->link);
    }
    struct rkv_queue_pair_options options = {
        .sends = 100,
        .receives = 100,
        .inline_bytes = 1024,
        .remote_access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    };
    RKV_TEST_OK(rkv_queue_pair_open(end->cq, end->id, &options, &end->pair, &rkv_test_error));
    return end->pair;
}

static void connect_ends(struct rkv_test_end ends[2], bool link, struct rkv_rdma_terms terms)
{
    struct rkv_test_end *client = &ends[0];
    struct rkv_test_end *server = &ends[1];
    struct sockaddr_in address = rkv_test_address(0);
    *server = (struct rkv_test_end){0};
    RKV_TEST_OK(rkv_cm_open(&server->events, &rkv_test_error));
    assert_int_equal(rdma_create_id(server->events, &server->listener, NULL, RDMA_PS_TCP), 0);
    assert_int_equal(rdma_bind_addr(server->listener, (void *)&address), 0);
    assert_int_equal(rdma_listen(server->listener, 1), 0);

    rkv_test_approach(client, ntohs(rdma_get_src_port(server->listener)));
    struct rkv_bytes private_data = {&terms, sizeof terms};
    struct rkv_queue_pair *pair = furnish(client, link, true);
    RKV_TEST_OK(rkv_queue_pair_connect(pair, client->id, private_data, &rkv_test_error));

    struct rdma_cm_event *request = rkv_test_next_event(server);
    assert_int_equal(request->event, RDMA_CM_EVENT_CONNECT_REQUEST);
    RKV_TEST_OK(rkv_rdma_answer(rkv_cm_private_data(request), &terms, &rkv_test_error));
    server->id = request->id;
    equip(server);
    RKV_TEST_OK(rkv_queue_pair_accept(furnish(server, link, false), server->id,
                                      request->param.conn.responder_resources, private_data,
                                      &rkv_test_error));
    assert_int_equal(rdma_ack_cm_event(request), 0);

    struct rkv_rdma_terms answer;
    rkv_test_establish(client, pair, &answer);
    expect_event(server, RDMA_CM_EVENT_ESTABLISHED);
    if (link) {
        rkv_rdma_link_agree(client->link, &answer);
        rkv_rdma_link_agree(server->link, &terms);
    }
}

void rkv_test_connect_pairs(struct rkv_test_end ends[2])
{
    connect_ends(ends, false, rkv_rdma_offer());
}

void rkv_test_connect_links(struct rkv_test_end ends[2], struct rkv_rdma_terms offer)
{
    connect_ends(ends, true, offer);
}

void rkv_test_close(struct rkv_test_end *end)
{
    rkv_rdma_link_close(end->link);
    rkv_queue_pair_close(end->pair);
    if (end->id)
        assert_int_equal(rdma_destroy_id(end->id), 0);
    if (end->listener)
        assert_int_equal(rdma_destroy_id(end->listener), 0);
    rkv_cq_close(end->cq);
    rkv_channel_close(end->channel);
    rkv_domain_close(end->domain);
    if (end->events)
        rdma_destroy_event_channel(end->events);
    *end = (struct rkv_test_end){0};
}

void rkv_test_pump(struct rkv_test_end *end)
{
    struct rdma_cm_event *event;
    bool disconnected = false;
    if (rkv_cm_next_event(end->events, &event, NULL) == RKV_OK) {
        disconnected = event->event == RDMA_CM_EVENT_DISCONNECTED;
        assert_int_equal(rdma_ack_cm_event(event), 0);
    }
    struct rkv_completions found;
    do {
        RKV_TEST_OK(rkv_cq_poll(end->cq, &found, &rkv_test_error));
        for (unsigned i = 0; i < found.count; i++)
            rkv_rdma_link_complete(end->link, &found.entries[i]);
    } while (found.count > 0);
    if (disconnected)
        rkv_rdma_link_fail(end->link, RKV_UNAVAILABLE, "disconnected");
}

void rkv_test_post(struct rkv_queue_pair *pair, enum ibv_wr_opcode opcode, struct rkv_slice local,
                   struct rkv_token remote)
{
    struct ibv_sge piece = {(uintptr_t)local.memory, (uint32_t)local.bytes, local.lkey};
    struct ibv_send_wr request = {
        .wr_id = rkv_work_id(RKV_WORK_SEND, 0), /* to a new link, one that frees nothing */
        .sg_list = &piece,
        .num_sge = local.bytes > 0,
        .opcode = opcode,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {.remote_addr = remote.address, .rkey = remote.rkey},
    };
    RKV_TEST_OK(rkv_queue_pair_send(pair, &request, &rkv_test_error));
}

void rkv_test_post_receive(struct rkv_queue_pair *pair, struct rkv_slice into)
{
    struct ibv_sge piece = {(uintptr_t)into.memory, (uint32_t)into.bytes, into.lkey};
    struct ibv_recv_wr request = {.wr_id = (uintptr_t)into.memory, .sg_list = &piece, .num_sge = 1};
    RKV_TEST_OK(rkv_queue_pair_receive(pair, &request, &rkv_test_error));
}

enum rkv_status rkv_test_wait(struct rkv_cq *cq, uint64_t deadline_ns,
                              struct rkv_completions *found, struct rkv_error *error)
{
    for (;;) {
        enum rkv_status status = rkv_cq_poll(cq, found, error);
        if (status == RKV_OK && found->count == 0)
            status = rkv_cq_arm(cq, found, error);
        if (status != RKV_OK || found->count > 0)
            return status;

        uint64_t now_ns = rkv_now_ns();
        if (now_ns >= deadline_ns)
            return rkv_fail(error, RKV_TIMEOUT, "no completion came in time");
        struct pollfd watch = {.fd = cq->channel->verbs->fd, .events = POLLIN};
        struct timespec timeout = rkv_timespec(deadline_ns - now_ns);
        int ready = ppoll(&watch, 1, &timeout, NULL);
        if (ready < 0 && errno != EINTR)
            return rkv_fail_errno(error, RKV_IO, errno, "cannot wait for a completion");
        if (ready > 0) {
            status = rkv_channel_drain(cq->channel, error);
            if (status != RKV_OK)
                return status;
        }
    }
}

struct ibv_wc rkv_test_completion(struct rkv_test_end *end)
{
    struct rkv_completions found;
    RKV_TEST_OK(rkv_test_wait(end->cq, rkv_test_deadline(), &found, &rkv_test_error));
    assert_int_equal(found.count, 1);
    return found.entries[0];
}

uint64_t rkv_test_rnr_events(const struct rkv_test_end *end)
{
    /* Soft-RoCE's names, and then mlx5's. */
    static const char *const names[] = {"rcvd_rnr_err", "send_rnr_err", "out_of_buffer"};
    uint64_t sum = 0;
    bool counted = end->domain->iwarp; /* which has no such event: it ends the connection */
    for (size_t i = 0; i < RKV_COUNT(names); i++) {
        char text[160];
        rkv_format(text, sizeof text, "/sys/class/infiniband/%s/ports/%u/hw_counters/%s",
                   end->domain->name, end->id->port_num, names[i]);
        FILE *file = fopen(text, "re");
        if (!file)
            continue;
        assert_non_null(fgets(text, sizeof text, file));
        assert_int_equal(fclose(file), 0);
        sum += strtoull(text, NULL, 10);
        counted = true;
    }
    if (!counted)
        fail_msg("%s has no counter of RNR events that this test knows", end->domain->name);
    return sum;
}
