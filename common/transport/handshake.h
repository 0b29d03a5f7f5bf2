/* The dialling side of a connection's first frames, up to the greeting: the versions, and each
 * side's proof of the secret. docs/protocol.md describes them. */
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
};

/* Appends a HELLO to the transport's link, if one is due and there is room. */
void rkv_handshake_send(struct rkv_handshake *handshake, const struct rkv_transport *transport);

/* For each frame until the greeting is whole. If it sets *taken, the frame was the handshake's, and
 * a HELLO may be due. Otherwise it is a refusal, or comes from a server that can be trusted. */
enum rkv_status rkv_handshake_take(struct rkv_handshake *handshake,
                                   const struct rkv_transport *transport,
                                   const struct rkv_frame *frame, bool *taken,
                                   struct rkv_error *error);

#endif
