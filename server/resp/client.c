/* A connection's turns, its limits and its end. */
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/report.h"
#include "server/resp/commands/commands.h"

#define CALLS_MAX 1024
#define PIECES_PER_SEND 16

/* Many clients send a whole pipeline before they read, so they must be able to get far ahead. */
#define BACKLOG_BYTES_MAX (16 * RKV_MIB)

/* What every client may have, however much the others have taken. */
#define OWN_BYTES (256 * RKV_KIB)

/* A client that holds arena memory, or more than its own heap, has stalled unless it moves this
 * much within the stall timeout, or within two seconds while others wait for the arena's. */
#define HOLDING_PROGRESS_BYTES RKV_MIB
#define CONTENDED_TICKS (2000 / RKV_TICK_MS)
#define STRANGER_TICKS_MAX (10000 / RKV_TICK_MS)

void rkv_resp_refuse(int fd, const char *why)
{
    char line[RKV_ERROR_BYTES];
    size_t length = rkv_format(line, sizeof line, "-ERR %s\r\n", why);
    (void)send(fd, line, length, MSG_NOSIGNAL); /* a courtesy, to a peer that may be gone */
    close(fd);
}

void rkv_client_wake(struct rkv_resp_client *client)
{
    if (!rkv_list_empty(&client->turn))
        return;
    rkv_list_append(&client->desk->woken, &client->turn);
    rkv_worker_wake_within(client->desk->worker, 0);
}

static void ready(void *context, uint32_t events)
{
    struct rkv_resp_client *client = context;
    client->in.readable |= events != POLLOUT;
    client->in.hung_up |= (events & (POLLRDHUP | POLLHUP | POLLERR)) != 0;
    rkv_client_wake(client);
}

/* Room to write is watched only for a client that has fallen behind: otherwise each reply that it
 * read would wake the worker. */
static enum rkv_status watch(struct rkv_resp_client *client, bool room, struct rkv_error *error)
{
    struct rkv_loop *loop = rkv_worker_loop(client->desk->worker);
    rkv_loop_unwatch(loop, client->watch);
    client->watch = NULL;
    client->watching_room = room;
    return rkv_loop_watch(loop, client->fd, POLLIN | POLLRDHUP | (room ? POLLOUT : 0), ready,
                          client, &client->watch, error);
}

static void start(struct rkv_task *task)
{
    struct rkv_resp_client *client = RKV_CONTAINER(task, struct rkv_resp_client, start);
    struct rkv_resp_desk *desk = client->desk;
    struct rkv_error error;
    enum rkv_status status = rkv_service_admit(desk->resp->service, desk->worker, &error);
    if (status != RKV_OK) {
        rkv_report(RKV_WARNING, "refusing redis://%s: %s", client->address, error.text);
        rkv_resp_refuse(client->fd,
                        status == RKV_BUSY ? "max number of clients reached" : error.text);
        free(client);
        return;
    }
    rkv_resp_count(desk, RKV_RESP_CONNECTIONS);
    rkv_lock(&desk->mutex);
    rkv_list_append(&desk->clients, &client->node);
    rkv_unlock(&desk->mutex);
    if (watch(client, false, &error) != RKV_OK)
        rkv_client_close(client, error.text);
}

void rkv_resp_take(struct rkv_resp *resp, struct rkv_worker *worker, int fd, const char *address)
{
    struct rkv_resp_client *client = malloc(sizeof *client);
    if (!client) {
        rkv_resp_refuse(fd, "the server is out of memory");
        return;
    }
    struct rkv_resp_desk *desk = &resp->desks[rkv_worker_number(worker)];
    *client = (struct rkv_resp_client){.start.run = start,
                                       .desk = desk,
                                       .fd = fd,
                                       .access = rkv_first_access(resp),
                                       .slot = RKV_NO_SLOT,
                                       .in.starved = true,
                                       .out.spare = &desk->spare_part,
                                       .id = ++resp->last_id,
                                       .opened_ms = rkv_server_ms()};
    rkv_list_init(&client->turn);
    rkv_list_init(&client->calls);
    rkv_format(client->address, sizeof client->address, "%s", address);
    rkv_worker_post(worker, &client->start);
}

static uint64_t heap_bytes(const struct rkv_resp_client *client)
{
    return client->in.capacity + client->out.heap_bytes + client->call_bytes + client->multi.bytes;
}

/* Once a turn, and in most turns it is 0 before and after. */
static void count_heap(struct rkv_resp_client *client)
{
    uint64_t bytes = heap_bytes(client);
    if (bytes != client->counted_bytes)
        client->desk->resp->heap_bytes += bytes - client->counted_bytes;
    client->counted_bytes = bytes;
}

uint64_t rkv_client_allowance(const struct rkv_resp_client *client)
{
    if (client->access == RKV_ACCESS_NONE)
        return OWN_BYTES;
    const struct rkv_resp *resp = client->desk->resp;
    uint64_t others = resp->heap_bytes - client->counted_bytes;
    uint64_t left = resp->heap_bytes_max - rkv_min(others, resp->heap_bytes_max);
    return rkv_min(rkv_max(left, OWN_BYTES), resp->request_bytes_max);
}

bool rkv_client_is_backlogged(const struct rkv_resp_client *client)
{
    /* A long value pins the arena until it is sent, so the next command waits for that. */
    uint64_t bytes = client->out.bytes + client->call_bytes;
    return bytes >= OWN_BYTES / 4 &&
           (client->out.holds ||
            bytes >= rkv_min(rkv_client_allowance(client) / 4, BACKLOG_BYTES_MAX));
}

