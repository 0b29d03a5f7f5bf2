/* The keys that are in memory: how records enter and leave the index. Everything that changes what
 * a one-sided reader finds is here. It knows nothing of requests or of the disk.
 *
 * The keys are divided into partitions, each with a lock. Locks nest in this order: the
 * compactor's, partitions by number, and then any of those within this folder or the disk. */
#ifndef RKV_SERVER_CACHE_H
#define RKV_SERVER_CACHE_H

#include "common/base/util.h"
#include "server/cache/expiry.h"
#include "server/cache/gather.h"
#include "server/cache/index.h"
#include "server/cache/marks.h"
#include "server/cache/pin.h"
#include "server/cache/pinned_keys.h"
#include "server/cache/quotas.h"
#include "server/cache/record.h"

#define RKV_PARTITIONS_MAX 256

struct rkv_cache_counts {
    uint64_t keys, record_bytes, evictions, expirations, moves, loads;
};

struct rkv_partition {
    _Alignas(64) pthread_mutex_t mutex;
    _Atomic uint64_t sequence;      /* odd while it is locked, for readers that take no lock */
    _Atomic uint64_t flush_version; /* records up to this version count as gone */
    uint64_t flushed_keys;          /* how many of counts.keys are such */
    uint64_t last_version;          /* that it gave out, on a server with no disk */
    struct rkv_cache_counts counts;
    bool evicted_since_flush;
    struct rkv_event_queue *event_queues; /* its owner's; NULL while no one watches */
};

/* A key's place in the index. It is valid while its partition stays locked. */
struct rkv_cursor {
    struct rkv_partition *partition;
    uint64_t hash;
    struct rkv_chain chain;
    int entry; /* in the chain, or -1 */
    uint64_t location;
    struct rkv_record_view record;
};

struct rkv_cache_options {
    uint64_t memory_bytes, slice_bytes, pinned_bytes_max;
    uint64_t room_bytes; /* that the quotas divide */
    enum rkv_huge_pages huge_pages;
    unsigned lanes;
    unsigned bucket_flags; /* that every bucket starts with */
    /* Removes the cursor's record if its key has been flushed or has expired, and says whether it
     * did. Only the cache's owner can tell, since a write that is on its way may extend a TTL. */
    bool (*drop_if_dead)(void *context, struct rkv_cursor *cursor);
    void *context;
    /* Told just before a key is evicted for good, if its partition has event queues. */
    void (*evicted)(const struct rkv_cursor *cursor);
    struct rkv_image *image; /* or NULL; with one, rkv_cache_carry() must follow the opening */
};

struct rkv_cache {
    struct rkv_cache_options options;
    struct rkv_arena arena;
    struct rkv_heap *heap;
    struct rkv_segments *segments;
    struct rkv_index *index;
    struct rkv_expiry *expiry;
    struct rkv_pins *pins;
    _Atomic uint64_t *marks;
    struct rkv_partition *partitions;
    unsigned partition_count;

    _Alignas(64) _Atomic int64_t keys; /* it lags as the namespaces' totals do */
    _Alignas(64) struct rkv_quotas quotas;

    _Alignas(64) struct rkv_gatherer gatherer;
    _Alignas(64) struct rkv_pinned_keys pinned;
};

/* The same thread opens and closes it; see rkv_arena_open(). Close it even after a failure. */
enum rkv_status rkv_cache_open(struct rkv_cache *cache, const struct rkv_cache_options *options,
                               struct rkv_error *error);
void rkv_cache_close(struct rkv_cache *cache);

/* Saves or loads all that it has outside the arena and its tables. No other thread uses it. */
void rkv_cache_carry(struct rkv_cache *cache, struct rkv_image *image);

static inline struct rkv_partition *rkv_partition_of(const struct rkv_cache *cache, uint64_t hash)
{
    return &cache->partitions[hash & (cache->partition_count - 1)];
}

/* Locks the hash's partition, and returns it. */
static inline struct rkv_partition *rkv_partition_lock(const struct rkv_cache *cache, uint64_t hash)
{
    struct rkv_partition *partition = rkv_partition_of(cache, hash);
    rkv_lock(&partition->mutex);
    rkv_bump(&partition->sequence, 1);
    rkv_fence(memory_order_release);
    return partition;
}

static inline void rkv_partition_unlock(struct rkv_partition *partition)
{
    uint64_t sequence = atomic_load_explicit(&partition->sequence, memory_order_relaxed);
    atomic_store_explicit(&partition->sequence, sequence + 1, memory_order_release);
    rkv_unlock(&partition->mutex);
}

struct rkv_partition_set {
    uint64_t bits[RKV_PARTITIONS_MAX / 64];
};

