/* The memory that clients read. docs/internals/protocol.md argues why these rules are enough.
 *
 * A location is a byte offset in the arena. Slice `location >> slice_shift` holds it, and no
 * bucket, record, chunk or 4 KiB page of the directory crosses the end of a slice.
 *
 * Every client reads the same arena, so none of this can be negotiated or changed. */
#ifndef RKV_COMMON_LAYOUT_H
#define RKV_COMMON_LAYOUT_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "common/format/checksum.h"
#include "rdmakv.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the formats are little-endian");

#define RKV_SLICES_MAX 512
#define RKV_ARENA_BYTES_MAX ((uint64_t)1 << 41)

/* What a reader must know; fixed for one boot of a server. */
struct rkv_geometry {
    uint64_t arena_bytes;
    uint64_t hash_seed;
    uint64_t seal_seed;
    uint64_t directory; /* the location of 2^depth_max directory entries */
    uint32_t slice_count;
    uint8_t slice_shift; /* every slice but the last has 2^slice_shift bytes */
    uint8_t depth_min;   /* segments 0 to 2^depth_min - 1 exist from the start */
    uint8_t depth_max;
    uint8_t reserved;
};
_Static_assert(sizeof(struct rkv_geometry) == 40, "wire format");

static inline uint64_t rkv_low_bits(uint64_t number, unsigned bits)
{
    return number & (((uint64_t)1 << bits) - 1);
}

/* ---- The hash: its low bits pick a segment, bits 32 to 38 a bucket, the top 12 a fingerprint */

#define RKV_DEPTH_MAX 24
#define RKV_SEGMENT_BUCKETS 128
#define RKV_BUCKET_BYTES 128
#define RKV_SEGMENT_BYTES ((uint64_t)RKV_SEGMENT_BUCKETS * RKV_BUCKET_BYTES)

static inline uint64_t rkv_key_hash(const struct rkv_geometry *geometry, struct rkv_bytes key)
{
    return rkv_checksum(key.data, key.size, geometry->hash_seed);
}

static inline uint64_t rkv_hash_bucket(uint64_t segment_location, uint64_t hash)
{
    return segment_location + (hash >> 32) % RKV_SEGMENT_BUCKETS * RKV_BUCKET_BYTES;
}

static inline uint32_t rkv_hash_fingerprint(uint64_t hash)
{
    return (uint32_t)(hash >> 52);
}

/* ---- The directory
 *
 * Segment n of depth d answers for hashes whose low d bits are n. It splits into n and n + 2^d,
 * both of depth d + 1. So a hash belongs to the segment named by the longest run of its low bits
 * that exists. Entry n is 0 while segment n does not exist. It is written before any bucket of the
 * parent is narrowed, and cleared after all have been widened again by a merge. The memory of a
 * merged segment is then reused, so a reader trusts an entry only as a hint of where to look. Its
 * halves are complements, which no part-written entry's are. */

static inline uint64_t rkv_directory_entry(uint64_t segment_location)
{
    uint32_t number = (uint32_t)(segment_location / RKV_SEGMENT_BYTES);
    return (uint64_t)~number << 32 | number;
}

/* The segment's location, or 0 if the entry is unset or part-written. */
static inline uint64_t rkv_directory_segment(uint64_t entry)
{
    return (uint32_t)(entry >> 32) == ~(uint32_t)entry ? (uint32_t)entry * RKV_SEGMENT_BYTES : 0;
}

/* ---- Buckets */

/* Names a record, or an overflow bucket. `place` is 0 in an unused entry. */
struct rkv_entry {
    uint64_t seal;
    uint64_t place; /* location / 8 in 38 bits, bytes / 8 in 14, fingerprint in 12 */
};

static inline uint64_t rkv_place(uint64_t location, uint32_t bytes, uint32_t fingerprint)
{
    return location >> 3 | (uint64_t)(bytes >> 3) << 38 | (uint64_t)fingerprint << 52;
}

static inline uint64_t rkv_place_location(uint64_t place)
{
    return rkv_low_bits(place, 38) << 3;
}

static inline uint32_t rkv_place_bytes(uint64_t place)
{
    return (uint32_t)rkv_low_bits(place >> 38, 14) << 3;
}

static inline uint32_t rkv_place_fingerprint(uint64_t place)
{
    return (uint32_t)(place >> 52);
}

#define RKV_BUCKET_ENTRIES 7
#define RKV_CHAIN_BUCKETS_MAX 8 /* the home bucket included */

