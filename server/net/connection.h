/* Where a listener hands a peer to the command layer. */
#ifndef RKV_SERVER_CONNECTION_H
#define RKV_SERVER_CONNECTION_H

#include "common/link/link.h"
#include "server/auth/gate.h"
#include "server/runtime/worker.h"

struct rkv_service; /* the command layer */
struct rkv_connection;

enum rkv_transport_kind {
    RKV_VIA_LOCAL,
    RKV_VIA_RDMA,
    RKV_VIA_TCP,
};

struct rkv_peer {
    enum rkv_transport_kind via;
    /* What it has proved, and with which secret. Over RDMA that is before it has a link. */
    enum rkv_access access;
    struct rkv_secret secret; /* wiped once the server has given its own proof */
    char name[64];            /* for reports */
    struct rkv_link *link;
    const struct rkv_token *tokens; /* RDMA: one for each slice, on this peer's device */
    /* The one way that a connection ends, whoever began it: called once, on the worker, never from
     * within rkv_connection_open() or _wake(). It frees the link. */
    void (*release)(struct rkv_peer *peer);
    /* Optional: after each turn's last flush, where a failure ends the connection; and once it has
     * been idle for a second. */
    enum rkv_status (*served)(struct rkv_peer *peer, struct rkv_error *error);
    void (*idle)(struct rkv_peer *peer);
    /* Optional: whether all that was sent has reached the peer's host, so that release() loses
     * nothing. Asked again and again once the link's last frame has been flushed. */
    bool (*delivered)(struct rkv_peer *peer);
    /* A local peer's. share() passes the descriptors, which outlive the peer, with the next frame;
     * and returns whether it adds that of new rings. If so, once that frame has gone, and with no
     * other read meanwhile, use_rings() must make them the peer's link. */
    bool (*share)(struct rkv_peer *peer, const int *fds, size_t count, bool wants_rings);
    void (*use_rings)(struct rkv_peer *peer);
};

/* All of these run on `worker`. `peer` lasts until its release(), which a failure never calls.
 * RKV_BUSY at the limit on connections. A peer that does not greet in time is dropped. */
enum rkv_status rkv_connection_open(struct rkv_service *service, struct rkv_worker *worker,
                                    struct rkv_peer *peer, struct rkv_connection **connection,
                                    struct rkv_error *error);

/* Counts a peer that a listener has turned away for want of room. On `worker`. */
void rkv_count_refusal(struct rkv_service *service, struct rkv_worker *worker);

/* The link has frames, room or a failure: look at it before the worker next sleeps. */
void rkv_connection_wake(struct rkv_connection *connection);

/* Tells a peer why its link is about to close, if there is room. */
void rkv_send_goodbye(struct rkv_link *link, enum rkv_status status, const char *why);

#endif
