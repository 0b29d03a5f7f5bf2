#include "common/rdb/input.h"

#include <inttypes.h>
#include <isa-l/crc64.h>
#include <lzf.h>
#include <stdlib.h>

#include "common/base/decimal.h"
#include "common/rdb/codes.h"

/* At best, three bytes of LZF stand for 264. */
#define LZF_GROWTH_MAX 88

uint64_t rkv_rdb_crc(uint64_t crc, struct rkv_bytes bytes)
{
    /* ISA-L inverts the sum before and after, and Redis does not. */
    return bytes.size ? ~crc64_jones_refl(~crc, bytes.data, bytes.size) : crc;
}

uint64_t rkv_rdb_input_crc(const struct rkv_rdb_input *in)
{
    return rkv_rdb_crc(in->before_crc, (struct rkv_bytes){in->piece.data, in->taken});
}

void rkv_rdb_damaged(struct rkv_rdb_input *in, const char *what)
{
    if (rkv_rdb_ok(in))
        in->status = rkv_fail(in->error, RKV_CORRUPT, "it is damaged before byte %" PRIu64 ": %s",
                              rkv_rdb_offset(in), what);
}

bool rkv_rdb_at_end(struct rkv_rdb_input *in)
{
    if (rkv_rdb_ok(in) && in->taken == in->piece.size && in->source) {
        in->before_crc = rkv_rdb_input_crc(in);
        in->before_bytes += in->taken;
        in->taken = in->piece.size = 0;
        in->status = in->source(in->context, &in->piece, in->error);
    }
    return !rkv_rdb_ok(in) || in->taken == in->piece.size;
}

/* At least one byte and at most `bytes`, unless it fails. */
static struct rkv_bytes take_some(struct rkv_rdb_input *in, uint64_t bytes)
{
    if (rkv_rdb_at_end(in)) {
        if (rkv_rdb_ok(in))
            in->status = rkv_fail(in->error, RKV_CORRUPT, "it is cut short after %" PRIu64 " bytes",
                                  rkv_rdb_offset(in));
        return (struct rkv_bytes){0};
    }
    struct rkv_bytes some = {(const uint8_t *)in->piece.data + in->taken,
                             rkv_min(bytes, in->piece.size - in->taken)};
    in->taken += some.size;
    return some;
}

void rkv_rdb_take(struct rkv_rdb_input *in, void *into, uint64_t bytes)
{
    for (uint64_t done = 0; done < bytes && rkv_rdb_ok(in);) {
        struct rkv_bytes some = take_some(in, bytes - done);
        if (into)
            rkv_copy((uint8_t *)into + done, some);
        done += some.size;
    }
}

uint64_t rkv_rdb_fixed(struct rkv_rdb_input *in, unsigned bytes)
{
    uint8_t raw[8] = {0};
    rkv_rdb_take(in, raw, bytes);
    uint64_t number = 0;
    for (unsigned i = 0; i < bytes; i++)
        number |= (uint64_t)raw[i] << 8 * i;
    return rkv_rdb_ok(in) ? number : 0;
}

static uint64_t finish_length(struct rkv_rdb_input *in, uint64_t first)
{
    if (first < RKV_RDB_14_BITS)
        return first;
    if (first < RKV_RDB_32_BITS)
        return (first - RKV_RDB_14_BITS) << 8 | rkv_rdb_fixed(in, 1);
    if (first == RKV_RDB_32_BITS)
        return __builtin_bswap32((uint32_t)rkv_rdb_fixed(in, 4));
    if (first == RKV_RDB_64_BITS)
        return __builtin_bswap64(rkv_rdb_fixed(in, 8));
    rkv_rdb_damaged(in, "a length has an unknown encoding");
    return 0;
}

uint64_t rkv_rdb_length(struct rkv_rdb_input *in)
{
    return finish_length(in, rkv_rdb_fixed(in, 1));
}

void *rkv_rdb_extend(struct rkv_rdb_input *in, struct rkv_rdb_buffer *buffer, size_t bytes)
{
    if (!rkv_rdb_ok(in))
        return NULL;
    if (!buffer->data || bytes > buffer->capacity - buffer->size) {
        size_t capacity = rkv_max(buffer->size + bytes, 2 * buffer->capacity + 256);
        uint8_t *larger = realloc(buffer->data, capacity);
        if (!larger) {
            in->status = rkv_fail(in->error, RKV_NO_RESOURCES, "out of memory");
            return NULL;
        }
        buffer->data = larger;
        buffer->capacity = capacity;
    }
    buffer->size += bytes;
    return buffer->data + buffer->size - bytes;
}

static void append(struct rkv_rdb_input *in, struct rkv_rdb_buffer *to, struct rkv_bytes bytes)
{
    void *end = rkv_rdb_extend(in, to, bytes.size);
    if (end)
        rkv_copy(end, bytes);
}

static void append_input(struct rkv_rdb_input *in, struct rkv_rdb_buffer *to, uint64_t bytes)
{
    while (bytes && rkv_rdb_ok(in)) {
        struct rkv_bytes some = take_some(in, bytes);
        append(in, to, some);
        bytes -= some.size;
    }
}

static bool read_compressed(struct rkv_rdb_input *in, struct rkv_rdb_buffer *to, uint64_t bytes_max)
{
    uint64_t compressed_bytes = rkv_rdb_length(in), bytes = rkv_rdb_length(in);
    if (!to || bytes > rkv_min(bytes_max, UINT32_MAX)) {
        rkv_rdb_take(in, NULL, compressed_bytes);
        return false;
    }
    /* At worst, LZF doubles a byte. */
    if (!compressed_bytes || compressed_bytes > rkv_min(2 * bytes, UINT32_MAX) ||
        bytes > compressed_bytes * LZF_GROWTH_MAX)
        rkv_rdb_damaged(in, "a compressed string has impossible lengths");
    in->compressed.size = 0;
    append_input(in, &in->compressed, compressed_bytes);
    void *end = rkv_rdb_extend(in, to, bytes);
    if (end && lzf_decompress(in->compressed.data, (unsigned)compressed_bytes, end,
                              (unsigned)bytes) != bytes)
        rkv_rdb_damaged(in, "a compressed string does not unpack");
    return true;
}

bool rkv_rdb_string(struct rkv_rdb_input *in, struct rkv_rdb_buffer *to, uint64_t bytes_max)
{
    uint64_t first = rkv_rdb_fixed(in, 1);
    if (first == RKV_RDB_LZF)
        return read_compressed(in, to, bytes_max);
    if (first >= RKV_RDB_INT8 && first <= RKV_RDB_INT32) {
        unsigned width = 1U << (first - RKV_RDB_INT8);
        char digits[RKV_INTEGER_BYTES];
        size_t size =
            rkv_format_integer(rkv_rdb_signed(rkv_rdb_fixed(in, width), 8 * width), digits);
        if (!to || size > bytes_max)
            return false;
        append(in, to, (struct rkv_bytes){digits, size});
        return true;
    }
    uint64_t size = finish_length(in, first);
    if (!to || size > bytes_max) {
        rkv_rdb_take(in, NULL, size);
        return false;
    }
    append_input(in, to, size);
    return true;
}

void rkv_rdb_skip_string(struct rkv_rdb_input *in)
{
    (void)rkv_rdb_string(in, NULL, 0);
}
