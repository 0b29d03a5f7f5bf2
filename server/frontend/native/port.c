#include "server/frontend/native/port.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "server/frontend/native/dispatch.h"
#include "server/frontend/native/namespaces.h"
#include "server/frontend/native/order.h"
#include "server/frontend/native/stages.h"
#include "server/frontend/native/watch.h"
#include "server/frontend/renamer.h"
#include "server/net/socket_peer.h"
#include "server/replication/sender.h"
#include "server/runtime/report.h"

/* What one turn may cost, so that a busy connection delays the others little. A frame counts as
 * FRAME_COST bytes more than it has. */
#define TURN_BYTES (512 * RKV_KIB)
#define FRAME_COST RKV_KIB

#define PREFETCHED_KEYS 32

#define RENAMED "its namespace has been created, swapped or dropped"
/* The longest that a queue pair outlives a connection whose last frame has not arrived. */
#define LINGER_MS (4 * RKV_TICK_MS)

#define IDLE_TICKS (1000 / RKV_TICK_MS)

/* How long a server that is stopping goes on sending the values that were read. */
#define LAST_READS_NS RKV_NS_PER_S

/* At a take-over all clients wait meanwhile. So reads are soon left for the next server to answer;
 * but a handshake has a moment to end, since one that is cut short counts as a failed dial. */
#define HANDOVER_READS_NS (20 * RKV_NS_PER_MS)
#define HANDOVER_GREETING_NS (100 * RKV_NS_PER_MS)
#define HANDOVER_MAPPING_NS (30 * RKV_NS_PER_MS)

/* A connection's frames are left unread while it is at either limit. */
#define CALLS_MAX 1024
#define GETS_MAX 32
#define STREAM_PARTS 8 /* of the arena: while its streams pin less, they count as no gets */

static struct rkv_native_connection *native_of(struct rkv_connection *base)
{
    return RKV_CONTAINER(base, struct rkv_native_connection, base);
}

/* ---- A connection's end */

/* Tells the peer why, if it can. The connection may be freed on return. */
static void close_connection(struct rkv_native_connection *connection, enum rkv_status status,
                             const char *why)
{
    struct rkv_peer *peer = connection->peer;
    rkv_report(status == RKV_UNAVAILABLE ? RKV_DEBUG : RKV_WARNING, "closing %s: %s", peer->name,
               why);
    if (status == RKV_PROTOCOL)
        rkv_count(&connection->base, RKV_COUNT_PROTOCOL_ERRORS);
    if (!connection->said_goodbye)
        rkv_send_goodbye(connection->link, status, why);
    if (connection->binding.id && peer->via == RKV_VIA_RDMA && !peer->delivered(peer))
        rkv_renamer_allow_for_reads(connection->base.service->renamer, LINGER_MS);
    rkv_connection_mark_closed(&connection->base);
    peer->release(peer);
    connection->peer = NULL;
    connection->link = NULL;

    rkv_stages_close(connection);
    rkv_order_close(connection);
    if (connection->watch)
        rkv_native_watch_close(connection);
    if (connection->sender)
        rkv_sender_hang_up(connection->sender);
    if (connection->upload.call)
        rkv_call_close(connection->upload.call);
    connection->upload.call = NULL;
    for (struct rkv_list *node; (node = rkv_list_take(&connection->replies));)
        rkv_call_close(RKV_CONTAINER(node, struct rkv_call, node));
    rkv_native_reap(connection);
}

/* Returns how many replies are left. With `drops_reads`, none of them is one that may be long: a
 * write's reply must not wait behind it, and a client can always read again. */
static unsigned count_replies(struct rkv_native_connection *connection, bool drops_reads)
{
    unsigned count = 0;
    RKV_LIST_EACH (node, &connection->replies) {
        struct rkv_call *call = RKV_CONTAINER(node, struct rkv_call, node);
        if (drops_reads &&
            (call->reply.type == RKV_FRAME_GET || call->reply.type == RKV_FRAME_SCAN)) {
            rkv_list_remove(node);
            rkv_call_close(call);
        } else {
            count++;
        }
    }
    return count;
}

/* A local client's dial also fails if the life page dies before it has mapped that. */
static bool may_be_dialling(const struct rkv_native_connection *connection, uint64_t now_ns)
{
    return !connection->greeted || connection->awaits_rings
               ? now_ns < connection->answered_ns + HANDOVER_GREETING_NS
               : now_ns < connection->shared_ns + HANDOVER_MAPPING_NS;
}

