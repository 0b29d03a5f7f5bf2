/* A hash, packed into one value. The same bytes are in the arena, on the disk and on the wire.
 *
 * An entry is a field: the lengths of its name and its value as LEB128, and then both.
 *
 *   flat     1, a uint16_t count, and the entries in the order in which they were added. Every hash
 *            that takes at most RKV_INLINE_BYTES_MAX in this form has it.
 *   indexed  2, then entries and the nodes of a trie over them, and last an rkv_hash_trailer.
 *
 * An indexed hash changes only by growing at its end, which is cheap for a long value in memory, in
 * the log and for replicas. A write adds its entry, new copies of the nodes above that, and a new
 * trailer. What the last trailer does not lead to is garbage, until the hash is packed anew.
 *
 * A node is a uint16_t with a bit for each child that it has, and a link to each of those. A link
 * is the uint32_t offset of a node, or of an entry plus RKV_HASH_LEAF, and always points backwards.
 *
 * No function here trusts the bytes: each gives RKV_CORRUPT for what cannot be a hash. */
#ifndef RKV_COMMON_HASH_H
#define RKV_COMMON_HASH_H

#include "common/base/util.h"
#include "common/format/layout.h"

enum rkv_hash_form {
    RKV_HASH_FLAT = 1,
    RKV_HASH_INDEXED = 2,
};

#define RKV_HASH_FLAT_HEAD_BYTES 3
#define RKV_HASH_LENGTHS_BYTES_MAX 10
#define RKV_HASH_LEAF 0x80000000U
#define RKV_HASH_CHILDREN 16
#define RKV_HASH_NODE_BYTES_MAX (2 + 4 * RKV_HASH_CHILDREN)

/* Each 16 levels of the trie use up one 64-bit checksum of the name. */
#define RKV_HASH_DEPTH_MAX 32
#define RKV_HASH_MALFORMED "the key's value is not a well-formed hash"

struct rkv_hash_trailer {
    uint32_t root; /* a link */
    uint32_t count;
    uint32_t entry_bytes; /* of those that the root leads to */
};
_Static_assert(sizeof(struct rkv_hash_trailer) == 12, "stored format");

/* Where a packed hash is: its bytes from `start` on are at `rest`, and run() gives the earlier ones
 * from an offset on, as many as lie together. run() gives none if it fails. */
struct rkv_hash_source {
    uint64_t size, start;
    const uint8_t *rest;
    struct rkv_bytes (*run)(void *context, uint64_t offset);
    void *context;
};

struct rkv_hash {
    struct rkv_hash_source source;
    bool indexed;
    struct rkv_hash_trailer top; /* with no root if it is flat */
    uint32_t next; /* flat: where a search begins, since fields tend to be asked for in order */
};

/* Offsets in the packed hash. */
struct rkv_hash_entry {
    uint32_t start, name, value, end;
};

struct rkv_hash_node {
    uint32_t children[RKV_HASH_CHILDREN]; /* links, or 0 */
};

/* ---- Reading */

/* Whether an index pays for itself in so many searches. Redis keeps the order of up to 512 fields,
 * and an index does not. */
static inline bool rkv_hash_wants_index(const struct rkv_hash *hash, size_t searches)
{
    return !hash->indexed && hash->top.count > 512 && searches > 32;
}

static inline struct rkv_hash_source rkv_hash_source_of(struct rkv_bytes packed)
{
    return (struct rkv_hash_source){.size = packed.size, .rest = packed.data};
}

enum rkv_status rkv_hash_open(struct rkv_hash *hash, struct rkv_hash_source source);

/* Some of the bytes from `start` to `end`: at least one, unless the source fails. */
static inline struct rkv_bytes rkv_hash_run(const struct rkv_hash *hash, uint64_t start,
                                            uint64_t end)
{
    const struct rkv_hash_source *source = &hash->source;
    if (start >= source->start)
        return (struct rkv_bytes){source->rest + (start - source->start), end - start};
    struct rkv_bytes run = source->run(source->context, start);
    return (struct rkv_bytes){run.data, rkv_min(run.size, end - start)};
}

/* All of them: in place if they lie together, and else copied to `spare`. */
enum rkv_status rkv_hash_gather(const struct rkv_hash *hash, uint64_t start, uint64_t end,
                                void *spare, struct rkv_bytes *bytes);

/* RKV_NOT_FOUND if it has no such field. */
enum rkv_status rkv_hash_find(struct rkv_hash *hash, struct rkv_bytes name,
                              struct rkv_hash_entry *entry);

/* Any status but RKV_OK ends the walk, and is its result. `position` is the field's place in the
 * trie, in 48 bits, and 0 in a flat hash. It never falls during a walk. */
typedef enum rkv_status rkv_hash_visit_fn(void *context, const struct rkv_hash_entry *entry,
                                          uint64_t position);

/* Visits every field from a position on, and perhaps one before it. That holds even if the position
 * is from another version of the hash. */
enum rkv_status rkv_hash_walk(const struct rkv_hash *hash, uint64_t from, rkv_hash_visit_fn *visit,
                              void *context);

/* For a hash that is all at `rest`: fills in top.count fields, which point into it. */
enum rkv_status rkv_hash_list(const struct rkv_hash *hash, struct rkv_field *fields);

/* ---- The trie */

static inline uint64_t rkv_hash_sum(struct rkv_bytes name, unsigned depth)
{
    return rkv_checksum(name.size ? name.data : "", name.size, depth / 16);
}

/* Which child a name belongs under, by its sum for that depth. */
static inline unsigned rkv_hash_child(uint64_t sum, unsigned depth)
{
    return sum >> (60 - depth % 16 * 4) & 15;
}

enum rkv_status rkv_hash_read_node(const struct rkv_hash *hash, uint32_t link,
                                   struct rkv_hash_node *node);
enum rkv_status rkv_hash_read_entry(const struct rkv_hash *hash, uint32_t start,
                                    struct rkv_hash_entry *entry);

/* ---- Writing: hash_pack.c */

/* Each returns how many bytes it wrote. */
size_t rkv_hash_write_lengths(uint8_t out[RKV_HASH_LENGTHS_BYTES_MAX], struct rkv_field field);
size_t rkv_hash_write_node(uint8_t out[RKV_HASH_NODE_BYTES_MAX], const struct rkv_hash_node *node);

static inline bool rkv_hash_fits_flat(uint64_t entry_bytes)
{
    return RKV_HASH_FLAT_HEAD_BYTES + entry_bytes <= RKV_INLINE_BYTES_MAX;
}

/* RKV_INVALID for a name that is too long. */
enum rkv_status rkv_hash_check_name(struct rkv_bytes name, struct rkv_error *error);

/* As rkv_pack_hash(). With `indexed` it has that form whatever its size, which no key may store. */
enum rkv_status rkv_hash_pack(const struct rkv_field *fields, size_t count, bool indexed,
                              struct rkv_buffer *packed, struct rkv_error *error);

/* The same for the fields of a packed hash, without its garbage. The second gives about the most
 * heap that this takes. */
enum rkv_status rkv_hash_repack(const struct rkv_hash *hash, bool indexed,
                                struct rkv_buffer *packed, struct rkv_error *error);

static inline uint64_t rkv_hash_repacking_bytes(const struct rkv_hash *hash)
{
    return 2 * (uint64_t)hash->top.entry_bytes + 72 * (uint64_t)hash->top.count;
}

#endif
