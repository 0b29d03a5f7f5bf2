/* What the TCP and local transports share: a stream socket, and an epoll descriptor around it,
 * which is readable when the socket is readable, or writable while that matters. */
#ifndef RKV_COMMON_TRANSPORT_SOCKET_H
#define RKV_COMMON_TRANSPORT_SOCKET_H

#include "common/link/tls_stream.h"
#include "common/transport/transport.h"

struct rkv_socket_transport {
    struct rkv_transport base;
    int socket; /* the link's, once there is one */
    uint32_t events;
    struct rkv_tls_stream *tls; /* or NULL; set before the first progress() */
};

/* Starts connecting. The caller sets base.ops and base.name. */
enum rkv_status rkv_socket_start(struct rkv_socket_transport *transport,
                                 const struct sockaddr *server, socklen_t server_bytes,
                                 struct rkv_error *error);
void rkv_socket_stop(struct rkv_socket_transport *transport, bool inherited);

/* rkv_peer_user(), for a TCP or a local transport. */
enum rkv_status rkv_socket_server_user(struct rkv_transport *base, uid_t *user,
                                       struct rkv_error *error);

enum rkv_status rkv_socket_progress(struct rkv_transport *base, bool woken,
                                    struct rkv_error *error);
enum rkv_status rkv_socket_arm(struct rkv_transport *base, bool *idle, struct rkv_error *error);

#endif
