/* A get by request: what a client falls back on, and all that a TCP client has. */
#ifndef RKV_SERVER_READ_H
#define RKV_SERVER_READ_H

#include "server/engine/request.h"

enum rkv_step rkv_step_get(struct rkv_request *request);

/* A get with no request and no lock, for a caller that has many small ones. Shows the value to
 * `visit`, or returns RKV_NOT_FOUND. RKV_BUSY if it takes a request: the value is long or may be on
 * disk, its partition is being written, or, with `after_writes`, a write of it may be pending. */
enum rkv_status rkv_engine_peek(struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key,
                                bool after_writes, void (*visit)(void *, struct rkv_bytes),
                                void *context);

#endif
