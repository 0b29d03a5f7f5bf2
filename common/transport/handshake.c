#include "common/transport/handshake.h"

#include <sodium.h>
#include <stdlib.h>

#include "common/base/util.h"

/* Offered on every transport. */
#define COMMON_FEATURES ((uint64_t)RKV_FEATURE_WATCH)

/* What follows means nothing outside a named namespace. */
#define WELCOME_BYTES_MIN offsetof(struct rkv_welcome, namespace_id)

enum rkv_status rkv_frame_failure(const struct rkv_frame *frame, struct rkv_error *error)
{
    enum rkv_status status = frame->header.status;
    struct rkv_error said;
    const uint8_t *text = frame->data.data;
    size_t bytes = rkv_min(frame->data.size, sizeof said.text - 1);
    for (size_t i = 0; i < bytes; i++)
        said.text[i] = (char)(text[i] < ' ' || text[i] > '~' ? '?' : text[i]);
    said.text[bytes] = '\0';
    if (status <= RKV_UNCHANGED || status > RKV_WRONG_TYPE || status == RKV_FORKED)
        return rkv_fail(error, RKV_PROTOCOL, "the server sent status %u in a frame of type %u%s%s",
                        frame->header.status, frame->header.type, bytes ? ": " : "", said.text);
    if (bytes == 0)
        return rkv_fail(error, status, "the server says: %s", rkv_status_text(status));
    return rkv_fail(error, status, "%s", said.text);
}

/* TLS counts as TCP, so that a proxy may end it in front of a server that has none. */
static const char *name_in_proofs(const struct rkv_transport *transport)
{
    return strcmp(transport->name, "tls") == 0 ? "tcp" : transport->name;
}

/* If one is due, and there is room. */
static void send_hello(struct rkv_handshake *handshake, const struct rkv_transport *transport,
                       uint64_t now_ns)
{
    struct rkv_link *link = transport->link;
    if (handshake->hello_sent)
        return;
    if (transport->secret)
        randombytes_buf(&handshake->own_challenge, sizeof handshake->own_challenge);
    struct rkv_hello hello = {.magic = RKV_PROTOCOL_MAGIC,
                              .version_min = RKV_PROTOCOL_VERSION,
                              .version_max = RKV_PROTOCOL_VERSION,
                              .features = transport->features | COMMON_FEATURES,
                              .challenge = handshake->own_challenge};
    if (transport->namespace_name)
        hello.namespace_name = *transport->namespace_name;
    struct rkv_frame_header header = {.type = RKV_FRAME_HELLO, .id = RKV_HELLO_ID};
    struct rkv_bytes proof = {&handshake->own_proof,
                              handshake->challenged ? sizeof handshake->own_proof : 0};
    void *out = link->ops->append(link, sizeof header + proof.size + sizeof hello);
    if (!out)
        return;
    memcpy(rkv_frame_begin(out, header, proof, sizeof hello), &hello, sizeof hello);
    handshake->hello_sent = true;
    handshake->asked_ns = now_ns;
}

static enum rkv_status check_proof(struct rkv_handshake *handshake,
                                   const struct rkv_transport *transport, struct rkv_bytes proof,
                                   struct rkv_error *error)
{
    if (!transport->secret || handshake->server_proved)
        return rkv_fail(error, RKV_PROTOCOL, "the server sent a proof that was not asked for");
    struct rkv_proof right = rkv_secret_prove_server(transport->secret, name_in_proofs(transport),
                                                     &handshake->own_challenge);
    if (proof.size != sizeof right || crypto_verify_32(right.bytes, proof.data) != 0)
        return rkv_fail(error, RKV_DENIED,
                        "the server's proof of the secret is wrong, so it was sent no data; "
                        "another program may have taken its address");
    handshake->server_proved = true;
    return RKV_OK;
}

/* If it sets *taken, the frame was a challenge or a proof, and a HELLO may be due. Otherwise it is
 * a refusal, or comes from a server that can be trusted. */
