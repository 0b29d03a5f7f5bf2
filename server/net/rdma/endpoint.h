/* The server's end of an RDMA connection: its link, its heartbeats, and its place in the front end.
 */
#ifndef RKV_SERVER_RDMA_ENDPOINT_H
#define RKV_SERVER_RDMA_ENDPOINT_H

#include "server/net/rdma/end.h"

struct rkv_endpoint_options {
    enum rkv_access access;
    struct rkv_secret secret; /* that the peer has proved */
    const struct rkv_frontend *frontend;
    const struct rkv_token *tokens;
    unsigned heartbeat_ticks;
    _Atomic unsigned *count; /* counts the endpoint until it is disconnected */
};

/* On the listener's thread. On success, as rkv_end_begin(). */
enum rkv_status rkv_endpoint_begin(const struct rkv_end_request *request,
                                   const struct rkv_endpoint_options *options,
                                   struct rkv_error *error);

#endif
