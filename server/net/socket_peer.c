#include "server/net/socket_peer.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/link/socket_link.h"
#include "server/report.h"

struct socket_peer {
    struct rkv_peer peer;
    struct rkv_task task;
    struct rkv_service *service;
    struct rkv_worker *worker;
    struct rkv_connection *connection;
    struct rkv_watch *watch;
    int fd;
    bool watching_room;
};

static struct socket_peer *socket_of(struct rkv_peer *peer)
{
    return RKV_CONTAINER(peer, struct socket_peer, peer);
}

static void ready(void *context, uint32_t events)
{
    struct socket_peer *self = context;
    if (events != POLLOUT)
        rkv_socket_link_readable(self->peer.link, events & (POLLRDHUP | POLLHUP | POLLERR));
    rkv_connection_wake(self->connection);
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
    bool backlogged = peer->link->ops->backlogged(peer->link);
    if (self->watch && (self->watching_room || !backlogged))
        return RKV_OK;
    return watch(self, backlogged, error);
}

static void idle(struct rkv_peer *peer)
{
    struct socket_peer *self = socket_of(peer);
    rkv_socket_link_trim(peer->link);
    /* After a failure, served() tries again and reports it. */
    if (self->watching_room && !peer->link->ops->backlogged(peer->link) &&
        watch(self, false, NULL) != RKV_OK)
        rkv_connection_wake(self->connection);
}

static void release(struct rkv_peer *peer)
{
    struct socket_peer *self = socket_of(peer);
    rkv_loop_unwatch(rkv_worker_loop(self->worker), self->watch);
    rkv_socket_link_close(peer->link);
    free(self);
}

static void start(struct rkv_task *task)
{
    struct socket_peer *self = RKV_CONTAINER(task, struct socket_peer, task);
    struct rkv_error error;
    enum rkv_status status =
        rkv_connection_open(self->service, self->worker, &self->peer, &self->connection, &error);
    if (status == RKV_OK)
        return;
    rkv_report(RKV_WARNING, "refusing %s: %s", self->peer.name, error.text);
    rkv_send_goodbye(self->peer.link, status, error.text);
    release(&self->peer);
}

void rkv_socket_peer_start(struct rkv_service *service, struct rkv_worker *worker, int fd,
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
    *self = (struct socket_peer){
        .peer = {.via = via, .link = link, .release = release, .served = served, .idle = idle},
        .task.run = start,
        .service = service,
        .worker = worker,
        .fd = fd,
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
