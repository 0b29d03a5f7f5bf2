/* What DUMP gives and RESTORE takes: a value as in an RDB file, the format's version, and a
 * checksum. */
#ifndef RKV_COMMON_RDB_PAYLOAD_H
#define RKV_COMMON_RDB_PAYLOAD_H

#include "common/rdb/value.h"

#define RKV_RDB_FOOTER_BYTES 10

/* Whether its footer has a known version, and the right checksum. */
bool rkv_rdb_payload_is_sealed(struct rkv_bytes payload);

/* Decodes a sealed one. A value that would take much over `heap_bytes_max` is RKV_RDB_IS_TOO_LONG.
 * Free the decoder, which holds the value, even after a failure. */
enum rkv_status rkv_rdb_payload_decode(struct rkv_bytes payload, uint64_t heap_bytes_max,
                                       struct rkv_rdb_decoder *decoder, struct rkv_rdb_value *value,
                                       struct rkv_error *error);

/* A payload as it is written: its head, the value's strings, and the footer. */
struct rkv_rdb_writer {
    void (*emit)(void *context, struct rkv_bytes bytes); /* or NULL, only to count them */
    void *context;
    uint64_t bytes, crc;
};

/* A string's bytes follow this, in any number of pieces. */
void rkv_rdb_write_string_head(struct rkv_rdb_writer *writer, uint32_t bytes);

/* Each field follows this, as a name and a value that each have their length first. */
void rkv_rdb_write_hash_head(struct rkv_rdb_writer *writer, uint32_t fields);
void rkv_rdb_write_length(struct rkv_rdb_writer *writer, uint32_t length);

void rkv_rdb_write(struct rkv_rdb_writer *writer, struct rkv_bytes bytes);
void rkv_rdb_write_footer(struct rkv_rdb_writer *writer);

#endif
