#include "server/net/socket_peer.h"

#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/link/ring_link.h"
#include "common/link/socket_link.h"
#include "server/runtime/report.h"

/* How long after its last turn a peer on another core is awaited without a system call. */
#define SPIN_NS (10 * RKV_NS_PER_US)

/* A busy worker polls a quiet ring this many times as long as an idle worker polls at all. Where
 * clients outnumber cores, each is off its core for long; and once its ring is no longer polled,
 * its next request costs both ends a system call. */
#define QUIET_POLLS 16

/* For each busy client, how long the worker goes on serving those on other cores while some wait
 * for its own. A turn for each of these costs a context switch, so with more it comes less often.
 * Left to the kernel it would come after a time slice, which makes clients stop yielding. */
#define TURN_NS (25 * RKV_NS_PER_US)

struct socket_peer {
    struct rkv_peer peer;
    struct rkv_task task;
    const struct rkv_frontend *frontend;
    struct rkv_worker *worker;
    struct rkv_connection *connection;
    struct rkv_watch *watch;
    int fd;
    struct rkv_tls_stream *tls; /* or NULL */
    bool watching_room, hung_up;
    struct rkv_link *socket_link, *rings; /* the peer's link is one of these */
    int *passing; /* the arena's descriptors and then the rings', until they have gone */
    int rings_fd;
    /* Only rings that were lately busy are polled, so idle clients cost the others nothing. */
    struct rkv_poller poller;
    bool polled;
    uint64_t served_ns; /* 0 until the turn that served it, which may be long, has ended */
};

static struct socket_peer *socket_of(struct rkv_peer *peer)
{
    return RKV_CONTAINER(peer, struct socket_peer, peer);
}

static bool uses_rings(const struct socket_peer *self)
{
    return self->peer.link == self->rings;
}

/* ---- A local peer's rings */

static _Thread_local uint32_t polled_rings; /* by this worker */

static void stop_polling(struct socket_peer *self)
{
    if (self->polled)
        rkv_worker_remove_poller(&self->poller);
    polled_rings -= self->polled;
    self->polled = false;
}

static bool arm_rings(struct rkv_poller *poller)
{
    struct socket_peer *self = RKV_CONTAINER(poller, struct socket_peer, poller);
    stop_polling(self);
    if (!rkv_ring_link_arm(self->rings))
        return false;
    self->frontend->wake(self->connection);
    return true;
}

static bool poll_rings(struct rkv_poller *poller)
{
    struct socket_peer *self = RKV_CONTAINER(poller, struct socket_peer, poller);
    if (rkv_ring_link_poll(self->rings)) {
        self->frontend->wake(self->connection);
        return true;
    }
    if (!self->served_ns)
        self->served_ns = rkv_worker_turn_ns(self->worker);
    uint64_t quiet_ns = rkv_worker_turn_ns(self->worker) - self->served_ns;
    if (quiet_ns > QUIET_POLLS * rkv_worker_poll_ns(self->worker))
        return arm_rings(poller);
    if (quiet_ns < SPIN_NS && !rkv_ring_link_shares_core(self->rings))
        rkv_worker_keep_core(self->worker);
    return false;
}

static void start_polling(struct socket_peer *self)
{
    self->served_ns = 0;
    polled_rings += !self->polled;
    if (rkv_ring_link_shares_core(self->rings))
        rkv_worker_yield_within(self->worker, polled_rings * TURN_NS);
    rkv_ring_link_show_busy_clients(self->rings, polled_rings);
    if (self->polled)
        return;
    rkv_ring_link_disarm(self->rings);
    rkv_worker_add_poller(self->worker, &self->poller);
    self->polled = true;
}

static bool share(struct rkv_peer *peer, const int *fds, size_t count, bool wants_rings)
{
    struct socket_peer *self = socket_of(peer);
    struct rkv_error why = {"out of memory"};
    int *passing = wants_rings ? calloc(count + 1, sizeof *fds) : NULL;
    if (passing && rkv_ring_link_create(self->fd, &self->rings_fd, &self->rings, &why) == RKV_OK) {
        self->passing = memcpy(passing, fds, count * sizeof *fds);
        passing[count] = self->rings_fd;
        rkv_socket_link_pass(self->socket_link, passing, count + 1);
        return true;
    }
    if (wants_rings)
        rkv_report(RKV_WARNING, "serving %s over its socket: %s", peer->name, why.text);
    free(passing);
    rkv_socket_link_pass(self->socket_link, fds, count);
    return false;
}

static void end_passing(struct socket_peer *self)
{
    if (self->passing)
        close(self->rings_fd);
    free(self->passing);
    self->passing = NULL;
}

static void use_rings(struct rkv_peer *peer)
{
    struct socket_peer *self = socket_of(peer);
    end_passing(self);
    peer->link = self->rings;
    rkv_ring_link_readable(self->rings, self->hung_up);
    self->frontend->wake(self->connection);
}

/* ---- The socket */

static void ready(void *context, uint32_t events)
{
    struct socket_peer *self = context;
    self->hung_up |= (events & (POLLRDHUP | POLLHUP | POLLERR)) != 0;
    if (events != POLLOUT)
        (uses_rings(self) ? rkv_ring_link_readable : rkv_socket_link_readable)(self->peer.link,
                                                                               self->hung_up);
    self->frontend->wake(self->connection);
}