static enum rkv_status authenticate(struct rkv_handshake *handshake,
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
        handshake->own_proof =
            rkv_secret_prove(transport->secret, name_in_proofs(transport), &challenge);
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

static enum rkv_status take_frame(struct rkv_handshake *handshake, const struct rkv_frame *frame,
                                  bool *whole, struct rkv_error *error)
{
    const struct rkv_frame_header *header = &frame->header;
    uint8_t type = handshake->greeting ? RKV_FRAME_PIECE : RKV_FRAME_HELLO;
    if (header->type != RKV_FRAME_GOODBYE && (header->type != type || header->id != RKV_HELLO_ID))
        return rkv_fail(error, RKV_PROTOCOL, "the answer is not rdmakv's greeting");
    if (header->type == RKV_FRAME_GOODBYE || header->status != RKV_OK)
        return rkv_frame_failure(frame, error);
    if (!handshake->greeting) {
        if (header->size < WELCOME_BYTES_MIN || header->size > RKV_GREETING_BYTES_MAX)
            return rkv_fail(error, RKV_PROTOCOL, "the greeting claims an impossible length");
        handshake->greeting_total = header->size;
        handshake->greeting = malloc(header->size);
        if (!handshake->greeting)
            return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the greeting");
    }
    size_t left = handshake->greeting_total - handshake->greeting_bytes;
    *whole = !(header->flags & RKV_FRAME_MORE);
    if (*whole ? frame->data.size != left : frame->data.size > left || frame->data.size == 0)
        return rkv_fail(error, RKV_PROTOCOL, "the greeting is not as long as it claims");
    rkv_copy(handshake->greeting + handshake->greeting_bytes, frame->data);
    handshake->greeting_bytes += frame->data.size;
    return RKV_OK;
}

static enum rkv_status read_greeting(struct rkv_handshake *handshake,
                                     const struct rkv_transport *transport, struct rkv_error *error)
{
    struct rkv_welcome *welcome = &handshake->welcome;
    const uint8_t *greeting = handshake->greeting;
    memcpy(welcome, greeting, WELCOME_BYTES_MIN);
    if (welcome->magic != RKV_PROTOCOL_MAGIC)
        return rkv_fail(error, RKV_PROTOCOL, "the answer is not rdmakv's greeting");
    if (welcome->version != RKV_PROTOCOL_VERSION)
        return rkv_fail_versions(error, RKV_PROTOCOL_VERSION, welcome->version);
    size_t map_at = (size_t)welcome->welcome_bytes + welcome->socket_path_bytes;
    size_t tokens_at = map_at + welcome->map_bytes;
    if (welcome->welcome_bytes < WELCOME_BYTES_MIN || tokens_at > handshake->greeting_total ||
        (welcome->features & ~(transport->features | COMMON_FEATURES)))
        return rkv_fail(error, RKV_PROTOCOL, "the greeting's fields do not fit together");
    memcpy(welcome, greeting, rkv_min(welcome->welcome_bytes, sizeof *welcome));
    /* Or the client would take another namespace's keys for its own. */
    bool named = transport->namespace_name && *transport->namespace_name->text;
    unsigned number = rkv_namespace_number(welcome->namespace_id);
    if (named != (welcome->naming != RKV_NAMING_DEFAULT) ||
        (welcome->naming == RKV_NAMING_FOUND ? !number : welcome->namespace_id != 0))
        return rkv_fail(error, RKV_PROTOCOL, "the greeting is for another namespace");
    handshake->socket_path =
        (struct rkv_bytes){greeting + welcome->welcome_bytes, welcome->socket_path_bytes};
    handshake->map = (struct rkv_bytes){greeting + map_at, welcome->map_bytes};
    handshake->tokens =
        (struct rkv_bytes){greeting + tokens_at, handshake->greeting_total - tokens_at};
    return RKV_OK;
}

enum rkv_status rkv_handshake_step(struct rkv_handshake *handshake, struct rkv_transport *transport,
                                   uint64_t now_ns, bool *whole, struct rkv_error *error)
{
    enum rkv_status health = transport->ops->progress(transport, true, error);
    struct rkv_link *link = transport->link;
    if (!link)
        return health;
    if (health == RKV_OK)
        send_hello(handshake, transport, now_ns);
    if (health == RKV_OK)
        health = link->ops->flush(link, error);

    /* Even after a failure, since the server may have said why. */
    for (bool ended = false; !ended; link->ops->consume(link)) {
        struct rkv_frame frame;
        enum rkv_status status = link->ops->peek(link, &frame, health == RKV_OK ? error : NULL);
        if (status == RKV_NOT_FOUND && health == RKV_OK)
            return link->ops->flush(link, error);
        if (status != RKV_OK)
            return health == RKV_OK ? status : health;
        bool taken;
        status = authenticate(handshake, transport, &frame, &taken, error);
        if (status == RKV_OK && taken)
            send_hello(handshake, transport, now_ns);
        else if (status == RKV_OK)
            status = take_frame(handshake, &frame, &ended, error);
        if (status != RKV_OK)
            return status;
    }
    if (health == RKV_OK)
        health = read_greeting(handshake, transport, error);
    *whole = health == RKV_OK;
    return health;
}

void rkv_handshake_end(struct rkv_handshake *handshake)
{
    free(handshake->greeting);
    handshake->greeting = NULL;
}
