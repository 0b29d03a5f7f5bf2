/* Challenge and response on a socket. Until it has passed, a peer is told nothing about the server,
 * and nothing that it sends is acted on. */
#include <sodium.h>

#include "server/command/internal.h"

void rkv_admission_begin(struct rkv_connection *connection)
{
    bool open = !rkv_gate_required(connection->desk->service->options.gate);
    connection->access = open ? RKV_ACCESS_WRITE : connection->peer->access;
    if (connection->access != RKV_ACCESS_NONE)
        return;
    /* This bounds the buffers that a stranger can fill. */
    connection->admitted_frame_bytes_max = connection->link->frame_bytes_max;
    connection->link->frame_bytes_max = RKV_FRAME_BYTES_MIN;
}

static enum rkv_status send_challenge(struct rkv_connection *connection, uint32_t id,
                                      struct rkv_error *error)
{
    struct rkv_bytes challenge = {&connection->challenge, sizeof connection->challenge};
    struct rkv_bytes text = {RKV_SECRET_NEEDED, strlen(RKV_SECRET_NEEDED)};
    struct rkv_frame_header header = {.type = RKV_FRAME_HELLO, .status = RKV_DENIED, .id = id};
    void *out =
        connection->link->ops->append(connection->link, sizeof header + challenge.size + text.size);
    if (!out)
        return rkv_fail(error, RKV_NO_RESOURCES, "the server is out of memory");
    randombytes_buf(&connection->challenge, sizeof connection->challenge);
    connection->challenged = true;
    rkv_copy(rkv_frame_begin(out, header, challenge, text.size), text);
    return RKV_OK;
}

enum rkv_status rkv_admission_take(struct rkv_connection *connection, const struct rkv_frame *frame,
                                   struct rkv_error *error)
{
    struct rkv_proof proof;
    if (frame->header.type != RKV_FRAME_HELLO ||
        (connection->challenged && frame->key.size != sizeof proof))
        return rkv_fail(error, RKV_DENIED, RKV_SECRET_NEEDED);
    if (!connection->challenged)
        return send_challenge(connection, frame->header.id, error);

    memcpy(&proof, frame->key.data, sizeof proof);
    connection->access = rkv_gate_check_proof(
        connection->desk->service->options.gate,
        connection->peer->via == RKV_VIA_LOCAL ? "local" : "tcp", &connection->challenge, &proof);
    if (connection->access == RKV_ACCESS_NONE)
        return rkv_fail(error, RKV_DENIED, RKV_WRONG_SECRET);
    connection->link->frame_bytes_max = connection->admitted_frame_bytes_max;
    return RKV_OK;
}
