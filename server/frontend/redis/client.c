#include "server/frontend/redis/client.h"

#include "server/runtime/report.h"

#define CALLS_MAX 1024
#define LINED_UP_MAX 64

/* Past either, a client's commands wait. */
#define UNSENT_BYTES_MAX RKV_MIB
#define CALL_BYTES_MAX (16 * RKV_MIB)
#define LEAN_BYTES_MAX (RKV_RESP_OWN_BYTES / 4) /* for both, where there is no more to be had */

/* Once a turn, and in most turns it is 0 before and after. Refused commands are as good as gone. */
void rkv_client_count_heap(struct rkv_resp_client *client)
{
    const struct rkv_input *in = &client->in;
    uint64_t bytes = in->capacity + (in->refusal ? 0 : in->ahead.heap_bytes) +
                     client->out.heap_bytes + client->call_bytes +
                     rkv_queue_heap_bytes(&client->multi);
    if (bytes != client->counted_bytes)
        rkv_resp_memory_count(&client->resp->memory, client->counted_bytes, bytes);
    client->counted_bytes = bytes;
}

uint64_t rkv_client_allowance(const struct rkv_resp_client *client)
{
    return client->access == RKV_ACCESS_NONE ? RKV_RESP_OWN_BYTES
                                             : client->resp->memory.request_bytes_max;
}

bool rkv_client_is_backlogged(const struct rkv_resp_client *client)
{
    /* A long value that is coming in or going out pins the arena. So the one is finished, and the
     * next command waits for the other. */
    if (client->out.bytes + client->call_bytes < LEAN_BYTES_MAX || client->in.upload)
        return false;
    if (client->out.pins || client->access == RKV_ACCESS_NONE ||
        rkv_resp_memory_is_scarce(&client->resp->memory))
        return true;
    /* Of a pipeline that is not read, the commands or the replies must be kept. Running on while
     * the replies are the smaller costs at most twice the better choice. */
    return client->out.bytes >= rkv_max(UNSENT_BYTES_MAX, client->in.ahead.bytes) ||
           client->call_bytes >= CALL_BYTES_MAX;
}

bool rkv_client_may_run(const struct rkv_resp_client *client)
{
    bool may_line_up = client->takes_long_sets && client->lined_up < LINED_UP_MAX;
    return (!client->blocker || may_line_up) && !client->leaving && !client->parking &&
           !client->in.refusal && client->call_count < CALLS_MAX &&
           !rkv_client_is_backlogged(client) && !rkv_client_is_draining(client);
}

void rkv_multi_discard(struct rkv_resp_client *client)
{
    rkv_queue_clear(&client->multi, client->base.context->engine);
    client->in_multi = client->multi_failed = false;
}

void rkv_client_report_closing(const struct rkv_resp_client *client, const char *why)
{
    rkv_report(RKV_WARNING, "closing redis://%s: %s", client->address, why);
}

void rkv_client_fail_protocol(struct rkv_resp_client *client, const char *why)
{
    rkv_client_report_closing(client, why);
    rkv_count(&client->base, RKV_COUNT_PROTOCOL_ERRORS);
    client->leaving = true;
}
