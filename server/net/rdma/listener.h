/* Serves the arena and the native front end over RDMA, on every device that its addresses lead to.
 * A thread of its own admits connections, and follows devices and addresses as they come and go. */
#ifndef RKV_SERVER_RDMA_LISTENER_H
#define RKV_SERVER_RDMA_LISTENER_H

#include <sys/socket.h>

#include "server/net/peer.h"

struct rkv_rdma_listener;

/* What these point to outlives the listener. */
struct rkv_rdma_options {
    struct rkv_frontend *frontend;
    struct rkv_authenticator *authenticator; /* NULL if clients need no secret */
    struct rkv_worker *const *workers;       /* running */
    unsigned worker_count;
    uint8_t *arena; /* its slices lie end to end */
    const struct rkv_geometry *geometry;
    /* Asked before each device gets the arena, until it says yes. */
    bool (*may_expose)(void *context);
    void *context;
    const struct sockaddr_storage *addresses; /* with their ports; loopback and wildcards too */
    unsigned address_count;
    uint16_t iwarp_port;   /* 0 for any that is free */
    uint8_t traffic_class; /* 0 follows each client */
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

/* ---- From any thread. Each accepts NULL. */

enum rkv_rdma_service rkv_rdma_listener_service(const struct rkv_rdma_listener *listener);

/* RKV_UNAVAILABLE, with the cause, if it has served RDMA and now serves it nowhere. */
enum rkv_status rkv_rdma_listener_check(struct rkv_rdma_listener *listener, struct rkv_error *why);

/* Writes lines of "name value", and returns their length. */
size_t rkv_rdma_listener_stats(const struct rkv_rdma_listener *listener, char *out,
                               size_t capacity);

/* From any thread. Connections that are open stay. */
void rkv_rdma_listener_set_limit(struct rkv_rdma_listener *listener, unsigned connections_max);

#endif
