#include "tests/bench/baselines/bare_link.h"

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "tests/bench/baselines/baseline.h"

/* What a 16 B key with a 64 B value needs. */
#define READ_BYTES 128
#define REQUEST_BYTES 128
#define REPLY_BYTES 48

#define DEPTH 64
#define SIGNAL_EVERY 16
#define YIELD_AFTER_NS (10 * RKV_NS_PER_US)

struct token {
    uint64_t address;
    uint32_t rkey;
};

struct rkv_bare_link {
    struct rdma_cm_id *id;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_mr *memory; /* a page to send from, and one to receive into */
    struct token remote;
    uint64_t spin_ns, sends;
    uint32_t inline_bytes;
    unsigned unacked_events;
    struct ibv_send_wr reads[RKV_BARE_CHAIN_MAX];
    struct ibv_sge landings[RKV_BARE_CHAIN_MAX];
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

static struct ibv_sge piece(const struct rkv_bare_link *link, unsigned page, uint32_t bytes)
{
    return (struct ibv_sge){(uintptr_t)link->memory->addr + (uintptr_t)page * RKV_PAGE_BYTES, bytes,
                            link->memory->lkey};
}

void rkv_bare_post_receive(const struct rkv_bare_link *link)
{
    struct ibv_sge into = piece(link, 1, RKV_PAGE_BYTES);
    struct ibv_recv_wr request = {.sg_list = &into, .num_sge = 1}, *bad;
    rkv_require(ibv_post_recv(link->id->qp, &request, &bad) == 0, "post a receive");
}

static void post_send(struct rkv_bare_link *link, uint32_t bytes)
{
    struct ibv_sge from = piece(link, 0, bytes);
    struct ibv_send_wr request = {.sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;
    request.send_flags = (bytes <= link->inline_bytes ? IBV_SEND_INLINE : 0U) |
                         (++link->sends % SIGNAL_EVERY ? 0U : IBV_SEND_SIGNALED);
    rkv_require(ibv_post_send(link->id->qp, &request, &bad) == 0, "post a send");
}

static void create_queues(struct rkv_bare_link *link)
{
    struct ibv_pd *domain = ibv_alloc_pd(link->id->verbs);
    link->channel = ibv_create_comp_channel(link->id->verbs);
    rkv_require(domain && link->channel, "create a domain and a channel");
    link->cq = ibv_create_cq(link->id->verbs, 2 * DEPTH, NULL, link->channel, 0);
    /* iWARP needs REMOTE_WRITE where a READ lands. */
    link->memory =
        ibv_reg_mr(domain, rkv_baseline_memory(2 * RKV_PAGE_BYTES), 2 * RKV_PAGE_BYTES,
                   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
    rkv_require(link->cq && link->memory, "create a completion queue and a region");

    struct ibv_qp_init_attr wanted = {.send_cq = link->cq,
                                      .recv_cq = link->cq,
                                      .cap = {DEPTH, DEPTH, 1, 1, REQUEST_BYTES},
                                      .qp_type = IBV_QPT_RC};
    if (rdma_create_qp(link->id, domain, &wanted) != 0) {
        wanted.cap.max_inline_data = REPLY_BYTES;
        rkv_require(rdma_create_qp(link->id, domain, &wanted) == 0, "create a queue pair");
    }
    link->inline_bytes = wanted.cap.max_inline_data;
    for (int i = 0; i < DEPTH; i++)
        rkv_bare_post_receive(link);
}

static bool poll_for(const struct rkv_bare_link *link, enum ibv_wc_opcode opcode)
{
    struct ibv_wc completion;
    int count;
    while ((count = ibv_poll_cq(link->cq, 1, &completion)) == 1) {
        if (completion.status != IBV_WC_SUCCESS)
            rkv_baseline_fail(ibv_wc_status_str(completion.status));
        if (completion.opcode == opcode)
            return true;
    }
    rkv_require(count == 0, "poll");
    return false;
}

static void await_completion(struct rkv_bare_link *link, enum ibv_wc_opcode opcode)
{
    if (poll_for(link, opcode))
        return;
    for (uint64_t start_ns = rkv_now_ns(), spun_ns = 0; spun_ns < link->spin_ns;
         spun_ns = rkv_now_ns() - start_ns) {
        /* The other side of an echo may be waiting for this very core. */
        if (opcode == IBV_WC_RECV && spun_ns > YIELD_AFTER_NS)
            (void)sched_yield();
        if (poll_for(link, opcode))
            return;
    }
    do {
        rkv_require(ibv_req_notify_cq(link->cq, 0) == 0, "arm");
        if (poll_for(link, opcode))
            return;
        struct ibv_cq *cq;
        void *context;
        rkv_require(ibv_get_cq_event(link->channel, &cq, &context) == 0, "wait");
        if (++link->unacked_events == DEPTH) {
            ibv_ack_cq_events(cq, DEPTH);
            link->unacked_events = 0;
        }
    } while (!poll_for(link, opcode));
}

static struct rdma_conn_param parameters(const struct rkv_bare_link *link)
{
    struct ibv_device_attr limits;
    rkv_require(ibv_query_device(link->id->verbs, &limits) == 0, "query the device");
    int depth = limits.max_qp_rd_atom < limits.max_qp_init_rd_atom ? limits.max_qp_rd_atom
                                                                   : limits.max_qp_init_rd_atom;
    uint8_t reads = depth < RKV_BARE_CHAIN_MAX ? (uint8_t)depth : RKV_BARE_CHAIN_MAX;
    return (struct rdma_conn_param){.responder_resources = reads,
                                    .initiator_depth = reads,
                                    .retry_count = 7,
                                    .rnr_retry_count = 7};
}

static struct rdma_addrinfo *begin(struct rkv_bare_link *link, const char *address,
                                   const char *port, int flags)
{
    struct rdma_addrinfo *found, hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
    struct rdma_event_channel *events = rdma_create_event_channel();
    rkv_require(events && rdma_create_id(events, &link->id, NULL, RDMA_PS_TCP) == 0,
                "open rdma_cm");
    rkv_require(rdma_getaddrinfo(address, port, &hints, &found) == 0, "parse the address");
    return found;
}

void rkv_bare_serve(const char *address, const char *port, uint64_t spin_us)
{
    static struct rkv_bare_link server;
    struct rkv_bare_link *link = &server;
    link->spin_ns = spin_us * RKV_NS_PER_US;
    struct rdma_addrinfo *found = begin(link, address, port, RAI_PASSIVE);
    struct rdma_event_channel *events = link->id->channel;
    rkv_require(rdma_bind_addr(link->id, found->ai_src_addr) == 0 && rdma_listen(link->id, 1) == 0,
                "listen");
    rdma_freeaddrinfo(found);
    (void)fputs("ready\n", stderr);
    link->id = await_event(events, RDMA_CM_EVENT_CONNECT_REQUEST, NULL);
    create_queues(link);
    static struct token token;
    token.address = (uintptr_t)link->memory->addr;
    token.rkey = link->memory->rkey;
    struct rdma_conn_param accepted = parameters(link);
    accepted.private_data = &token;
    accepted.private_data_len = sizeof token;
    rkv_require(rdma_accept(link->id, &accepted) == 0, "accept");
    await_event(events, RDMA_CM_EVENT_ESTABLISHED, NULL);
    for (;;) {
        await_completion(link, IBV_WC_RECV);
        post_send(link, REPLY_BYTES);
        rkv_bare_post_receive(link);
    }
}

/* Built once: any tail of the chain can be posted. */
static void chain_reads(struct rkv_bare_link *link)
{
    for (size_t i = 0; i < RKV_BARE_CHAIN_MAX; i++) {
        bool last = i == RKV_BARE_CHAIN_MAX - 1;
        link->landings[i] = piece(link, 1, READ_BYTES);
        link->landings[i].addr += i * READ_BYTES;
        link->reads[i] = (struct ibv_send_wr){
            .next = last ? NULL : &link->reads[i + 1],
            .sg_list = &link->landings[i],
            .num_sge = 1,
            .opcode = IBV_WR_RDMA_READ,
            .send_flags = last ? IBV_SEND_SIGNALED : 0,
            .wr.rdma = {link->remote.address + i * READ_BYTES, link->remote.rkey},
        };
    }
}

struct rkv_bare_link *rkv_bare_connect(const char *address, const char *port, uint64_t spin_us)
{
    static struct rkv_bare_link client;
    struct rkv_bare_link *link = &client;
    link->spin_ns = spin_us * RKV_NS_PER_US;
    struct rdma_addrinfo *found = begin(link, address, port, 0);
    rkv_require(rdma_resolve_addr(link->id, NULL, found->ai_dst_addr, 5000) == 0,
                "resolve the address");
    rdma_freeaddrinfo(found);
    await_event(link->id->channel, RDMA_CM_EVENT_ADDR_RESOLVED, NULL);
    rkv_require(rdma_resolve_route(link->id, 5000) == 0, "resolve the route");
    await_event(link->id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED, NULL);
    create_queues(link);
    struct rdma_conn_param offered = parameters(link);
    rkv_require(rdma_connect(link->id, &offered) == 0, "connect");
    await_event(link->id->channel, RDMA_CM_EVENT_ESTABLISHED, &link->remote);
    chain_reads(link);
    return link;
}

void rkv_bare_read(struct rkv_bare_link *link, unsigned count)
{
    struct ibv_send_wr *bad, *last = &link->reads[RKV_BARE_CHAIN_MAX - 1];
    rkv_require(ibv_post_send(link->id->qp, last + 1 - count, &bad) == 0, "post a READ");
    await_completion(link, IBV_WC_RDMA_READ);
}

void rkv_bare_echo(struct rkv_bare_link *link)
{
    post_send(link, REQUEST_BYTES);
    await_completion(link, IBV_WC_RECV);
}