/* Room to write is watched only for a peer that has fallen behind: otherwise each reply that it
 * read would wake the worker. */
static enum rkv_status watch(struct socket_peer *self, bool room, struct rkv_error *error)
{
    struct rkv_loop *loop = rkv_worker_loop(self->worker);
    rkv_loop_unwatch(loop, self->watch);
    self->watch = NULL;
    self->watching_room = room;
    return rkv_loop_watch(loop, self->fd, POLLIN | POLLRDHUP | (room ? POLLOUT : 0), ready, self,
                          &self->watch, error);
}

static enum rkv_status served(struct rkv_peer *peer, struct rkv_error *error)
{
    struct socket_peer *self = socket_of(peer);
    if (uses_rings(self))
        start_polling(self);
    bool backlogged = self->socket_link->ops->backlogged(self->socket_link);
    if (self->watch && (self->watching_room || !backlogged))
        return RKV_OK;
    return watch(self, backlogged, error);
}

static void idle(struct rkv_peer *peer)
{
    struct socket_peer *self = socket_of(peer);
    rkv_socket_link_trim(self->socket_link);
    if (uses_rings(self))
        rkv_ring_link_trim(self->rings);
    /* After a failure, served() tries again and reports it. */
    if (self->watching_room && !self->socket_link->ops->backlogged(self->socket_link) &&
        watch(self, false, NULL) != RKV_OK)
        self->frontend->wake(self->connection);
}

/* Closing a TCP socket that has unread input resets it, which drops the output that the peer has
 * yet to acknowledge. So input is thrown away until there is neither. */
static bool tcp_delivered(struct rkv_peer *peer)
{
    static char unused[RKV_SOCKET_FRAME_BYTES_MAX]; /* with MSG_TRUNC, TCP writes nothing here */
    struct socket_peer *self = socket_of(peer);
    ssize_t dropped = recv(self->fd, unused, sizeof unused, MSG_TRUNC);
    if (dropped >= 0 || errno != EAGAIN)
        return dropped <= 0;
    int unacknowledged;
    return ioctl(self->fd, SIOCOUTQ, &unacknowledged) != 0 || unacknowledged == 0;
}

static void release(struct rkv_peer *peer)
{
    struct socket_peer *self = socket_of(peer);
    rkv_loop_unwatch(rkv_worker_loop(self->worker), self->watch);
    stop_polling(self);
    end_passing(self);
    rkv_ring_link_close(self->rings);
    rkv_socket_link_close(self->socket_link);
    rkv_certificate_release(self->frontend->certificate, self->tls);
    free(self);
}

static void start(struct rkv_task *task)
{
    struct socket_peer *self = RKV_CONTAINER(task, struct socket_peer, task);
    const struct rkv_frontend *frontend = self->frontend;
    struct rkv_error error;
    enum rkv_status status =
        self->peer.via != RKV_VIA_TCP
            ? RKV_OK
            : rkv_certificate_accept(frontend->certificate, self->fd, RKV_SPEAKS_NATIVE,
                                     frontend->iwarp_port, &self->tls, &error);
    if (status == RKV_OK)
        status = frontend->open(frontend, self->worker, &self->peer, &self->connection, &error);
    if (status == RKV_OK) {
        /* Only now, since a refusal goes in the clear and costs no handshake. */
        rkv_socket_link_encrypt(self->socket_link, self->tls);
        return;
    }
    rkv_report(RKV_WARNING, "refusing %s: %s", self->peer.name, error.text);
    rkv_send_goodbye(self->peer.link, status, error.text);
    release(&self->peer);
}

void rkv_socket_peer_start(const struct rkv_frontend *frontend, struct rkv_worker *worker, int fd,
                           enum rkv_transport_kind via, const char *name)
{
    struct socket_peer *self = malloc(sizeof *self);
    struct rkv_link *link;
    if (!self || rkv_socket_link_open(fd, &link, NULL) != RKV_OK) {
        rkv_report(RKV_WARNING, "refusing %s: out of memory", name);
        free(self);
        close(fd);
        return;
    }
    rkv_socket_link_mark_accepted(link, frontend->iwarp_port);
    *self = (struct socket_peer){
        .peer = {.via = via,
                 .link = link,
                 .release = release,
                 .served = served,
                 .idle = idle,
                 .delivered = via == RKV_VIA_TCP ? tcp_delivered : NULL,
                 .share = via == RKV_VIA_LOCAL ? share : NULL,
                 .use_rings = use_rings},
        .task.run = start,
        .frontend = frontend,
        .worker = worker,
        .fd = fd,
        .socket_link = link,
        .poller = {.poll = poll_rings, .arm = arm_rings},
    };
    rkv_format(self->peer.name, sizeof self->peer.name, "%s", name);
    rkv_worker_post(worker, &self->task);
}

void rkv_socket_peer_refuse(int fd, enum rkv_status status, const char *why)
{
    struct rkv_link *link;
    if (rkv_socket_link_open(fd, &link, NULL) != RKV_OK) {
        close(fd);
        return;
    }
    rkv_send_goodbye(link, status, why);
    rkv_socket_link_close(link);
}
