/* The dialling end of one queue pair, from finding its route to its end: what a connection's first
 * queue pair and its rails have in common. No call waits. */
#ifndef RKV_COMMON_RDMA_CONNECTION_H
#define RKV_COMMON_RDMA_CONNECTION_H

#include "common/link/rdma_terms.h"
#include "common/transport/rdma_devices.h"
#include "common/verbs/queue_pair.h"

struct rkv_rdma_connection {
    /* The owner sets these, and leaves the rest zero. */
    struct rkv_devices *devices;
    const struct rkv_secret *secret; /* or NULL; it must last until connected */
    uint32_t rail_of;                /* the number of the connection whose rail this is, or 0 */
    uint32_t completions;
    uint64_t deadline_ns;
    /* Each try at connecting needs a new queue pair. The first makes it on `cq`, and sets `pair`.
     * The second closes it, and may be called with none. */
    enum rkv_status (*open_pair)(struct rkv_rdma_connection *connection, struct rkv_error *error);
    void (*close_pair)(struct rkv_rdma_connection *connection, bool inherited);

    int fd; /* an epoll set, readable when there are events to take */
    struct rkv_open_device *device;
    struct rkv_cq *cq;
    struct rkv_queue_pair *pair;
    struct rdma_cm_id *id;
    struct sockaddr_storage server;
    bool connected;
    struct rkv_rdma_acceptance accepted; /* once it is */

    struct rdma_event_channel *events;
    struct rkv_channel *channel;
    struct rkv_cm_name name;
    struct rkv_rdma_terms offer;
    uint16_t port;    /* not the server's own, once redirected */
    bool tries_again; /* with a challenge answered, or at that port */
    bool lost_device;
};

/* Starts connecting. Close it after a failure too. */
enum rkv_status rkv_rdma_connection_open(struct rkv_rdma_connection *connection,
                                         const struct sockaddr *server, struct rkv_error *error);

/* On return the adapter touches none of its buffers. */
void rkv_rdma_connection_close(struct rkv_rdma_connection *connection, bool inherited);

/* Handles whatever made the descriptor readable. A failure is final. */
enum rkv_status rkv_rdma_connection_take_events(struct rkv_rdma_connection *connection,
                                                struct rkv_error *error);

/* Makes the descriptor readable whenever `fd` is, until that is passed to _unwatch(). */
enum rkv_status rkv_rdma_connection_watch(struct rkv_rdma_connection *connection, int fd,
                                          struct rkv_error *error);
void rkv_rdma_connection_unwatch(struct rkv_rdma_connection *connection, int fd);

/* Takes the device by which this machine reaches `server`, as rkv_devices_take() does, and gives
 * its port. RKV_NOT_FOUND if the route has none. It sends nothing. */
enum rkv_status rkv_rdma_route(const struct sockaddr *server, struct rkv_devices *devices,
                               struct rkv_open_device **device, uint8_t *port,
                               struct rkv_error *error);

#endif
