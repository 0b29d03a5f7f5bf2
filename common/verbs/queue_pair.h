/* A reliable-connected queue pair. The connection manager supplies its path but does not own it,
 * so that it can live in a domain of ours, with no more rights than it needs. */
#ifndef RKV_COMMON_VERBS_QUEUE_PAIR_H
#define RKV_COMMON_VERBS_QUEUE_PAIR_H

#include <rdma/rdma_cma.h>

#include "common/verbs/completion.h"

/* A send is tried 7 times, 4.096 us * 2^17 = 0.54 s apart, so a dead peer shows in about 4 s.
 * The field allows 7 retries, but soft-RoCE takes that to mean for ever. */
#define RKV_ACK_TIMEOUT 17
#define RKV_RETRY_COUNT 6

struct rkv_queue_pair_options {
    uint32_t sends, receives;
    struct ibv_srq *shared; /* where its receives are posted, if not to itself */
    uint32_t send_pieces;   /* a wish, for how many buffers one send gathers; 0 is 1 */
    uint32_t inline_bytes;  /* a wish: the device may grant fewer */
    unsigned remote_access; /* IBV_ACCESS_REMOTE_*: what the peer may ask of it */
    void *context;          /* qp_context in async events */
};

struct rkv_queue_pair {
    struct rkv_domain *domain;
    struct ibv_qp *verbs;
    struct ibv_qp_cap granted;
    unsigned remote_access;
    bool resends; /* a message that finds no receive goes again; set it before establishing */
};

/* `id` has a resolved route or is a connection request. Receives may be posted at once. */
enum rkv_status rkv_queue_pair_open(struct rkv_cq *cq, struct rdma_cm_id *id,
                                    const struct rkv_queue_pair_options *options,
                                    struct rkv_queue_pair **pair, struct rkv_error *error);

/* Puts it in the error state: it answers no more READs, and its work completes as flushed. */
void rkv_queue_pair_break(struct rkv_queue_pair *pair);

/* On return the adapter touches none of its buffers. Completions that it left may still be in the
 * queue. Accepts NULL. */
void rkv_queue_pair_close(struct rkv_queue_pair *pair);
void rkv_queue_pair_abandon(struct rkv_queue_pair *pair);

/* Asks to connect. Call rkv_queue_pair_establish() on RDMA_CM_EVENT_CONNECT_RESPONSE; on iWARP,
 * RDMA_CM_EVENT_ESTABLISHED comes instead and nothing is left to do. RKV_NOT_FOUND if it
 * is known at once that nothing listens there. */
enum rkv_status rkv_queue_pair_connect(struct rkv_queue_pair *pair, struct rdma_cm_id *id,
                                       struct rkv_bytes private_data, struct rkv_error *error);
enum rkv_status rkv_queue_pair_establish(struct rkv_queue_pair *pair, struct rdma_cm_id *id,
                                         struct rkv_error *error);

/* `reads_asked` is the request's responder_resources: how many READs the peer wants in flight. */
enum rkv_status rkv_queue_pair_accept(struct rkv_queue_pair *pair, struct rdma_cm_id *id,
                                      uint8_t reads_asked, struct rkv_bytes private_data,
                                      struct rkv_error *error);

/* Each posts a chain with one doorbell. The caller counts slots against `granted`: soft devices
 * forgive what adapters do not. After a failure, part of the chain may be in flight. */
static inline enum rkv_status
rkv_queue_pair_send(struct rkv_queue_pair *pair, struct ibv_send_wr *chain, struct rkv_error *error)
{
    struct ibv_send_wr *refused;
    int code = ibv_post_send(pair->verbs, chain, &refused);
    return code ? rkv_verbs_fail(error, code, "post a send", pair->domain->name) : RKV_OK;
}

static inline enum rkv_status rkv_queue_pair_receive(struct rkv_queue_pair *pair,
                                                     struct ibv_recv_wr *chain,
                                                     struct rkv_error *error)
{
    struct ibv_recv_wr *refused;
    int code = ibv_post_recv(pair->verbs, chain, &refused);
    return code ? rkv_verbs_fail(error, code, "post a receive", pair->domain->name) : RKV_OK;
}

#endif
