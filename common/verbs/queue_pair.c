#include "common/verbs/queue_pair.h"

#include <errno.h>
#include <stdlib.h>

#include "common/base/util.h"

#define READ_DEPTH_MAX 128
/* The depth of the direction that carries no READs. iWARP may open with an empty one. */
#define IDLE_DEPTH 1
#define RNR_FOR_EVER 7
#define RNR_PAUSE 12 /* 0.64 ms; the default is 655 */

static uint8_t read_depth(int device_limit)
{
    return (uint8_t)rkv_min((uint64_t)device_limit, READ_DEPTH_MAX);
}

/* `reads_in` is how many READs the peer may have in flight. */
static enum rkv_status advance(struct rkv_queue_pair *pair, struct rdma_cm_id *id,
                               enum ibv_qp_state state, uint8_t reads_in, struct rkv_error *error)
{
    const struct rkv_domain *domain = pair->domain;
    struct ibv_qp_attr attributes = {.qp_state = state};
    int mask;
    if (rdma_init_qp_attr(id, &attributes, &mask) != 0)
        return rkv_verbs_fail(error, errno, "get a queue pair's path", domain->name);
    /* Only those in the mask take effect. iWARP's access flags cover the answers to READs too. */
    if (!domain->iwarp)
        attributes.qp_access_flags = pair->remote_access;
    if (domain->traffic_class)
        attributes.ah_attr.grh.traffic_class = domain->traffic_class;
    attributes.max_dest_rd_atomic = reads_in;
    attributes.max_rd_atomic =
        (uint8_t)rkv_min(attributes.max_rd_atomic, read_depth(domain->limits.max_qp_init_rd_atom));
    attributes.timeout = RKV_ACK_TIMEOUT;
    attributes.retry_cnt = RKV_RETRY_COUNT;
    attributes.rnr_retry = pair->resends ? RNR_FOR_EVER : 0;
    attributes.min_rnr_timer = RNR_PAUSE;
    int code = ibv_modify_qp(pair->verbs, &attributes, mask);
    return code ? rkv_verbs_fail(error, code, "ready a queue pair", domain->name) : RKV_OK;
}

/* Enhanced connection establishment (ECE) lets two adapters of one vendor agree on options such as
 * selective repeat. The connection manager carries them, but only a queue pair's owner can read and
 * set them. Most devices have none, and a connection works without, so no failure here is one. */
static void offer_ece(const struct rkv_queue_pair *pair, struct rdma_cm_id *id)
{
    struct ibv_ece own = {0};
    if (ibv_query_ece(pair->verbs, &own) == 0 && own.vendor_id)
        (void)rdma_set_local_ece(id, &own);
}

/* Returns whether the device took the peer's options, or some of them. */
static bool adopt_ece(const struct rkv_queue_pair *pair, struct rdma_cm_id *id)
{
    struct ibv_ece theirs = {0};
    return rdma_get_remote_ece(id, &theirs) == 0 && theirs.vendor_id &&
           ibv_set_ece(pair->verbs, &theirs) == 0;
}

static enum rkv_status make_ready(struct rkv_queue_pair *pair, struct rdma_cm_id *id,
                                  uint8_t reads_in, struct rkv_error *error)
{
    enum rkv_status status = advance(pair, id, IBV_QPS_RTR, reads_in, error);
    return status == RKV_OK ? advance(pair, id, IBV_QPS_RTS, reads_in, error) : status;
}

/* No query gives the inline limit, so ask for less until the device agrees. */
static enum rkv_status create(struct rkv_queue_pair *pair, struct rkv_cq *cq,
                              const struct rkv_queue_pair_options *options, struct rkv_error *error)
{
    for (uint32_t inline_bytes = options->inline_bytes;;
         inline_bytes = inline_bytes > 32 ? inline_bytes - 32 : 0) {
        struct ibv_qp_init_attr attributes = {
            .qp_context = options->context,
            .send_cq = cq->verbs,
            .recv_cq = cq->verbs,
            .srq = options->shared,
            .cap = {.max_send_wr = options->sends,
                    .max_recv_wr = options->shared ? 0 : options->receives,
                    .max_send_sge = (uint32_t)rkv_min(rkv_max(options->send_pieces, 1),
                                                      (uint64_t)pair->domain->limits.max_sge),
                    .max_recv_sge = options->shared ? 0 : 1,
                    .max_inline_data = inline_bytes},
            .qp_type = IBV_QPT_RC,
        };
        pair->verbs = ibv_create_qp(pair->domain->pd, &attributes);
        if (pair->verbs) {
            pair->granted = attributes.cap;
            /* siw reports whatever was asked, and then refuses to post it. */
            if (pair->domain->iwarp)
                pair->granted.max_inline_data =
                    (uint32_t)rkv_min(attributes.cap.max_inline_data, 64);
            return RKV_OK;
        }
        if (inline_bytes == 0)
            return rkv_verbs_fail(error, errno, "make a queue pair", pair->domain->name);
    }
}

