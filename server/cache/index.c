#include "server/cache/index.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/util.h"

/* Five to a bucket of seven: fuller, and too many cold reads need an overflow bucket too. */
#define SPLIT_AT_ENTRIES (5 * RKV_SEGMENT_BUCKETS)
#define ARENA_BYTES_PER_SHARD (4 * RKV_MIB)
#define SHARD_BITS_MAX 8

/* A split hashes every key of its segment, and each is a cache miss. So the writes to a shard take
 * turns at that, and only the last of them rewrites the buckets. */
#define SORT_STEP_BUCKETS 16

/* Which entries of a crowded segment belong in its sibling. */
struct sorting {
    uint32_t segment;
    unsigned depth;
    unsigned sorted; /* buckets; 0 if no split has begun */
    struct {
        uint64_t checksum; /* of the home bucket then; any write to its chain changes it */
        uint64_t leaving;  /* a bit for each entry */
    } buckets[RKV_SEGMENT_BUCKETS];
};

struct shard {
    _Alignas(64) unsigned depth; /* of its deepest segment */
    unsigned spare_count;
    uint64_t first_spare; /* overflow buckets not in use, linked through their first word */
    struct sorting sorting;
};

struct rkv_index {
    struct rkv_arena *arena;
    struct rkv_heap *heap;
    struct shard *shards;
    uint16_t *entry_counts; /* of each segment */
    atomic_bool hungry;
    _Atomic uint64_t bytes, splits;
    _Atomic unsigned depth;

    pthread_mutex_t mutex;
    uint64_t unused, unused_end; /* what is left of its last page */
};

static uint64_t directory_bytes(const struct rkv_geometry *geometry)
{
    return rkv_round_up((uint64_t)8 << geometry->depth_max, RKV_SEGMENT_BYTES);
}

static uint32_t first_pages(const struct rkv_geometry *geometry)
{
    uint64_t bytes = directory_bytes(geometry) + (RKV_SEGMENT_BYTES << geometry->depth_min);
    return (uint32_t)(rkv_round_up(bytes, RKV_PAGE_BYTES) / RKV_PAGE_BYTES);
}

uint32_t rkv_index_plan(struct rkv_geometry *geometry)
{
    geometry->directory = 0;
    geometry->depth_min = geometry->depth_max = 0;
    while (geometry->depth_min < SHARD_BITS_MAX &&
           ARENA_BYTES_PER_SHARD << (geometry->depth_min + 1) <= geometry->arena_bytes)
        geometry->depth_min++;
    while (geometry->depth_max < RKV_DEPTH_MAX &&
           RKV_SEGMENT_BYTES << geometry->depth_max < geometry->arena_bytes)
        geometry->depth_max++;
    return first_pages(geometry);
}

static struct shard *shard_of(const struct rkv_index *index, uint64_t hash)
{
    return &index->shards[rkv_low_bits(hash, index->arena->geometry.depth_min)];
}

/* The mutex is held. */
static bool refill(struct rkv_index *index)
{
    if (index->unused < index->unused_end)
        return true;
    uint64_t page = rkv_heap_take_page(index->heap);
    if (page) {
        index->unused = page;
        index->unused_end = page + RKV_PAGE_BYTES;
    }
    return page;
}

static uint64_t take_segment(struct rkv_index *index)
{
    uint64_t location = 0;
    rkv_lock(&index->mutex);
    if (refill(index)) {
        location = index->unused;
        index->unused += RKV_SEGMENT_BYTES;
        index->bytes += RKV_SEGMENT_BYTES;
    } else {
        index->hungry = true;
    }
    rkv_unlock(&index->mutex);
    return location;
}

bool rkv_index_hungry(const struct rkv_index *index)
{
    return atomic_load_explicit(&index->hungry, memory_order_relaxed);
}

void rkv_index_feed(struct rkv_index *index)
{
    rkv_lock(&index->mutex);
    index->hungry = false;
    refill(index);
    rkv_unlock(&index->mutex);
}

static void put_spare(struct rkv_index *index, struct shard *shard, uint64_t location)
{
    memcpy(index->arena->base + location, &shard->first_spare, 8);
    shard->first_spare = location;
    shard->spare_count++;
}

static uint64_t take_spare(struct rkv_index *index, struct shard *shard)
{
    RKV_ASSERT(shard->spare_count > 0);
    uint64_t location = shard->first_spare;
    memcpy(&shard->first_spare, index->arena->base + location, 8);
    shard->spare_count--;
    return location;
}

static bool stock_spares(struct rkv_index *index, struct shard *shard, unsigned count)
{
    while (shard->spare_count < count) {
        uint64_t segment = take_segment(index);
        if (!segment)
            return false;
        for (uint64_t at = 0; at < RKV_SEGMENT_BYTES; at += RKV_BUCKET_BYTES)
            put_spare(index, shard, segment + at);
    }
    return true;
}

