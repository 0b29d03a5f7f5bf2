/* The bytes of a data directory. docs/storage.md describes them; a change needs a new number. */
#ifndef RKV_SERVER_DISK_FORMAT_H
#define RKV_SERVER_DISK_FORMAT_H

#include "common/base/util.h"
#include "common/format/checksum.h"
#include "common/format/layout.h"
#include "server/storage/disk.h"

#define RKV_DISK_FORMAT 1

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the files are little-endian");

/* For a structure that starts with a 64-bit checksum of the rest of itself. */
static inline uint64_t rkv_sum_of_rest(const void *structure, size_t bytes, uint64_t seed)
{
    return rkv_checksum((const char *)structure + sizeof(uint64_t), bytes - sizeof(uint64_t), seed);
}

/* A value kept elsewhere: in pieces up to RKV_INLINE_BYTES_MAX, and in a blob beyond. */
struct rkv_reference {
    uint64_t id, bytes;
};
_Static_assert(sizeof(struct rkv_reference) == 16, "disk format");

static inline struct rkv_reference rkv_reference_in(struct rkv_bytes bytes)
{
    struct rkv_reference reference;
    memcpy(&reference, bytes.data, sizeof reference);
    return reference;
}

/* ---- The log: one stream of records for each boot, cut into groups at any byte */

/* Groups start and end on this boundary, so that no write shares a sector with a synced one. */
#define RKV_LOG_BLOCK_BYTES 4096
#define RKV_GROUP_BYTES_MAX RKV_MIB
#define RKV_SEGMENTS_MAX 64
#define RKV_GROUP_MAGIC 0x47564b52U /* "RKVG" */

struct rkv_group_head {
    uint64_t head_sum; /* both are seeded with the boot's salt */
    uint64_t payload_sum;
    uint64_t position; /* of the payload, in the stream */
    uint32_t payload_bytes;
    uint32_t previous_slot; /* the segment of the group before, to name it if that is lost */
    uint32_t magic;
    uint32_t reserved;
};
_Static_assert(sizeof(struct rkv_group_head) == 40, "disk format");

enum {
    RKV_LOGGED_LONG = 1,      /* the value is a struct rkv_reference to a blob */
    RKV_LOGGED_CONTINUED = 2, /* counts only if the next record does: they are one transaction */
};

/* Followed by the key, the value, and zeros up to a multiple of 8. */
struct rkv_logged {
    uint64_t version, expiry_ms;
    uint32_t value_bytes;
    uint16_t key_bytes;
    uint8_t kind; /* enum rkv_change_kind */
    uint8_t flags;
};
_Static_assert(sizeof(struct rkv_logged) == 24, "disk format");

#define RKV_LOGGED_BYTES_MAX                                                                       \
    (sizeof(struct rkv_logged) + RKV_KEY_BYTES_MAX + RKV_INLINE_BYTES_MAX + 8)

static inline uint64_t rkv_logged_bytes(const struct rkv_logged *record)
{
    return rkv_round_up(sizeof *record + record->key_bytes + record->value_bytes, 8);
}

static inline struct rkv_bytes rkv_logged_key(const struct rkv_logged *record)
{
    return (struct rkv_bytes){record + 1, record->key_bytes};
}

static inline struct rkv_bytes rkv_logged_value(const struct rkv_logged *record)
{
    return (struct rkv_bytes){(const char *)(record + 1) + record->key_bytes, record->value_bytes};
}

static inline bool rkv_change_has_key(unsigned kind)
{
    return kind != RKV_CHANGE_FLUSH && kind != RKV_CHANGE_MARK;
}

static inline bool rkv_logged_is_well_formed(const struct rkv_logged *record)
{
    if (record->kind < RKV_CHANGE_PUT || record->kind > RKV_CHANGE_MARK ||
        record->flags > (RKV_LOGGED_LONG | RKV_LOGGED_CONTINUED) ||
        record->key_bytes > RKV_KEY_BYTES_MAX ||
        (record->key_bytes != 0) != rkv_change_has_key(record->kind))
        return false;
    if (record->flags & RKV_LOGGED_LONG)
        return record->kind == RKV_CHANGE_PUT &&
               record->value_bytes == sizeof(struct rkv_reference);
    return record->value_bytes <= RKV_INLINE_BYTES_MAX;
}

/* The sync marker says how far the log was synced. It is never synced itself: it may be stale, but
 * not wrong. */
struct rkv_sync_marker {
    uint64_t sum;
    uint64_t boot, position, slot;
};
_Static_assert(sizeof(struct rkv_sync_marker) == 32, "disk format");

/* ---- LMDB */

#define RKV_STORED_ELSEWHERE ((uint64_t)1 << 63)

/* Followed by the value, or by a reference if the version has RKV_STORED_ELSEWHERE. There are two
 * sums so that a key can be verified without reading its value. */
struct rkv_stored_head {
    uint64_t version, expiry_ms;
    uint32_t value_sum; /* 0 for a blob, which has its own */
    uint32_t head_sum;  /* covers the key, the length, the fields above and a reference */
};
_Static_assert(sizeof(struct rkv_stored_head) == 24, "disk format");

/* No item takes more than one page, so any free page serves and fragments cannot waste the file. */
#define RKV_PIECE_BYTES 4080
#define RKV_STORED_VALUE_BYTES_MAX (RKV_PIECE_BYTES - sizeof(struct rkv_stored_head))

struct rkv_tree_state {
    uint64_t sum;
    uint64_t boot;         /* rises with each; outside a cluster, the version below its first */
    uint64_t salt;         /* random for each boot */
    uint64_t checkpointed; /* how much of this boot's stream LMDB holds */
    uint64_t version;      /* the last in that part, or the one that this boot began with */
    uint64_t keys;
    uint64_t digest; /* the sum of the keys' checksums */
    uint64_t blob_bytes;
    uint64_t clean; /* 1: the log holds nothing more, and no blob is an orphan */
};
_Static_assert(sizeof(struct rkv_tree_state) == 72, "disk format");

/* ---- Blobs: blocks of the value, each followed by its checksum */

#define RKV_BLOB_BLOCK_BYTES (256 * RKV_KIB)
#define RKV_BLOB_PAYLOAD_BYTES (RKV_BLOB_BLOCK_BYTES - sizeof(uint64_t))

#endif
