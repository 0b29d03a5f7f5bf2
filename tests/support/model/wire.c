/* When posted work completes, and the moving of its bytes. */
#include <math.h>
#include <stdlib.h>

#include "tests/support/model/parts.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#define DOORBELL_NS 100 /* what a provider is taken to spend on a post */
#define REQUEST_NS 20   /* and on each request in it */
#define PACKET_BYTES 4096

struct model_counts model_totals;

static struct rail {
    double free_ns[2]; /* of the wire from the client, and that from the server */
    enum model_fault fault;
    uint64_t fault_at_bytes;
} rails[MODEL_RAILS];

static uintptr_t watched_start, watched_bytes;

void model_watch(const void *memory, size_t bytes)
{
    rkv_lock(&model_mutex);
    watched_start = (uintptr_t)memory;
    watched_bytes = bytes;
    rkv_unlock(&model_mutex);
}

bool model_is_watched(uint64_t address)
{
    return address - watched_start < watched_bytes;
}

struct model_counts model_counts(void)
{
    rkv_lock(&model_mutex);
    struct model_counts counts = model_totals;
    rkv_unlock(&model_mutex);
    return counts;
}

void model_set_fault(unsigned rail, enum model_fault fault, uint64_t after_bytes)
{
    rkv_lock(&model_mutex);
    rails[rail].fault = fault;
    rails[rail].fault_at_bytes = model_totals.bytes[rail] + after_bytes;
    rkv_unlock(&model_mutex);
}

enum model_fault model_fault_of(unsigned rail)
{
    return model_totals.bytes[rail] >= rails[rail].fault_at_bytes ? rails[rail].fault : MODEL_WORKS;
}

/* An adapter leaves what it writes in memory, and not in the cache of the core that will read it.
 * The arena may change meanwhile, as it may under an adapter. */
__attribute__((no_sanitize("thread"))) static void dma(uint8_t *to, const uint8_t *from,
                                                       size_t bytes)
{
    size_t at = 0;
#ifdef __x86_64__
    for (; at < bytes && (uintptr_t)(to + at) % 16; at++)
        to[at] = ((const volatile uint8_t *)from)[at];
    for (; at + 16 <= bytes; at += 16)
        _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
    _mm_sfence();
#endif
    for (; at < bytes; at++)
        to[at] = ((const volatile uint8_t *)from)[at];
}

struct end {
    const struct ibv_pd *pd; /* NULL for inline data, which needs no key */
    const struct ibv_sge *pieces;
    int count;
};

static uint64_t bytes_of(struct end end)
{
    uint64_t bytes = 0;
    for (int i = 0; i < end.count; i++)
        bytes += end.pieces[i].length;
    return bytes;
}

static unsigned access_of(struct end end)
{
    const struct model_mr *mr =
        end.pd ? model_find_mr(end.pd, end.pieces->lkey, end.pieces->addr, end.pieces->length)
               : NULL;
    RKV_ASSERT(mr || !end.pd);
    return mr ? mr->access : 0;
}

static void move(struct end to, struct end from)
{
    for (uint64_t written = 0, read = 0; from.count > 0;) {
        uint64_t bytes = rkv_min(to.pieces->length - written, from.pieces->length - read);
        uint64_t target = to.pieces->addr + written, source = from.pieces->addr + read;
        RKV_ASSERT(to.count > 0 && access_of(to) & IBV_ACCESS_LOCAL_WRITE);
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): verbs carry addresses as numbers */
        dma((uint8_t *)target, (const uint8_t *)source, bytes);
        if ((model_is_watched(target) && access_of(from) & IBV_ACCESS_REMOTE_READ) ||
            (model_is_watched(source) && access_of(to) & IBV_ACCESS_REMOTE_READ))
            model_totals.direct_bytes += bytes;
        if ((written += bytes) == to.pieces->length)
            to.pieces++, to.count--, written = 0;
        if ((read += bytes) == from.pieces->length)
            from.pieces++, from.count--, read = 0;
    }
}

/* Returns when the last byte has arrived. Long messages take the wire in turn. Adapters alternate
 * between queue pairs packet by packet, so a short one waits for one packet at most. */
static double carry(unsigned rail, bool from_server, double ready_ns, uint64_t bytes)
{
    double *free_ns = &rails[rail].free_ns[from_server];
    double takes_ns = fmax((double)bytes / model_link.bytes_per_ns, 1 / model_link.messages_per_ns);
    double starts_ns = fmax(ready_ns, *free_ns);
    *free_ns = starts_ns + takes_ns;
    if (bytes <= PACKET_BYTES)
        starts_ns = fmin(starts_ns, ready_ns + PACKET_BYTES / model_link.bytes_per_ns);
    model_totals.bytes[rail] += bytes;
    return starts_ns + takes_ns + model_link.round_trip_ns / 2;
}

