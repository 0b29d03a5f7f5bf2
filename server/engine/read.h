/* A get by request: what a client falls back on, and all that a TCP client has. */
#ifndef RKV_SERVER_READ_H
#define RKV_SERVER_READ_H

#include "server/engine/request.h"

enum rkv_step rkv_step_get(struct rkv_request *request);

/* The value that a get found, from `offset` to its end or to the end of a chunk. */
struct rkv_bytes rkv_request_value_at(const struct rkv_request *request, uint64_t offset);

/* A get with range_of() reads a long value from the disk in parts, if it needs little of it or the
 * arena cannot hold it. This is where the part that it has ends. */
static inline uint64_t rkv_request_value_end(const struct rkv_request *request)
{
    return request->in_parts && request->pin ? request->value_start + request->pin->value_bytes
                                             : request->value_bytes;
}

/* Lets go of that part. The request is then stepped again, and ends with the next or a failure. */
void rkv_request_read_on(struct rkv_request *request);

/* Whether a write of the key has its place in the order, and is yet to be seen by gets. */
bool rkv_engine_awaits_write(struct rkv_engine *engine, struct rkv_bytes key);

/* A get with no request and no lock, for a caller that has many small ones. Shows the key to
 * `visit`, or returns RKV_NOT_FOUND. RKV_BUSY if it takes a request: the value is long or may be on
 * disk, its partition is being written, or, with `after_writes`, a write of it may be pending. */
enum rkv_status rkv_engine_peek(struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key,
                                bool after_writes,
                                void (*visit)(void *, const struct rkv_key_state *), void *context);

#endif
