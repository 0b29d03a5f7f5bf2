#include "server/shards/probe.h"

#include <errno.h>
#include <poll.h>

#include "common/base/util.h"
#include "common/transport/handshake.h"

/* Then it dials anew, since the kernel's own retries grow far apart. */
#define CONNECT_MS 1000

/* Sleeps until the transport has work. */
static enum rkv_status await_event(struct rkv_transport *transport, int cancel_fd,
                                   struct rkv_error *error)
{
    bool idle = true;
    enum rkv_status status = transport->ops->arm(transport, &idle, error);
    if (status != RKV_OK)
        return status;
    struct pollfd fds[] = {{cancel_fd, POLLIN, 0}, {transport->fd, POLLIN, 0}};
    int ready = poll(fds, RKV_COUNT(fds), transport->link ? -1 : CONNECT_MS);
    if (ready < 0 && errno != EINTR)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "wait for a socket");
    if (!ready)
        return rkv_fail(error, RKV_UNAVAILABLE, "its host does not answer");
    return fds[0].revents ? rkv_fail(error, RKV_CANCELLED, "the server is shutting down") : RKV_OK;
}

static enum rkv_status greet(struct rkv_transport *transport, struct rkv_handshake *handshake,
                             const char *secret_file, int cancel_fd, struct rkv_error *error)
{
    struct rkv_secrets secrets = {0};
    enum rkv_status status = *secret_file ? rkv_secrets_read(secret_file, &secrets, error) : RKV_OK;
    transport->secret = secrets.count ? secrets.list : NULL;
    for (bool whole = false; status == RKV_OK && !whole;) {
        status = rkv_handshake_step(handshake, transport, 0, &whole, error);
        if (status == RKV_CANCELLED) /* which is not the other server's to say */
            status = RKV_PROTOCOL;
        if (status == RKV_OK && !whole)
            status = await_event(transport, cancel_fd, error);
    }
    transport->secret = NULL;
    rkv_secret_wipe(&secrets, sizeof secrets);
    return status;
}

static enum rkv_status read_greeting(const struct rkv_handshake *handshake,
                                     struct rkv_greeting *greeting, struct rkv_error *error)
{
    const struct rkv_welcome *welcome = &handshake->welcome;
    char text[RKV_MAP_TEXT_BYTES] = "";
    greeting->boot_id = welcome->boot_id;
    greeting->leased = welcome->leased;
    greeting->has_map = handshake->map.size && !welcome->leased;
    greeting->cluster.self = welcome->shard;
    if (handshake->map.size < sizeof text)
        rkv_copy(text, handshake->map);
    if (greeting->has_map && (rkv_map_parse(text, &greeting->cluster.map, NULL) != RKV_OK ||
                              welcome->shard >= greeting->cluster.map.count))
        return rkv_fail(error, RKV_PROTOCOL, "its map of shards is malformed");
    return RKV_OK;
}

enum rkv_status rkv_probe_open(const struct sockaddr *address, const char *host,
                               const struct rkv_credentials *credentials, int cancel_fd,
                               struct rkv_transport **transport, struct rkv_greeting *greeting,
                               struct rkv_error *error)
{
    struct rkv_transport *made;
    struct rkv_handshake handshake = {0};
    const struct rkv_tls_files *tls = *credentials->tls.cert_file ? &credentials->tls : NULL;
    enum rkv_status status = rkv_tcp_transport_open(address, host, tls, &made, error);
    if (status != RKV_OK)
        return status;
    status = greet(made, &handshake, credentials->secret_file, cancel_fd, error);
    if (status == RKV_OK)
        status = read_greeting(&handshake, greeting, error);
    rkv_handshake_end(&handshake);
    if (status == RKV_OK)
        *transport = made;
    else
        made->ops->close(made, false);
    return status;
}

enum rkv_status rkv_probe_ask_catalog(struct rkv_transport *transport, int cancel_fd,
                                      struct rkv_catalog *catalog)
{
    struct rkv_link *link = transport->link;
    struct rkv_frame frame = {.header = {.type = RKV_FRAME_NAMESPACES, .id = RKV_HELLO_ID + 1}};
    struct rkv_error ignored;
    void *out = link->ops->append(link, sizeof frame.header);
    if (!out)
        return RKV_NO_RESOURCES;
    rkv_frame_begin(out, frame.header, (struct rkv_bytes){0}, 0);
    enum rkv_status status = link->ops->flush(link, &ignored);
    while (status == RKV_OK &&
           (status = link->ops->peek(link, &frame, &ignored)) == RKV_NOT_FOUND) {
        status = await_event(transport, cancel_fd, &ignored);
        if (status == RKV_OK)
            status = transport->ops->progress(transport, true, &ignored);
    }
    if (status != RKV_OK)
        return status;
    /* On a socket, the whole reply is one frame. */
    struct rkv_catalog_report report;
    struct rkv_bytes counts;
    return frame.header.type == RKV_FRAME_NAMESPACES && frame.header.status == RKV_OK &&
                   rkv_catalog_report_parse(frame.data, &report, catalog, &counts)
               ? RKV_OK
               : RKV_PROTOCOL;
}

void rkv_probe_await_end(struct rkv_transport *transport, int cancel_fd)
{
    struct rkv_link *link = transport->link;
    struct rkv_frame frame;
    struct rkv_error ignored; /* whatever ended it, the next dial will tell more */
    enum rkv_status status;
    do {
        while ((status = link->ops->peek(link, &frame, &ignored)) == RKV_OK)
            link->ops->consume(link);
    } while (status == RKV_NOT_FOUND && await_event(transport, cancel_fd, &ignored) == RKV_OK &&
             transport->ops->progress(transport, true, &ignored) == RKV_OK);
    transport->ops->close(transport, false);
}
