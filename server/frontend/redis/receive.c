#include "server/frontend/redis/receive.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "common/base/clock.h"

/* More than this is read ahead only once no reply has moved for a while, since a client that does
 * read needs none of it. */
#define EAGER_BYTES (16 * RKV_MIB)
#define NOT_READING_NS (50 * RKV_NS_PER_MS)
#define REFUSAL_NS RKV_NS_PER_S

/* Of a long value that waits for room: more than the kernel holds for a client that has hung. So
 * those that have are found side by side, and not each in its turn with the room. */
#define UPLOAD_AHEAD_BYTES (8 * RKV_MIB)

uint8_t *rkv_receive_buffer(struct rkv_resp_client *client)
{
    struct rkv_resp_buffers *buffers = client->buffers;
    if (!buffers->input && !(buffers->input = malloc(RKV_RESP_READ_BYTES)))
        client->out.failed = true;
    return buffers->input;
}

static size_t read_socket(struct rkv_resp_client *client, uint8_t *into, size_t room)
{
    struct rkv_input *in = &client->in;
    ssize_t got =
        client->tls ? rkv_tls_receive(client->tls, into, room) : recv(client->fd, into, room, 0);
    if (got <= 0) {
        in->readable = got < 0 && errno == EINTR;
        in->ended = got == 0 || (errno != EINTR && errno != EAGAIN);
        return 0;
    }
    rkv_count_bytes(&client->base, RKV_COUNT_BYTES_IN, (uint64_t)got);
    /* A short read has drained the socket, but for its end; more bytes will signal again. */
    in->readable =
        (size_t)got == room || in->hung_up || (client->tls && rkv_tls_has_ended(client->tls));
    client->received_ns = rkv_worker_turn_ns(client->base.context->worker);
    /* Bytes that are thrown away are no reason to keep a client, unless to see it through a stop.
     */
    if (!(in->refusal || client->leaving) || rkv_client_is_draining(client))
        client->moved_bytes += (uint64_t)got;
    return (size_t)got;
}

size_t rkv_receive(struct rkv_resp_client *client, uint8_t *into, size_t room)
{
    struct rkv_output *ahead = &client->in.ahead;
    struct iovec piece;
    if (!rkv_output_gather(ahead, &piece, 1))
        return read_socket(client, into, room);
    size_t bytes = rkv_min(piece.iov_len, room);
    memcpy(into, piece.iov_base, bytes);
    rkv_output_consume(ahead, bytes);
    client->moved_bytes += bytes;
    return bytes;
}

static bool has_bytes(const struct rkv_input *in)
{
    return in->readable && !in->ended;
}

static bool lacks_memory(const struct rkv_resp_client *client)
{
    const struct rkv_input *in = &client->in;
    return rkv_resp_memory_is_scarce(&client->resp->memory) && !in->refusal &&
           in->capacity + in->ahead.heap_bytes + rkv_queue_heap_bytes(&client->multi) >
               RKV_RESP_OWN_BYTES;
}

bool rkv_receive_awaits_value(const struct rkv_resp_client *client)
{
    const struct rkv_input *in = &client->in;
    if (!in->upload_bytes_left || !in->upload->busy_since_tick)
        return false;
    uint64_t arrived = in->end - in->start + in->ahead.bytes;
    return arrived < rkv_min(in->upload_bytes_left, UPLOAD_AHEAD_BYTES) &&
           rkv_resp_memory_is_ample(&client->resp->memory);
}

static enum rkv_read_plan plan_ahead(const struct rkv_resp_client *client)
{
    const struct rkv_output *ahead = &client->in.ahead;
    uint64_t unread_ns = rkv_worker_turn_ns(client->base.context->worker) - client->sent_ns;
    if (client->access == RKV_ACCESS_NONE)
        return ahead->bytes ? RKV_READ_NOTHING : RKV_READ_AHEAD;
    if (ahead->bytes > RKV_RESP_OWN_BYTES &&
        ahead->bytes + client->out.heap_bytes >= client->resp->memory.pipeline_bytes_max)
        return unread_ns < REFUSAL_NS ? RKV_READ_LATER : RKV_READ_TOO_MUCH;
    bool waits =
        lacks_memory(client) || (ahead->bytes >= EAGER_BYTES && unread_ns < NOT_READING_NS);
    return waits ? RKV_READ_LATER : RKV_READ_AHEAD;
}

enum rkv_read_plan rkv_receive_plan(const struct rkv_resp_client *client)
{
    const struct rkv_input *in = &client->in;
    if (!has_bytes(in) && !in->ahead.bytes)
        return RKV_READ_NOTHING;
    if (client->leaving)
        return RKV_READ_AND_DROP;
    if (in->starved && (in->refusal || rkv_client_may_run(client)))
        return !in->ahead.bytes && lacks_memory(client) ? RKV_READ_LATER : RKV_READ_COMMANDS;
    if (!has_bytes(in) || in->refusal)
        return RKV_READ_NOTHING;
    if (client->send_blocked && rkv_client_is_backlogged(client))
        return plan_ahead(client);
    return rkv_receive_awaits_value(client) ? RKV_READ_AHEAD : RKV_READ_NOTHING;
}

void rkv_receive_ahead(struct rkv_resp_client *client)
{
    uint8_t *buffer = rkv_receive_buffer(client);
    size_t got = buffer ? read_socket(client, buffer, RKV_RESP_READ_BYTES) : 0;
    if (client->leaving)
        return;
    rkv_reply_raw(&client->in.ahead, (struct rkv_bytes){buffer, got});
    client->out.failed |= client->in.ahead.failed;
}
