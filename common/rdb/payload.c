#include "common/rdb/payload.h"

#include <endian.h>

#include "common/rdb/codes.h"

/* That of Redis 5 and 6. A server takes any version up to its own, and plain strings and hashes
 * have not changed since. */
#define WRITTEN_VERSION 9
#define LAST_REDIS_VERSION 15
#define LAST_VALKEY_VERSION 80

/* A hash is unpacked, listed and packed again, and all of those are in memory at once. */
#define HASH_COPIES 8

static unsigned version_of(struct rkv_bytes payload)
{
    const uint8_t *footer = (const uint8_t *)payload.data + payload.size - RKV_RDB_FOOTER_BYTES;
    return footer[0] | (unsigned)footer[1] << 8;
}

bool rkv_rdb_payload_is_sealed(struct rkv_bytes payload)
{
    if (payload.size < RKV_RDB_FOOTER_BYTES)
        return false;
    unsigned version = version_of(payload);
    uint64_t stored;
    payload.size -= sizeof stored;
    memcpy(&stored, (const uint8_t *)payload.data + payload.size, sizeof stored);
    return (version <= LAST_REDIS_VERSION ||
            (version >= RKV_RDB_FIRST_VALKEY_VERSION && version <= LAST_VALKEY_VERSION)) &&
           le64toh(stored) == rkv_rdb_crc(0, payload);
}

enum rkv_status rkv_rdb_payload_decode(struct rkv_bytes payload, uint64_t heap_bytes_max,
                                       struct rkv_rdb_decoder *decoder, struct rkv_rdb_value *value,
                                       struct rkv_error *error)
{
    *decoder = (struct rkv_rdb_decoder){
        .in = {.piece = {payload.data, payload.size - RKV_RDB_FOOTER_BYTES}, .error = error},
        .version = version_of(payload)};
    unsigned code = rkv_rdb_code((unsigned)rkv_rdb_fixed(&decoder->in, 1), decoder->version);
    decoder->bytes_max =
        rkv_min(heap_bytes_max / (code == RKV_RDB_STRING ? 1 : HASH_COPIES), RKV_VALUE_BYTES_MAX);
    *value = rkv_rdb_decode(decoder, code);
    if (rkv_rdb_is_empty_hash(*value))
        rkv_rdb_damaged(&decoder->in, "a hash has no fields");
    return decoder->in.status;
}

void rkv_rdb_write(struct rkv_rdb_writer *writer, struct rkv_bytes bytes)
{
    writer->bytes += bytes.size;
    if (!writer->emit || !bytes.size)
        return;
    writer->crc = rkv_rdb_crc(writer->crc, bytes);
    writer->emit(writer->context, bytes);
}

static void write_byte(struct rkv_rdb_writer *writer, uint32_t byte)
{
    rkv_rdb_write(writer, (struct rkv_bytes){&(uint8_t){(uint8_t)byte}, 1});
}

void rkv_rdb_write_length(struct rkv_rdb_writer *writer, uint32_t length)
{
    if (length < 1U << 6) {
        write_byte(writer, RKV_RDB_6_BITS | length);
    } else if (length < 1U << 14) {
        write_byte(writer, RKV_RDB_14_BITS | length >> 8);
        write_byte(writer, length);
    } else {
        write_byte(writer, RKV_RDB_32_BITS);
        rkv_rdb_write(writer, (struct rkv_bytes){&(uint32_t){htobe32(length)}, 4});
    }
}

void rkv_rdb_write_string_head(struct rkv_rdb_writer *writer, uint32_t bytes)
{
    write_byte(writer, RKV_RDB_STRING);
    rkv_rdb_write_length(writer, bytes);
}

void rkv_rdb_write_hash_head(struct rkv_rdb_writer *writer, uint32_t fields)
{
    write_byte(writer, RKV_RDB_HASH);
    rkv_rdb_write_length(writer, fields);
}

void rkv_rdb_write_footer(struct rkv_rdb_writer *writer)
{
    rkv_rdb_write(writer, (struct rkv_bytes){&(uint16_t){htole16(WRITTEN_VERSION)}, 2});
    rkv_rdb_write(writer, (struct rkv_bytes){&(uint64_t){htole64(writer->crc)}, 8});
}
