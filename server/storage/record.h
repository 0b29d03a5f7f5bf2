/* Changes as records, and records as changes. */
#ifndef RKV_SERVER_DISK_RECORD_H
#define RKV_SERVER_DISK_RECORD_H

#include "server/storage/format.h"

/* Writes a record with its checksums and padding. `head` gives its version, expiry, kind and flags.
 * Its value is `start` and then `rest`. Returns its size. */
uint64_t rkv_logged_write(void *out, struct rkv_logged head, struct rkv_bytes key,
                          struct rkv_bytes start, struct rkv_bytes rest);

uint32_t rkv_logged_head_sum(const struct rkv_logged *record, uint64_t seed);

/* Whether `room` bytes begin with a whole record that makes sense. It looks at no checksum. */
bool rkv_logged_is_whole(const struct rkv_logged *record, uint64_t room);

/* Whether it is a put whose value stays in the segment that has the record. */
static inline bool rkv_logged_keeps_value(const struct rkv_logged *record)
{
    return record->kind == RKV_CHANGE_PUT && record->value_bytes > RKV_INDEXED_BYTES_MAX;
}

/* Whether it rests on the key's value, and so needs the key to be alive still. */
static inline bool rkv_change_keeps_value(const struct rkv_change *change)
{
    return change->kind == RKV_CHANGE_EXPIRY || change->kind == RKV_CHANGE_APPEND;
}

/* It points into the record, and keeps its version. A long value is left as its reference. */
struct rkv_change rkv_logged_change(const struct rkv_logged *record);

/* A put of the item, or of its reference if it is long. Returns its size. */
uint64_t rkv_logged_write_item(void *out, const struct rkv_disk_item *item);

/* What a key is charged for having an expiry. */
static inline uint64_t rkv_expiry_charge(size_t key_bytes)
{
    return rkv_disk_charge(key_bytes, 0, true) - rkv_disk_charge(key_bytes, 0, false);
}

/* For messages: `key "..."`, cut if it is long. */
struct rkv_key_text {
    char text[160];
};

struct rkv_key_text rkv_key_text(struct rkv_bytes key);

#endif