enum rkv_status rkv_queue_pair_open(struct rkv_cq *cq, struct rdma_cm_id *id,
                                    const struct rkv_queue_pair_options *options,
                                    struct rkv_queue_pair **pair, struct rkv_error *error)
{
    struct rkv_domain *domain = cq->channel->domain;
    if (rkv_max(options->sends, options->receives) > (uint64_t)domain->limits.max_qp_wr)
        return rkv_fail(error, RKV_INVALID, "a queue of %s holds at most %d work requests",
                        domain->name, domain->limits.max_qp_wr);
    if (options->sends + options->receives > cq->capacity)
        return rkv_fail(error, RKV_INVALID,
                        "%u work requests could overrun a completion queue of %u entries",
                        options->sends + options->receives, cq->capacity);
    struct rkv_queue_pair *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for a queue pair");
    made->domain = domain;
    made->remote_access = options->remote_access;
    enum rkv_status status = create(made, cq, options, error);
    if (status == RKV_OK)
        status = advance(made, id, IBV_QPS_INIT, 0, error);
    if (status != RKV_OK) {
        rkv_queue_pair_close(made);
        return status;
    }
    *pair = made;
    return RKV_OK;
}

void rkv_queue_pair_break(struct rkv_queue_pair *pair)
{
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_ERR};
    (void)ibv_modify_qp(pair->verbs, &attributes, IBV_QP_STATE);
}

void rkv_queue_pair_close(struct rkv_queue_pair *pair)
{
    if (pair && pair->verbs) {
        /* Either call stops the adapter; both fail only once the device is gone. */
        rkv_queue_pair_break(pair);
        (void)ibv_destroy_qp(pair->verbs);
    }
    free(pair);
}

void rkv_queue_pair_abandon(struct rkv_queue_pair *pair)
{
    free(pair);
}

static struct rdma_conn_param parameters(const struct rkv_queue_pair *pair, uint8_t reads_out,
                                         uint8_t reads_in, struct rkv_bytes private_data)
{
    return (struct rdma_conn_param){
        .private_data = private_data.data,
        .private_data_len = (uint8_t)private_data.size,
        .initiator_depth = reads_out,
        .responder_resources = reads_in,
        .retry_count = RKV_RETRY_COUNT,
        .rnr_retry_count = 0,
        .srq = pair->verbs->srq != NULL,
        .qp_num = pair->verbs->qp_num,
    };
}

enum rkv_status rkv_queue_pair_connect(struct rkv_queue_pair *pair, struct rdma_cm_id *id,
                                       struct rkv_bytes private_data, struct rkv_error *error)
{
    struct rdma_conn_param request = parameters(
        pair, read_depth(pair->domain->limits.max_qp_init_rd_atom), IDLE_DEPTH, private_data);
    offer_ece(pair, id);
    if (rdma_connect(id, &request) == 0)
        return RKV_OK;
    int code = errno;
    /* Software iWARP makes its TCP connection within the call. */
    (void)rkv_fail_errno(error, RKV_UNAVAILABLE, code, "cannot connect through %s",
                         pair->domain->name);
    return code == ECONNREFUSED ? RKV_NOT_FOUND : RKV_UNAVAILABLE;
}

enum rkv_status rkv_queue_pair_establish(struct rkv_queue_pair *pair, struct rdma_cm_id *id,
                                         struct rkv_error *error)
{
    enum rkv_status status = advance(pair, id, IBV_QPS_INIT, IDLE_DEPTH, error);
    if (status != RKV_OK)
        return status;
    (void)adopt_ece(pair, id);
    status = make_ready(pair, id, IDLE_DEPTH, error);
    if (status == RKV_OK && rdma_establish(id) != 0)
        return rkv_fail_errno(error, RKV_UNAVAILABLE, errno, "cannot confirm the connection");
    return status;
}

enum rkv_status rkv_queue_pair_accept(struct rkv_queue_pair *pair, struct rdma_cm_id *id,
                                      uint8_t reads_asked, struct rkv_bytes private_data,
                                      struct rkv_error *error)
{
    uint8_t reads_in =
        (uint8_t)rkv_min(reads_asked, read_depth(pair->domain->limits.max_qp_rd_atom));
    if (adopt_ece(pair, id))
        offer_ece(pair, id);
    /* iWARP's connection manager moves the queue pair itself. */
    enum rkv_status status = pair->domain->iwarp ? RKV_OK : make_ready(pair, id, reads_in, error);
    if (status != RKV_OK)
        return status;
    struct rdma_conn_param answer = parameters(pair, IDLE_DEPTH, reads_in, private_data);
    if (rdma_accept(id, &answer) != 0)
        return rkv_fail_errno(error, RKV_UNAVAILABLE, errno, "cannot accept the connection");
    return RKV_OK;
}
