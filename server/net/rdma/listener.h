/* Serves the arena and the native front end over RDMA, on every device that its addresses lead to.
 */
#ifndef RKV_SERVER_RDMA_LISTENER_H
#define RKV_SERVER_RDMA_LISTENER_H

#include <sys/socket.h>

#include "server/net/peer.h"
#include "server/net/rdma/device.h"

struct rkv_rdma_listener;

/* What these point to outlives the listener. */
struct rkv_rdma_options {
    const struct rkv_frontend *frontend;
    struct rkv_authenticator *authenticator; /* NULL if clients need no secret */
    struct rkv_device_options devices;
    const struct sockaddr_storage *addresses; /* with their ports; loopback and wildcards too */
    unsigned address_count;
    unsigned connections_max;
    unsigned heartbeat_ticks; /* how long a connection may be silent before it is probed */
};

/* These three run on a thread that is no worker.
 *
 * Reports each address and device that it serves, each that it cannot and why, and the flags that
 * would serve every other device. Having no device for an address is no failure: then it serves
 * less, or nothing. A port in use and too low a memlock limit are failures. */
enum rkv_status rkv_rdma_listener_open(const struct rkv_rdma_options *options,
                                       struct rkv_rdma_listener **listener,
                                       struct rkv_error *error);

/* Clients wait until this. */
enum rkv_status rkv_rdma_listener_start(struct rkv_rdma_listener *listener,
                                        struct rkv_error *error);

/* Call it while the workers still run, after the front end has closed its connections and begun to
 * refuse new ones. Accepts NULL. */
void rkv_rdma_listener_close(struct rkv_rdma_listener *listener);

/* From any thread. Both accept NULL. The second writes lines of "name value", and returns their
 * length. */
bool rkv_rdma_listener_serves(const struct rkv_rdma_listener *listener);
size_t rkv_rdma_listener_stats(const struct rkv_rdma_listener *listener, char *out,
                               size_t capacity);

#endif