bool rkv_client_may_run(const struct rkv_resp_client *client)
{
    return !client->blocker && !client->leaving && !client->parking &&
           client->call_count < CALLS_MAX && !rkv_client_is_backlogged(client) &&
           !atomic_load_explicit(&client->desk->resp->draining, memory_order_relaxed);
}

struct rkv_output *rkv_client_output(struct rkv_resp_client *client)
{
    struct rkv_output *out = &client->out;
    if (client->call_count)
        out = &RKV_CONTAINER(client->calls.previous, struct rkv_resp_call, node)->after;
    out->resp3 = client->resp3;
    return out;
}

void rkv_client_close(struct rkv_resp_client *client, const char *why)
{
    struct rkv_resp_desk *desk = client->desk;
    if (why)
        rkv_report(RKV_WARNING, "closing redis://%s: %s", client->address, why);
    rkv_loop_unwatch(rkv_worker_loop(desk->worker), client->watch);
    rkv_service_leave(desk->resp->service);
    rkv_resp_count(desk, RKV_RESP_CLOSED);
    client->killed = true;
    close(client->fd);
    client->fd = -1;
    rkv_list_remove(&client->turn);
    rkv_input_release(client);
    rkv_output_clear(&client->out);
    rkv_multi_discard(client);
    rkv_client_reap(client);
}

void rkv_client_reap(struct rkv_resp_client *client)
{
    rkv_resp_calls_abandon(client);
    count_heap(client);
    if (client->call_count)
        return;
    rkv_lock(&client->desk->mutex);
    rkv_list_remove(&client->node);
    rkv_unlock(&client->desk->mutex);
    for (int i = 0; i < RKV_LABELS; i++)
        free(client->labels[i]);
    free(client);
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
    if (!message.msg_iovlen)
        return SENT_ALL;
    ssize_t sent = message.msg_iovlen == 1
                       ? send(client->fd, pieces[0].iov_base, pieces[0].iov_len, MSG_NOSIGNAL)
                       : sendmsg(client->fd, &message, MSG_NOSIGNAL);
    if (sent < 0)
        return errno == EAGAIN ? SENT_ENOUGH : errno == EINTR ? SENT_SOME : SENT_FAILED;
    client->moved_bytes += (uint64_t)sent;
    rkv_output_consume(&client->out, (uint64_t)sent);
    return client->out.bytes ? SENT_SOME : SENT_ALL;
}

void rkv_client_serve(struct rkv_resp_client *client)
{
    struct rkv_error error;
    client->parking = false;
    if (client->call_count)
        rkv_resp_calls_advance(client);
    bool more = rkv_input_run(client);
    if (client->out.failed) {
        rkv_client_close(client, "there is no memory for its replies");
        return;
    }
    bool was_held_up = !rkv_client_may_run(client);
    enum sent sent = send_replies(client);
    if (sent == SENT_FAILED || (client->leaving && sent == SENT_ALL && !client->call_count)) {
        rkv_client_close(client, NULL);
        return;
    }
    if (sent == SENT_ENOUGH && !client->watching_room && watch(client, true, &error) != RKV_OK) {
        rkv_client_close(client, error.text);
        return;
    }
    count_heap(client);
    if (more || sent == SENT_SOME || (was_held_up && rkv_client_may_run(client)))
        rkv_client_wake(client);
    else if (client->parking && rkv_list_empty(&client->turn))
        rkv_list_append(&client->desk->parked, &client->turn);
}

/* NULL unless it has stalled. */
static const char *check_progress(struct rkv_resp_client *client)
{
    const struct rkv_service_options *options = &client->desk->resp->options;
    bool sending = client->out.bytes;
    bool its_turn = sending || (!client->call_count && !client->parking);
    bool holds_arena = client->out.holds || client->in.upload;
    bool holding = holds_arena || heap_bytes(client) > HOLDING_PROGRESS_BYTES;
    bool receiving = client->in.end > client->in.start;
    if (!its_turn || !(sending || receiving || holding) ||
        client->moved_bytes >= (holding ? HOLDING_PROGRESS_BYTES : 1)) {
        client->stalled_ticks = 0;
        client->moved_bytes = 0;
        return NULL;
    }
    /* It is waiting for a turn, so the delay is the server's. */
    if (!rkv_list_empty(&client->turn) && !client->parking)
        return NULL;
    bool urgent = holds_arena && rkv_engine_contended(options->engine);
    if (++client->stalled_ticks <= options->stall_ticks &&
        !(urgent && client->stalled_ticks > CONTENDED_TICKS))
        return NULL;
    return sending ? "it has stopped reading its replies"
                   : "the rest of its request did not arrive in time";
}

void rkv_client_tick(struct rkv_resp_client *client)
{
    struct rkv_error error;
    if (client->fd < 0)
        return;
    if (atomic_load_explicit(&client->killed, memory_order_relaxed)) {
        rkv_client_close(client, NULL);
        return;
    }
    const char *why = check_progress(client);
    unsigned stranger_ticks =
        (unsigned)rkv_min(STRANGER_TICKS_MAX, client->desk->resp->options.stall_ticks);
    client->stranger_ticks = client->access == RKV_ACCESS_NONE ? client->stranger_ticks + 1 : 0;
    if (client->stranger_ticks > stranger_ticks)
        why = "it did not authenticate in time";
    if (why) {
        rkv_resp_count(client->desk, RKV_RESP_STALLS);
        if (!client->out.bytes && !client->call_count) {
            rkv_reply_error(&client->out, "ERR closing the connection: %s", why);
            send_replies(client);
        }
    } else if (client->watching_room && !client->out.bytes &&
               watch(client, false, &error) != RKV_OK) {
        why = error.text;
    }
    if (why)
        rkv_client_close(client, why);
}
