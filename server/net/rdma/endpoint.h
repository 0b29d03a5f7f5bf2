/* The server's end of one RDMA connection, from the request to its teardown.
 *
 * The first worker hears of connection and device events, and calls these while the event is
 * unacknowledged, which keeps the endpoint alive. All else happens on the lane's worker. */
#ifndef RKV_SERVER_RDMA_ENDPOINT_H
#define RKV_SERVER_RDMA_ENDPOINT_H

#include "server/net/peer.h"
#include "server/net/rdma/lane.h"

struct rkv_rdma_endpoint;

/* An admitted connection request. */
struct rkv_endpoint_request {
    struct rdma_cm_id *id;
    struct rkv_rdma_terms terms;
    enum rkv_access access;
    struct rkv_secret secret; /* that the peer has proved */
    uint8_t reads_asked;
    const struct rkv_frontend *frontend;
    struct rkv_lane *lane;
    const struct rkv_token *tokens;
    unsigned heartbeat_ticks;
    _Atomic unsigned *endpoint_count; /* counts the endpoint while it has its id */
};

/* On success the endpoint owns the id, whose context it becomes, and will accept or reject it. */
enum rkv_status rkv_endpoint_begin(const struct rkv_endpoint_request *request,
                                   struct rkv_error *error);

/* `reason` must last for ever. */
void rkv_endpoint_lose(struct rkv_rdma_endpoint *endpoint, const char *reason);

/* For an event whose element is a queue pair. */
void rkv_endpoint_hear(const struct ibv_async_event *event);

/* Reports the refusal, tells the client why, and destroys the id. From any worker. */
void rkv_endpoint_refuse(struct rdma_cm_id *id, enum rkv_status status, const char *reason);

#endif
