/* The floor for a GET and a PUT over RDMA: one READ at a time, and one send/recv exchange at a
 * time, on plain verbs with none of the product's code. Both sides wait as the product does: they
 * poll for SPIN_US, and then sleep on a completion channel. The server takes one client, and the
 * caller ends it. The process's exit frees everything. */
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/bench/baselines/baseline.h"

/* What a 16 B key with a 64 B value needs. */
#define READ_BYTES 128
#define REQUEST_BYTES 128
#define REPLY_BYTES 48

#define DEPTH 64
#define SIGNAL_EVERY 16
#define WARMUP_OPS 200
#define YIELD_AFTER_NS (10 * RKV_NS_PER_US)
#define LIFE_SECONDS 300

struct token {
    uint64_t address;
    uint32_t rkey;
};

struct peer {
    struct rdma_cm_id *id;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_mr *memory; /* a page to send from, and one to receive into */
    struct token remote;
    uint64_t spin_ns, sends;
    uint32_t inline_bytes;
    unsigned unacked_events;
};

static struct rdma_cm_id *await_event(struct rdma_event_channel *events,
                                      enum rdma_cm_event_type type, struct token *token)
{
    struct rdma_cm_event *event;
    rkv_require(rdma_get_cm_event(events, &event) == 0, "get a connection event");
    rkv_require(event->event == type, rdma_event_str(event->event));
    if (token) {
        rkv_require(event->param.conn.private_data_len >= sizeof *token, "no token came");
        memcpy(token, event->param.conn.private_data, sizeof *token);
    }
    struct rdma_cm_id *id = event->id;
    rkv_require(rdma_ack_cm_event(event) == 0, "acknowledge a connection event");
    return id;
}

static struct ibv_sge piece(const struct peer *peer, unsigned page, uint32_t bytes)
{
    return (struct ibv_sge){(uintptr_t)peer->memory->addr + (uintptr_t)page * RKV_PAGE_BYTES, bytes,
                            peer->memory->lkey};
}

static void post_receive(const struct peer *peer)
{
    struct ibv_sge into = piece(peer, 1, RKV_PAGE_BYTES);
    struct ibv_recv_wr request = {.sg_list = &into, .num_sge = 1}, *bad;
    rkv_require(ibv_post_recv(peer->id->qp, &request, &bad) == 0, "post a receive");
}

