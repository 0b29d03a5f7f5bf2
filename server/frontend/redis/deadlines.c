#include "server/frontend/redis/deadlines.h"

#include "server/frontend/redis/carry.h"

/* How long a client may stall while others wait for the heap that it holds. */
#define HEAP_WANTED_TICKS (1000 / RKV_TICK_MS)
#define HEAP_WANTED_PARTS 16 /* it must also move one such part of its heap */
#define STOPPING_TICKS (5000 / RKV_TICK_MS)

#define HOLDS_HEAP "it holds memory that other clients need (raise --resp-memory)"

/* Counts a tick against it if the server has been waiting for it, and it has moved too little. */
static bool has_stalled(struct rkv_resp_client *client, bool blamed)
{
    const struct rkv_input *in = &client->in;
    uint64_t heap_bytes = client->counted_bytes;
    bool sending = client->out.bytes;
    bool awaits_value = !in->readable && rkv_receive_awaits_value(client);
    bool its_turn = sending || awaits_value || (!client->call_count && !client->parking);
    bool holding =
        client->out.pins || in->upload || heap_bytes > RKV_HOLDING_PROGRESS_BYTES || blamed;
    uint64_t due = rkv_max(holding ? RKV_HOLDING_PROGRESS_BYTES : 1,
                           blamed ? heap_bytes / HEAP_WANTED_PARTS : 0);
    if (!its_turn || !(sending || in->end > in->start || holding) || client->moved_bytes >= due) {
        client->stalled_ticks = 0;
        client->moved_bytes = 0;
        return false;
    }
    /* If it is waiting for a turn, the delay is the server's. */
    bool stalled = !rkv_connection_has_turn(&client->base) || client->parked;
    client->stalled_ticks += stalled;
    return stalled;
}

/* NULL unless it is to be cut off. */
static const char *check_progress(struct rkv_resp_client *client)
{
    const struct rkv_resp *resp = client->resp;
    bool blamed = rkv_resp_memory_blames(&resp->memory, client->counted_bytes);
    if (!has_stalled(client, blamed))
        return NULL;
    unsigned ticks = client->stalled_ticks;
    if (blamed && ticks > HEAP_WANTED_TICKS)
        return client->out.bytes ? "it is not reading its replies, and " HOLDS_HEAP
                                 : "its request or transaction is unfinished, and " HOLDS_HEAP;
    if (!rkv_transfer_is_overdue(resp->service, ticks, client->out.pins || client->in.upload) &&
        !(rkv_client_is_draining(client) && ticks > STOPPING_TICKS))
        return NULL;
    return client->out.bytes ? "it has stopped reading its replies"
                             : "the rest of its request did not arrive in time";
}

/* The wait for the engine has no limit, since a command that it has taken must be answered. */
static bool is_overdue(struct rkv_resp_client *client)
{
    const struct rkv_resp *resp = client->resp;
    client->closing_ticks +=
        client->shut || (rkv_client_is_draining(client) && !client->call_count);
    return client->closing_ticks > resp->service->stall_ticks ||
           (client->shut && rkv_client_is_draining(client) &&
            client->closing_ticks > STOPPING_TICKS);
}

/* It is told why, if that can be done without the memory that it holds. */
static void cut_off(struct rkv_resp_client *client, const char *why)
{
    const struct rkv_resp *resp = client->resp;
    const struct rkv_input *in = &client->in;
    rkv_count(&client->base, RKV_COUNT_STALLS);
    if (rkv_resp_memory_blames(&resp->memory, client->counted_bytes) && client->out.bytes &&
        !in->refusal && in->ahead.bytes > client->out.heap_bytes / 2) {
        rkv_input_refuse_rest(client, RKV_REFUSAL_SCARCE);
    } else if (!client->out.bytes && !client->call_count && !client->leaving) {
        rkv_client_report_closing(client, why);
        rkv_reply_error(&client->out, "ERR closing the connection: %s", why);
        rkv_client_dismiss(client);
    } else {
        rkv_client_close(client, why);
        return;
    }
    rkv_client_count_heap(client);
    rkv_connection_wake(&client->base);
}

void rkv_client_tick(struct rkv_connection *connection)
{
    struct rkv_resp_client *client = RKV_CONTAINER(connection, struct rkv_resp_client, base);
    if (atomic_load_explicit(&client->killed, memory_order_relaxed) ||
        rkv_client_has_left(client) || is_overdue(client)) {
        rkv_client_close(client, client->closing_ticks && client->out.bytes
                                     ? "it did not read its replies before the server stopped"
                                     : NULL);
        return;
    }
    const char *why = check_progress(client);
    client->unauthenticated_ticks =
        client->access == RKV_ACCESS_NONE ? client->unauthenticated_ticks + 1 : 0;
    bool lacks_auth = rkv_handshake_is_overdue(connection->service, client->unauthenticated_ticks);
    if (lacks_auth && client->leaving)
        rkv_client_close(client, NULL);
    else if (lacks_auth)
        cut_off(client, "it did not authenticate in time");
    else if (why)
        cut_off(client, why);
    else if (client->watching_room && !client->out.bytes)
        rkv_client_watch(client, false);
}

void rkv_client_wind_down(struct rkv_connection *connection)
{
    struct rkv_resp_client *client = RKV_CONTAINER(connection, struct rkv_resp_client, base);
    if (connection->service->successor) {
        rkv_client_hand_over(client, connection->service->successor);
    } else if (!client->leaving) {
        rkv_client_dismiss(client);
        rkv_connection_wake(connection);
    } else if (rkv_client_has_left(client)) {
        rkv_client_close(client, NULL);
    }
}
