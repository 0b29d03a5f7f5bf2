/* A connection's turns and its end. */
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/frontend/redis/commands/commands.h"
#include "server/runtime/report.h"
#include "server/shards/check.h"

#define CALLS_MAX 1024
#define PIECES_PER_SEND 16

/* Past either, a client's commands wait. */
#define UNSENT_BYTES_MAX RKV_MIB
#define CALL_BYTES_MAX (16 * RKV_MIB)
#define LEAN_BYTES_MAX (RKV_RESP_OWN_BYTES / 4) /* for both, where there is no more to be had */

static void refuse(int fd, enum rkv_status status, const char *why)
{
    (void)status;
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
        refuse(client->fd, status,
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

static void accept_client(const struct rkv_frontend *frontend, struct rkv_worker *worker, int fd,
                          enum rkv_transport_kind via, const char *name)
{
    (void)via;
    struct rkv_resp *resp = frontend->context;
    struct rkv_resp_client *client = malloc(sizeof *client);
    if (!client) {
        refuse(fd, RKV_NO_RESOURCES, "the server is out of memory");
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
    rkv_format(client->address, sizeof client->address, "%s", name + strlen("redis://"));
    rkv_worker_post(worker, &client->start);
}

struct rkv_frontend rkv_resp_frontend(struct rkv_resp *resp)
{
    return (struct rkv_frontend){.context = resp,
                                 .scheme = "redis",
                                 .refusals = rkv_native_frontend(resp->service).refusals,
                                 .accept = accept_client,
                                 .refuse = refuse};
}

/* Once a turn, and in most turns it is 0 before and after. Refused commands are as good as gone. */
void rkv_client_count_heap(struct rkv_resp_client *client)
{
    const struct rkv_input *in = &client->in;
    uint64_t bytes = in->capacity + (in->refusal ? 0 : in->ahead.heap_bytes) +
                     client->out.heap_bytes + client->call_bytes + client->multi.bytes;
    if (bytes != client->counted_bytes)
        rkv_resp_memory_count(&client->desk->resp->memory, client->counted_bytes, bytes);
    client->counted_bytes = bytes;
}

uint64_t rkv_client_allowance(const struct rkv_resp_client *client)
{
    return client->access == RKV_ACCESS_NONE ? RKV_RESP_OWN_BYTES
                                             : client->desk->resp->memory.request_bytes_max;
}

bool rkv_client_is_backlogged(const struct rkv_resp_client *client)
{
    /* A long value that is coming in or going out pins the arena. So the one is finished, and the
     * next command waits for the other. */
    if (client->out.bytes + client->call_bytes < LEAN_BYTES_MAX || client->in.upload)
        return false;
    if (client->out.holds || client->access == RKV_ACCESS_NONE ||
        rkv_resp_memory_is_scarce(&client->desk->resp->memory))
        return true;
    /* Of a pipeline that is not read, the commands or the replies must be kept. Running on while
     * the replies are the smaller costs at most twice the better choice. */
    return client->out.bytes >= rkv_max(UNSENT_BYTES_MAX, client->in.ahead.bytes) ||
           client->call_bytes >= CALL_BYTES_MAX;
}

bool rkv_client_may_run(const struct rkv_resp_client *client)
{
    return !client->blocker && !client->leaving && !client->parking && !client->in.refusal &&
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

void rkv_client_dismiss(struct rkv_resp_client *client)
{
    client->leaving = true;
    client->stalled_ticks = 0;
    rkv_input_release(client);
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
    rkv_client_count_heap(client);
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
    client->sent_ns = rkv_worker_turn_ns(client->desk->worker);
    rkv_output_consume(&client->out, (uint64_t)sent);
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
    return shutdown(client->fd, SHUT_WR) == 0;
}

static void plan_next_turn(struct rkv_resp_client *client, enum sent sent)
{
    enum rkv_read_plan reading = rkv_receive_plan(client);
    if (sent == SENT_SOME || reading > RKV_READ_LATER || rkv_input_has_work(client)) {
        rkv_client_wake(client);
    } else if ((client->parking || reading == RKV_READ_LATER) && rkv_list_empty(&client->turn)) {
        rkv_list_append(&client->desk->parked, &client->turn);
        client->parked = true;
    }
}

void rkv_client_serve(struct rkv_resp_client *client)
{
    struct rkv_error error;
    /* A static shard runs nothing until it has compared its map with the others'. */
    client->parking = rkv_shard_check_is_starting(client->desk->resp->options.shard_check);
    client->parked = false;
    if (client->call_count)
        rkv_resp_calls_advance(client);
    rkv_input_run(client);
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
    if (sent == SENT_ENOUGH && !client->watching_room && watch(client, true, &error) != RKV_OK) {
        rkv_client_close(client, error.text);
        return;
    }
    rkv_client_count_heap(client);
    plan_next_turn(client, sent);
}

void rkv_client_rest(struct rkv_resp_client *client)
{
    struct rkv_error error;
    if (client->watching_room && !client->out.bytes && watch(client, false, &error) != RKV_OK)
        rkv_client_close(client, error.text);
}
