/* The dialling side of a connection's first frames, up to the end of the greeting: the versions,
 * each side's proof of the secret, and what the server says of itself. docs/internals/protocol.md
 * describes them. */
#ifndef RKV_COMMON_HANDSHAKE_H
#define RKV_COMMON_HANDSHAKE_H

#include "common/transport/transport.h"

#define RKV_HELLO_ID 1

/* Starts as zeros, for each connection. */
struct rkv_handshake {
    struct rkv_challenge own_challenge;
    struct rkv_proof own_proof;
    bool hello_sent;
    bool challenged; /* then the HELLO goes again, with the proof */
    bool server_proved;
    uint64_t asked_ns; /* when the latest HELLO was sent */
    uint8_t *greeting;
    size_t greeting_bytes, greeting_total;

    /* Once the greeting is whole. The bytes lie within it. */
    struct rkv_welcome welcome;
    struct rkv_bytes socket_path, map, tokens;
};

/* Moves the transport and the handshake on, without waiting. It sets *whole once a well-formed
 * greeting has come from a server that can be trusted. */
enum rkv_status rkv_handshake_step(struct rkv_handshake *handshake, struct rkv_transport *transport,
                                   uint64_t now_ns, bool *whole, struct rkv_error *error);

/* Frees the greeting's bytes, however far it got. */
void rkv_handshake_end(struct rkv_handshake *handshake);

/* The status and message of a failure's reply, or a goodbye, made safe to print. RKV_PROTOCOL if
 * the status is not one by which a server may report a failure. */
enum rkv_status rkv_frame_failure(const struct rkv_frame *frame, struct rkv_error *error);

#endif
