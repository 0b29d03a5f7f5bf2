#include "server/net/rdma/end.h"

#include <stdlib.h>

#include "common/verbs/cm.h"
#include "server/runtime/report.h"

/* How long a queue pair that has been broken is given to complete its work. A receive that it has
 * taken from a shared queue would otherwise be lost to all. Some devices report when that is done,
 * and software ones may not. */
#define FLUSH_TICKS 2
#define REPORTED_FLUSH_TICKS 20

_Static_assert(RKV_WORKERS_MAX <= 256, "a connection's number has one byte for its worker");

static struct rkv_rdma_end *from_member(struct rkv_lane_member *member)
{
    return RKV_CONTAINER(member, struct rkv_rdma_end, member);
}

void rkv_end_refuse(struct rdma_cm_id *id, enum rkv_status status, const char *reason)
{
    rkv_report(RKV_WARNING, "refused an RDMA connection from %s: %s",
               rkv_cm_name(rdma_get_peer_addr(id)).text, reason);
    struct rkv_rdma_refusal refusal = rkv_rdma_refuse(status, reason);
    (void)rdma_reject(id, &refusal, sizeof refusal); /* fails if the client has given up */
}

uint32_t rkv_end_number(struct rkv_rdma_end *end)
{
    struct rkv_rdma_worker *owner = end->request.lane->owner;
    owner->serial = owner->serial % (UINT32_MAX >> 8) + 1;
    return owner->serial << 8 | rkv_worker_number(owner->worker);
}

/* ---- Its end */

static void run_free(struct rkv_task *task)
{
    free(RKV_CONTAINER(task, struct rkv_rdma_end, free_task));
}

void rkv_end_destroy(struct rkv_rdma_end *end)
{
    const struct rkv_end_request *request = &end->request;
    end->retiring = true;
    if (end->joined)
        rkv_lane_leave(request->lane, &end->member);
    end->ops->close(end);
    (void)rdma_disconnect(request->id); /* fails if it never connected */
    (void)rdma_destroy_id(request->id);
    /* Destroying the queue pair and the id waited for their events to be acknowledged. So the loss
     * task, if there will ever be one, is already queued, and runs first. */
    rkv_worker_post(request->lane->owner->worker, &end->free_task);
    atomic_fetch_sub(request->users, 1);
}

void rkv_end_retire(struct rkv_rdma_end *end)
{
    if (end->request.lane->closing) {
        rkv_end_destroy(end);
        return;
    }
    end->retiring = true;
    rkv_queue_pair_break(end->pair);
    (void)rdma_disconnect(end->request.id); /* fails if the peer has already */
}

/* ---- As a member of its lane */

static void complete(struct rkv_lane_member *member, const struct ibv_wc *completion)
{
    from_member(member)->ops->complete(from_member(member), completion);
}

static void fail(struct rkv_lane_member *member, const char *reason)
{
    struct rkv_rdma_end *end = from_member(member);
    if (!end->retiring)
        end->ops->fail(end, reason);
    else if (end->request.lane->closing)
        rkv_end_destroy(end);
}

static void tick(struct rkv_lane_member *member)
{
    struct rkv_rdma_end *end = from_member(member);
    if (!end->retiring) {
        if (end->ops->tick)
            end->ops->tick(end);
        return;
    }
    /* One tick more, before which the lane has been drained. */
    bool awaits_report = end->pair->verbs->srq && end->request.lane->tells_of_end && !end->flushed;
    if (++end->retiring_ticks >= (awaits_report ? REPORTED_FLUSH_TICKS : FLUSH_TICKS))
        rkv_end_destroy(end);
}

static void run_loss(struct rkv_task *task)
{
    struct rkv_rdma_end *end = RKV_CONTAINER(task, struct rkv_rdma_end, loss_task);
    if (!end->retiring)
        end->ops->fail(end, end->loss);
}

static void run_accept(struct rkv_task *task)
{
    struct rkv_rdma_end *end = RKV_CONTAINER(task, struct rkv_rdma_end, accept_task);
    struct rkv_end_request *request = &end->request;
    struct rkv_error error;
    enum rkv_status status = rkv_lane_find_room(request->lane, &end->member, &error);
    if (status == RKV_OK)
        status = end->ops->open(end, &error);
    if (end->pair)
        rkv_lane_join(request->lane, &end->member, end->pair);
    end->joined = end->pair;
    if (status != RKV_OK || !end->pair) {
        rkv_end_refuse(request->id, status, error.text);
        rkv_end_destroy(end);
        return;
    }
    request->answer.shares_receives = end->pair->verbs->srq != NULL;
    struct rkv_bytes answer = {&request->answer, sizeof request->answer};
    if (rkv_queue_pair_accept(end->pair, request->id, request->reads_asked, answer, &error) !=
        RKV_OK) {
        rkv_end_refuse(request->id, RKV_UNAVAILABLE, error.text);
        end->ops->fail(end, error.text);
    }
}

/* ---- On the listener's thread */

void rkv_end_begin(struct rkv_rdma_end *end, const struct rkv_end_ops *ops,
                   const struct rkv_end_request *request)
{
    static const struct rkv_lane_member_ops member_ops = {complete, fail, tick};
    *end = (struct rkv_rdma_end){
        .member.ops = &member_ops,
        .ops = ops,
        .request = *request,
        .accept_task.run = run_accept,
        .loss_task.run = run_loss,
        .free_task.run = run_free,
    };
    request->id->context = end;
    atomic_fetch_add(request->users, 1);
    rkv_worker_post(request->lane->owner->worker, &end->accept_task);
}

void rkv_end_lose(struct rkv_rdma_end *end, const char *reason)
{
    if (end->loss)
        return;
    end->loss = reason;
    rkv_worker_post(end->request.lane->owner->worker, &end->loss_task);
}

void rkv_end_hear(const struct ibv_async_event *event)
{
    struct rkv_rdma_end *end = event->element.qp->qp_context;
    if (event->event_type == IBV_EVENT_COMM_EST) /* a message overtook the handshake's end */
        (void)rdma_notify(end->request.id, event->event_type);
    else if (event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
        end->flushed = end->request.lane->tells_of_end = true;
    else
        rkv_end_lose(end, ibv_event_type_str(event->event_type));
}
