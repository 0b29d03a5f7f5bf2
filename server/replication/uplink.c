#include "server/replication/uplink.h"

#include <netdb.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "server/runtime/report.h"

#define CALL_ID RKV_HELLO_ID
#define PING_ID 2
#define PINGS_PER_LEASE 5
#define RDMA_DIAL_MS_MIN 2000
#define CLOCK_MS_MAX ((uint64_t)1 << 53)

static uint64_t lease_ns(const struct rkv_uplink *uplink)
{
    return uplink->labour->chore.lease_ms * RKV_NS_PER_MS;
}

static bool send_frame(struct rkv_uplink *uplink, const struct rkv_frame *frame)
{
    struct rkv_link *link = uplink->transport->link;
    size_t bytes = sizeof frame->header + frame->key.size + frame->data.size;
    void *out = link ? link->ops->append(link, bytes) : NULL;
    if (out)
        rkv_copy(rkv_frame_begin(out, frame->header, frame->key, frame->data.size), frame->data);
    return out;
}

enum rkv_status rkv_uplink_compare_clocks(struct rkv_uplink *uplink, uint64_t asked_ms,
                                          int64_t source_ms, struct rkv_error *error)
{
    if ((uint64_t)source_ms > CLOCK_MS_MAX)
        return rkv_fail(error, RKV_PROTOCOL, "its clock is impossible");
    int64_t least = (int64_t)asked_ms - source_ms, most = (int64_t)rkv_server_ms() - source_ms;
    int64_t lead = least > 1 ? least - 1 : most < -1 ? most + 1 : 0;
    if (uplink->adopts_clock) {
        rkv_server_clock_step(-lead);
        uplink->pinged_clock_ms -= (uint64_t)lead;
    } else {
        uplink->clock_lead_ms = lead;
    }
    return RKV_OK;
}

static enum rkv_status refusal(enum rkv_status status, struct rkv_bytes why,
                               struct rkv_error *error)
{
    return rkv_fail(error, status == RKV_OK || status == RKV_CANCELLED ? RKV_PROTOCOL : status,
                    "%.*s", (int)rkv_min(why.size, RKV_ERROR_BYTES),
                    why.size ? (const char *)why.data : "");
}

static enum rkv_status take_reply(struct rkv_uplink *uplink, const struct rkv_frame *frame,
                                  struct rkv_error *error)
{
    const struct rkv_frame_header *header = &frame->header;
    struct rkv_reply *reply = &uplink->reply;
    bool more = header->flags & RKV_FRAME_MORE;
    if (!uplink->awaiting || header->id != CALL_ID ||
        (header->type == RKV_FRAME_PIECE) != (reply->data != NULL))
        return rkv_fail(error, RKV_PROTOCOL, "it sent a frame that was not asked for");
    if (!reply->data) {
        reply->header = *header;
        if (header->status != RKV_OK)
            reply->header.size = frame->data.size;
        else if (header->size > uplink->reply_bytes_max)
            return rkv_fail(error, RKV_PROTOCOL, "its reply is too long");
        reply->data = malloc(reply->header.size + 1);
        if (!reply->data)
            return rkv_fail(error, RKV_NO_RESOURCES, "no memory for %s from it",
                            rkv_size_text(reply->header.size).text);
    }
    size_t left = reply->header.size - reply->bytes;
    if (more ? frame->data.size > left : frame->data.size != left)
        return rkv_fail(error, RKV_PROTOCOL, "its reply is not as long as it claims");
    rkv_copy(reply->data + reply->bytes, frame->data);
    reply->bytes += frame->data.size;
    uplink->awaiting = more;
    return RKV_OK;
}

