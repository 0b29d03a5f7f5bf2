#include "common/transport/socket.h"

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common/base/list.h"
#include "common/link/socket_link.h"
#include "common/transport/peer_user.h"

static enum rkv_status connect_failed(int code, struct rkv_error *error)
{
    if (code == ECONNREFUSED || code == ENOENT)
        return rkv_fail_errno(error, RKV_UNAVAILABLE, code,
                              "nothing listens there; start kvserver, or check the address");
    if (code == EACCES || code == EPERM)
        return rkv_fail_errno(error, RKV_DENIED, code, "this user may not connect there");
    return rkv_fail_errno(error, RKV_UNAVAILABLE, code, "no connection");
}

enum rkv_status rkv_socket_start(struct rkv_socket_transport *transport,
                                 const struct sockaddr *server, socklen_t server_bytes,
                                 struct rkv_error *error)
{
    enum rkv_status status;
    int fd = socket(server->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return rkv_fail_errno(error, errno == EAFNOSUPPORT ? RKV_UNSUPPORTED : RKV_NO_RESOURCES,
                              errno, "open a socket");
    if (connect(fd, server, server_bytes) != 0 && errno != EINPROGRESS) {
        status = connect_failed(errno, error);
        goto close_socket;
    }
    int poller = epoll_create1(EPOLL_CLOEXEC);
    if (poller < 0) {
        status = rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "open an epoll descriptor");
        goto close_socket;
    }
    if (epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) != 0) {
        status = rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "watch the socket");
        goto close_poller;
    }
    transport->base.fd = poller;
    transport->socket = fd;
    transport->events = EPOLLIN;
    return RKV_OK;

close_poller:
    close(poller);
close_socket:
    close(fd);
    return status;
}

void rkv_socket_stop(struct rkv_socket_transport *transport, bool inherited)
{
    /* A forked child's copy of the descriptor must not keep the connection open. */
    if (!inherited)
        shutdown(transport->socket, SHUT_RDWR);
    if (transport->base.link)
        rkv_socket_link_close(transport->base.link);
    else
        close(transport->socket);
    rkv_tls_close(transport->tls);
    close(transport->base.fd);
}

enum rkv_status rkv_socket_server_user(struct rkv_transport *base, uid_t *user,
                                       struct rkv_error *error)
{
    return rkv_peer_user(RKV_CONTAINER(base, struct rkv_socket_transport, base)->socket, user,
                         error);
}

static enum rkv_status finish_connecting(struct rkv_socket_transport *transport,
                                         struct rkv_error *error)
{
    if (poll(&(struct pollfd){.fd = transport->socket, .events = POLLOUT}, 1, 0) <= 0)
        return RKV_OK;
    int code = 0;
    socklen_t bytes = sizeof code;
    if (getsockopt(transport->socket, SOL_SOCKET, SO_ERROR, &code, &bytes) != 0)
        code = errno;
    if (code)
        return connect_failed(code, error);
    enum rkv_status status = rkv_socket_link_open(transport->socket, &transport->base.link, error);
    if (status == RKV_OK)
        rkv_socket_link_encrypt(transport->base.link, transport->tls);
    return status;
}

enum rkv_status rkv_socket_progress(struct rkv_transport *base, bool woken, struct rkv_error *error)
{
    (void)woken; /* Only trying to read tells whether a socket has something. */
    if (!base->link)
        return finish_connecting(RKV_CONTAINER(base, struct rkv_socket_transport, base), error);
    rkv_socket_link_readable(base->link, false);
    return RKV_OK;
}

enum rkv_status rkv_socket_arm(struct rkv_transport *base, bool *idle, struct rkv_error *error)
{
    struct rkv_socket_transport *transport = RKV_CONTAINER(base, struct rkv_socket_transport, base);
    bool writing = !base->link || base->link->ops->backlogged(base->link);
    struct epoll_event event = {.events = writing ? EPOLLIN | EPOLLOUT : EPOLLIN};
    *idle = true; /* Level-triggered, so nothing that came meanwhile is lost. */
    if (event.events == transport->events)
        return RKV_OK;
    if (epoll_ctl(base->fd, EPOLL_CTL_MOD, transport->socket, &event) != 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "watch the socket");
    transport->events = event.events;
    return RKV_OK;
}