static unsigned buckets_for(unsigned entries)
{
    return entries <= RKV_BUCKET_ENTRIES ? 1 : (entries - 2) / (RKV_BUCKET_ENTRIES - 1) + 1;
}

static uint64_t directory_slot(const struct rkv_index *index, uint64_t segment)
{
    return index->arena->geometry.directory + 8 * segment;
}

static uint64_t segment_location(const struct rkv_index *index, uint64_t segment)
{
    uint64_t entry;
    memcpy(&entry, index->arena->base + directory_slot(index, segment), sizeof entry);
    return rkv_directory_segment(entry);
}

static void read_chain(const struct rkv_index *index, uint64_t location, struct rkv_chain *chain)
{
    const struct rkv_bucket *bucket = (const void *)(index->arena->base + location);
    chain->segment = rkv_scope_segment(bucket->scope);
    chain->depth = rkv_scope_depth(bucket->scope);
    chain->flags = rkv_scope_flags(bucket->scope) & RKV_BUCKET_ON_DISK;
    chain->generation = bucket->generation;
    unsigned count = 0;
    for (unsigned i = 0;; i++) {
        chain->buckets[i] = location;
        memcpy(&chain->entries[count], bucket->entries, sizeof bucket->entries);
        if (!(rkv_scope_flags(bucket->scope) & RKV_BUCKET_CHAINED))
            break;
        count += RKV_BUCKET_ENTRIES - 1;
        location = rkv_place_location(bucket->entries[RKV_BUCKET_ENTRIES - 1].place);
        bucket = (const void *)(index->arena->base + location);
    }
    for (unsigned i = 0; i < RKV_BUCKET_ENTRIES; i++)
        count += bucket->entries[i].place != 0;
    chain->count = chain->count_written = count;
}

void rkv_index_read(const struct rkv_index *index, uint64_t hash, struct rkv_chain *chain)
{
    uint64_t segment = 0;
    for (unsigned depth = shard_of(index, hash)->depth; !segment; depth--)
        segment = segment_location(index, rkv_low_bits(hash, depth));
    read_chain(index, rkv_hash_bucket(segment, hash), chain);
}

bool rkv_index_reserve(struct rkv_index *index, const struct rkv_chain *chain)
{
    return chain->count < RKV_CHAIN_ENTRIES_MAX &&
           stock_spares(index, shard_of(index, chain->segment),
                        buckets_for(chain->count + 1) - buckets_for(chain->count));
}

bool rkv_index_reserve_many(struct rkv_index *index, const struct rkv_chain *chain,
                            unsigned entries, unsigned *promised)
{
    *promised += buckets_for(chain->count + entries) - buckets_for(chain->count);
    return chain->count + entries <= RKV_CHAIN_ENTRIES_MAX &&
           stock_spares(index, shard_of(index, chain->segment), *promised);
}

__attribute__((no_sanitize("thread"))) uint64_t
rkv_index_guess_bucket(const struct rkv_index *index, uint64_t hash)
{
    const struct rkv_geometry *geometry = &index->arena->geometry;
    const volatile uint64_t *directory = (const void *)(index->arena->base + geometry->directory);
    uint64_t segment = 0;
    for (unsigned depth = index->depth + 1; !segment && depth-- > 0;)
        segment = rkv_directory_segment(directory[rkv_low_bits(hash, depth)]);
    return segment <= geometry->arena_bytes - RKV_SEGMENT_BYTES ? rkv_hash_bucket(segment, hash)
                                                                : 0;
}

void rkv_index_write(struct rkv_index *index, struct rkv_chain *chain)
{
    struct shard *shard = shard_of(index, chain->segment);
    unsigned had = buckets_for(chain->count_written), needs = buckets_for(chain->count);
    for (unsigned i = had; i < needs; i++)
        chain->buckets[i] = take_spare(index, shard);
    chain->generation++;

    /* From the tail, since each bucket holds the checksum of the next. Until the home bucket is
     * written, the old chain no longer verifies and the new one cannot be reached. */
    struct rkv_entry link = {0};
    for (unsigned i = needs; i-- > 0;) {
        unsigned first = i * (RKV_BUCKET_ENTRIES - 1);
        /* Field by field: an initializer and a memcpy become string instructions, slow to start. */
        struct rkv_bucket bucket;
        bucket.generation = chain->generation;
        bucket.scope = rkv_scope(chain->segment, chain->depth,
                                 chain->flags | (link.place ? RKV_BUCKET_CHAINED : 0));
        for (unsigned e = 0; e < RKV_BUCKET_ENTRIES; e++) {
            static const struct rkv_entry unused;
            bucket.entries[e] = *(first + e < chain->count ? &chain->entries[first + e] : &unused);
        }
        if (link.place)
            bucket.entries[RKV_BUCKET_ENTRIES - 1] = link;
        bucket.checksum =
            rkv_seal(&index->arena->geometry, chain->buckets[i], &bucket, sizeof bucket);
        rkv_arena_write(index->arena, chain->buckets[i], &bucket, sizeof bucket);
        link = (struct rkv_entry){bucket.checksum, rkv_place(chain->buckets[i], sizeof bucket, 0)};
    }

    for (unsigned i = needs; i < had; i++)
        put_spare(index, shard, chain->buckets[i]);
    uint16_t *entries = &index->entry_counts[chain->segment];
    *entries = (uint16_t)(*entries + chain->count - chain->count_written);
    chain->count_written = chain->count;
}

