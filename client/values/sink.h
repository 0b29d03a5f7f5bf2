/* Where the bytes of a get go: the caller's buffers taken as one run, or else a pool. */
#ifndef RKV_CLIENT_SINK_H
#define RKV_CLIENT_SINK_H

#include "client/values/pool.h"
#include "common/base/util.h"

/* Zero it before its first opening. Opened again, it reuses its memory if it can. */
struct rkv_sink {
    uint64_t offset, bytes; /* the range of the value that is wanted */
    const struct rkv_buffer *buffers;
    size_t index;   /* of the buffer that was last used, */
    uint64_t start; /* which begins at this position */
    struct rkv_buffer memory;
};

static inline uint64_t rkv_op_offset(const struct rkv_op *op, uint64_t value_bytes)
{
    return op->flags & RKV_RANGE ? rkv_min(op->offset, value_bytes) : 0;
}

static inline uint64_t rkv_op_bytes(const struct rkv_op *op, uint64_t value_bytes)
{
    uint64_t rest = value_bytes - rkv_op_offset(op, value_bytes);
    return op->flags & RKV_RANGE ? rkv_min(op->length, rest) : rest;
}

/* How many of `bytes` the get has room for. */
uint64_t rkv_op_room(const struct rkv_op *op, uint64_t bytes);

/* Makes room for the range that `op` wants of a value, and points op->result.value there. In a
 * pool, a NUL follows the bytes. */
enum rkv_status rkv_sink_open(struct rkv_sink *sink, struct rkv_op *op, uint64_t value_bytes,
                              struct rkv_pool *pool, struct rkv_error *error);

/* The rest of the buffer that holds this byte of the range, from there on. */
struct rkv_buffer rkv_sink_rest(struct rkv_sink *sink, uint64_t position);

/* Where these bytes of the range go, at least one; NULL if they do not lie side by side. */
void *rkv_sink_span(struct rkv_sink *sink, uint64_t position, size_t bytes);

void rkv_sink_write(struct rkv_sink *sink, uint64_t position, struct rkv_bytes data);

#endif
