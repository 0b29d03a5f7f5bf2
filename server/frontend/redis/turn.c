#include "server/frontend/redis/turn.h"

#include <errno.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "server/frontend/redis/databases.h"
#include "server/shards/check.h"

#define PIECES_PER_SEND 16
#define QUIET_NS (500 * RKV_NS_PER_MS)

static void ready(void *context, uint32_t events)
{
    struct rkv_resp_client *client = context;
    client->in.readable |= events != POLLOUT;
    client->in.hung_up |= (events & (POLLRDHUP | POLLHUP | POLLERR)) != 0;
    rkv_connection_wake(&client->base);
}

/* Room to write is watched only for a client that has fallen behind: otherwise each reply that it
 * read would wake the worker. */
bool rkv_client_watch(struct rkv_resp_client *client, bool room)
{
    struct rkv_error error;
    struct rkv_loop *loop = rkv_worker_loop(client->base.context->worker);
    rkv_loop_unwatch(loop, client->watch);
    client->watch = NULL;
    client->watching_room = room;
    if (rkv_loop_watch(loop, client->fd, POLLIN | POLLRDHUP | (room ? POLLOUT : 0), ready, client,
                       &client->watch, &error) == RKV_OK)
        return true;
    rkv_client_close(client, error.text);
    return false;
}

/* Closing a socket while its peer still sends resets it. That drops the replies that the peer's
 * host has yet to take, and fails the peer's send, so that it never reads the others. */
bool rkv_client_has_left(const struct rkv_resp_client *client)
{
    int unacknowledged = 0; /* the end of the stream counts as one */
    if (!client->shut || client->in.ended)
        return client->shut;
    return rkv_now_ns() - client->received_ns >= QUIET_NS && !client->in.readable &&
           (ioctl(client->fd, SIOCOUTQ, &unacknowledged) != 0 || unacknowledged <= 1);
}

void rkv_client_dismiss(struct rkv_resp_client *client)
{
    client->leaving = true;
    client->stalled_ticks = 0;
    rkv_input_release(client);
}

void rkv_client_close(struct rkv_resp_client *client, const char *why)
{
    struct rkv_error failure;
    if (client->tls && rkv_tls_check(client->tls, &failure) != RKV_OK)
        why = failure.text;
    if (why)
        rkv_client_report_closing(client, why);
    rkv_loop_unwatch(rkv_worker_loop(client->base.context->worker), client->watch);
    rkv_connection_mark_closed(&client->base);
    if (client->tls)
        rkv_tls_finish(client->tls);
    close(client->fd);
    rkv_certificate_release(client->resp->service->certificate, client->tls);
    client->tls = NULL;
    rkv_input_release(client);
    rkv_output_clear(&client->out);
    rkv_multi_discard(client);
    rkv_client_reap(client);
}

enum sent {
    SENT_ALL,
    SENT_SOME, /* and the socket may take more */
    SENT_ENOUGH,
    SENT_FAILED,
};

static enum sent send_replies(struct rkv_resp_client *client)
{
    struct iovec pieces[PIECES_PER_SEND];
    struct msghdr message = {
        .msg_iov = pieces, .msg_iovlen = rkv_output_gather(&client->out, pieces, PIECES_PER_SEND)};
    if (!message.msg_iovlen && !(client->tls && rkv_tls_is_backlogged(client->tls)))
        return SENT_ALL;
    ssize_t sent = client->tls ? rkv_tls_send(client->tls, pieces, message.msg_iovlen)
                   : message.msg_iovlen == 1
                       ? send(client->fd, pieces[0].iov_base, pieces[0].iov_len, MSG_NOSIGNAL)
                       : sendmsg(client->fd, &message, MSG_NOSIGNAL);
    if (sent < 0)
        return errno == EAGAIN ? SENT_ENOUGH : errno == EINTR ? SENT_SOME : SENT_FAILED;
    client->moved_bytes += (uint64_t)sent;
    rkv_count_bytes(&client->base, RKV_COUNT_BYTES_OUT, (uint64_t)sent);
    client->sent_ns = rkv_worker_turn_ns(client->base.context->worker);
    /* TLS may report bytes that it took before the replies were thrown away. */
    rkv_output_consume(&client->out, rkv_min((uint64_t)sent, client->out.bytes));
    return client->out.bytes ? SENT_SOME : SENT_ALL;
}

/* Returns false if that failed. */
static bool shut_if_answered(struct rkv_resp_client *client)
{
    if (!client->leaving || client->shut || client->call_count)
        return true;
    rkv_multi_discard(client); /* not sooner: a WATCH that is under way looks at it */
    if (client->out.bytes)
        return true;
    client->shut = true;
    client->closing_ticks = 0;
    if (client->tls)
        rkv_tls_finish(client->tls);
    return shutdown(client->fd, SHUT_WR) == 0;
}

static void plan_next_turn(struct rkv_resp_client *client, enum sent sent)
{
    enum rkv_read_plan reading = rkv_receive_plan(client);
    if (sent == SENT_SOME || reading > RKV_READ_LATER || rkv_input_has_work(client)) {
        rkv_connection_wake(&client->base);
    } else if ((client->parking || reading == RKV_READ_LATER) &&
               !rkv_connection_has_turn(&client->base)) {
        rkv_context_park(client->base.context, &client->base.turn);
        client->parked = true;
    }
}

void rkv_client_serve(struct rkv_task *turn)
{
    struct rkv_resp_client *client = RKV_CONTAINER(turn, struct rkv_resp_client, base.turn);
    const struct rkv_service *service = client->base.service;
    /* A static shard runs nothing until it has compared its map with the others'. */
    client->parking =
        service->changing_databases || rkv_shard_check_is_starting(service->shard_check);
    client->parked = false;
    rkv_client_mark_reads(client);
    if (client->call_count)
        rkv_resp_calls_advance(client);
    rkv_input_run(client);
    if (client->database)
        rkv_client_count_reads(client);
    if (client->out.failed) {
        rkv_client_close(client, "there is no memory for its replies");
        return;
    }
    enum sent sent = send_replies(client);
    client->send_blocked = sent == SENT_ENOUGH;
    if (sent == SENT_FAILED || !shut_if_answered(client) || rkv_client_has_left(client)) {
        rkv_client_close(client, NULL);
        return;
    }
    if (sent == SENT_ENOUGH && !client->watching_room && !rkv_client_watch(client, true))
        return;
    rkv_client_count_heap(client);
    plan_next_turn(client, sent);
}
