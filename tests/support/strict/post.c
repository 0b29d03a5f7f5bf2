#include "tests/support/strict/post.h"

#include <inttypes.h>
#include <stdlib.h>

#include "tests/support/strict/profile.h"
#include "tests/support/strict/read_depth.h"
#include "tests/support/strict/work.h"

static void check_inline(const struct strict_qp *pair, const struct ibv_send_wr *send)
{
    uint64_t bytes = 0;
    for (int i = 0; i < send->num_sge; i++)
        bytes += send->sg_list[i].length;
    if (bytes > pair->granted.max_inline_data)
        strict_fault("a send has %" PRIu64 " inline bytes, but %s was granted %u", bytes,
                     pair->sends.name, pair->granted.max_inline_data);
}

static void check_read(const struct strict_qp *pair, const struct ibv_send_wr *read)
{
    if (read->send_flags & IBV_SEND_INLINE)
        strict_fault("a READ on %s is marked inline", pair->sends.name);
    if (read->num_sge > pair->device->limits.max_sge_rd)
        strict_fault("a READ on %s has %d SGEs, but max_sge_rd is %d", pair->sends.name,
                     read->num_sge, pair->device->limits.max_sge_rd);
    strict_depth_check_read(pair);
}

static uint64_t add_send(struct strict_qp *pair, const struct ibv_send_wr *send)
{
    struct strict_request request = {send->wr_id, send->sg_list, send->num_sge, STRICT_SENT, 0};
    if (send->opcode == IBV_WR_RDMA_READ) {
        check_read(pair, send);
        request.use = STRICT_FILLED;
        request.access = IBV_ACCESS_LOCAL_WRITE;
        /* iWARP delivers the answer as a remote write. A program can know that only from the real
         * device's transport, so no profile asks for it. */
        if (pair->verbs->context->device->transport_type == IBV_TRANSPORT_IWARP)
            request.access |= IBV_ACCESS_REMOTE_WRITE;
    } else if (send->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
               send->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        request.use = STRICT_FILLED;
    } else if (send->send_flags & IBV_SEND_INLINE) {
        check_inline(pair, send);
        request.use = strict_profile()->copies_inline ? STRICT_COPIED : STRICT_INLINED;
    }
    return strict_work_add(&pair->sends, &request);
}

/* The device gets a copy of the chain, with the ledger's serials for wr_ids. */
static int post_send(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **refused)
{
    size_t count = 0;
    for (const struct ibv_send_wr *send = chain; send; send = send->next)
        count++;
    if (count == 0)
        return 0;
    struct ibv_send_wr *copies = strict_allocate(count * sizeof *copies);
    strict_lock();
    struct strict_qp *pair = strict_record_of(qp);
    strict_unlock();

    strict_must(pthread_mutex_lock(&pair->posting), "lock a send queue");
    strict_lock();
    struct ibv_send_wr *copy = copies;
    for (const struct ibv_send_wr *send = chain; send; send = send->next, copy++) {
        *copy = *send;
        copy->wr_id = add_send(pair, send);
        copy->next = send->next ? copy + 1 : NULL;
    }
    /* A soft device does much of the transfer inside this call, so let other threads go on. */
    strict_unlock();
    struct ibv_send_wr *bad = NULL;
    int code = pair->device->real.post_send(qp, copies, &bad);
    if (code) {
        /* With no `bad`, the requests are in the queue and only the doorbell failed. */
        *refused = bad ? chain : NULL;
        for (copy = copies; *refused && copy != bad; copy++)
            *refused = (*refused)->next;
        strict_lock();
        for (; bad; bad = bad->next)
            strict_work_cancel(bad->wr_id);
        strict_unlock();
    }
    strict_must(pthread_mutex_unlock(&pair->posting), "unlock a send queue");
    free(copies);
    return code;
}

/* Records one receive, and gives the copy of it that the device gets. */
static struct ibv_recv_wr add_receive(struct strict_queue *queue, const struct ibv_recv_wr *receive)
{
    struct strict_request request = {receive->wr_id, receive->sg_list, receive->num_sge,
                                     STRICT_FILLED, IBV_ACCESS_LOCAL_WRITE};
    return (struct ibv_recv_wr){.wr_id = strict_work_add(queue, &request),
                                .sg_list = receive->sg_list,
                                .num_sge = receive->num_sge};
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **refused)
{
    int code = 0;
    strict_lock();
    struct strict_qp *pair = strict_record_of(qp);
    if (pair->feed)
        strict_fault("a receive was posted to queue pair %u, which uses a shared receive queue",
                     qp->qp_num);
    for (; chain && !code; chain = chain->next) {
        struct ibv_recv_wr copy = add_receive(&pair->receives, chain);
        code = pair->device->real.post_recv(qp, &copy, refused);
        if (code) {
            strict_work_cancel(copy.wr_id);
            *refused = chain;
        }
    }
    strict_unlock();
    return code;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *chain,
                         struct ibv_recv_wr **refused)
{
    int code = 0;
    strict_lock();
    struct strict_srq *shared = strict_record_of(srq);
    for (; chain && !code; chain = chain->next) {
        struct ibv_recv_wr copy = add_receive(&shared->queue, chain);
        code = shared->device->real.post_srq_recv(srq, &copy, refused);
        if (code) {
            strict_work_cancel(copy.wr_id);
            *refused = chain;
        }
    }
    RKV_LIST_EACH (node, &shared->feeds)
        strict_work_check_room(RKV_CONTAINER(node, struct strict_feed, in_srq)->cq);
    strict_unlock();
    return code;
}

static int poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions)
{
    strict_lock();
    struct strict_cq *record = strict_record_of(cq);
    int count = record->device->real.poll_cq(cq, capacity, completions);
    for (int i = 0; i < count; i++)
        strict_work_complete(&completions[i]);
    /* The queue is empty, so nothing more can come from a queue pair that is gone. */
    if (count >= 0 && count < capacity)
        strict_work_forget(&record->orphans);
    strict_unlock();
    return count;
}

void strict_post_install(struct ibv_context_ops *ops)
{
    ops->post_send = post_send;
    ops->post_recv = post_recv;
    ops->post_srq_recv = post_srq_recv;
    ops->poll_cq = poll_cq;
}