static enum rkv_status take_frames(struct rkv_uplink *uplink, bool *idle, struct rkv_error *error)
{
    struct rkv_link *link = uplink->transport->link;
    struct rkv_frame frame;
    enum rkv_status status;
    /* No more than a batch, so that pings and acknowledgements go out in between. */
    for (size_t bytes = 0; bytes < RKV_BATCH_BYTES; bytes += frame.header.bytes) {
        if ((status = link->ops->peek(link, &frame, error)) != RKV_OK)
            return status == RKV_NOT_FOUND ? RKV_OK : status;
        *idle = false;
        uplink->heard_ns = rkv_now_ns();
        bool taken = false;
        if (!uplink->greeted)
            status =
                rkv_handshake_take(&uplink->handshake, uplink->transport, &frame, &taken, error);
        if (status != RKV_OK)
            return status;
        if (taken) {
            rkv_handshake_send(&uplink->handshake, uplink->transport);
        } else if (frame.header.type == RKV_FRAME_GOODBYE) {
            status = refusal(RKV_UNAVAILABLE, frame.data, error);
        } else if (frame.header.type == RKV_FRAME_PING && uplink->pinging) {
            uplink->pinging = false;
            if (uplink->adopts_clock)
                status = rkv_uplink_compare_clocks(uplink, uplink->pinged_clock_ms,
                                                   frame.header.number, error);
        } else {
            status = take_reply(uplink, &frame, error);
        }
        link->ops->consume(link);
        if (status != RKV_OK || (!uplink->awaiting && uplink->reply.data))
            return status;
    }
    return RKV_OK;
}

static void send_due(struct rkv_uplink *uplink, uint64_t now_ns)
{
    uplink->acking |= uplink->next_ack && uplink->next_ack(uplink, &uplink->ack);
    if (uplink->acking)
        uplink->acking = !send_frame(
            uplink, &(struct rkv_frame){.header = {.type = RKV_FRAME_ACK, .version = uplink->ack}});
    if (uplink->pinging || now_ns < uplink->pinged_ns + lease_ns(uplink) / PINGS_PER_LEASE)
        return;
    uplink->pinged_clock_ms = rkv_server_ms();
    uplink->pinging =
        send_frame(uplink, &(struct rkv_frame){.header = {.type = RKV_FRAME_PING, .id = PING_ID}});
    if (uplink->pinging)
        uplink->pinged_ns = now_ns;
}

static enum rkv_status tend(void *context, bool *idle, struct rkv_error *error)
{
    struct rkv_uplink *uplink = context;
    struct rkv_transport *transport = uplink->transport;
    bool was_connected = transport->link;
    enum rkv_status status = transport->ops->progress(transport, true, error);
    struct rkv_link *link = transport->link;
    *idle &= was_connected || !link;
    if (status == RKV_OK && link)
        status = take_frames(uplink, idle, error);
    uint64_t now_ns = rkv_now_ns();
    if (status == RKV_OK && uplink->greeted)
        send_due(uplink, now_ns);
    else if (status == RKV_OK)
        rkv_handshake_send(&uplink->handshake, transport);
    if (status == RKV_OK && link)
        status = link->ops->flush(link, error);
    if (status == RKV_OK &&
        now_ns > rkv_max(uplink->heard_ns, uplink->pinged_ns) + lease_ns(uplink))
        status = rkv_fail(error, RKV_TIMEOUT, "it does not answer");
    if (status == RKV_OK && *idle)
        status = transport->ops->arm(transport, idle, error);
    return status;
}

static enum rkv_status await_reply(struct rkv_uplink *uplink, size_t reply_bytes_max,
                                   struct rkv_reply *reply, struct rkv_error *error)
{
    uint64_t look_ms = uplink->labour->chore.lease_ms / (2 * PINGS_PER_LEASE);
    enum rkv_status status = RKV_OK;
    uplink->awaiting = true;
    uplink->reply_bytes_max = reply_bytes_max;
    while (status == RKV_OK && uplink->awaiting)
        status = rkv_labour_wait(uplink->labour, look_ms, error);
    *reply = uplink->reply;
    uplink->reply = (struct rkv_reply){0};
    if (status == RKV_OK && reply->header.status != RKV_OK)
        status =
            refusal(reply->header.status, (struct rkv_bytes){reply->data, reply->bytes}, error);
    if (status != RKV_OK) {
        free(reply->data);
        reply->data = NULL;
    }
    return status;
}

enum rkv_status rkv_uplink_call(struct rkv_uplink *uplink, const struct rkv_frame *request,
                                size_t reply_bytes_max, struct rkv_reply *reply,
                                struct rkv_error *error)
{
    struct rkv_frame frame = *request;
    enum rkv_status status = RKV_OK;
    frame.header.id = CALL_ID;
    *reply = (struct rkv_reply){0};
    while (status == RKV_OK && !send_frame(uplink, &frame))
        status = rkv_labour_wait(uplink->labour, 1, error);
    return status == RKV_OK ? await_reply(uplink, reply_bytes_max, reply, error) : status;
}