static void publish_segment(struct rkv_index *index, uint32_t segment, uint64_t location)
{
    uint64_t entry = rkv_directory_entry(location);
    rkv_arena_write(index->arena, directory_slot(index, segment), &entry, sizeof entry);
}

static void keep_entries(struct rkv_chain *chain, uint64_t mask)
{
    unsigned kept = 0;
    for (unsigned i = 0; i < chain->count; i++)
        if (mask >> i & 1)
            chain->entries[kept++] = chain->entries[i];
    chain->count = kept;
}

static uint64_t home_checksum(const struct rkv_index *index, uint64_t location)
{
    return ((const struct rkv_bucket *)(index->arena->base + location))->checksum;
}

static void sort_buckets(const struct rkv_index *index, struct sorting *sorting, uint64_t first,
                         uint64_t end)
{
    const struct rkv_arena *arena = index->arena;
    uint64_t parent = segment_location(index, sorting->segment);
    struct rkv_chain chain;
    /* Ask for all the records before looking at any. */
    for (uint64_t b = first; b < end; b++) {
        read_chain(index, parent + b * RKV_BUCKET_BYTES, &chain);
        for (unsigned i = 0; i < chain.count; i++)
            __builtin_prefetch(arena->base + rkv_place_location(chain.entries[i].place) + 16);
    }
    for (uint64_t b = first; b < end; b++) {
        read_chain(index, parent + b * RKV_BUCKET_BYTES, &chain);
        uint64_t leaving = 0;
        for (unsigned i = 0; i < chain.count; i++) {
            const uint8_t *record = arena->base + rkv_place_location(chain.entries[i].place);
            uint64_t hash = rkv_key_hash(&arena->geometry, rkv_record_view(record).key);
            leaving |= (hash >> chain.depth & 1) << i;
        }
        sorting->buckets[b].checksum = home_checksum(index, chain.buckets[0]);
        sorting->buckets[b].leaving = leaving;
    }
}

/* Sorts again what has been written since its turn. Returns the sibling's overflow buckets. */
static unsigned finish_sorting(const struct rkv_index *index, struct sorting *sorting)
{
    uint64_t parent = segment_location(index, sorting->segment);
    unsigned overflow = 0;
    for (uint64_t b = 0; b < RKV_SEGMENT_BUCKETS; b++) {
        uint64_t checksum = home_checksum(index, parent + b * RKV_BUCKET_BYTES);
        bool current = true;
        current &= checksum == sorting->buckets[b].checksum; /* check: sorted bucket */
        if (!current)
            sort_buckets(index, sorting, b, b + 1);
        overflow += buckets_for((unsigned)__builtin_popcountll(sorting->buckets[b].leaving)) - 1;
    }
    return overflow;
}

static void split(struct rkv_index *index, struct shard *shard)
{
    struct sorting *sorting = &shard->sorting;
    uint32_t segment = sorting->segment;
    unsigned depth = sorting->depth;
    uint64_t parent = segment_location(index, segment);
    sorting->sorted = 0;
    if (!stock_spares(index, shard, finish_sorting(index, sorting)))
        return;
    uint64_t sibling = take_segment(index);
    if (!sibling)
        return;

    /* Both copies are right until the lock is dropped, and by then the parent is narrowed. */
    struct rkv_chain chain;
    for (uint64_t b = 0; b < RKV_SEGMENT_BUCKETS; b++) {
        read_chain(index, parent + b * RKV_BUCKET_BYTES, &chain);
        keep_entries(&chain, sorting->buckets[b].leaving);
        chain.segment = segment | 1U << depth;
        chain.depth++;
        chain.count_written = 0;
        chain.buckets[0] = sibling + b * RKV_BUCKET_BYTES;
        rkv_index_write(index, &chain);
    }
    publish_segment(index, segment | 1U << depth, sibling);
    for (uint64_t b = 0; b < RKV_SEGMENT_BUCKETS; b++) {
        read_chain(index, parent + b * RKV_BUCKET_BYTES, &chain);
        keep_entries(&chain, ~sorting->buckets[b].leaving);
        chain.depth++;
        rkv_index_write(index, &chain);
    }

    shard->depth = (unsigned)rkv_max(shard->depth, depth + 1);
    for (unsigned seen = index->depth; seen <= depth;)
        if (atomic_compare_exchange_weak(&index->depth, &seen, depth + 1))
            break;
    index->splits++;
}

