#include "common/transport/handshake.h"

#include <sodium.h>

#include "common/base/util.h"

void rkv_handshake_send(struct rkv_handshake *handshake, const struct rkv_transport *transport)
{
    struct rkv_link *link = transport->link;
    if (handshake->hello_sent || !link)
        return;
    if (transport->secret)
        randombytes_buf(&handshake->own_challenge, sizeof handshake->own_challenge);
    struct rkv_hello hello = {.magic = RKV_PROTOCOL_MAGIC,
                              .version_min = RKV_PROTOCOL_VERSION,
                              .version_max = RKV_PROTOCOL_VERSION,
                              .features = transport->features,
                              .challenge = handshake->own_challenge};
    struct rkv_frame_header header = {.type = RKV_FRAME_HELLO, .id = RKV_HELLO_ID};
    struct rkv_bytes proof = {&handshake->own_proof,
                              handshake->challenged ? sizeof handshake->own_proof : 0};
    void *out = link->ops->append(link, sizeof header + proof.size + sizeof hello);
    if (!out)
        return;
    memcpy(rkv_frame_begin(out, header, proof, sizeof hello), &hello, sizeof hello);
    handshake->hello_sent = true;
}

static enum rkv_status check_proof(struct rkv_handshake *handshake,
                                   const struct rkv_transport *transport, struct rkv_bytes proof,
                                   struct rkv_error *error)
{
    if (!transport->secret || handshake->server_proved)
        return rkv_fail(error, RKV_PROTOCOL, "the server sent a proof that was not asked for");
    struct rkv_proof right =
        rkv_secret_prove_server(transport->secret, transport->name, &handshake->own_challenge);
    if (proof.size != sizeof right || crypto_verify_32(right.bytes, proof.data) != 0)
        return rkv_fail(error, RKV_DENIED,
                        "the server's proof of the secret is wrong, so it was sent no data; "
                        "another program may have taken its address");
    handshake->server_proved = true;
    return RKV_OK;
}

enum rkv_status rkv_handshake_take(struct rkv_handshake *handshake,
                                   const struct rkv_transport *transport,
                                   const struct rkv_frame *frame, bool *taken,
                                   struct rkv_error *error)
{
    const struct rkv_frame_header *header = &frame->header;
    struct rkv_challenge challenge;
    bool is_challenge = header->type == RKV_FRAME_HELLO && header->status == RKV_DENIED &&
                        frame->key.size == sizeof challenge;
    *taken = false;
    /* Both of these carry the server's version, which one of version 1 leaves at 0. */
    if ((is_challenge || header->status == RKV_UNSUPPORTED) &&
        header->version != RKV_PROTOCOL_VERSION)
        return rkv_fail_versions(error, RKV_PROTOCOL_VERSION, rkv_max(header->version, 1));
    if (is_challenge && transport->secret && !handshake->challenged) {
        memcpy(&challenge, frame->key.data, sizeof challenge);
        handshake->own_proof = rkv_secret_prove(transport->secret, transport->name, &challenge);
        handshake->challenged = *taken = true;
        handshake->hello_sent = false;
        return RKV_OK;
    }
    if (header->type == RKV_FRAME_PROOF) {
        *taken = true;
        return check_proof(handshake, transport, frame->data, error);
    }
    if (header->status != RKV_OK || !transport->secret || handshake->server_proved)
        return RKV_OK;
    return rkv_fail(error, RKV_DENIED,
                    "the server did not prove that it knows the secret, so it was sent no data; "
                    "give the server the same --secret-file, or, if it is meant to have none, "
                    "connect without --secret-file and $RDMAKV_SECRET_FILE");
}
