/* The two encodings in which Redis keeps a small hash as one string: the listpack, and before
 * Redis 7 the ziplist. Each is a header, entries that are strings or integers, and an end mark. */
#ifndef RKV_COMMON_RDB_COMPACT_H
#define RKV_COMMON_RDB_COMPACT_H

#include "common/base/decimal.h"

struct rkv_rdb_compact {
    bool ziplist;
    bool damaged;
    const uint8_t *at, *end; /* of the entries that are left */
    uint64_t count, promised_count;
    char digits[RKV_INTEGER_BYTES];
};

void rkv_rdb_compact_open(struct rkv_rdb_compact *list, struct rkv_bytes bytes, bool ziplist);

/* The next entry as text, which lasts until the next call. False at the end, and at damage. */
bool rkv_rdb_compact_next(struct rkv_rdb_compact *list, struct rkv_bytes *entry);

#endif
