/* The hash index that lives in the arena; common/format/layout.h has its format.
 *
 * The low depth_min bits of a hash pick a shard, and no segment spans two. The caller holds one
 * lock for each shard around every call that takes a hash or a chain of it. */
#ifndef RKV_SERVER_INDEX_H
#define RKV_SERVER_INDEX_H

#include "server/cache/heap.h"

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
    uint64_t bytes, segments, splits;
    unsigned depth;
};

/* Sets the index's part of the geometry, and returns the pages that it starts with. */
uint32_t rkv_index_plan(struct rkv_geometry *geometry);

/* Every home bucket starts with `flags`. */
enum rkv_status rkv_index_open(struct rkv_arena *arena, struct rkv_heap *heap, unsigned flags,
                               struct rkv_index **index, struct rkv_error *error);
void rkv_index_close(struct rkv_index *index);

void rkv_index_read(const struct rkv_index *index, uint64_t hash, struct rkv_chain *chain);

/* Makes sure that the chain can be written with one more entry. */
bool rkv_index_reserve(struct rkv_index *index, const struct rkv_chain *chain);

/* The same for `entries` more, beside the overflow buckets that other chains of its shard have been
 * `promised`, to which it adds. A split never uses up what was promised. */
bool rkv_index_reserve_many(struct rkv_index *index, const struct rkv_chain *chain,
                            unsigned entries, unsigned *promised);

/* Where the hash's home bucket probably is. It takes no lock, so it is only good for prefetching.
 */
uint64_t rkv_index_guess_bucket(const struct rkv_index *index, uint64_t hash);

/* Needs no memory unless the chain has grown. */
void rkv_index_write(struct rkv_index *index, struct rkv_chain *chain);

/* Takes a step in the split that the chain's shard has begun, or begins one if the chain's segment
 * is crowded and there is room. It may outdate any chain of the shard. */
void rkv_index_grow(struct rkv_index *index, const struct rkv_chain *chain);

/* Splits the chain's segment at once, if there is room. */
void rkv_index_split(struct rkv_index *index, const struct rkv_chain *chain);

/* Whether the index has lacked a page since it was last fed. Neither call needs a shard's lock. */
bool rkv_index_hungry(const struct rkv_index *index);
void rkv_index_feed(struct rkv_index *index);

/* A walk visits hashes in the order of their reversed low bits. Segments only ever split, so it
 * meets a key that stays exactly once, however the index grows meanwhile. */
#define RKV_WALK_END ((uint32_t)1 << RKV_DEPTH_MAX)

/* A hash in the `bucket`th chain of the segment at `position`. */
uint64_t rkv_walk_hash(uint32_t position, unsigned bucket);
uint32_t rkv_walk_next(uint32_t position, unsigned depth);

struct rkv_index_stats rkv_index_stats(const struct rkv_index *index);

#endif