static void wind_down(struct rkv_connection *base)
{
    struct rkv_native_connection *connection = native_of(base);
    struct rkv_link *link = connection->link;
    struct rkv_peer *peer = connection->peer;
    uint64_t now_ns = rkv_now_ns();
    if (!connection->answered_ns)
        connection->answered_ns = now_ns;
    bool late = now_ns > connection->answered_ns +
                             (base->service->successor ? HANDOVER_READS_NS : LAST_READS_NS);
    if (base->service->successor && may_be_dialling(connection, now_ns))
        return;
    const char *why = connection->leaving ? RENAMED : RKV_SHUTTING_DOWN;
    if (!connection->greeted || connection->sender) {
        close_connection(connection, RKV_UNAVAILABLE, why);
        return;
    }
    if (connection->upload.call)
        rkv_call_close(connection->upload.call);
    connection->upload.call = NULL;
    if (connection->watch)
        rkv_native_watch_close(connection);

    /* However slow the disk, a request that it has is waited for. Only the peer has a deadline. */
    unsigned replies = count_replies(connection, late);
    if (connection->calls > replies)
        connection->answered_ns = now_ns;

    if (!connection->said_goodbye && connection->calls == 0 && !connection->awaits_rings)
        connection->said_goodbye = rkv_append_goodbye(link, RKV_UNAVAILABLE, RKV_FRAME_CLEAN, why);
    if (link->ops->flush(link, NULL) != RKV_OK ||
        now_ns > connection->answered_ns + RKV_STOPPING_PATIENCE_MS * RKV_NS_PER_MS ||
        (connection->said_goodbye && !link->ops->backlogged(link) &&
         (!peer->delivered || peer->delivered(peer))))
        close_connection(connection, RKV_UNAVAILABLE, why);
    else if (connection->leaving && !rkv_connection_has_turn(base))
        rkv_context_park(base->context, &base->turn);
    else if (replies > 0)
        rkv_connection_wake(base); /* No event announces the room that the flush made. */
}

/* ---- A turn */

static bool has_too_many_gets(const struct rkv_native_connection *connection)
{
    return connection->gets >= GETS_MAX &&
           (connection->gets - connection->streams >= GETS_MAX ||
            connection->stream_bytes >
                rkv_engine_arena(connection->base.service->engine)->geometry.arena_bytes /
                    STREAM_PARTS);
}

static bool may_read(const struct rkv_native_connection *connection)
{
    return !connection->blocker && !connection->parked && !connection->awaits_rings &&
           connection->calls < CALLS_MAX && connection->lined_up < RKV_LINED_UP_MAX &&
           !has_too_many_gets(connection) &&
           (!rkv_is_winding_down(connection) || (!connection->greeted && !connection->leaving));
}

/* So that a batch's cache misses overlap. */
static void prefetch_keys(struct rkv_native_connection *connection)
{
    struct rkv_bytes keys[PREFETCHED_KEYS];
    uint64_t hashes[PREFETCHED_KEYS];
    size_t count = connection->link->ops->foresee(connection->link, keys, PREFETCHED_KEYS);
    if (count < 2)
        return;
    struct rkv_engine *engine = connection->base.service->engine;
    struct rkv_stored_key stored;
    for (size_t i = 0; i < count; i++) {
        if (connection->binding.id && keys[i].size <= RKV_KEY_BYTES_MAX)
            keys[i] = rkv_key_store(connection->binding.id, keys[i], &stored);
        hashes[i] = rkv_engine_hash(engine, keys[i]);
    }
    rkv_engine_prefetch(engine, hashes, count);
}

/* These three set *bytes to the length of the frame that they moved; to 0 if there was none. */
static enum rkv_status send_frame(struct rkv_native_connection *connection, size_t *bytes,
                                  struct rkv_error *error)
{
    struct rkv_link *link = connection->link;
    *bytes = rkv_send_reply_frame(connection);
    enum rkv_status status = *bytes ? RKV_OK : link->ops->flush(link, error);
    if (!*bytes && status == RKV_OK)
        *bytes = rkv_send_reply_frame(connection);
    connection->moved_bytes += *bytes;
    return status;
}

