#include "client/connect/session.h"

#include <errno.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "client/reader/reader.h"
#include "common/base/util.h"

enum rkv_status rkv_frame_failure(const struct rkv_frame *frame, struct rkv_error *error)
{
    enum rkv_status status = frame->header.status;
    struct rkv_error said;
    const uint8_t *text = frame->data.data;
    size_t bytes = rkv_min(frame->data.size, sizeof said.text - 1);
    for (size_t i = 0; i < bytes; i++)
        said.text[i] = (char)(text[i] < ' ' || text[i] > '~' ? '?' : text[i]);
    said.text[bytes] = '\0';
    if (status <= RKV_UNCHANGED || status > RKV_WRONG_SHARD || status == RKV_FORKED)
        return rkv_fail(error, RKV_PROTOCOL, "the server sent status %u in a frame of type %u%s%s",
                        frame->header.status, frame->header.type, bytes ? ": " : "", said.text);
    if (bytes == 0)
        return rkv_fail(error, status, "the server says: %s", rkv_status_text(status));
    return rkv_fail(error, status, "%s", said.text);
}

static void send_hello(struct rkv_session *session, uint64_t now_ns)
{
    if (session->handshake.hello_sent)
        return;
    rkv_handshake_send(&session->handshake, session->transport);
    session->hello_sent = session->handshake.hello_sent;
    session->clock.asked_ns = now_ns;
}

static enum rkv_status take_frame(struct rkv_session *session, const struct rkv_frame *frame,
                                  bool *whole, struct rkv_error *error)
{
    const struct rkv_frame_header *header = &frame->header;
    uint8_t type = session->greeting ? RKV_FRAME_PIECE : RKV_FRAME_HELLO;
    if (header->type != RKV_FRAME_GOODBYE && (header->type != type || header->id != RKV_HELLO_ID))
        return rkv_fail(error, RKV_PROTOCOL, "the answer is not rdmakv's greeting");
    if (header->type == RKV_FRAME_GOODBYE || header->status != RKV_OK)
        return rkv_frame_failure(frame, error);
    if (!session->greeting) {
        if (header->size < sizeof session->welcome || header->size > RKV_GREETING_BYTES_MAX)
            return rkv_fail(error, RKV_PROTOCOL, "the greeting claims an impossible length");
        session->greeting_total = header->size;
        session->greeting = malloc(header->size);
        if (!session->greeting)
            return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the greeting");
    }
    size_t left = session->greeting_total - session->greeting_bytes;
    *whole = !(header->flags & RKV_FRAME_MORE);
    if (*whole ? frame->data.size != left : frame->data.size > left || frame->data.size == 0)
        return rkv_fail(error, RKV_PROTOCOL, "the greeting is not as long as it claims");
    rkv_copy(session->greeting + session->greeting_bytes, frame->data);
    session->greeting_bytes += frame->data.size;
    return RKV_OK;
}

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
    memcpy(welcome, session->greeting, sizeof *welcome);
    if (welcome->magic != RKV_PROTOCOL_MAGIC)
        return rkv_fail(error, RKV_PROTOCOL, "the answer is not rdmakv's greeting");
    if (welcome->version != RKV_PROTOCOL_VERSION)
        return rkv_fail_versions(error, RKV_PROTOCOL_VERSION, welcome->version);
    size_t map_at = (size_t)welcome->welcome_bytes + welcome->socket_path_bytes;
    size_t tokens_at = map_at + welcome->map_bytes;
    if (welcome->welcome_bytes < sizeof *welcome || tokens_at > session->greeting_total ||
        welcome->socket_path_bytes >= sizeof session->socket_path ||
        (welcome->features & ~transport->features) || welcome->clock_ms > RKV_CLOCK_MS_MAX)
        return rkv_fail(error, RKV_PROTOCOL, "the greeting's fields do not fit together");
    memcpy(session->socket_path, session->greeting + welcome->welcome_bytes,
           welcome->socket_path_bytes);
    session->clock.server_ms = welcome->clock_ms;

    enum rkv_status status = rkv_geometry_check(&welcome->geometry, error);
    struct rkv_bytes map = {session->greeting + map_at, welcome->map_bytes};
    if (status == RKV_OK)
        status = rkv_session_read_map(session, map, welcome->epoch, welcome->shard, error);
    if (status != RKV_OK)
        return status;
    struct rkv_bytes tokens = {session->greeting + tokens_at, session->greeting_total - tokens_at};
    transport->features = welcome->features;
    status = transport->ops->attach(transport, &welcome->geometry, tokens, error);
    if (status != RKV_OK)
        return status;
    if (transport->arena) {
        session->life = atomic_load(transport->life_word);
        if (!(session->life & FUTEX_TID_MASK) || session->life & FUTEX_OWNER_DIED)
            return rkv_fail(error, RKV_UNAVAILABLE, "the server ended during the greeting");
    }
    free(session->greeting);
    session->greeting = NULL;
    return RKV_OK;
}

enum rkv_status rkv_session_greet(struct rkv_session *session, uint64_t now_ns, bool *greeted,
                                  struct rkv_error *error)
{
    struct rkv_transport *transport = session->transport;
    enum rkv_status health = transport->ops->progress(transport, true, error);
    struct rkv_link *link = transport->link;
    if (!link)
        return health;
    if (health == RKV_OK)
        send_hello(session, now_ns);
    if (health == RKV_OK)
        health = link->ops->flush(link, error);

    /* Even after a failure, since the server may have said why. */
    for (bool whole = false; !whole; link->ops->consume(link)) {
        struct rkv_frame frame;
        enum rkv_status status = link->ops->peek(link, &frame, health == RKV_OK ? error : NULL);
        if (status == RKV_NOT_FOUND && health == RKV_OK)
            return link->ops->flush(link, error);
        if (status != RKV_OK)
            return health == RKV_OK ? status : health;
        bool taken;
        status = rkv_handshake_take(&session->handshake, transport, &frame, &taken, error);
        if (status == RKV_OK && taken)
            send_hello(session, now_ns);
        else if (status == RKV_OK)
            status = take_frame(session, &frame, &whole, error);
        if (status != RKV_OK)
            return status;
    }
    if (health == RKV_OK)
        health = attach(session, error);
    *greeted = health == RKV_OK;
    return health;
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
    free(session->greeting);
    free(session->cluster);
    *session = (struct rkv_session){0};
}