static inline void rkv_partition_set_add(const struct rkv_cache *cache,
                                         struct rkv_partition_set *set, uint64_t hash)
{
    size_t number = hash & (cache->partition_count - 1);
    set->bits[number / 64] |= 1ULL << number % 64;
}

/* NULL stands for all of them. */
void rkv_partitions_lock(const struct rkv_cache *cache, const struct rkv_partition_set *set);
void rkv_partitions_unlock(const struct rkv_cache *cache, const struct rkv_partition_set *set);

/* ---- The partition is locked for these */

static inline struct rkv_namespace_tally *
rkv_tally_of(const struct rkv_cache *cache, unsigned number, const struct rkv_partition *partition)
{
    return rkv_tally_at(&cache->quotas, number, (size_t)(partition - cache->partitions));
}

/* Finds the key's record, expired or flushed as it may be. */
bool rkv_cursor_find(struct rkv_cache *cache, uint64_t hash, struct rkv_bytes key,
                     struct rkv_cursor *cursor);

/* Finds the record that is, or lists, the block at `location`. */
bool rkv_cursor_find_block(struct rkv_cache *cache, uint64_t hash, uint64_t location,
                           struct rkv_cursor *cursor);

void rkv_cursor_select(struct rkv_cache *cache, struct rkv_cursor *cursor, int entry);

static inline bool rkv_cursor_drop_if_dead(struct rkv_cache *cache, struct rkv_cursor *cursor)
{
    return cache->options.drop_if_dead(cache->options.context, cursor);
}

/* Fills a block that nothing points to with a record of the partition. */
void rkv_cache_fill(struct rkv_cache *cache, struct rkv_partition *partition, uint64_t location,
                    struct rkv_bytes key, const struct rkv_key_state *state);

/* Marks a filled chunk that a record of this namespace lists. */
void rkv_cache_mark_chunk(struct rkv_cache *cache, uint64_t block, unsigned number);

/* Retires the cursor's record, if any, and puts the one at `location` in its place. The old one's
 * chunks are freed too, unless they are pinned or the new one lists them. The index must have room.
 */
void rkv_cursor_replace(struct rkv_cache *cache, struct rkv_cursor *cursor, uint64_t location,
                        enum rkv_warmth warmth);

/* The same for a copy of the cursor's record, which takes over its chunks and its warmth. */
void rkv_cursor_move(struct rkv_cache *cache, struct rkv_cursor *cursor, uint64_t location);

/* Retires and removes the cursor's record, if any. With `on_disk`, the same write of the bucket
 * tells readers to ask the server. */
void rkv_cursor_remove(struct rkv_cache *cache, struct rkv_cursor *cursor, bool on_disk);

void rkv_cursor_set_flags(struct rkv_cache *cache, struct rkv_cursor *cursor, unsigned flags);

/* Puts in a key that the cursor did not find, if there is room without making any. */
bool rkv_cursor_insert(struct rkv_cache *cache, struct rkv_cursor *cursor, unsigned lane,
                       struct rkv_bytes key, const struct rkv_key_state *state,
                       enum rkv_warmth warmth);

/* ---- No lock is held for these */

/* Shows `visit` the chain at `position` of a walk, under its lock. Returns the next position. */
uint32_t rkv_cache_walk(struct rkv_cache *cache, uint32_t position,
                        void (*visit)(void *context, struct rkv_cursor *cursor), void *context);

/* Describes the block at `location`, or returns false if it is no longer marked. The answer may be
 * stale by the time that the caller has locked its partition. `hash` may be NULL. */
bool rkv_cache_identify(struct rkv_cache *cache, uint64_t location, struct rkv_block *block,
                        uint64_t *hash);

/* Whether the record is among the quarter of its namespace's that were placed last. */
bool rkv_cache_is_new(const struct rkv_cache *cache, struct rkv_block record);

/* Gives back what the index of one partition no longer needs. */
bool rkv_cache_shrink(struct rkv_cache *cache, unsigned number);

/* `keys` leaves out flushed ones, and the catalog. *evicted says whether any has left memory since
 * the last flush. */
struct rkv_cache_counts rkv_cache_count(struct rkv_cache *cache, bool *evicted);

/* Its `keys`, `bytes` and `evictions`. */
struct rkv_namespace_tally rkv_cache_count_namespace(struct rkv_cache *cache, unsigned number);

/* For a number that a new namespace takes. */
void rkv_cache_forget_evictions(struct rkv_cache *cache, unsigned number);

/* The most that the arena can hold of long values together, and of one. */
uint64_t rkv_cache_chunked_bytes_max(const struct rkv_cache *cache);
uint64_t rkv_cache_value_bytes_max(const struct rkv_cache *cache);

#endif