static enum ibv_wc_status read_remote(struct model_qp *qp, const struct ibv_send_wr *request,
                                      double now_ns)
{
    struct end local = {qp->verbs.pd, request->sg_list, request->num_sge};
    struct ibv_sge piece = {request->wr.rdma.remote_addr, (uint32_t)bytes_of(local),
                            request->wr.rdma.rkey};
    const struct ibv_pd *pd = qp->peer->verbs.pd;
    const struct model_mr *mr = model_find_mr(pd, piece.lkey, piece.addr, piece.length);
    if (!mr || !(mr->access & IBV_ACCESS_REMOTE_READ))
        return IBV_WC_REM_ACCESS_ERR;
    move(local, (struct end){pd, &piece, 1});
    double *slot_ns = &qp->read_done_ns[qp->reads++ % model_link.read_depth];
    double asked_ns = carry(qp->rail, qp->accepted, fmax(now_ns, *slot_ns), 0);
    *slot_ns = qp->done_ns =
        fmax(qp->done_ns, carry(qp->rail, !qp->accepted, asked_ns, piece.length));
    return IBV_WC_SUCCESS;
}

static enum ibv_wc_status send_message(struct model_qp *qp, const struct ibv_send_wr *request,
                                       double now_ns)
{
    struct model_qp *peer = qp->peer;
    struct end local = {request->send_flags & IBV_SEND_INLINE ? NULL : qp->verbs.pd,
                        request->sg_list, request->num_sge};
    double half_ns = model_link.round_trip_ns / 2;
    double arrives_ns =
        fmax(qp->done_ns - half_ns, carry(qp->rail, qp->accepted, now_ns, bytes_of(local)));
    qp->done_ns = arrives_ns + half_ns;
    if (request->opcode == IBV_WR_RDMA_WRITE)
        return local.count ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS;
    struct rkv_list *node = rkv_list_take(
        peer->verbs.srq ? &((struct model_srq *)peer->verbs.srq)->receives : &peer->receives);
    if (!node)
        return IBV_WC_RNR_RETRY_EXC_ERR;
    struct model_receive *receive = RKV_CONTAINER(node, struct model_receive, node);
    struct end remote = {peer->verbs.pd, receive->pieces, receive->piece_count};
    RKV_ASSERT(bytes_of(local) <= bytes_of(remote));
    move(remote, local);
    model_complete(peer->verbs.recv_cq, arrives_ns,
                   (struct ibv_wc){.wr_id = receive->id,
                                   .opcode = IBV_WC_RECV,
                                   .byte_len = (uint32_t)bytes_of(local),
                                   .qp_num = peer->verbs.qp_num});
    free(receive);
    return IBV_WC_SUCCESS;
}

static enum ibv_wc_status execute(struct model_qp *qp, const struct ibv_send_wr *request,
                                  double now_ns)
{
    if (qp->verbs.state == IBV_QPS_ERR)
        return IBV_WC_WR_FLUSH_ERR;
    if (!qp->peer || qp->peer->verbs.state == IBV_QPS_ERR || model_fault_of(qp->rail))
        return IBV_WC_RETRY_EXC_ERR;
    return request->opcode == IBV_WR_RDMA_READ ? read_remote(qp, request, now_ns)
                                               : send_message(qp, request, now_ns);
}

int model_post_send(struct ibv_qp *verbs, struct ibv_send_wr *chain, struct ibv_send_wr **refused)
{
    (void)refused;
    struct model_qp *qp = (struct model_qp *)verbs;
    struct model_thread *self = model_arrive();
    model_work(self, DOORBELL_NS);
    for (const struct ibv_send_wr *request = chain; request; request = request->next) {
        model_work(self, REQUEST_NS);
        qp->silenced |= model_fault_of(qp->rail) == MODEL_SILENT;
        if (qp->silenced)
            break;
        enum ibv_wc_status status = execute(qp, request, self->now_ns);
        if (status || request->send_flags & IBV_SEND_SIGNALED)
            model_complete(verbs->send_cq, qp->done_ns,
                           (struct ibv_wc){
                               .wr_id = request->wr_id, .status = status, .qp_num = verbs->qp_num});
        if (status)
            model_break(qp);
    }
    model_depart(self);
    return 0;
}
