#include "client/connect/session.h"

#include <errno.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "client/reader/reader.h"
#include "common/base/util.h"

enum rkv_status rkv_session_read_map(struct rkv_session *session, struct rkv_bytes text,
                                     uint32_t epoch, unsigned shard, struct rkv_error *error)
{
    free(session->cluster);
    session->cluster = NULL;
    if (text.size == 0)
        return RKV_OK;
    char *copy = strndup(text.data, text.size);
    struct rkv_membership *cluster = malloc(sizeof *cluster);
    bool leased = session->welcome.leased;
    enum rkv_status status = RKV_OK;
    if (!copy || !cluster) {
        status = rkv_fail(error, RKV_NO_RESOURCES, "no memory for the cluster's map");
    } else if (strlen(copy) != text.size || rkv_map_parse(copy, &cluster->map, NULL) != RKV_OK ||
               (shard >= cluster->map.count && !(leased && shard == RKV_NO_SHARD)) ||
               (leased && epoch == 0)) {
        /* The parser's own message would quote the peer's bytes. */
        status = rkv_fail(error, RKV_PROTOCOL, "the server's map of shards is malformed");
    } else {
        cluster->map.epoch = epoch;
        cluster->self = shard;
        session->cluster = cluster;
        cluster = NULL;
    }
    free(cluster);
    free(copy);
    return status;
}

static enum rkv_status attach(struct rkv_session *session, struct rkv_error *error)
{
    struct rkv_transport *transport = session->transport;
    struct rkv_welcome *welcome = &session->welcome;
    const struct rkv_handshake *handshake = &session->handshake;
    *welcome = handshake->welcome;
    if (handshake->socket_path.size >= sizeof session->socket_path ||
        welcome->clock_ms > RKV_CLOCK_MS_MAX)
        return rkv_fail(error, RKV_PROTOCOL, "the greeting's fields do not fit together");
    rkv_copy(session->socket_path, handshake->socket_path);
    session->clock.asked_ns = handshake->asked_ns;
    session->clock.server_ms = welcome->clock_ms;

    enum rkv_status status = rkv_geometry_check(&welcome->geometry, error);
    if (status == RKV_OK)
        status =
            rkv_session_read_map(session, handshake->map, welcome->epoch, welcome->shard, error);
    if (status != RKV_OK)
        return status;
    transport->features = welcome->features;
    status = transport->ops->attach(transport, &welcome->geometry, handshake->tokens, error);
    if (status != RKV_OK)
        return status;
    if (transport->arena) {
        session->naming_word =
            transport->naming_words + rkv_namespace_number(welcome->namespace_id);
        session->life = atomic_load(transport->life_word);
        if (!(session->life & FUTEX_TID_MASK) || session->life & FUTEX_OWNER_DIED)
            return rkv_fail(error, RKV_UNAVAILABLE, "the server ended during the greeting");
    }
    rkv_handshake_end(&session->handshake);
    return RKV_OK;
}

enum rkv_status rkv_session_greet(struct rkv_session *session, uint64_t now_ns, bool *greeted,
                                  struct rkv_error *error)
{
    bool whole = false;
    enum rkv_status status =
        rkv_handshake_step(&session->handshake, session->transport, now_ns, &whole, error);
    if (whole)
        status = attach(session, error);
    *greeted = whole && status == RKV_OK;
    return status;
}

enum rkv_status rkv_session_watch(struct rkv_session *session, int watcher, struct rkv_error *error)
{
    if (session->watched)
        return RKV_OK;
    if (epoll_ctl(watcher, EPOLL_CTL_ADD, session->transport->fd,
                  &(struct epoll_event){.events = EPOLLIN}) != 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "watch the connection");
    session->watched = true;
    session->watcher = watcher;
    return RKV_OK;
}

void rkv_session_unwatch(struct rkv_session *session)
{
    /* Closing is not enough while a forked child has a copy of the descriptor. This fails only if
     * the caller closed the client's descriptor, and then nothing is left to do. */
    if (session->watched)
        (void)epoll_ctl(session->watcher, EPOLL_CTL_DEL, session->transport->fd, NULL);
    session->watched = false;
}

void rkv_session_close(struct rkv_session *session, bool inherited)
{
    if (!session->transport)
        return;
    if (!inherited)
        rkv_session_unwatch(session);
    session->transport->ops->close(session->transport, inherited);
    rkv_handshake_end(&session->handshake);
    free(session->cluster);
    *session = (struct rkv_session){0};
}
