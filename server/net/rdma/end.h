/* The server's end of one queue pair, from the request to its teardown: what a connection's first
 * queue pair and its rails have in common.
 *
 * The listener's thread hears of connection and device events, and passes one on while it is
 * unacknowledged, which keeps the end alive. All else happens on the lane's worker. */
#ifndef RKV_SERVER_RDMA_END_H
#define RKV_SERVER_RDMA_END_H

#include "server/net/peer.h"
#include "server/net/rdma/lane.h"

/* An admitted request. */
struct rkv_end_request {
    struct rdma_cm_id *id;
    struct rkv_rdma_acceptance answer; /* but for its number, and whether it shares receives */
    uint8_t reads_asked;
    struct rkv_lane *lane;
    _Atomic unsigned *users; /* of the device; it counts the end while that has its id */
};

struct rkv_rdma_end;

struct rkv_end_ops {
    /* Makes the queue pair in member.queue, with the end as its context, and sets `pair`. */
    enum rkv_status (*open)(struct rkv_rdma_end *end, struct rkv_error *error);
    void (*complete)(struct rkv_rdma_end *end, const struct ibv_wc *completion);
    /* Neither of these comes once it is retiring. */
    void (*fail)(struct rkv_rdma_end *end, const char *reason);
    void (*tick)(struct rkv_rdma_end *end); /* optional */
    /* Closes the queue pair, if there is one. It is the last call. */
    void (*close)(struct rkv_rdma_end *end);
};

/* It begins its owner's allocation, which is freed with it. */
struct rkv_rdma_end {
    struct rkv_lane_member member;
    const struct rkv_end_ops *ops;
    struct rkv_end_request request;
    struct rkv_queue_pair *pair;
    bool joined, retiring;
    unsigned retiring_ticks;
    atomic_bool flushed; /* the device has reported its last shared receive */
    struct rkv_task accept_task, loss_task, free_task;
    const char *loss; /* the listener's thread sets it, once */
};

/* ---- On the listener's thread */

/* The end now owns the id, whose context it becomes, and will accept or reject it. */
void rkv_end_begin(struct rkv_rdma_end *end, const struct rkv_end_ops *ops,
                   const struct rkv_end_request *request);

/* `reason` must last for ever. */
void rkv_end_lose(struct rkv_rdma_end *end, const char *reason);

/* For an event whose element is a queue pair. */
void rkv_end_hear(const struct ibv_async_event *event);

/* Reports the refusal, and tells the client why. From any thread. */
void rkv_end_refuse(struct rdma_cm_id *id, enum rkv_status status, const char *reason);

/* ---- On its worker */

/* A number for a new connection or rail, whose low byte is the worker's. Never 0. */
uint32_t rkv_end_number(struct rkv_rdma_end *end);

/* Disconnects it, and closes it once the adapter has completed all that was posted. */
void rkv_end_retire(struct rkv_rdma_end *end);

/* The same at once. Completions that it has not had yet are lost. */
void rkv_end_destroy(struct rkv_rdma_end *end);

#endif
