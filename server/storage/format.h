/* The bytes of a data directory. docs/internals/storage.md describes them; a change needs a new
 * number. */
#ifndef RKV_SERVER_DISK_FORMAT_H
#define RKV_SERVER_DISK_FORMAT_H

#include "common/base/util.h"
#include "common/format/checksum.h"
#include "common/format/layout.h"
#include "server/storage/disk.h"

#define RKV_DISK_FORMAT 2

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the files are little-endian");
_Static_assert(sizeof(struct rkv_extent) == 16, "disk format");
_Static_assert(sizeof(struct rkv_reference) == 32, "disk format");

/* For a structure that starts with a 64-bit checksum of the rest of itself. */
static inline uint64_t rkv_sum_of_rest(const void *structure, size_t bytes, uint64_t seed)
{
    return rkv_checksum((const char *)structure + sizeof(uint64_t), bytes - sizeof(uint64_t), seed);
}

static inline uint32_t rkv_value_sum(struct rkv_bytes value)
{
    return (uint32_t)rkv_checksum(value.data, value.size, 0);
}

/* a - b, or 0 if b is larger. */
static inline uint64_t rkv_minus(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

/* A value up to this long is copied into the index. A longer one stays where it was written. */
#define RKV_INDEXED_BYTES_MAX 256

/* ---- Records, which make up the log and the segments of values */

enum {
    RKV_LOGGED_ELSEWHERE = 1, /* the value is a struct rkv_reference */
    RKV_LOGGED_CONTINUED = 2, /* counts only if the next record does: they are one transaction */
    RKV_LOGGED_DAMAGED = 4,   /* a put of a value that damage has taken */
};

/* Followed by the key, the value, and zeros up to a multiple of 8. An append's value is the
 * uint64_t length that it adds to, and then the bytes that it adds. */
struct rkv_logged {
    uint32_t head_sum; /* of the rest of this, and the key */
    uint32_t value_sum;
    uint64_t version, expiry_ms;
    uint32_t value_bytes : 20, flags : 4, kind : 4; /* enum rkv_change_kind */
    uint32_t type : 4;                              /* of a put: enum rkv_type */
    uint16_t key_bytes;
    uint16_t space; /* 0; a namespace is a prefix of the key */
};
_Static_assert(sizeof(struct rkv_logged) == 32, "disk format");

#define RKV_LOGGED_BYTES_MAX (sizeof(struct rkv_logged) + RKV_KEY_BYTES_MAX + RKV_INLINE_BYTES_MAX)

static inline uint64_t rkv_record_size(uint64_t key_bytes, uint64_t value_bytes)
{
    return rkv_round_up(sizeof(struct rkv_logged) + key_bytes + value_bytes, 8);
}

static inline uint64_t rkv_logged_bytes(const struct rkv_logged *record)
{
    return rkv_record_size(record->key_bytes, record->value_bytes);
}

static inline struct rkv_bytes rkv_logged_key(const struct rkv_logged *record)
{
    return (struct rkv_bytes){record + 1, record->key_bytes};
}

static inline struct rkv_bytes rkv_logged_value(const struct rkv_logged *record)
{
    return (struct rkv_bytes){(const char *)(record + 1) + record->key_bytes, record->value_bytes};
}

static inline struct rkv_reference rkv_reference_in(struct rkv_bytes bytes)
{
    struct rkv_reference reference;
    memcpy(&reference, bytes.data, sizeof reference);
    return reference;
}

static inline bool rkv_change_has_key(unsigned kind)
{
    return kind != RKV_CHANGE_FLUSH && kind != RKV_CHANGE_MARK;
}

/* ---- The log: one stream of records for each boot, cut into groups between records */

/* Writes start and end on this boundary, so that none shares a sector with a synced one. */
#define RKV_LOG_BLOCK_BYTES 4096
#define RKV_GROUP_BYTES_MAX RKV_MIB
#define RKV_GROUP_MAGIC 0x47564b52U /* "RKVG" */

struct rkv_group_head {
    uint64_t head_sum; /* both are seeded with rkv_segment_seed() */
    uint64_t payload_sum;
    uint64_t position; /* of the payload, in the stream */
    uint32_t payload_bytes;
    uint32_t previous_segment; /* low bits of that of the group before, to name it if it is lost */
    uint32_t magic;
    uint32_t reserved;
};
_Static_assert(sizeof(struct rkv_group_head) == 40, "disk format");

/* A file takes a new id each time that it is reused, which disowns all that it held. */
static inline uint64_t rkv_segment_seed(uint64_t salt, uint64_t segment)
{
    return rkv_checksum(&segment, sizeof segment, salt);
}

/* The sync marker says how far the log was synced. It is never synced itself: it may be stale, but
 * not wrong. */
struct rkv_sync_marker {
    uint64_t sum;
    uint64_t boot, position, segment;
};
_Static_assert(sizeof(struct rkv_sync_marker) == 32, "disk format");

/* ---- A long value: blocks, each followed by its checksum */

#define RKV_BLOCK_VALUE_BYTES (32 * RKV_KIB)
#define RKV_BLOCK_BYTES (RKV_BLOCK_VALUE_BYTES + sizeof(uint64_t))

static inline uint64_t rkv_block_sum(uint64_t id, uint64_t number, struct rkv_bytes block)
{
    return rkv_checksum(block.data, block.size, rkv_checksum(&number, sizeof number, id));
}

static inline uint64_t rkv_blocks_bytes(uint64_t value_bytes)
{
    uint64_t blocks = (value_bytes + RKV_BLOCK_VALUE_BYTES - 1) / RKV_BLOCK_VALUE_BYTES;
    return value_bytes + blocks * sizeof(uint64_t);
}

/* What a value takes of its segment, with its record. */
static inline uint64_t rkv_extent_cost(uint64_t key_bytes, uint64_t value_bytes)
{
    if (value_bytes <= RKV_INLINE_BYTES_MAX)
        return rkv_record_size(key_bytes, value_bytes);
    return rkv_record_size(key_bytes, sizeof(struct rkv_reference)) +
           rkv_round_up(rkv_blocks_bytes(value_bytes), 8);
}

/* ---- The index: several LMDB environments, or trees, which divide the keys by their hashes */

#define RKV_TREES_MAX 16

static inline unsigned rkv_tree_of(struct rkv_bytes key, unsigned trees)
{
    return trees == 1 ? 0 : (uint32_t)rkv_checksum(key.data, key.size, 0) % trees;
}

/* What follows an entry's head and expiry. */
enum rkv_form {
    RKV_FORM_INLINE = 1,  /* the value */
    RKV_FORM_EXTENT = 2,  /* struct rkv_extent */
    RKV_FORM_LONG = 3,    /* struct rkv_reference */
    RKV_FORM_DAMAGED = 4, /* nothing */
    RKV_FORM_LINK = 5,    /* nothing: this is no key, but the start of longer ones */
};

#define RKV_FORM_EXPIRES 0x80 /* a uint64_t expiry follows the head */

/* There are two sums so that a key can be verified without reading its value. */
struct __attribute__((packed)) rkv_stored_head {
    uint32_t head_sum;  /* covers the entry's name and length, and all of it but an inline value */
    uint32_t value_sum; /* 0 for a long value, whose blocks have their own */
    uint64_t version;
    uint8_t form;
    uint8_t type; /* enum rkv_type */
};
_Static_assert(sizeof(struct rkv_stored_head) == 18, "disk format");

/* LMDB takes names of up to 511 bytes, so a key is cut into parts of this length. */
#define RKV_KEY_PART_BYTES 480

/* Of the bytes that were appended to a long value. With its checksum, one fills an overflow page of
 * LMDB's. Shorter ones would share leaves, which splits leave half empty. */
#define RKV_PIECE_BYTES 4076

struct rkv_tree_state {
    uint64_t sum;
    uint64_t salt;     /* the manifest's */
    uint64_t sequence; /* counts its transactions */
    uint64_t keys;
    uint64_t entries, digest; /* keys and links, and the sum of their head sums */
    uint64_t charge;          /* the sum of the keys' rkv_disk_charge() */
    uint64_t long_bytes;
    uint64_t usage_digest; /* the sum of rkv_usage_sum() over the segments that it lists */
};
_Static_assert(sizeof(struct rkv_tree_state) == 72, "disk format");

/* How much of a segment the index refers to. */
struct rkv_usage {
    uint64_t segment, bytes;
};

static inline uint64_t rkv_usage_sum(struct rkv_usage usage)
{
    return usage.bytes ? rkv_checksum(&usage, sizeof usage, 0) : 0;
}

/* ---- The manifest */

/* A tree as one transaction left it. */
struct rkv_tree_seal {
    uint64_t sequence;
    uint64_t sum; /* of what LMDB keeps for itself: its meta page and free pages; 0 if not known */
};

struct rkv_manifest {
    uint64_t sum;
    uint64_t sequence;     /* counts its writes */
    uint64_t salt;         /* random, and the directory's for life */
    uint64_t boot;         /* rises with each; outside a cluster, the version below its first */
    uint64_t checkpointed; /* how much of this boot's stream the index holds */
    uint64_t version;      /* the last in that part, or the one that this boot began with */
    uint64_t log_segment;  /* no earlier one holds any of the rest */
    uint64_t clean;        /* 1: the log holds nothing more */
    uint64_t origin;       /* during a migration, identifies what is being migrated */
    uint32_t drives, trees;
    struct rkv_tree_seal seals[RKV_TREES_MAX];
};
_Static_assert(sizeof(struct rkv_manifest) == 336, "disk format");

/* Ties a further drive's directory to the first. */
struct rkv_drive_label {
    uint64_t sum;
    uint64_t salt, number;
};
_Static_assert(sizeof(struct rkv_drive_label) == 24, "disk format");

#endif
