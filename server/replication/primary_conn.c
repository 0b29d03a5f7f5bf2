#include "server/replication/primary_conn.h"

#include <netdb.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/transport/name_query.h"
#include "server/config/tls.h"
#include "server/engine/hot_share.h"
#include "server/runtime/report.h"

#define PING_ID 2
#define FIRST_CALL_ID 3
#define PINGS_PER_LEASE 5
#define RDMA_DIAL_MS_MIN 2000
#define CLOCK_MS_MAX ((uint64_t)1 << 53)

static uint64_t lease_ns(const struct rkv_primary_conn *conn)
{
    return conn->run->job.lease_ms * RKV_NS_PER_MS;
}

static bool send_frame(struct rkv_primary_conn *conn, const struct rkv_frame *frame)
{
    struct rkv_link *link = conn->transport->link;
    size_t bytes = sizeof frame->header + frame->key.size + frame->data.size;
    void *out = link->ops->append(link, bytes);
    if (out)
        rkv_copy(rkv_frame_begin(out, frame->header, frame->key, frame->data.size), frame->data);
    return out;
}

enum rkv_status rkv_primary_conn_compare_clocks(struct rkv_primary_conn *conn, uint64_t asked_ms,
                                                int64_t source_ms, struct rkv_error *error)
{
    if ((uint64_t)source_ms > CLOCK_MS_MAX)
        return rkv_fail(error, RKV_PROTOCOL, "its clock is impossible");
    int64_t least = (int64_t)asked_ms - source_ms, most = (int64_t)rkv_server_ms() - source_ms;
    int64_t lead = least > 1 ? least - 1 : most < -1 ? most + 1 : 0;
    if (conn->adopts_clock) {
        rkv_server_clock_step(-lead);
        conn->pinged_clock_ms -= (uint64_t)lead;
    } else {
        conn->clock_lead_ms = lead;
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

static enum rkv_status begin_reply(struct rkv_primary_call *call, const struct rkv_frame *frame,
                                   struct rkv_error *error)
{
    call->header = frame->header;
    if (call->header.status != RKV_OK)
        call->header.size = frame->data.size;
    else if (call->header.size > call->bytes_max)
        return rkv_fail(error, RKV_PROTOCOL, "its reply is too long");
    size_t bytes = rkv_max(call->header.size, 1);
    if (call->memory.size >= bytes)
        return RKV_OK;
    free(call->memory.data);
    call->memory.data = malloc(bytes);
    call->memory.size = call->memory.data ? bytes : 0;
    return call->memory.data ? RKV_OK
                             : rkv_fail(error, RKV_NO_RESOURCES, "no memory for %s from it",
                                        rkv_size_text(bytes).text);
}

/* As each chunk is completed, and so is still in the processor's cache. */
static void digest_arrivals(struct rkv_primary_call *call)
{
    size_t end = call->awaited ? call->bytes - call->bytes % RKV_CHUNK_BYTES : call->bytes;
    struct rkv_bytes fresh = {(const char *)call->memory.data + call->digested_bytes,
                              end - call->digested_bytes};
    call->digest = rkv_value_digest(call->digest, fresh, (uint64_t)call->header.number);
    call->digested_bytes = end;
}

/* Sets *ended if that was the last frame of a reply. */
static enum rkv_status take_reply(struct rkv_primary_conn *conn, const struct rkv_frame *frame,
                                  bool *ended, struct rkv_error *error)
{
    const struct rkv_frame_header *header = &frame->header;
    uint32_t number = header->id - FIRST_CALL_ID;
    struct rkv_primary_call *call = number < RKV_CALLS_MAX ? conn->calls[number] : NULL;
    if (!call || !header->type || (header->type == RKV_FRAME_PIECE) != (call->header.type != 0))
        return rkv_fail(error, RKV_PROTOCOL, "it sent a frame that was not asked for");
    enum rkv_status status = call->header.type ? RKV_OK : begin_reply(call, frame, error);
    if (status != RKV_OK)
        return status;
    bool more = header->flags & RKV_FRAME_MORE;
    size_t left = call->header.size - call->bytes;
    if (more ? frame->data.size > left : frame->data.size != left)
        return rkv_fail(error, RKV_PROTOCOL, "its reply is not as long as it claims");
    rkv_copy((char *)call->memory.data + call->bytes, frame->data);
    call->bytes += frame->data.size;
    call->awaited = more;
    if (call->has_digest)
        digest_arrivals(call);
    if (!more)
        conn->calls[number] = NULL;
    *ended = !more;
    return RKV_OK;
}

static enum rkv_status take_frames(struct rkv_primary_conn *conn, bool *idle,
                                   struct rkv_error *error)
{
    struct rkv_link *link = conn->transport->link;
    struct rkv_frame frame;
    enum rkv_status status;
    bool ended = false;
    /* No more than a batch, so that pings and acknowledgements go out in between. */
    for (size_t bytes = 0; bytes < RKV_BATCH_BYTES; bytes += frame.header.bytes) {
        if ((status = link->ops->peek(link, &frame, error)) != RKV_OK)
            return status == RKV_NOT_FOUND ? RKV_OK : status;
        *idle = false;
        conn->heard_ns = rkv_now_ns();
        if (frame.header.type == RKV_FRAME_GOODBYE) {
            status = refusal(RKV_UNAVAILABLE, frame.data, error);
        } else if (frame.header.type == RKV_FRAME_PING && conn->pinging) {
            conn->pinging = false;
            if (conn->adopts_clock &&
                rkv_promises_make(conn->run->options.promises, conn->run->job.follow.term))
                conn->promise_ns = frame.header.version;
            if (conn->adopts_clock)
                status = rkv_primary_conn_compare_clocks(conn, conn->pinged_clock_ms,
                                                         frame.header.number, error);
            if (conn->adopts_clock)
                rkv_hot_share_take(conn->run->options.engine, frame.data);
        } else {
            status = take_reply(conn, &frame, &ended, error);
        }
        link->ops->consume(link);
        if (status != RKV_OK || ended)
            return status;
    }
    return RKV_OK;
}

static void send_due(struct rkv_primary_conn *conn, uint64_t now_ns)
{
    conn->acking |= conn->next_ack && conn->next_ack(conn, &conn->ack);
    struct rkv_frame ack = {
        .header = {.type = RKV_FRAME_ACK, .version = conn->ack, .size = conn->unstored_bytes}};
    if (conn->acking)
        conn->acking = !send_frame(conn, &ack);
    struct rkv_frame promise = {.header = {.type = RKV_FRAME_ACK,
                                           .version = RKV_ACK_PROMISE,
                                           .number = (int64_t)conn->promise_ns}};
    if (conn->promise_ns && send_frame(conn, &promise))
        conn->promise_ns = 0;
    if (conn->run->stopping && !conn->said_stopping)
        conn->said_stopping = send_frame(
            conn,
            &(struct rkv_frame){.header = {.type = RKV_FRAME_ACK, .version = RKV_ACK_STOPPING}});
    if (conn->pinging || now_ns < conn->pinged_ns + lease_ns(conn) / PINGS_PER_LEASE)
        return;
    conn->pinged_clock_ms = rkv_server_ms();
    conn->pinging =
        send_frame(conn, &(struct rkv_frame){.header = {.type = RKV_FRAME_PING, .id = PING_ID}});
    if (conn->pinging)
        conn->pinged_ns = now_ns;
}

static enum rkv_status exchange_frames(struct rkv_primary_conn *conn, bool *idle,
                                       struct rkv_error *error)
{
    struct rkv_transport *transport = conn->transport;
    enum rkv_status status = transport->ops->progress(transport, true, error);
    if (status == RKV_OK)
        status = take_frames(conn, idle, error);
    if (status != RKV_OK)
        return status;
    send_due(conn, rkv_now_ns());
    return transport->link->ops->flush(transport->link, error);
}

static enum rkv_status poll_connection(void *context, bool *idle, struct rkv_error *error)
{
    struct rkv_primary_conn *conn = context;
    enum rkv_status status;
    if (conn->greeted) {
        status = exchange_frames(conn, idle, error);
    } else {
        status = rkv_handshake_step(&conn->handshake, conn->transport, rkv_now_ns(), &conn->greeted,
                                    error);
        conn->heard_ns =
            rkv_max(conn->heard_ns, conn->greeted ? rkv_now_ns() : conn->handshake.asked_ns);
        *idle &= !conn->greeted;
    }
    if (status == RKV_OK &&
        rkv_now_ns() > rkv_max(conn->heard_ns, conn->pinged_ns) + rkv_patience_ns(lease_ns(conn)))
        status = rkv_fail(error, RKV_TIMEOUT, "it does not answer");
    if (status == RKV_OK && *idle)
        status = conn->transport->ops->arm(conn->transport, idle, error);
    return status;
}

enum rkv_status rkv_primary_conn_wait(struct rkv_primary_conn *conn, uint64_t ms,
                                      struct rkv_error *error)
{
    return rkv_repl_wait(conn->run, rkv_min(ms, conn->run->job.lease_ms / (2 * PINGS_PER_LEASE)),
                         error);
}

bool rkv_primary_conn_send(struct rkv_primary_conn *conn, const struct rkv_frame *request,
                           struct rkv_primary_call *call)
{
    uint32_t number = 0;
    while (number < RKV_CALLS_MAX && conn->calls[number])
        number++;
    RKV_ASSERT(number < RKV_CALLS_MAX);
    struct rkv_frame frame = *request;
    frame.header.id = FIRST_CALL_ID + number;
    call->awaited = send_frame(conn, &frame);
    conn->calls[number] = call->awaited ? call : NULL;
    return call->awaited;
}

enum rkv_status rkv_primary_call_status(const struct rkv_primary_call *call,
                                        struct rkv_error *error)
{
    if (call->header.status != RKV_OK)
        return refusal(call->header.status, (struct rkv_bytes){call->memory.data, call->bytes},
                       error);
    if (call->has_digest && call->digest != call->header.version)
        return rkv_fail(error, RKV_PROTOCOL, "a value was damaged on its way");
    return RKV_OK;
}

enum rkv_status rkv_primary_conn_call(struct rkv_primary_conn *conn,
                                      const struct rkv_frame *request,
                                      struct rkv_primary_call *call, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && !rkv_primary_conn_send(conn, request, call))
        status = rkv_primary_conn_wait(conn, 1, error);
    while (status == RKV_OK && call->awaited)
        status = rkv_primary_conn_wait(conn, UINT64_MAX, error);
    return status == RKV_OK ? rkv_primary_call_status(call, error) : status;
}

/* ---- Connecting */

void rkv_primary_conn_close(struct rkv_primary_conn *conn)
{
    if (conn->transport)
        conn->transport->ops->close(conn->transport, false);
    memset(conn->calls, 0, sizeof conn->calls);
    conn->transport = NULL;
    conn->greeted = conn->pinging = conn->acking = false;
    conn->promise_ns = 0;
    conn->run->poll = NULL;
}

static enum rkv_status open_tcp(struct rkv_primary_conn *conn, const struct sockaddr *address,
                                struct rkv_error *error)
{
    const struct rkv_config *config = conn->run->options.config;
    struct rkv_tls_files tls = rkv_config_tls_files(config);
    struct rkv_shard source;
    enum rkv_status status = rkv_shard_parse(conn->run->job.source, &source, error);
    if (status != RKV_OK)
        return status;
    return rkv_tcp_transport_open(address, source.host, rkv_config_has_tls(config) ? &tls : NULL,
                                  &conn->transport, error);
}

static enum rkv_status dial(struct rkv_primary_conn *conn, const struct sockaddr *address,
                            bool rdma, struct rkv_error *error)
{
    struct rkv_repl_run *run = conn->run;
    uint64_t extra_ns = rdma ? RDMA_DIAL_MS_MIN * RKV_NS_PER_MS : 0;
    conn->heard_ns = rkv_now_ns() + extra_ns;
    enum rkv_status status =
        rdma ? rkv_rdma_transport_open(address, conn->heard_ns, NULL, &conn->transport, error)
             : open_tcp(conn, address, error);
    if (status != RKV_OK)
        return status;
    conn->transport->secret = conn->secrets.count ? conn->secrets.list : NULL;
    run->poll = poll_connection;
    run->context = conn;
    run->fd = conn->transport->fd;
    conn->handshake = (struct rkv_handshake){0};
    while (status == RKV_OK && !conn->greeted)
        status = rkv_primary_conn_wait(conn, UINT64_MAX, error);
    rkv_handshake_end(&conn->handshake);
    if (status == RKV_OK && !conn->handshake.welcome.leased)
        status = rkv_fail(error, RKV_PROTOCOL, "it is no member of an rdmakv cluster");
    if (status != RKV_OK)
        rkv_primary_conn_close(conn);
    return status;
}

/* TCP first, since it tells at once whether the source is there and has an adapter. */
static enum rkv_status choose_transport(struct rkv_primary_conn *conn,
                                        const struct sockaddr *address, struct rkv_error *error)
{
    const struct rkv_config *config = conn->run->options.config;
    uint64_t choice = config->peer_transport;
    enum rkv_status status = dial(conn, address, choice == RKV_PEERS_RDMA, error);
    if (status != RKV_OK || choice != RKV_PEERS_AUTO || rkv_config_has_tls(config) ||
        !config->rdma || conn->handshake.welcome.serves_rdma != RKV_RDMA_SERVED)
        return status;
    rkv_primary_conn_close(conn);
    status = dial(conn, address, true, error);
    if (status == RKV_OK || status == RKV_CANCELLED)
        return status;
    rkv_report(RKV_WARNING, "using TCP to %s, since RDMA failed: %s", conn->run->job.source,
               error->text);
    return dial(conn, address, false, error);
}

enum rkv_status rkv_primary_conn_open(struct rkv_primary_conn *conn, struct rkv_error *error)
{
    struct rkv_repl_run *run = conn->run;
    struct rkv_shard source;
    enum rkv_status status = rkv_shard_parse(run->job.source, &source, error);
    if (status != RKV_OK)
        return status;
    struct rkv_name_query *query = NULL;
    const struct addrinfo *all = NULL;
    status = rkv_name_query_start(source.host, source.port, &query, error);
    while (status == RKV_OK && !rkv_name_query_done(query)) {
        uint64_t wake_ns = rkv_name_query_wake_ns(query);
        status = rkv_repl_wait(run, (wake_ns - rkv_min(wake_ns, rkv_now_ns())) / RKV_NS_PER_MS + 1,
                               error);
    }
    if (status == RKV_OK)
        status = rkv_name_query_result(query, &all, error);

    const char *secret_file = run->options.config->secret_file;
    if (status == RKV_OK && *secret_file)
        status = rkv_secrets_read(secret_file, &conn->secrets, error);
    run->report.dials++;
    for (const struct addrinfo *found = status == RKV_OK ? all : NULL; found;
         found = found->ai_next)
        if ((status = choose_transport(conn, found->ai_addr, error)) == RKV_OK)
            break;
    rkv_name_query_close(query, false);
    rkv_secret_wipe(&conn->secrets, sizeof conn->secrets);
    if (status == RKV_OK)
        run->report.transport = conn->transport->name;
    return status;
}
