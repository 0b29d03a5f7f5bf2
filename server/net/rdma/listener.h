/* Serves the arena and the command layer over RDMA, on every device that its addresses lead to. */
#ifndef RKV_SERVER_RDMA_LISTENER_H
#define RKV_SERVER_RDMA_LISTENER_H

#include <sys/socket.h>

#include "server/net/connection.h"

struct rkv_rdma_listener;

struct rkv_rdma_options {
    struct rkv_service *service;
    struct rkv_gate *gate;             /* NULL if clients need no secret */
    struct rkv_worker *const *workers; /* running; the first also handles connection events */
    unsigned worker_count;
    uint8_t *arena; /* its slices lie end to end */
    const struct rkv_geometry *geometry;
    const struct sockaddr_storage *addresses; /* with their ports; loopback and wildcards too */
    unsigned address_count;
    unsigned connections_max;
    uint8_t traffic_class;    /* 0 follows each client */
    unsigned heartbeat_ticks; /* how long a connection may be silent before it is probed */
};

struct rkv_rdma_stats {
    uint64_t devices, queue_pairs;
    uint64_t messages_in, messages_out, doorbells, inline_sends, signalled_sends;
    uint64_t heartbeats, completion_errors, async_events;
};

/* These two run on a thread that is no worker.
 *
 * Reports each address and device that it serves, each that it cannot and why, and the flags that
 * would serve every other device. Having no device for an address is no failure: then it serves
 * less, or nothing. A port in use and too low a memlock limit are failures. */
enum rkv_status rkv_rdma_listener_open(const struct rkv_rdma_options *options,
                                       struct rkv_rdma_listener **listener,
                                       struct rkv_error *error);

/* Call it while the workers still run, after the service has closed its connections and begun to
 * refuse new ones. Accepts NULL. */
void rkv_rdma_listener_close(struct rkv_rdma_listener *listener);

/* From any thread. */
bool rkv_rdma_listener_serves(const struct rkv_rdma_listener *listener);
void rkv_rdma_listener_stats(const struct rkv_rdma_listener *listener,
                             struct rkv_rdma_stats *stats);

#endif
