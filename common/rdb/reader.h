/* Reading an RDB file of Redis or Valkey, key by key. It holds one value at a time, so a file may
 * have any length. docs/reference/import.md lists the releases and the limits. */
#ifndef RKV_COMMON_RDB_READER_H
#define RKV_COMMON_RDB_READER_H

#include "common/rdb/value.h"

#define RKV_RDB_NO_EXPIRY INT64_MAX

struct rkv_rdb_entry {
    uint64_t database;
    struct rkv_bytes key; /* any that Redis takes, so perhaps none of rdmakv's */
    int64_t expiry_ms;    /* in Unix time */
    struct rkv_rdb_value value;
};

struct rkv_rdb_reader {
    struct rkv_rdb_decoder decoder;
    struct rkv_rdb_buffer key;
    uint64_t database;

    /* What it has passed over so far. */
    uint64_t function_libraries;
    bool begins_append_only_file; /* so later writes are after its end, or in other files */
};

/* Whether a file that begins so is one. Nine bytes tell. */
bool rkv_rdb_is_file(struct rkv_bytes start);

/* Reads the header. Close the reader even after a failure. All failures are described in `error`.
 */
enum rkv_status rkv_rdb_open(struct rkv_rdb_reader *reader, rkv_rdb_source_fn *source,
                             void *context, uint64_t value_bytes_max, struct rkv_error *error);

/* The entry lasts until the next call. RKV_NOT_FOUND once the file has ended properly, and its
 * checksum has matched; until then, entries may be damaged. RKV_CORRUPT for damage or for bytes
 * after the end, and RKV_UNSUPPORTED for an unknown type. */
enum rkv_status rkv_rdb_next(struct rkv_rdb_reader *reader, struct rkv_rdb_entry *entry);

void rkv_rdb_close(struct rkv_rdb_reader *reader);

#endif
