#include "server/net/rdma/endpoint.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/verbs/cm.h"
#include "server/runtime/report.h"

/* InfiniBand and RoCE fail a probe much sooner by themselves; iWARP leaves it to TCP. */
#define PROBE_TICKS_MAX (30000 / RKV_TICK_MS)
/* How long a released endpoint waits for its last messages to arrive. */
#define LINGER_TICKS 2

struct rkv_rdma_endpoint {
    struct rkv_lane_member member;
    struct rkv_peer peer;
    struct rkv_endpoint_request request;
    struct rkv_connection *connection; /* NULL once released */
    unsigned silent_ticks;
    bool probed_last_frame;
    struct rkv_task accept_task, loss_task, free_task;
    const char *loss; /* the first worker sets it, once */
};

static struct rkv_rdma_endpoint *from_member(struct rkv_lane_member *member)
{
    return RKV_CONTAINER(member, struct rkv_rdma_endpoint, member);
}

static void send_refusal(struct rdma_cm_id *id, enum rkv_status status, const char *reason)
{
    rkv_report(RKV_WARNING, "refused an RDMA connection from %s: %s",
               rkv_cm_name(rdma_get_peer_addr(id)).text, reason);
    struct rkv_rdma_refusal refusal = rkv_rdma_refuse(status, reason);
    (void)rdma_reject(id, &refusal, sizeof refusal); /* fails if the client has given up */
}

void rkv_endpoint_refuse(struct rdma_cm_id *id, enum rkv_status status, const char *reason)
{
    send_refusal(id, status, reason);
    (void)rdma_destroy_id(id);
}

static void run_free(struct rkv_task *task)
{
    free(RKV_CONTAINER(task, struct rkv_rdma_endpoint, free_task));
}

/* Every endpoint ends here. */
static void destroy(struct rkv_rdma_endpoint *self)
{
    const struct rkv_endpoint_request *request = &self->request;
    /* Messages can overtake the handshake's end. The kernel would then reject a connection that the
     * client has used, in place of disconnecting it. This fails if the end has come. */
    if (self->member.link && rkv_rdma_link_heard(self->member.link))
        (void)rdma_notify(request->id, IBV_EVENT_COMM_EST);
    if (self->member.link)
        rkv_lane_leave(request->lane, &self->member);
    (void)rdma_disconnect(request->id); /* fails if it never connected */
    (void)rdma_destroy_id(request->id);
    /* Destroying the queue pair and the id waited for their events to be acknowledged. So the loss
     * task, if there will ever be one, is already queued, and runs first. */
    rkv_worker_post(request->lane->worker, &self->free_task);
    atomic_fetch_sub(request->endpoint_count, 1);
}

static void stirred(struct rkv_lane_member *member)
{
    struct rkv_rdma_endpoint *self = from_member(member);
    if (self->connection) {
        self->silent_ticks = 0;
        self->request.frontend->wake(self->connection);
    } else if (rkv_rdma_link_settled(member->link)) {
        destroy(self);
    }
}

static void fail(struct rkv_rdma_endpoint *self, const char *reason)
{
    rkv_rdma_link_fail(self->member.link, RKV_UNAVAILABLE, reason);
    stirred(&self->member);
}

static void tick(struct rkv_lane_member *member)
{
    struct rkv_rdma_endpoint *self = from_member(member);
    unsigned heartbeat_ticks = self->request.heartbeat_ticks;
    self->silent_ticks++;
    if (!self->connection) {
        if (self->silent_ticks >= LINGER_TICKS)
            destroy(self);
    } else if (self->silent_ticks == heartbeat_ticks) {
        self->request.lane->counters.heartbeats += rkv_rdma_link_probe(member->link);
        if (rkv_rdma_link_status(member->link, NULL) != RKV_OK)
            stirred(member);
    } else if (self->silent_ticks > heartbeat_ticks + PROBE_TICKS_MAX) {
        fail(self, "the client's host does not answer heartbeats");
    }
}

