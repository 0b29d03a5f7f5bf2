#include "common/transport/peer_user.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* In every network namespace. Naming it also finds a socket that is bound to that interface. */
#define LOOPBACK_INTERFACE 1

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct sockaddr_storage room;
};

static void name_end(const union address *address, uint32_t host[4], uint16_t *port)
{
    if (address->any.sa_family == AF_INET) {
        host[0] = address->v4.sin_addr.s_addr;
        *port = address->v4.sin_port;
    } else {
        memcpy(host, &address->v6.sin6_addr, sizeof address->v6.sin6_addr);
        *port = address->v6.sin6_port;
    }
}

/* Asks sock_diag about the TCP socket at `from` that is connected to `to`. Returns 0 or an errno
 * value. The kernel sees through IPv4 addresses that are mapped into IPv6. */
static int describe(const union address *from, const union address *to, struct inet_diag_msg *found)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        .header = {.nlmsg_len = sizeof request,
                   .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                   .nlmsg_flags = NLM_F_REQUEST},
        .body = {.sdiag_family = (uint8_t)from->any.sa_family,
                 .sdiag_protocol = IPPROTO_TCP,
                 .idiag_states = UINT32_MAX,
                 .id = {.idiag_if = LOOPBACK_INTERFACE,
                        .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}},
    };
    name_end(from, request.body.id.idiag_src, &request.body.id.idiag_sport);
    name_end(to, request.body.id.idiag_dst, &request.body.id.idiag_dport);
    struct {
        struct nlmsghdr header;
        union {
            struct inet_diag_msg socket;
            struct nlmsgerr failure;
        };
    } reply;
    int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (fd < 0)
        return errno;
    /* The kernel has answered by the time send() returns. What does not fit is not needed. */
    ssize_t got =
        send(fd, &request, sizeof request, 0) < 0 ? -1 : recv(fd, &reply, sizeof reply, 0);
    int code = got < 0 ? errno : 0;
    close(fd);
    if (got < (ssize_t)sizeof reply)
        return code ? code : EPROTO;
    if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
        return reply.failure.error < 0 ? -reply.failure.error : EPROTO;
    *found = reply.socket;
    return 0;
}

/* A closed socket lingers with no inode, and reads as root's. With no match at all, the kernel
 * describes whatever listens on that port. */
static bool is_held_and_connected(const struct inet_diag_msg *socket)
{
    return socket->idiag_inode != 0 && socket->idiag_state != TCP_LISTEN &&
           socket->idiag_state != TCP_SYN_SENT;
}

enum rkv_status rkv_peer_user(int fd, uid_t *user, struct rkv_error *error)
{
    union address own = {0}, peer = {0};
    socklen_t own_bytes = sizeof own, peer_bytes = sizeof peer;
    if (getsockname(fd, &own.any, &own_bytes) != 0)
        return rkv_fail_errno(error, RKV_IO, errno, "get a socket's address");
    if (own.any.sa_family == AF_UNIX) {
        struct ucred credentials;
        socklen_t bytes = sizeof credentials;
        if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &bytes) != 0)
            return rkv_fail_errno(error, RKV_IO, errno, "get the credentials of a socket's peer");
        *user = credentials.uid;
        return RKV_OK;
    }
    struct inet_diag_msg found = {0}, self;
    int code = getpeername(fd, &peer.any, &peer_bytes) ? ENOTCONN : describe(&peer, &own, &found);
    /* A kernel without the tcp_diag module finds no socket at all, not even this one. */
    if (code == ENOENT && describe(&own, &peer, &self) != ENOENT)
        code = ENOTCONN;
    /* After a reset, another user's connection could have had the same addresses. */
    if (getpeername(fd, &peer.any, &peer_bytes) != 0 || code == ENOTCONN ||
        (code == 0 && !is_held_and_connected(&found)))
        return rkv_fail(error, RKV_NOT_FOUND, "no process of this machine holds the other end");
    if (code != 0)
        return rkv_fail_errno(error, RKV_UNSUPPORTED, code,
                              "ask the kernel's sock_diag (the module tcp_diag)");
    *user = found.idiag_uid;
    return RKV_OK;
}