static enum rkv_status take_frame(struct rkv_native_connection *connection, size_t *bytes,
                                  struct rkv_error *error)
{
    struct rkv_link *link = connection->link;
    *bytes = 0;
    if (!may_read(connection))
        return RKV_OK;
    if (link->ops->foresee)
        prefetch_keys(connection);
    struct rkv_frame frame;
    enum rkv_status status = link->ops->peek(link, &frame, error);
    if (status != RKV_OK)
        return status == RKV_NOT_FOUND ? RKV_OK : status;
    status = rkv_dispatch(connection, &frame, error);
    if (status == RKV_OK && !connection->blocker && !connection->parked) {
        link->ops->consume(link);
        *bytes = frame.header.bytes;
        /* Requests must not keep a reply alive that nobody reads. */
        connection->moved_bytes += rkv_list_empty(&connection->replies) ? *bytes : 0;
    }
    return status;
}

/* Replies go first, so a client that does not read them is held back. But a stream takes turns with
 * the requests. */
static enum rkv_status move_frame(struct rkv_native_connection *connection, size_t *bytes,
                                  struct rkv_error *error)
{
    if (rkv_list_empty(&connection->replies))
        return take_frame(connection, bytes, error);
    if (!RKV_CONTAINER(connection->replies.next, struct rkv_call, node)->is_stream)
        return send_frame(connection, bytes, error);
    bool reads = !connection->read_last;
    enum rkv_status status = (reads ? take_frame : send_frame)(connection, bytes, error);
    if (status == RKV_OK && !*bytes) {
        reads = !reads;
        status = (reads ? take_frame : send_frame)(connection, bytes, error);
    }
    connection->read_last = reads;
    return status;
}

static void change_link(struct rkv_native_connection *connection)
{
    if (!rkv_list_empty(&connection->replies) ||
        connection->link->ops->backlogged(connection->link))
        return;
    connection->peer->use_rings(connection->peer);
    connection->link = connection->peer->link;
    connection->awaits_rings = false;
    connection->shared_ns = rkv_now_ns();
    rkv_lock(&connection->base.context->mutex);
    connection->base.read_counts = rkv_ring_link_read_counts(connection->link);
    connection->base.local_hits.recent = rkv_ring_link_recent_hits(connection->link);
    rkv_unlock(&connection->base.context->mutex);
}

/* Sets *unblocked if replies were waiting for room and the flush has emptied the link: no event
 * will announce that room. */
static enum rkv_status end_turn(struct rkv_native_connection *connection, bool *unblocked,
                                struct rkv_error *error)
{
    struct rkv_link *link = connection->link;
    bool blocked = !rkv_list_empty(&connection->replies) && link->ops->backlogged(link);
    enum rkv_status status = link->ops->flush(link, error);
    *unblocked = blocked && !link->ops->backlogged(link);
    return status;
}

static void serve(struct rkv_task *turn)
{
    struct rkv_native_connection *connection =
        RKV_CONTAINER(turn, struct rkv_native_connection, base.turn);
    struct rkv_error error;
    enum rkv_status status = RKV_OK;
    size_t bytes = 1;
    bool unblocked = false;
    connection->parked = false;
    /* Once a turn is enough, since a change waits for the turn that is running. */
    if (rkv_has_namespace(connection))
        (void)rkv_connection_is_renamed(&connection->base);
    for (uint64_t cost = 0; status == RKV_OK && bytes && cost < TURN_BYTES;
         cost += bytes + FRAME_COST) {
        status = move_frame(connection, &bytes, &error);
        if (connection->sender && bytes)
            rkv_sender_hear(connection->sender);
    }
    if (status == RKV_OK && connection->stages)
        rkv_stages_advance(connection);
    if (status == RKV_OK)
        status = end_turn(connection, &unblocked, &error);
    if (status == RKV_OK && connection->awaits_rings)
        change_link(connection);
    if (status == RKV_OK && connection->peer->served)
        status = connection->peer->served(connection->peer, &error);
    if (status != RKV_OK) {
        close_connection(connection, status, error.text);
        return;
    }
    connection->idle_ticks = 0;
    if (bytes || unblocked)
        rkv_connection_wake(&connection->base);
    else if (connection->parked && !rkv_connection_has_turn(&connection->base))
        rkv_context_park(connection->base.context, turn);
    if (connection->leaving)
        wind_down(&connection->base);
}

/* ---- Deadlines */