/* Takes the place of any split that the shard has begun. */
static bool begin_split(struct rkv_index *index, const struct rkv_chain *chain, unsigned buckets)
{
    if (chain->depth == index->arena->geometry.depth_max)
        return false;
    /* In a full arena, do not sort the entries only to find no room. */
    rkv_lock(&index->mutex);
    bool has_room = refill(index);
    rkv_unlock(&index->mutex);
    if (!has_room) {
        index->hungry = true;
        return false;
    }
    struct sorting *sorting = &shard_of(index, chain->segment)->sorting;
    sorting->segment = chain->segment;
    sorting->depth = chain->depth;
    sorting->sorted = buckets;
    sort_buckets(index, sorting, 0, buckets);
    return true;
}

void rkv_index_split(struct rkv_index *index, const struct rkv_chain *chain)
{
    if (begin_split(index, chain, RKV_SEGMENT_BUCKETS))
        split(index, shard_of(index, chain->segment));
}

void rkv_index_grow(struct rkv_index *index, const struct rkv_chain *chain)
{
    struct shard *shard = shard_of(index, chain->segment);
    struct sorting *sorting = &shard->sorting;
    if (chain->count > RKV_CHAIN_ENTRIES_MAX / 2) {
        rkv_index_split(index, chain);
    } else if (sorting->sorted == RKV_SEGMENT_BUCKETS) {
        split(index, shard);
    } else if (sorting->sorted) {
        sort_buckets(index, sorting, sorting->sorted, sorting->sorted + SORT_STEP_BUCKETS);
        sorting->sorted += SORT_STEP_BUCKETS;
    } else if (index->entry_counts[chain->segment] > SPLIT_AT_ENTRIES) {
        (void)begin_split(index, chain, SORT_STEP_BUCKETS); /* A later insert tries again. */
    }
}

uint64_t rkv_walk_hash(uint32_t position, unsigned bucket)
{
    uint64_t hash = (uint64_t)bucket << 32;
    for (; position; position &= position - 1)
        hash |= 1U << (RKV_DEPTH_MAX - 1 - __builtin_ctz(position));
    return hash;
}

uint32_t rkv_walk_next(uint32_t position, unsigned depth)
{
    return (position | ((RKV_WALK_END >> depth) - 1)) + 1;
}

struct rkv_index_stats rkv_index_stats(const struct rkv_index *index)
{
    uint64_t splits = index->splits;
    return (struct rkv_index_stats){
        .bytes = index->bytes,
        .segments = (1U << index->arena->geometry.depth_min) + splits,
        .splits = splits,
        .depth = index->depth,
    };
}

enum rkv_status rkv_index_open(struct rkv_arena *arena, struct rkv_heap *heap, unsigned flags,
                               struct rkv_index **index, struct rkv_error *error)
{
    const struct rkv_geometry *geometry = &arena->geometry;
    uint32_t shards = 1U << geometry->depth_min;
    struct rkv_index *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the index");
    *made = (struct rkv_index){
        .arena = arena,
        .heap = heap,
        .shards = aligned_alloc(_Alignof(struct shard), shards * sizeof(struct shard)),
        .entry_counts = calloc((size_t)1 << geometry->depth_max, sizeof(uint16_t)),
        .bytes = directory_bytes(geometry),
        .depth = geometry->depth_min,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .unused = directory_bytes(geometry),
        .unused_end = (uint64_t)first_pages(geometry) * RKV_PAGE_BYTES,
    };
    if (!made->shards || !made->entry_counts) {
        rkv_index_close(made);
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the index's tables");
    }
    for (uint32_t segment = 0; segment < shards; segment++) {
        made->shards[segment] = (struct shard){.depth = geometry->depth_min};
        uint64_t location = take_segment(made);
        struct rkv_chain chain = {.segment = segment, .depth = geometry->depth_min, .flags = flags};
        for (uint64_t at = 0; at < RKV_SEGMENT_BYTES; at += RKV_BUCKET_BYTES) {
            chain.buckets[0] = location + at;
            rkv_index_write(made, &chain);
        }
        publish_segment(made, segment, location);
    }
    *index = made;
    return RKV_OK;
}

void rkv_index_close(struct rkv_index *index)
{
    if (!index)
        return;
    free(index->entry_counts);
    free(index->shards);
    free(index);
}