enum rkv_bucket_flag {
    /* The last entry names an overflow bucket, which counts only if its computed checksum equals
     * that entry's seal. */
    RKV_BUCKET_CHAINED = 1 << 0,
    /* In a home bucket, either means that a key not found here may be on disk: ask the server. */
    RKV_BUCKET_EVICTED = 1 << 1,  /* a key was left on disk alone; a flush or a census clears it */
    RKV_BUCKET_UNWARMED = 1 << 2, /* keys are yet to be loaded; cleared once all have been */
};
#define RKV_BUCKET_ON_DISK (RKV_BUCKET_EVICTED | RKV_BUCKET_UNWARMED)

struct rkv_bucket {
    uint64_t checksum;
    uint32_t generation; /* changes with every write */
    uint32_t scope;      /* segment number in 24 bits, depth in 5, flags in 3 */
    struct rkv_entry entries[RKV_BUCKET_ENTRIES]; /* used ones first */
};
_Static_assert(sizeof(struct rkv_bucket) == RKV_BUCKET_BYTES, "arena format");

static inline uint32_t rkv_scope(uint32_t segment, unsigned depth, unsigned flags)
{
    return segment | depth << 24 | flags << 29;
}

static inline uint32_t rkv_scope_segment(uint32_t scope)
{
    return scope & 0xffffff;
}

static inline unsigned rkv_scope_depth(uint32_t scope)
{
    return scope >> 24 & 31;
}

static inline unsigned rkv_scope_flags(uint32_t scope)
{
    return scope >> 29;
}

/* An overflow bucket's, which covers no hash: it may lie where a home bucket once was. */
#define RKV_SCOPE_NONE 1

/* False tells a reader that the segment has split or gone, and that its directory is out of date.
 */
static inline bool rkv_scope_covers(uint32_t scope, uint64_t hash)
{
    return rkv_low_bits(hash, rkv_scope_depth(scope)) == rkv_scope_segment(scope);
}

/* Of a bucket or record: covers all but its first 8 bytes, where it is stored, and its location. */
static inline uint64_t rkv_seal(const struct rkv_geometry *geometry, uint64_t location,
                                const void *block, size_t bytes)
{
    return rkv_checksum((const uint8_t *)block + 8, bytes - 8, geometry->seal_seed ^ location);
}

/* ---- Records: header, expiry if it has one, key, body, zeros up to a multiple of 8.
 * The seal covers the zeros too. Retiring a record replaces the stored seal by its complement. */

#define RKV_INLINE_BYTES_MAX 65536 /* longer values are chunked */

enum rkv_record_flag {
    RKV_RECORD_EXPIRES = 1 << 0, /* a uint64_t follows the header: the server's clock, in ms */
    RKV_RECORD_CHUNKED = 1 << 1, /* the body is a uint64_t length and an rkv_chunk for each chunk */
    RKV_RECORD_HASH = 1 << 2,    /* the value is a packed hash; see hash.h */
};

/* What a chunk's header, which no entry names, has in the place of a shape. No record is so long.
 */
#define RKV_CHUNK_SHAPE UINT32_MAX

struct rkv_record {
    uint64_t seal;
    uint32_t shape; /* body bytes in 17 bits, key bytes less 1 in 12, flags in 3 */
    uint32_t salt;  /* differs between placements of one version */
    uint64_t version;
};
_Static_assert(sizeof(struct rkv_record) == 24, "arena format");

_Static_assert(RKV_KEY_BYTES_MAX == 1 << 12, "a shape has 12 bits for the key's length");

static inline uint32_t rkv_shape(size_t key_bytes, size_t body_bytes, unsigned flags)
{
    return (uint32_t)(body_bytes | (key_bytes - 1) << 17) | flags << 29;
}

static inline unsigned rkv_shape_flags(uint32_t shape)
{
    return shape >> 29;
}

static inline uint32_t rkv_shape_key_bytes(uint32_t shape)
{
    return (shape >> 17 & 0xfff) + 1;
}

static inline uint32_t rkv_shape_body_bytes(uint32_t shape)
{
    return shape & 0x1ffff;
}

static inline uint32_t rkv_shape_key_offset(uint32_t shape)
{
    return (uint32_t)sizeof(struct rkv_record) +
           (rkv_shape_flags(shape) & RKV_RECORD_EXPIRES ? 8 : 0);
}

static inline uint32_t rkv_shape_record_bytes(uint32_t shape)
{
    return (rkv_shape_key_offset(shape) + rkv_shape_key_bytes(shape) + rkv_shape_body_bytes(shape) +
            7) &
           ~7U;
}