static bool replies_hold_memory(const struct rkv_native_connection *connection)
{
    RKV_LIST_EACH (node, &connection->replies) {
        const struct rkv_call *call = RKV_CONTAINER(node, struct rkv_call, node);
        if (call->has_request && call->request.pin)
            return true;
    }
    return false;
}

/* Counts a tick against a transfer that is `under_way`, unless it has moved enough. */
static bool has_stalled(const struct rkv_native_connection *connection, bool under_way,
                        bool holds_memory, uint64_t *bytes, unsigned *ticks)
{
    bool moving = !under_way || *bytes >= (holds_memory ? RKV_HOLDING_PROGRESS_BYTES : 1);
    if (!moving && !rkv_transfer_is_overdue(connection->base.service, ++*ticks, holds_memory))
        return false;
    *bytes = *ticks = 0;
    if (!moving)
        rkv_count(&connection->base, RKV_COUNT_STALLS);
    return !moving;
}

static void tick(struct rkv_connection *base)
{
    struct rkv_native_connection *connection = native_of(base);
    if (!connection->greeted) {
        if (rkv_handshake_is_overdue(base->service, ++connection->stalled_ticks))
            close_connection(connection, RKV_TIMEOUT, "it did not greet in time");
        return;
    }
    if (++connection->idle_ticks == IDLE_TICKS && connection->peer->idle)
        connection->peer->idle(connection->peer);
    if (connection->watch)
        rkv_native_watch_tick(connection);

    bool sending = !rkv_list_empty(&connection->replies) ||
                   connection->link->ops->backlogged(connection->link);
    struct rkv_call *upload = sending || may_read(connection) ? connection->upload.call : NULL;
    bool staging = rkv_stages_await_client(connection) && !connection->blocker;
    bool upload_holds = staging || (upload && upload->request.pin);
    if (has_stalled(connection, sending, upload_holds || replies_hold_memory(connection),
                    &connection->moved_bytes, &connection->stalled_ticks)) {
        close_connection(connection, RKV_TIMEOUT, "it has stopped reading its replies");
        return;
    }
    if (!has_stalled(connection, upload || staging, upload_holds, &connection->uploaded_bytes,
                     &connection->upload_stalled_ticks))
        return;
    if (upload) {
        rkv_fail(&upload->request.error, RKV_TIMEOUT,
                 "the rest of the value did not arrive in time, and nothing was stored");
        rkv_upload_refuse(connection, RKV_TIMEOUT);
    } else {
        rkv_stages_drop(connection);
    }
    rkv_connection_wake(base);
}

/* ---- The start */

static enum rkv_status open_connection(const struct rkv_frontend *frontend,
                                       struct rkv_worker *worker, struct rkv_peer *peer,
                                       struct rkv_connection **connection, struct rkv_error *error)
{
    static const struct rkv_connection_ops ops = {RKV_PORT_NATIVE, serve, tick, wind_down,
                                                  rkv_connection_is_renamed};
    const struct rkv_service *service = frontend->context;
    struct rkv_native_connection *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail_no_memory(error);
    *made = (struct rkv_native_connection){.peer = peer, .link = peer->link};
    enum rkv_status status = rkv_connection_admit(
        &made->base, &ops, &service->contexts[rkv_worker_number(worker)], error);
    if (status != RKV_OK) {
        free(made);
        return status;
    }
    rkv_admission_begin(made);
    rkv_list_init(&made->replies);
    rkv_list_init(&made->reading);
    rkv_list_init(&made->line);
    rkv_connection_wake(&made->base);
    *connection = &made->base;
    return RKV_OK;
}

struct rkv_frontend rkv_native_frontend(struct rkv_service *service)
{
    /* So that these show in the stats from the start, with a count of 0. */
    for (unsigned type = 0; type < RKV_METER_COMMANDS_MAX; type++)
        if (type != RKV_FRAME_PIECE)
            service->contexts[0].meter.rows[RKV_PORT_NATIVE][type].name = rkv_frame_name(type);
    return (struct rkv_frontend){.context = service,
                                 .scheme = service->certificate ? "tls" : "tcp",
                                 .certificate = service->certificate,
                                 .refusals = &service->refusals,
                                 .accept = rkv_socket_peer_start,
                                 .refuse = rkv_socket_peer_refuse,
                                 .open = open_connection,
                                 .wake = rkv_connection_wake};
}
