/* The server's side of a connection's first frames: the versions, and each side's proof of the
 * secret. Until it has authenticated, a peer is told nothing about the server but its protocol's
 * version, and nothing that it sends is acted on. */
#include <sodium.h>
#include <stddef.h>

#include "server/frontend/native/handlers.h"

static const char *const transport_names[] = {
    [RKV_VIA_LOCAL] = "local", [RKV_VIA_RDMA] = "rdma", [RKV_VIA_TCP] = "tcp"};

static struct rkv_authenticator *authenticator_of(const struct rkv_native_connection *connection)
{
    return connection->base.service->authenticator;
}

static bool owes_proof(const struct rkv_native_connection *connection)
{
    return rkv_authenticator_required(authenticator_of(connection)) &&
           connection->peer->access == RKV_ACCESS_NONE;
}

void rkv_admission_begin(struct rkv_native_connection *connection)
{
    connection->access = RKV_ACCESS_NONE;
    connection->admitted_frame_bytes_max = connection->link->frame_bytes_max;
    /* This bounds the buffers that a peer with no secret can fill. */
    if (owes_proof(connection))
        connection->link->frame_bytes_max = RKV_UNAUTHENTICATED_FRAME_BYTES_MAX;
}

static enum rkv_status send_frame(struct rkv_native_connection *connection,
                                  struct rkv_frame_header header, struct rkv_bytes key,
                                  struct rkv_bytes data, struct rkv_error *error)
{
    header.version = RKV_PROTOCOL_VERSION;
    void *out =
        connection->link->ops->append(connection->link, sizeof header + key.size + data.size);
    if (!out)
        return rkv_fail_no_memory(error);
    rkv_copy(rkv_frame_begin(out, header, key, data.size), data);
    return RKV_OK;
}

static enum rkv_status read_hello(struct rkv_native_connection *connection,
                                  const struct rkv_frame *frame, struct rkv_hello *hello,
                                  struct rkv_error *error)
{
    *hello = (struct rkv_hello){0};
    rkv_copy(hello, (struct rkv_bytes){frame->data.data, rkv_min(frame->data.size, sizeof *hello)});
    if (hello->magic != RKV_PROTOCOL_MAGIC ||
        frame->data.size < offsetof(struct rkv_hello, features))
        return rkv_fail(error, RKV_PROTOCOL, "the greeting is not rdmakv's");
    if (hello->version_min <= RKV_PROTOCOL_VERSION && hello->version_max >= RKV_PROTOCOL_VERSION)
        return RKV_OK;
    rkv_fail_versions(
        error, hello->version_max < RKV_PROTOCOL_VERSION ? hello->version_max : hello->version_min,
        RKV_PROTOCOL_VERSION);
    struct rkv_frame_header header = {
        .type = RKV_FRAME_HELLO, .status = RKV_UNSUPPORTED, .id = frame->header.id};
    /* If there is no room, the goodbye says as much. */
    (void)send_frame(connection, header, (struct rkv_bytes){0},
                     (struct rkv_bytes){error->text, strlen(error->text)}, NULL);
    return RKV_UNSUPPORTED;
}

static enum rkv_status send_challenge(struct rkv_native_connection *connection, uint32_t id,
                                      struct rkv_error *error)
{
    randombytes_buf(&connection->challenge, sizeof connection->challenge);
    connection->challenged = true;
    return send_frame(
        connection,
        (struct rkv_frame_header){.type = RKV_FRAME_HELLO, .status = RKV_DENIED, .id = id},
        (struct rkv_bytes){&connection->challenge, sizeof connection->challenge},
        (struct rkv_bytes){RKV_SECRET_NEEDED, strlen(RKV_SECRET_NEEDED)}, error);
}

static enum rkv_status check_proof(struct rkv_native_connection *connection, struct rkv_bytes given,
                                   struct rkv_error *error)
{
    struct rkv_peer *peer = connection->peer;
    struct rkv_proof proof;
    if (given.size != sizeof proof)
        return rkv_fail(error, RKV_DENIED, RKV_SECRET_NEEDED);
    memcpy(&proof, given.data, sizeof proof);
    peer->access =
        rkv_authenticator_check_proof(authenticator_of(connection), transport_names[peer->via],
                                      &connection->challenge, &proof, &peer->secret);
    return peer->access == RKV_ACCESS_NONE ? rkv_fail(error, RKV_DENIED, RKV_WRONG_SECRET) : RKV_OK;
}

/* Only to a peer that has authenticated, or anyone could test guesses against the proof. */
static enum rkv_status send_proof(struct rkv_native_connection *connection, uint32_t id,
                                  const struct rkv_challenge *challenge, struct rkv_error *error)
{
    struct rkv_peer *peer = connection->peer;
    struct rkv_proof proof =
        rkv_secret_prove_server(&peer->secret, transport_names[peer->via], challenge);
    rkv_secret_wipe(&peer->secret, sizeof peer->secret);
    if (sodium_is_zero(challenge->bytes, sizeof challenge->bytes))
        return RKV_OK;
    return send_frame(connection, (struct rkv_frame_header){.type = RKV_FRAME_PROOF, .id = id},
                      (struct rkv_bytes){0}, (struct rkv_bytes){&proof, sizeof proof}, error);
}

enum rkv_status rkv_admission_take(struct rkv_native_connection *connection,
                                   const struct rkv_frame *frame, struct rkv_error *error)
{
    if (frame->header.type != RKV_FRAME_HELLO)
        return owes_proof(connection)
                   ? rkv_fail(error, RKV_DENIED, RKV_SECRET_NEEDED)
                   : rkv_fail(error, RKV_PROTOCOL, "a connection must greet first, and only once");
    struct rkv_hello hello;
    enum rkv_status status = read_hello(connection, frame, &hello, error);
    if (status != RKV_OK)
        return status;
    if (!rkv_authenticator_required(authenticator_of(connection))) {
        connection->access = RKV_ACCESS_WRITE;
        return RKV_OK;
    }
    if (owes_proof(connection) && !connection->challenged)
        return send_challenge(connection, frame->header.id, error);
    if (owes_proof(connection))
        status = check_proof(connection, frame->key, error);
    if (status == RKV_OK)
        status = send_proof(connection, frame->header.id, &hello.challenge, error);
    if (status != RKV_OK)
        return status;
    connection->access = connection->peer->access;
    connection->link->frame_bytes_max = connection->admitted_frame_bytes_max;
    return RKV_OK;
}