/* A record taken apart. It points into the record. */
struct rkv_record_view {
    uint64_t version;
    uint64_t expiry_ms; /* 0 for never; the key is gone once the server's clock reaches it */
    uint64_t value_bytes;
    bool chunked;
    enum rkv_type type;
    struct rkv_bytes key;
    struct rkv_bytes body;
};

/* The caller has checked that rkv_shape_record_bytes() are there. */
static inline struct rkv_record_view rkv_record_view(const void *record)
{
    const uint8_t *bytes = record;
    struct rkv_record header;
    memcpy(&header, record, sizeof header);
    const uint8_t *key = bytes + rkv_shape_key_offset(header.shape);
    size_t key_bytes = rkv_shape_key_bytes(header.shape);
    struct rkv_record_view view = {
        .version = header.version,
        .value_bytes = rkv_shape_body_bytes(header.shape),
        .chunked = rkv_shape_flags(header.shape) & RKV_RECORD_CHUNKED,
        .type = rkv_shape_flags(header.shape) & RKV_RECORD_HASH ? RKV_TYPE_HASH : RKV_TYPE_STRING,
        .key = {key, key_bytes},
        .body = {key + key_bytes, rkv_shape_body_bytes(header.shape)},
    };
    if (rkv_shape_flags(header.shape) & RKV_RECORD_EXPIRES)
        memcpy(&view.expiry_ms, bytes + sizeof header, 8);
    if (view.chunked && view.body.size >= 8)
        memcpy(&view.value_bytes, view.body.data, 8);
    return view;
}

/* ---- Chunks. All but a value's last have RKV_CHUNK_BYTES. With the server's own header in front,
 * eight fill a page. Bytes that match the checksum are right wherever and whenever they were read.
 */

#define RKV_CHUNK_HEADER_BYTES 64
#define RKV_CHUNK_BYTES ((uint64_t)131072 - RKV_CHUNK_HEADER_BYTES)

struct rkv_chunk {
    uint64_t location; /* of the value's bytes */
    uint64_t checksum; /* rkv_checksum() of them, seeded with seal_seed */
};
_Static_assert(sizeof(struct rkv_chunk) == 16, "arena format");

static inline uint32_t rkv_chunk_count(uint64_t value_bytes)
{
    return (uint32_t)((value_bytes + RKV_CHUNK_BYTES - 1) / RKV_CHUNK_BYTES);
}

static inline uint32_t rkv_chunk_bytes(uint64_t value_bytes, uint32_t number)
{
    uint64_t rest = value_bytes - number * RKV_CHUNK_BYTES;
    return (uint32_t)(rest < RKV_CHUNK_BYTES ? rest : RKV_CHUNK_BYTES);
}

static inline size_t rkv_chunked_body_bytes(uint64_t value_bytes)
{
    return 8 + rkv_chunk_count(value_bytes) * sizeof(struct rkv_chunk);
}

static inline struct rkv_chunk rkv_record_chunk(const struct rkv_record_view *view, uint32_t number)
{
    struct rkv_chunk chunk;
    memcpy(&chunk, (const uint8_t *)view->body.data + 8 + number * sizeof chunk, sizeof chunk);
    return chunk;
}

/* No record is longer: the head of the longest value, under the longest key. */
#define RKV_RECORD_BYTES_MAX 69720
_Static_assert(RKV_RECORD_BYTES_MAX == sizeof(struct rkv_record) + 8 + RKV_KEY_BYTES_MAX + 8 +
                                           (RKV_VALUE_BYTES_MAX + RKV_CHUNK_BYTES - 1) /
                                               RKV_CHUNK_BYTES * sizeof(struct rkv_chunk),
               "header, expiry, key, length and chunks");

/* ---- The life page, which only local clients get
 *
 * The server holds a robust mutex there. The 32-bit word at RKV_LIFE_WORD_OFFSET is its futex word:
 * the owner's thread id while the server lives. A read counts only if the word, loaded after it,
 * is what it was at attach, when it must have had an owner and no FUTEX_OWNER_DIED. */
#define RKV_LIFE_BYTES 4096
#define RKV_LIFE_WORD_OFFSET 0

/* This 32-bit word is not 0 while the arena has records of keys that a flush has deleted. A read
 * may begin only if the word, loaded before it, is 0. Otherwise the client asks the server. */
#define RKV_STALE_WORD_OFFSET 56

/* From here, a 32-bit word for each namespace's number. It changes when that namespace loses its
 * name. A read in it counts only if the word, loaded after it, is what the greeting said. */
#define RKV_NAMING_WORDS_OFFSET 3072

#endif
