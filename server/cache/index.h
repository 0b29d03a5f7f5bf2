/* The hash index that lives in the arena; common/format/layout.h has its format.
 *
 * The low depth_min bits of a hash pick a partition, and no segment spans two. The caller holds one
 * lock for each partition around every call that takes a hash or a chain of it. */
#ifndef RKV_SERVER_INDEX_H
#define RKV_SERVER_INDEX_H

#include "server/cache/segments.h"

#define RKV_CHAIN_ENTRIES_MAX (RKV_CHAIN_BUCKETS_MAX * (RKV_BUCKET_ENTRIES - 1) + 1)

struct rkv_index;

/* A copy of a home bucket and its overflow buckets, to change and write back. */
struct rkv_chain {
    uint32_t segment;
    unsigned depth;
    unsigned flags; /* RKV_BUCKET_ON_DISK's */
    uint32_t generation;
    unsigned count, count_written;
    uint64_t buckets[RKV_CHAIN_BUCKETS_MAX];
    struct rkv_entry entries[RKV_CHAIN_ENTRIES_MAX];
};

struct rkv_index_stats {
    uint64_t bytes, segments, splits, merges;
    unsigned depth;
};

/* What the index takes at the start of the arena. */
struct rkv_index_plan {
    uint64_t directory_bytes;
    uint32_t pages;
};

/* Also sets the index's part of the geometry. */
struct rkv_index_plan rkv_index_plan(struct rkv_geometry *geometry);

/* Every home bucket starts with `flags`. */
enum rkv_status rkv_index_open(struct rkv_arena *arena, struct rkv_segments *segments,
                               unsigned flags, struct rkv_index **index, struct rkv_error *error);
void rkv_index_close(struct rkv_index *index);
void rkv_index_carry(struct rkv_index *index, struct rkv_image *image);

void rkv_index_read(const struct rkv_index *index, uint64_t hash, struct rkv_chain *chain);

/* Makes sure that the chain can be written with one more entry. */
bool rkv_index_reserve(struct rkv_index *index, const struct rkv_chain *chain);

enum rkv_index_room {
    RKV_INDEX_HAS_ROOM,
    RKV_INDEX_NEEDS_PAGE,
    RKV_INDEX_IS_FULL,
};

/* A key that the index does not have yet. The caller sets the hash. */
struct rkv_new_key {
    uint64_t hash, order;
};

/* The same for the chains of all these keys, which it reorders. It may outdate any chain of their
 * partitions. */
enum rkv_index_room rkv_index_reserve_all(struct rkv_index *index, struct rkv_new_key *keys,
                                          size_t count);

/* With no lock: copies the places that have the hash's fingerprint, and returns how many there are.
 * While the partition is being written they may be anything, but it stays within the arena. */
unsigned rkv_index_peek(const struct rkv_index *index, uint64_t hash,
                        uint64_t places[RKV_CHAIN_ENTRIES_MAX], unsigned *flags);

/* Where the hash's home bucket probably is. It takes no lock, so it is only good for prefetching.
 */
uint64_t rkv_index_guess_bucket(const struct rkv_index *index, uint64_t hash);

/* Needs no memory unless the chain has grown. */
void rkv_index_write(struct rkv_index *index, struct rkv_chain *chain);

/* Takes a step in the split that the chain's partition has begun, or begins one if the chain's
 * segment is crowded and there is room. It may outdate any chain of the partition. */
void rkv_index_grow(struct rkv_index *index, const struct rkv_chain *chain);

/* Whether the hash's partition, which holds `keys`, has segments to give back. Needs no lock. */
bool rkv_index_is_sparse(const struct rkv_index *index, uint64_t hash, uint64_t keys);

/* Merges the hash's segment with its sibling, if the two are sparse, and returns whether it did. */
bool rkv_index_merge(struct rkv_index *index, uint64_t hash);

/* Gives back the overflow buckets that the hash's partition has to spare. */
void rkv_index_trim(struct rkv_index *index, uint64_t hash);

/* A walk visits the first chain of every segment, then the second of every segment, and so on. It
 * takes segments in the order of their hashes' reversed low bits. So each hash has one position,
 * and a chain covers one range of positions, however the index splits and merges meanwhile. After a
 * merge, that range may begin before where the walk is. */
#define RKV_WALK_END ((uint32_t)RKV_SEGMENT_BUCKETS << RKV_DEPTH_MAX)

uint64_t rkv_walk_hash(uint32_t position);
uint32_t rkv_walk_position(uint64_t hash);

/* How many positions a chain of this depth covers. */
static inline uint32_t rkv_walk_span(unsigned depth)
{
    return (uint32_t)1 << (RKV_DEPTH_MAX - depth);
}

static inline uint32_t rkv_walk_next(uint32_t position, unsigned depth)
{
    return (position | (rkv_walk_span(depth) - 1)) + 1;
}

struct rkv_index_stats rkv_index_stats(const struct rkv_index *index);

#endif
