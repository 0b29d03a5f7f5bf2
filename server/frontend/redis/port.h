/* The Redis-compatible port: RESP2 and RESP3, in front of the same engine as the native protocol.
 */
#ifndef RKV_SERVER_RESP_PORT_H
#define RKV_SERVER_RESP_PORT_H

#include "server/frontend/service.h"
#include "server/net/peer.h"

/* Both run on a thread that is no worker, while the service has its contexts. `memory_bytes` is the
 * heap that all its clients share. */
enum rkv_status rkv_resp_open(struct rkv_service *service, unsigned port, uint64_t memory_bytes,
                              struct rkv_frontend *frontend, struct rkv_error *error);

/* Once the port is drained. Accepts zeros. */
void rkv_resp_close(struct rkv_frontend *frontend);

/* Serves the connections that the last server handed over. Accepts zeros, and then leaves them. */
void rkv_resp_adopt(const struct rkv_frontend *frontend, struct rkv_image *image);

/* Saves or loads what the port itself remembers, while it has no client. Accepts zeros. */
void rkv_resp_carry(const struct rkv_frontend *frontend, struct rkv_image *image);

#endif