/* ---- Connecting */

static enum rkv_status greet(struct rkv_uplink *uplink, struct rkv_error *error)
{
    struct rkv_reply reply;
    uplink->handshake = (struct rkv_handshake){0};
    enum rkv_status status = await_reply(uplink, RKV_GREETING_BYTES_MAX, &reply, error);
    if (status != RKV_OK)
        return status;
    struct rkv_welcome welcome = {0};
    memcpy(&welcome, reply.data, rkv_min(reply.bytes, sizeof welcome));
    free(reply.data);
    if (welcome.magic != RKV_PROTOCOL_MAGIC || !welcome.leased)
        return rkv_fail(error, RKV_PROTOCOL, "it is no member of an rdmakv cluster");
    uplink->serves_rdma = welcome.serves_rdma;
    uplink->greeted = true;
    return RKV_OK;
}

void rkv_uplink_close(struct rkv_uplink *uplink)
{
    if (uplink->transport)
        uplink->transport->ops->close(uplink->transport, false);
    free(uplink->reply.data);
    uplink->reply = (struct rkv_reply){0};
    uplink->transport = NULL;
    uplink->greeted = uplink->pinging = uplink->awaiting = uplink->acking = false;
    uplink->labour->tend = NULL;
}

static enum rkv_status dial(struct rkv_uplink *uplink, const struct sockaddr *address, bool rdma,
                            struct rkv_error *error)
{
    struct rkv_labour *labour = uplink->labour;
    uint64_t extra_ns = rdma ? RDMA_DIAL_MS_MIN * RKV_NS_PER_MS : 0;
    uplink->heard_ns = rkv_now_ns() + extra_ns;
    enum rkv_status status =
        rdma ? rkv_rdma_transport_open(address, uplink->heard_ns, &uplink->transport, error)
             : rkv_tcp_transport_open(address, &uplink->transport, error);
    if (status != RKV_OK)
        return status;
    uplink->transport->secret = uplink->secrets.count ? uplink->secrets.list : NULL;
    labour->tend = tend;
    labour->context = uplink;
    labour->fd = uplink->transport->fd;
    status = greet(uplink, error);
    if (status != RKV_OK)
        rkv_uplink_close(uplink);
    return status;
}

/* TCP first, since it tells at once whether the source is there and has an adapter. */
static enum rkv_status choose_transport(struct rkv_uplink *uplink, const struct sockaddr *address,
                                        struct rkv_error *error)
{
    uint64_t choice = uplink->labour->options->config->peer_transport;
    enum rkv_status status = dial(uplink, address, choice == RKV_PEERS_RDMA, error);
    if (status != RKV_OK || choice != RKV_PEERS_AUTO || !uplink->serves_rdma)
        return status;
    rkv_uplink_close(uplink);
    status = dial(uplink, address, true, error);
    if (status == RKV_OK || status == RKV_CANCELLED)
        return status;
    rkv_report(RKV_WARNING, "using TCP to %s, since RDMA failed: %s", uplink->labour->chore.source,
               error->text);
    return dial(uplink, address, false, error);
}

enum rkv_status rkv_uplink_open(struct rkv_uplink *uplink, struct rkv_error *error)
{
    struct rkv_labour *labour = uplink->labour;
    struct rkv_shard source;
    char port[8];
    enum rkv_status status = rkv_shard_parse(labour->chore.source, &source, error);
    if (status != RKV_OK)
        return status;
    rkv_format(port, sizeof port, "%u", source.port);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *all;
    rkv_labour_step_aside(labour, true);
    int code = getaddrinfo(source.host, port, &hints, &all);
    rkv_labour_step_aside(labour, false);
    if (code)
        return rkv_fail(error, RKV_UNAVAILABLE, "%s", gai_strerror(code));

    const char *secret_file = labour->options->config->secret_file;
    if (*secret_file)
        status = rkv_secrets_read(secret_file, &uplink->secrets, error);
    labour->progress.dials++;
    for (const struct addrinfo *found = status == RKV_OK ? all : NULL; found;
         found = found->ai_next)
        if ((status = choose_transport(uplink, found->ai_addr, error)) == RKV_OK)
            break;
    freeaddrinfo(all);
    rkv_secret_wipe(&uplink->secrets, sizeof uplink->secrets);
    if (status == RKV_OK)
        labour->progress.transport = uplink->transport->name;
    return status;
}
