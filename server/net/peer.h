/* Where a listener meets a front end. Each knows the other only as a table of callbacks. */
#ifndef RKV_SERVER_PEER_H
#define RKV_SERVER_PEER_H

#include "common/link/link.h"
#include "server/auth/authenticator.h"
#include "server/auth/certificate.h"
#include "server/runtime/worker.h"

struct rkv_connection; /* the front end's */
struct rkv_rail_set;

enum rkv_transport_kind {
    RKV_VIA_LOCAL,
    RKV_VIA_RDMA,
    RKV_VIA_TCP,
};

/* The other end of a link, which carries the native protocol's frames. */
struct rkv_peer {
    enum rkv_transport_kind via;
    /* What it has proved, and with which secret. Over RDMA that is before it has a link. */
    enum rkv_access access;
    struct rkv_secret secret; /* wiped once the server has given its own proof */
    char name[64];            /* for reports */
    struct rkv_link *link;
    const struct rkv_token *tokens; /* RDMA: one for each slice, on this peer's device */
    struct rkv_rail_set *rails;     /* RDMA */
    /* The one way that a connection ends, whoever began it: called once, on the worker, never from
     * within the front end's open() or wake(). It frees the link. */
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

struct rkv_frontend {
    void *context;                       /* its own */
    const char *scheme;                  /* of its TCP peers' names */
    struct rkv_certificate *certificate; /* NULL unless its TCP port speaks TLS */
    _Atomic uint64_t *refusals;          /* counts the peers that a listener has no room for */
    _Atomic uint16_t iwarp_port; /* where iWARP clients that reach its TCP port belong, or 0 */

    /* From any thread. Each takes over an accepted socket, which is non-blocking. */
    void (*accept)(const struct rkv_frontend *frontend, struct rkv_worker *worker, int fd,
                   enum rkv_transport_kind via, const char *name);
    void (*refuse)(int fd, enum rkv_status status, const char *why);

    /* Only one that speaks in frames has these two, which run on `worker`.
     *
     * `peer` lasts until its release(), which a failure never calls. RKV_BUSY at the limit on
     * connections. A peer that does not greet in time is dropped. */
    enum rkv_status (*open)(const struct rkv_frontend *frontend, struct rkv_worker *worker,
                            struct rkv_peer *peer, struct rkv_connection **connection,
                            struct rkv_error *error);
    /* The link has frames, room or a failure: look at it before the worker next sleeps. */
    void (*wake)(struct rkv_connection *connection);
};

/* Queues the frame that tells a peer why its link is about to close. False if there is no room. */
bool rkv_append_goodbye(struct rkv_link *link, enum rkv_status status, uint16_t flags,
                        const char *why);

/* The same, and sends it, as a courtesy to a peer that may be gone. */
void rkv_send_goodbye(struct rkv_link *link, enum rkv_status status, const char *why);

#endif
