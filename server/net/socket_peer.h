/* An accepted TCP or Unix socket, served by one worker. */
#ifndef RKV_SERVER_SOCKET_PEER_H
#define RKV_SERVER_SOCKET_PEER_H

#include "server/net/peer.h"

/* From any thread. Owns `fd`, which is non-blocking, even if it fails. */
void rkv_socket_peer_start(const struct rkv_frontend *frontend, struct rkv_worker *worker, int fd,
                           enum rkv_transport_kind via, const char *name);

/* Tells the peer why it is not served, and closes `fd`. */
void rkv_socket_peer_refuse(int fd, enum rkv_status status, const char *why);

#endif
