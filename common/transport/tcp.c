/* Frames over TCP, with or without TLS. It cannot read the arena. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>

#include "common/base/list.h"
#include "common/base/util.h"
#include "common/transport/socket.h"

static enum rkv_status attach(struct rkv_transport *base, const struct rkv_geometry *geometry,
                              struct rkv_bytes tokens, struct rkv_error *error)
{
    (void)base, (void)geometry, (void)tokens, (void)error;
    return RKV_OK;
}

static void close_transport(struct rkv_transport *base, bool inherited)
{
    struct rkv_socket_transport *transport = RKV_CONTAINER(base, struct rkv_socket_transport, base);
    rkv_socket_stop(transport, inherited);
    free(transport);
}

static const struct rkv_transport_ops tcp_ops = {
    .progress = rkv_socket_progress,
    .arm = rkv_socket_arm,
    .attach = attach,
    .close = close_transport,
};

/* A timeout leaves the connection open, so it is the kernel that must notice a vanished host. */
static const struct {
    int level, name, value;
} settings[] = {
    {IPPROTO_TCP, TCP_NODELAY, 1},          {SOL_SOCKET, SO_KEEPALIVE, 1},
    {IPPROTO_TCP, TCP_KEEPIDLE, 15},        {IPPROTO_TCP, TCP_KEEPINTVL, 5},
    {IPPROTO_TCP, TCP_USER_TIMEOUT, 30000},
};

enum rkv_status rkv_tcp_transport_open(const struct sockaddr *server, const char *host,
                                       const struct rkv_tls_files *tls,
                                       struct rkv_transport **transport, struct rkv_error *error)
{
    struct rkv_socket_transport *tcp = calloc(1, sizeof *tcp);
    if (!tcp)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a connection");
    socklen_t bytes =
        server->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
    enum rkv_status status = rkv_socket_start(tcp, server, bytes, error);
    if (status != RKV_OK) {
        free(tcp);
        return status;
    }
    for (size_t i = 0; i < RKV_COUNT(settings); i++) {
        if (setsockopt(tcp->socket, settings[i].level, settings[i].name, &settings[i].value,
                       sizeof settings[i].value) != 0) {
            status = rkv_fail_errno(error, RKV_IO, errno, "set socket option %d", settings[i].name);
            close_transport(&tcp->base, false);
            return status;
        }
    }
    status = tls ? rkv_tls_connect(tls, tcp->socket, host, &tcp->tls, error) : RKV_OK;
    if (status != RKV_OK) {
        close_transport(&tcp->base, false);
        return status;
    }
    tcp->base.ops = &tcp_ops;
    tcp->base.name = tls ? "tls" : "tcp";
    *transport = &tcp->base;
    return RKV_OK;
}
