#include "server/shards/probe.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "common/base/util.h"
#include "common/transport/handshake.h"

/* Then it dials anew, since the kernel's own retries grow far apart. */
#define CONNECT_MS 1000

struct probe {
    struct rkv_transport *transport;
    int cancel_fd;
    size_t bytes;
    uint8_t data[RKV_GREETING_BYTES_MAX];
};

static enum rkv_status await_event(struct rkv_transport *transport, int cancel_fd,
                                   struct rkv_error *error)
{
    struct rkv_link *link = transport->link;
    bool idle = true;
    enum rkv_status status = link ? link->ops->flush(link, error) : RKV_OK;
    if (status == RKV_OK)
        status = transport->ops->arm(transport, &idle, error);
    if (status != RKV_OK)
        return status;
    struct pollfd fds[] = {{cancel_fd, POLLIN, 0}, {transport->fd, POLLIN, 0}};
    int ready = poll(fds, RKV_COUNT(fds), link ? -1 : CONNECT_MS);
    if (ready < 0 && errno != EINTR)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "wait for a socket");
    if (!ready)
        return rkv_fail(error, RKV_UNAVAILABLE, "its host does not answer");
    if (fds[0].revents)
        return rkv_fail(error, RKV_CANCELLED, "the server is shutting down");
    return transport->ops->progress(transport, true, error);
}

static enum rkv_status await_frame(struct rkv_transport *transport, int cancel_fd,
                                   struct rkv_frame *frame, struct rkv_error *error)
{
    enum rkv_status status;
    while ((status = transport->link->ops->peek(transport->link, frame, error)) == RKV_NOT_FOUND)
        if ((status = await_event(transport, cancel_fd, error)) != RKV_OK)
            break;
    return status;
}

/* Goes through the handshake and gathers the reply, whose status it returns. */
static enum rkv_status say_hello(struct probe *probe, struct rkv_error *error)
{
    struct rkv_link *link = probe->transport->link;
    struct rkv_handshake handshake = {0};
    enum rkv_status status = RKV_OK;
    probe->bytes = 0;
    for (bool more = true; more; link->ops->consume(link)) {
        struct rkv_frame frame;
        bool taken;
        rkv_handshake_send(&handshake, probe->transport);
        if (!handshake.hello_sent)
            return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a greeting");
        status = await_frame(probe->transport, probe->cancel_fd, &frame, error);
        if (status == RKV_OK)
            status = rkv_handshake_take(&handshake, probe->transport, &frame, &taken, error);
        if (status != RKV_OK)
            return status;
        if (taken)
            continue;
        if (frame.data.size > sizeof probe->data - probe->bytes)
            return rkv_fail(error, RKV_PROTOCOL, "its greeting is too long");
        rkv_copy(probe->data + probe->bytes, frame.data);
        probe->bytes += frame.data.size;
        status = frame.header.status;
        more = status == RKV_OK && frame.header.flags & RKV_FRAME_MORE;
    }
    if (status == RKV_OK)
        return RKV_OK;
    return rkv_fail(error,
                    status == RKV_UNAVAILABLE || status == RKV_DENIED ? status : RKV_PROTOCOL,
                    "%.*s", (int)rkv_min(probe->bytes, RKV_ERROR_BYTES), (const char *)probe->data);
}

static enum rkv_status greet(struct probe *probe, const char *secret_file, struct rkv_error *error)
{
    struct rkv_secrets secrets = {0};
    enum rkv_status status = *secret_file ? rkv_secrets_read(secret_file, &secrets, error) : RKV_OK;
    probe->transport->secret = secrets.count ? secrets.list : NULL;
    if (status == RKV_OK)
        status = say_hello(probe, error);
    probe->transport->secret = NULL;
    rkv_secret_wipe(&secrets, sizeof secrets);
    return status;
}

static enum rkv_status read_greeting(const struct probe *probe, struct rkv_greeting *greeting,
                                     struct rkv_error *error)
{
    struct rkv_welcome welcome = {0};
    char text[RKV_MAP_TEXT_BYTES];
    memcpy(&welcome, probe->data, rkv_min(probe->bytes, sizeof welcome));
    size_t start = (size_t)welcome.welcome_bytes + welcome.socket_path_bytes;
    if (welcome.magic != RKV_PROTOCOL_MAGIC || welcome.welcome_bytes < sizeof welcome ||
        welcome.map_bytes >= sizeof text || start + welcome.map_bytes > probe->bytes)
        return rkv_fail(error, RKV_PROTOCOL, "its greeting is not rdmakv's");
    greeting->boot_id = welcome.boot_id;
    greeting->leased = welcome.leased;
    greeting->has_map = welcome.map_bytes && !welcome.leased;
    greeting->cluster.self = welcome.shard;
    memcpy(text, probe->data + start, welcome.map_bytes);
    text[welcome.map_bytes] = '\0';
    if (greeting->has_map && (rkv_map_parse(text, &greeting->cluster.map, NULL) != RKV_OK ||
                              welcome.shard >= greeting->cluster.map.count))
        return rkv_fail(error, RKV_PROTOCOL, "its map of shards is malformed");
    return RKV_OK;
}

enum rkv_status rkv_probe_open(const struct sockaddr *address, const char *secret_file,
                               int cancel_fd, struct rkv_transport **transport,
                               struct rkv_greeting *greeting, struct rkv_error *error)
{
    struct probe probe;
    probe.cancel_fd = cancel_fd;
    enum rkv_status status = rkv_tcp_transport_open(address, &probe.transport, error);
    if (status != RKV_OK)
        return status;
    while (status == RKV_OK && !probe.transport->link)
        status = await_event(probe.transport, cancel_fd, error);
    if (status == RKV_OK)
        status = greet(&probe, secret_file, error);
    if (status == RKV_OK)
        status = read_greeting(&probe, greeting, error);
    if (status == RKV_OK)
        *transport = probe.transport;
    else
        probe.transport->ops->close(probe.transport, false);
    return status;
}

void rkv_probe_await_end(struct rkv_transport *transport, int cancel_fd)
{
    struct rkv_frame frame;
    struct rkv_error ignored; /* whatever ended it, the next dial will tell more */
    while (await_frame(transport, cancel_fd, &frame, &ignored) == RKV_OK)
        transport->link->ops->consume(transport->link);
    transport->ops->close(transport, false);
}
