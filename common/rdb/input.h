/* The bytes of an RDB file or of a DUMP payload, and the numbers and strings that they encode.
 *
 * The first failure sticks: it stays in `status`, and every later call gives zero or nothing. So a
 * parser need only check where it loops or trusts a result. */
#ifndef RKV_COMMON_RDB_INPUT_H
#define RKV_COMMON_RDB_INPUT_H

#include "common/base/util.h"

/* Bytes on the heap, which grow. Zeroed, it is empty. */
struct rkv_rdb_buffer {
    uint8_t *data;
    size_t size, capacity;
};

/* Gives the next piece, which lasts until the next call. An empty one is the end. */
typedef enum rkv_status rkv_rdb_source_fn(void *context, struct rkv_bytes *piece,
                                          struct rkv_error *error);

struct rkv_rdb_input {
    rkv_rdb_source_fn *source; /* NULL if `piece` is all */
    void *context;
    struct rkv_bytes piece;
    size_t taken;          /* of the piece */
    uint64_t before_bytes; /* in earlier pieces */
    uint64_t before_crc;
    enum rkv_status status;
    struct rkv_error *error;
    struct rkv_rdb_buffer compressed;
};

/* Redis's CRC-64, which starts from 0. */
uint64_t rkv_rdb_crc(uint64_t crc, struct rkv_bytes bytes);

static inline bool rkv_rdb_ok(const struct rkv_rdb_input *in)
{
    return in->status == RKV_OK;
}

static inline uint64_t rkv_rdb_offset(const struct rkv_rdb_input *in)
{
    return in->before_bytes + in->taken;
}

/* Of all that has been taken. */
uint64_t rkv_rdb_input_crc(const struct rkv_rdb_input *in);

/* Fails with RKV_CORRUPT, and says where. */
void rkv_rdb_damaged(struct rkv_rdb_input *in, const char *what);

bool rkv_rdb_at_end(struct rkv_rdb_input *in);

/* `into` may be NULL, to pass over them. */
void rkv_rdb_take(struct rkv_rdb_input *in, void *into, uint64_t bytes);

/* An unsigned number of 1 to 8 bytes, the lowest first. */
uint64_t rkv_rdb_fixed(struct rkv_rdb_input *in, unsigned bytes);

/* A number in the format's own encoding, which counts and lengths have. */
uint64_t rkv_rdb_length(struct rkv_rdb_input *in);

/* Appends a string to `to`. Gives false, and passes over it, if it is longer than `bytes_max`.
 * Memory is taken as bytes arrive, and never for a length that is only claimed. */
bool rkv_rdb_string(struct rkv_rdb_input *in, struct rkv_rdb_buffer *to, uint64_t bytes_max);
void rkv_rdb_skip_string(struct rkv_rdb_input *in);

/* Lengthens the buffer, and returns its new part. NULL after any failure. */
void *rkv_rdb_extend(struct rkv_rdb_input *in, struct rkv_rdb_buffer *buffer, size_t bytes);

/* The number whose two's complement is the low `bits` of `raw`. */
static inline int64_t rkv_rdb_signed(uint64_t raw, unsigned bits)
{
    uint64_t sign = (uint64_t)1 << (bits - 1) % 64;
    return (int64_t)(((raw & (sign | (sign - 1))) ^ sign) - sign);
}

#endif