static void post_send(struct peer *peer, uint32_t bytes)
{
    struct ibv_sge from = piece(peer, 0, bytes);
    struct ibv_send_wr request = {.sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
    request.send_flags = (bytes <= peer->inline_bytes ? IBV_SEND_INLINE : 0U) |
                         (++peer->sends % SIGNAL_EVERY ? 0U : IBV_SEND_SIGNALED);
    rkv_require(ibv_post_send(peer->id->qp, &request, &bad) == 0, "post a send");
}

static void post_read(const struct peer *peer)
{
    struct ibv_sge into = piece(peer, 1, READ_BYTES);
    struct ibv_send_wr *bad, request = {.sg_list = &into,
                                        .num_sge = 1,
                                        .opcode = IBV_WR_RDMA_READ,
                                        .send_flags = IBV_SEND_SIGNALED,
                                        .wr.rdma = {peer->remote.address, peer->remote.rkey}};
    rkv_require(ibv_post_send(peer->id->qp, &request, &bad) == 0, "post a READ");
}

static void create_queues(struct peer *peer)
{
    struct ibv_pd *domain = ibv_alloc_pd(peer->id->verbs);
    peer->channel = ibv_create_comp_channel(peer->id->verbs);
    rkv_require(domain && peer->channel, "create a domain and a channel");
    peer->cq = ibv_create_cq(peer->id->verbs, 2 * DEPTH, NULL, peer->channel, 0);
    /* iWARP needs REMOTE_WRITE where a READ lands. */
    peer->memory =
        ibv_reg_mr(domain, rkv_baseline_memory(2 * RKV_PAGE_BYTES), 2 * RKV_PAGE_BYTES,
                   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
    rkv_require(peer->cq && peer->memory, "create a completion queue and a region");

    struct ibv_qp_init_attr wanted = {.send_cq = peer->cq,
                                      .recv_cq = peer->cq,
                                      .cap = {DEPTH, DEPTH, 1, 1, REQUEST_BYTES},
                                      .qp_type = IBV_QPT_RC};
    if (rdma_create_qp(peer->id, domain, &wanted) != 0) {
        wanted.cap.max_inline_data = REPLY_BYTES;
        rkv_require(rdma_create_qp(peer->id, domain, &wanted) == 0, "create a queue pair");
    }
    peer->inline_bytes = wanted.cap.max_inline_data;
    for (int i = 0; i < DEPTH; i++)
        post_receive(peer);
}

static bool poll_for(const struct peer *peer, enum ibv_wc_opcode opcode)
{
    struct ibv_wc completion;
    int count;
    while ((count = ibv_poll_cq(peer->cq, 1, &completion)) == 1) {
        if (completion.status != IBV_WC_SUCCESS)
            rkv_baseline_fail(ibv_wc_status_str(completion.status));
        if (completion.opcode == opcode)
            return true;
    }
    rkv_require(count == 0, "poll");
    return false;
}

static void await_completion(struct peer *peer, enum ibv_wc_opcode opcode)
{
    if (poll_for(peer, opcode))
        return;
    for (uint64_t start_ns = rkv_now_ns(), spun_ns = 0; spun_ns < peer->spin_ns;
         spun_ns = rkv_now_ns() - start_ns) {
        /* The other side of an echo may be waiting for this very core. */
        if (opcode == IBV_WC_RECV && spun_ns > YIELD_AFTER_NS)
            (void)sched_yield();
        if (poll_for(peer, opcode))
            return;
    }
    do {
        rkv_require(ibv_req_notify_cq(peer->cq, 0) == 0, "arm");
        if (poll_for(peer, opcode))
            return;
        struct ibv_cq *cq;
        void *context;
        rkv_require(ibv_get_cq_event(peer->channel, &cq, &context) == 0, "wait");
        if (++peer->unacked_events == DEPTH) {
            ibv_ack_cq_events(cq, DEPTH);
            peer->unacked_events = 0;
        }
    } while (!poll_for(peer, opcode));
}

static struct rdma_conn_param parameters(void)
{
    return (struct rdma_conn_param){
        .responder_resources = 1, .initiator_depth = 1, .retry_count = 7, .rnr_retry_count = 7};
}

static _Noreturn void serve(struct peer *peer, struct sockaddr *address)
{
    struct rdma_event_channel *events = peer->id->channel;
    rkv_require(rdma_bind_addr(peer->id, address) == 0 && rdma_listen(peer->id, 1) == 0, "listen");
    (void)fputs("ready\n", stderr);
    peer->id = await_event(events, RDMA_CM_EVENT_CONNECT_REQUEST, NULL);
    create_queues(peer);
    static struct token token;
    token.address = (uintptr_t)peer->memory->addr;
    token.rkey = peer->memory->rkey;
    struct rdma_conn_param accepted = parameters();
    accepted.private_data = &token;
    accepted.private_data_len = sizeof token;
    rkv_require(rdma_accept(peer->id, &accepted) == 0, "accept");
    await_event(events, RDMA_CM_EVENT_ESTABLISHED, NULL);
    for (;;) {
        await_completion(peer, IBV_WC_RECV);
        post_send(peer, REPLY_BYTES);
        post_receive(peer);
    }
}

static void connect_to(struct peer *peer, struct sockaddr *address)
{
    rkv_require(rdma_resolve_addr(peer->id, NULL, address, 5000) == 0, "resolve the address");
    await_event(peer->id->channel, RDMA_CM_EVENT_ADDR_RESOLVED, NULL);
    rkv_require(rdma_resolve_route(peer->id, 5000) == 0, "resolve the route");
    await_event(peer->id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED, NULL);
    create_queues(peer);
    struct rdma_conn_param offered = parameters();
    rkv_require(rdma_connect(peer->id, &offered) == 0, "connect");
    await_event(peer->id->channel, RDMA_CM_EVENT_ESTABLISHED, &peer->remote);
}

static void measure(struct peer *peer, bool echo, uint64_t ops)
{
    static struct rkv_histogram latency;
    for (uint64_t i = 0; i < WARMUP_OPS + ops; i++) {
        uint64_t start_ns = rkv_now_ns();
        if (echo)
            post_send(peer, REQUEST_BYTES);
        else
            post_read(peer);
        await_completion(peer, echo ? IBV_WC_RECV : IBV_WC_RDMA_READ);
        if (i >= WARMUP_OPS)
            rkv_histogram_add(&latency, rkv_now_ns() - start_ns);
        if (echo)
            post_receive(peer);
    }
    rkv_baseline_report(&latency, latency.sum_ns);
}

int main(int argc, char **argv)
{
    bool serving = argc == 5 && strcmp(argv[1], "serve") == 0;
    bool echo = argc == 6 && strcmp(argv[1], "echo") == 0;
    rkv_require(serving || echo || (argc == 6 && strcmp(argv[1], "read") == 0),
                "usage: bare_verbs serve|read|echo ADDRESS PORT SPIN_US [OPS]");
    alarm(LIFE_SECONDS); /* the waits have no deadlines of their own */

    struct peer peer = {.spin_ns = rkv_baseline_number(argv[4]) * RKV_NS_PER_US};
    struct rdma_addrinfo *found,
        hints = {.ai_flags = serving ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP};
    struct rdma_event_channel *events = rdma_create_event_channel();
    rkv_require(events && rdma_create_id(events, &peer.id, NULL, RDMA_PS_TCP) == 0, "open rdma_cm");
    rkv_require(rdma_getaddrinfo(argv[2], argv[3], &hints, &found) == 0, "parse the address");
    if (serving)
        serve(&peer, found->ai_src_addr);
    connect_to(&peer, found->ai_dst_addr);
    measure(&peer, echo, rkv_baseline_number(argv[5]));
    rdma_freeaddrinfo(found);
    return 0;
}
