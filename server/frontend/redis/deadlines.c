/* When the server gives up on a client, and how a connection ends without losing replies. */
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "common/base/clock.h"
#include "server/frontend/redis/commands/commands.h"
#include "server/runtime/report.h"

/* A client that holds arena memory, or much heap, has stalled unless it moves this much within the
 * stall timeout, or sooner while others wait for what it holds. */
#define HOLDING_PROGRESS_BYTES RKV_MIB
#define ARENA_WANTED_TICKS (2000 / RKV_TICK_MS)
#define HEAP_WANTED_TICKS (1000 / RKV_TICK_MS)
#define HEAP_WANTED_PARTS 16 /* it must also move one such part of its heap */
#define STOPPING_TICKS (5000 / RKV_TICK_MS)
#define STRANGER_TICKS_MAX (10000 / RKV_TICK_MS)
#define QUIET_NS (500 * RKV_NS_PER_MS)

#define HOLDS_HEAP "it holds memory that other clients need (raise --resp-memory)"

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

/* Counts a tick against it if the server has been waiting for it, and it has moved too little. */
static bool has_stalled(struct rkv_resp_client *client, bool blamed)
{
    const struct rkv_input *in = &client->in;
    uint64_t heap_bytes = client->counted_bytes;
    bool sending = client->out.bytes;
    bool awaits_value = !in->readable && rkv_receive_awaits_value(client);
    bool its_turn = sending || awaits_value || (!client->call_count && !client->parking);
    bool holding = client->out.holds || in->upload || heap_bytes > HOLDING_PROGRESS_BYTES || blamed;
    uint64_t due =
        rkv_max(holding ? HOLDING_PROGRESS_BYTES : 1, blamed ? heap_bytes / HEAP_WANTED_PARTS : 0);
    if (!its_turn || !(sending || in->end > in->start || holding) || client->moved_bytes >= due) {
        client->stalled_ticks = 0;
        client->moved_bytes = 0;
        return false;
    }
    /* If it is waiting for a turn, the delay is the server's. */
    bool stalled = rkv_list_empty(&client->turn) || client->parked;
    client->stalled_ticks += stalled;
    return stalled;
}

/* NULL unless it is to be cut off. */
static const char *check_progress(struct rkv_resp_client *client)
{
    const struct rkv_resp *resp = client->desk->resp;
    bool blamed = rkv_resp_memory_blames(&resp->memory, client->counted_bytes);
    if (!has_stalled(client, blamed))
        return NULL;
    unsigned ticks = client->stalled_ticks;
    if (blamed && ticks > HEAP_WANTED_TICKS)
        return client->out.bytes ? "it is not reading its replies, and " HOLDS_HEAP
                                 : "its request or transaction is unfinished, and " HOLDS_HEAP;
    bool wanted =
        (client->out.holds || client->in.upload) && rkv_engine_contended(resp->options.engine);
    if (ticks <= resp->options.stall_ticks && !(wanted && ticks > ARENA_WANTED_TICKS) &&
        !(resp->draining && ticks > STOPPING_TICKS))
        return NULL;
    return client->out.bytes ? "it has stopped reading its replies"
                             : "the rest of its request did not arrive in time";
}

/* The wait for the store has no limit, since a command that it has taken must be answered. */
static bool is_overdue(struct rkv_resp_client *client)
{
    const struct rkv_resp *resp = client->desk->resp;
    client->closing_ticks += client->shut || (resp->draining && !client->call_count);
    return client->closing_ticks > resp->options.stall_ticks ||
           (client->shut && resp->draining && client->closing_ticks > STOPPING_TICKS);
}

static bool stays_a_stranger(struct rkv_resp_client *client)
{
    client->stranger_ticks = client->access == RKV_ACCESS_NONE ? client->stranger_ticks + 1 : 0;
    return client->stranger_ticks >
           rkv_min(STRANGER_TICKS_MAX, client->desk->resp->options.stall_ticks);
}

/* It is told why, if that can be done without the memory that it holds. */
static void cut_off(struct rkv_resp_client *client, const char *why)
{
    const struct rkv_resp *resp = client->desk->resp;
    const struct rkv_input *in = &client->in;
    rkv_resp_count(client->desk, RKV_RESP_STALLS);
    if (rkv_resp_memory_blames(&resp->memory, client->counted_bytes) && client->out.bytes &&
        !in->refusal && in->ahead.bytes > client->out.heap_bytes / 2) {
        rkv_input_refuse_rest(client, RKV_REFUSAL_SCARCE);
    } else if (!client->out.bytes && !client->call_count && !client->leaving) {
        rkv_report(RKV_WARNING, "closing redis://%s: %s", client->address, why);
        rkv_reply_error(&client->out, "ERR closing the connection: %s", why);
        rkv_client_dismiss(client);
    } else {
        rkv_client_close(client, why);
        return;
    }
    rkv_client_count_heap(client);
    rkv_client_wake(client);
}

void rkv_client_tick(struct rkv_resp_client *client)
{
    if (client->fd < 0)
        return;
    if (atomic_load_explicit(&client->killed, memory_order_relaxed) ||
        rkv_client_has_left(client) || is_overdue(client)) {
        rkv_client_close(client, client->closing_ticks && client->out.bytes
                                     ? "it did not read its replies before the server stopped"
                                     : NULL);
        return;
    }
    const char *why = check_progress(client);
    bool is_stranger = stays_a_stranger(client);
    if (is_stranger && client->leaving)
        rkv_client_close(client, NULL);
    else if (is_stranger)
        cut_off(client, "it did not authenticate in time");
    else if (why)
        cut_off(client, why);
    else
        rkv_client_rest(client);
}
