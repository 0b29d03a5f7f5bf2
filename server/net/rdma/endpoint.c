#include "server/net/rdma/endpoint.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/verbs/cm.h"
#include "server/net/rdma/rail.h"

/* InfiniBand and RoCE fail a probe much sooner by themselves; iWARP leaves it to TCP. */
#define PROBE_TICKS_MAX (30000 / RKV_TICK_MS)
/* How long a released endpoint waits for its last messages to arrive. */
#define LINGER_TICKS 2
#define REST_TICKS (2 * RKV_RDMA_LAPSE_MS / RKV_TICK_MS)

struct rdma_endpoint {
    struct rkv_rdma_end end;
    struct rkv_peer peer;
    const struct rkv_frontend *frontend;
    struct rkv_connection *connection; /* NULL once released */
    struct rkv_rail_set rails;
    _Atomic unsigned *count; /* NULL once it is no longer counted */
    unsigned heartbeat_ticks;
    unsigned silent_ticks;  /* with no completion */
    unsigned unheard_ticks; /* with no message */
    bool probed_last_frame;
};

static struct rdma_endpoint *from_end(struct rkv_rdma_end *end)
{
    return RKV_CONTAINER(end, struct rdma_endpoint, end);
}

static void uncount(struct rdma_endpoint *self)
{
    if (self->count)
        atomic_fetch_sub(self->count, 1);
    self->count = NULL;
}

static void disconnect(struct rdma_endpoint *self)
{
    /* Messages can overtake the handshake's end. The kernel would then reject a connection that the
     * client has used, in place of disconnecting it. This fails if the end has come. */
    if (rkv_rdma_link_heard(self->peer.link))
        (void)rdma_notify(self->end.request.id, IBV_EVENT_COMM_EST);
    rkv_rdma_link_fail(self->peer.link, RKV_UNAVAILABLE, "the connection is closed");
    uncount(self);
    (self->end.pair->verbs->srq ? rkv_end_retire : rkv_end_destroy)(&self->end);
}

static void stirred(struct rdma_endpoint *self)
{
    if (self->connection) {
        self->silent_ticks = 0;
        self->frontend->wake(self->connection);
    } else if (!self->end.retiring && rkv_rdma_link_settled(self->peer.link)) {
        disconnect(self);
    }
}

static void complete(struct rkv_rdma_end *end, const struct ibv_wc *completion)
{
    struct rdma_endpoint *self = from_end(end);
    if (rkv_work_kind(completion) != RKV_WORK_SEND)
        self->unheard_ticks = 0;
    rkv_rdma_link_complete(self->peer.link, completion);
    stirred(self);
}

static void fail(struct rkv_rdma_end *end, const char *reason)
{
    rkv_rdma_link_fail(from_end(end)->peer.link, RKV_UNAVAILABLE, reason);
    stirred(from_end(end));
}

static void tick(struct rkv_rdma_end *end)
{
    struct rdma_endpoint *self = from_end(end);
    struct rkv_link *link = self->peer.link;
    self->silent_ticks++;
    if (!self->connection) {
        if (self->silent_ticks >= LINGER_TICKS)
            disconnect(self);
        return;
    }
    if (++self->unheard_ticks == REST_TICKS)
        rkv_rdma_link_rest(link);
    if (self->silent_ticks == self->heartbeat_ticks)
        rkv_bump(&end->request.lane->owner->counters.heartbeats, rkv_rdma_link_probe(link));
    if (self->silent_ticks > self->heartbeat_ticks + PROBE_TICKS_MAX)
        fail(end, "the client's host does not answer heartbeats");
    else if (rkv_rdma_link_status(link, NULL) != RKV_OK)
        stirred(self);
}

static bool delivered(struct rkv_peer *peer)
{
    struct rdma_endpoint *self = RKV_CONTAINER(peer, struct rdma_endpoint, peer);
    if (!self->probed_last_frame && !rkv_rdma_link_settled(peer->link))
        self->probed_last_frame = rkv_rdma_link_probe(peer->link);
    return rkv_rdma_link_settled(peer->link);
}

/* Breaking a queue pair drops what it has yet to send, such as the reason for closing. */
static void release(struct rkv_peer *peer)
{
    struct rdma_endpoint *self = RKV_CONTAINER(peer, struct rdma_endpoint, peer);
    rkv_rail_set_close(&self->rails);
    self->connection = NULL;
    self->silent_ticks = 0;
    if (!rkv_rdma_link_settled(peer->link))
        rkv_rdma_link_probe(peer->link);
    stirred(self);
}

static enum rkv_status open_endpoint(struct rkv_rdma_end *end, struct rkv_error *error)
{
    struct rdma_endpoint *self = from_end(end);
    struct rkv_lane *lane = end->request.lane;
    struct rkv_lane_queue *queue = end->member.queue;
    struct rkv_rdma_terms *terms = &end->request.answer.terms;
    struct rkv_rdma_link_options options = {
        .cq = queue->cq,
        .id = end->request.id,
        .pool = &lane->pool,
        .receives = queue->receives.shared ? &queue->receives : NULL,
        .context = end,
        .counters = &lane->owner->counters,
    };
    enum rkv_status status = rkv_rdma_link_open(&options, &self->peer.link, error);
    if (status != RKV_OK) {
        queue->leavers++; /* it may have posted receives */
        return status;
    }
    end->pair = rkv_rdma_link_pair(self->peer.link);
    rkv_rdma_link_agree(self->peer.link, terms);
    status = self->frontend->open(self->frontend, lane->owner->worker, &self->peer,
                                  &self->connection, error);
    terms->number = rkv_end_number(end);
    if (status == RKV_OK)
        rkv_rail_set_open(&self->rails, lane->owner, terms->number, self->peer.access);
    return status;
}

static void close_endpoint(struct rkv_rdma_end *end)
{
    rkv_rdma_link_close(from_end(end)->peer.link);
    uncount(from_end(end));
}

enum rkv_status rkv_endpoint_begin(const struct rkv_end_request *request,
                                   const struct rkv_endpoint_options *options,
                                   struct rkv_error *error)
{
    static const struct rkv_end_ops ops = {open_endpoint, complete, fail, tick, close_endpoint};
    struct rdma_endpoint *self = malloc(sizeof *self);
    if (!self)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for a connection");
    *self = (struct rdma_endpoint){
        .peer = {.via = RKV_VIA_RDMA,
                 .access = options->access,
                 .secret = options->secret,
                 .tokens = options->tokens,
                 .rails = &self->rails,
                 .release = release,
                 .delivered = delivered},
        .frontend = options->frontend,
        .count = options->count,
        .heartbeat_ticks = options->heartbeat_ticks,
    };
    rkv_format(self->peer.name, sizeof self->peer.name, "rdma %s",
               rkv_cm_name(rdma_get_peer_addr(request->id)).text);
    atomic_fetch_add(options->count, 1);
    rkv_end_begin(&self->end, &ops, request);
    return RKV_OK;
}