static bool delivered(struct rkv_peer *peer)
{
    struct rkv_rdma_endpoint *self = RKV_CONTAINER(peer, struct rkv_rdma_endpoint, peer);
    if (!self->probed_last_frame && !rkv_rdma_link_settled(peer->link))
        self->probed_last_frame = rkv_rdma_link_probe(peer->link);
    return rkv_rdma_link_settled(peer->link);
}

/* Destroying a queue pair drops what it has yet to send, such as the reason for closing. */
static void release(struct rkv_peer *peer)
{
    struct rkv_rdma_endpoint *self = RKV_CONTAINER(peer, struct rkv_rdma_endpoint, peer);
    self->connection = NULL;
    self->silent_ticks = 0;
    if (!rkv_rdma_link_settled(peer->link))
        rkv_rdma_link_probe(peer->link);
    stirred(&self->member);
}

static void run_loss(struct rkv_task *task)
{
    struct rkv_rdma_endpoint *self = RKV_CONTAINER(task, struct rkv_rdma_endpoint, loss_task);
    if (self->member.link)
        fail(self, self->loss);
}

static void run_accept(struct rkv_task *task)
{
    struct rkv_rdma_endpoint *self = RKV_CONTAINER(task, struct rkv_rdma_endpoint, accept_task);
    const struct rkv_endpoint_request *request = &self->request;
    struct rkv_error error;
    enum rkv_status status = rkv_lane_join(request->lane, &self->member, request->id, &error);
    if (status == RKV_OK) {
        rkv_rdma_link_agree(self->member.link, &request->terms);
        self->peer.link = self->member.link;
        status = request->frontend->open(request->frontend, request->lane->worker, &self->peer,
                                         &self->connection, &error);
    }
    if (status != RKV_OK) {
        send_refusal(request->id, status, error.text);
        destroy(self);
        return;
    }
    struct rkv_bytes answer = {&request->terms, sizeof request->terms};
    if (rkv_queue_pair_accept(rkv_rdma_link_pair(self->member.link), request->id,
                              request->reads_asked, answer, &error) != RKV_OK) {
        send_refusal(request->id, RKV_UNAVAILABLE, error.text);
        fail(self, error.text);
    }
}

enum rkv_status rkv_endpoint_begin(const struct rkv_endpoint_request *request,
                                   struct rkv_error *error)
{
    struct rkv_rdma_endpoint *self = malloc(sizeof *self);
    if (!self)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for a connection");
    *self = (struct rkv_rdma_endpoint){
        .member = {.stirred = stirred, .tick = tick},
        .peer = {.via = RKV_VIA_RDMA,
                 .access = request->access,
                 .secret = request->secret,
                 .tokens = request->tokens,
                 .release = release,
                 .delivered = delivered},
        .request = *request,
        .accept_task.run = run_accept,
        .loss_task.run = run_loss,
        .free_task.run = run_free,
    };
    rkv_format(self->peer.name, sizeof self->peer.name, "rdma %s",
               rkv_cm_name(rdma_get_peer_addr(request->id)).text);
    rkv_secret_wipe(&self->request.secret, sizeof self->request.secret);
    request->id->context = self;
    atomic_fetch_add(request->endpoint_count, 1);
    rkv_worker_post(request->lane->worker, &self->accept_task);
    return RKV_OK;
}

void rkv_endpoint_lose(struct rkv_rdma_endpoint *endpoint, const char *reason)
{
    if (endpoint->loss)
        return;
    endpoint->loss = reason;
    rkv_worker_post(endpoint->request.lane->worker, &endpoint->loss_task);
}

void rkv_endpoint_hear(const struct ibv_async_event *event)
{
    struct rkv_rdma_endpoint *self = from_member(event->element.qp->qp_context);
    if (event->event_type == IBV_EVENT_COMM_EST) /* a message overtook the handshake's end */
        (void)rdma_notify(self->request.id, event->event_type);
    else
        rkv_endpoint_lose(self, ibv_event_type_str(event->event_type));
}
