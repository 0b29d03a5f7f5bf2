#include "server/cache/index.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/util.h"

/* Five to a bucket of seven: fuller, and too many cold reads need an overflow bucket too. */
#define SPLIT_AT_ENTRIES (5 * RKV_SEGMENT_BUCKETS)
/* Two halves merge at two fifths of that, and a partition looks for such pairs at 3/4 of a key to a
 * bucket. So nothing splits and merges by turns. */
#define MERGE_AT_ENTRIES (2 * RKV_SEGMENT_BUCKETS)
#define SPARSE_ENTRIES (3 * RKV_SEGMENT_BUCKETS / 4)
#define ARENA_BYTES_PER_PARTITION (4 * RKV_MIB)
#define PARTITION_BITS_MAX 8

/* A split hashes every key of its segment, and each is a cache miss. So the writes to a partition
 * take turns at that, and only the last of them rewrites the buckets. */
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

struct index_part {
    _Alignas(64) _Atomic unsigned depth; /* of its deepest segment */
    _Atomic uint64_t segments;
    uint32_t at_depth[RKV_DEPTH_MAX + 1]; /* how many of its segments have each */
    unsigned spare_count;
    uint64_t first_spare; /* overflow buckets not in use, linked through their first word */
    struct sorting sorting;
};

struct rkv_index {
    struct rkv_arena *arena;
    struct rkv_segments *segments;
    struct index_part *parts;
    uint16_t *entry_counts; /* of each segment, with each partition's together */
    _Atomic uint64_t splits, merges;
    _Atomic unsigned depth; /* no segment has ever been deeper */
};

struct rkv_index_plan rkv_index_plan(struct rkv_geometry *geometry)
{
    geometry->directory = 0;
    geometry->depth_min = geometry->depth_max = 0;
    /* The busiest partition's lock bounds all the workers together, so from the default size up
     * there are as many as can be. A smaller arena cannot spare their first segments. */
    if (geometry->arena_bytes >= RKV_MIB << PARTITION_BITS_MAX)
        geometry->depth_min = PARTITION_BITS_MAX;
    while (geometry->depth_min < PARTITION_BITS_MAX &&
           ARENA_BYTES_PER_PARTITION << (geometry->depth_min + 1) <= geometry->arena_bytes)
        geometry->depth_min++;
    while (geometry->depth_max < RKV_DEPTH_MAX &&
           RKV_SEGMENT_BYTES << geometry->depth_max < geometry->arena_bytes)
        geometry->depth_max++;
    uint64_t directory_bytes = rkv_round_up((uint64_t)8 << geometry->depth_max, RKV_SEGMENT_BYTES);
    uint64_t bytes = directory_bytes + (RKV_SEGMENT_BYTES << geometry->depth_min);
    return (struct rkv_index_plan){directory_bytes, (uint32_t)((bytes - 1) / RKV_PAGE_BYTES + 1)};
}

static struct index_part *part_of(const struct rkv_index *index, uint64_t hash)
{
    return &index->parts[rkv_low_bits(hash, index->arena->geometry.depth_min)];
}

static uint16_t *entries_of(const struct rkv_index *index, uint32_t segment)
{
    const struct rkv_geometry *geometry = &index->arena->geometry;
    return &index->entry_counts[rkv_low_bits(segment, geometry->depth_min)
                                    << (geometry->depth_max - geometry->depth_min) |
                                segment >> geometry->depth_min];
}

static void put_spare(struct rkv_index *index, struct index_part *part, uint64_t location)
{
    memcpy(index->arena->base + location, &part->first_spare, 8);
    part->first_spare = location;
    part->spare_count++;
}

static uint64_t take_spare(struct rkv_index *index, struct index_part *part)
{
    RKV_ASSERT(part->spare_count > 0);
    uint64_t location = part->first_spare;
    memcpy(&part->first_spare, index->arena->base + location, 8);
    part->spare_count--;
    return location;
}

static bool stock_spares(struct rkv_index *index, struct index_part *part, unsigned count)
{
    while (part->spare_count < count) {
        uint64_t segment = rkv_segments_take(index->segments);
        if (!segment)
            return false;
        for (uint64_t at = 0; at < RKV_SEGMENT_BYTES; at += RKV_BUCKET_BYTES)
            put_spare(index, part, segment + at);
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
    for (unsigned depth = part_of(index, hash)->depth; !segment; depth--)
        segment = segment_location(index, rkv_low_bits(hash, depth));
    read_chain(index, rkv_hash_bucket(segment, hash), chain);
}

bool rkv_index_reserve(struct rkv_index *index, const struct rkv_chain *chain)
{
    return chain->count < RKV_CHAIN_ENTRIES_MAX &&
           stock_spares(index, part_of(index, chain->segment),
                        buckets_for(chain->count + 1) - buckets_for(chain->count));
}

RKV_READS_UNLOCKED static uint64_t peek_segment(const struct rkv_index *index, uint64_t hash,
                                                unsigned depth)
{
    const struct rkv_geometry *geometry = &index->arena->geometry;
    const volatile uint64_t *directory = (const void *)(index->arena->base + geometry->directory);
    uint64_t segment = 0;
    for (depth++; !segment && depth-- > geometry->depth_min;)
        segment = rkv_directory_segment(directory[rkv_low_bits(hash, depth)]);
    return segment <= geometry->arena_bytes - RKV_SEGMENT_BYTES ? segment : 0;
}

uint64_t rkv_index_guess_bucket(const struct rkv_index *index, uint64_t hash)
{
    return rkv_hash_bucket(peek_segment(index, hash, part_of(index, hash)->depth), hash);
}

RKV_READS_UNLOCKED unsigned rkv_index_peek(const struct rkv_index *index, uint64_t hash,
                                           uint64_t places[RKV_CHAIN_ENTRIES_MAX], unsigned *flags)
{
    const volatile struct rkv_bucket *bucket =
        (const void *)(index->arena->base + rkv_index_guess_bucket(index, hash));
    *flags = rkv_scope_flags(bucket->scope) & RKV_BUCKET_ON_DISK;
    unsigned count = 0;
    for (unsigned left = RKV_CHAIN_BUCKETS_MAX;; left--) {
        bool chained = rkv_scope_flags(bucket->scope) & RKV_BUCKET_CHAINED;
        for (unsigned i = 0; i < RKV_BUCKET_ENTRIES - (unsigned)chained; i++) {
            uint64_t place = bucket->entries[i].place;
            if (rkv_place_fingerprint(place) == rkv_hash_fingerprint(hash) && place)
                places[count++] = place;
        }
        uint64_t next = rkv_place_location(bucket->entries[RKV_BUCKET_ENTRIES - 1].place);
        if (!chained || left == 1 || next > index->arena->geometry.arena_bytes - RKV_BUCKET_BYTES)
            return count;
        bucket = (const void *)(index->arena->base + next);
    }
}

void rkv_index_write(struct rkv_index *index, struct rkv_chain *chain)
{
    struct index_part *part = part_of(index, chain->segment);
    unsigned had = buckets_for(chain->count_written), needs = buckets_for(chain->count);
    for (unsigned i = had; i < needs; i++)
        chain->buckets[i] = take_spare(index, part);
    chain->generation++;

    /* From the tail, since each bucket holds the checksum of the next. Until the home bucket is
     * written, the old chain no longer verifies and the new one cannot be reached. */
    struct rkv_entry link = {0};
    for (unsigned i = needs; i-- > 0;) {
        unsigned first = i * (RKV_BUCKET_ENTRIES - 1);
        /* Field by field: an initializer and a memcpy become string instructions, slow to start. */
        struct rkv_bucket bucket;
        bucket.generation = chain->generation;
        bucket.scope = rkv_scope(chain->segment, chain->depth, chain->flags);
        if (i > 0)
            bucket.scope = RKV_SCOPE_NONE;
        bucket.scope |= rkv_scope(0, 0, link.place ? RKV_BUCKET_CHAINED : 0);
#pragma GCC unroll 7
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
        put_spare(index, part, chain->buckets[i]);
    uint16_t *entries = entries_of(index, chain->segment);
    *entries = (uint16_t)(*entries + chain->count - chain->count_written);
    chain->count_written = chain->count;
}

/* A `location` of 0 says that the segment no longer exists. */
static void publish_segment(struct rkv_index *index, uint32_t segment, uint64_t location)
{
    uint64_t entry = location ? rkv_directory_entry(location) : 0;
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

static void split(struct rkv_index *index, struct index_part *part)
{
    struct sorting *sorting = &part->sorting;
    uint32_t segment = sorting->segment;
    unsigned depth = sorting->depth;
    uint64_t parent = segment_location(index, segment);
    sorting->sorted = 0;
    if (!stock_spares(index, part, finish_sorting(index, sorting)))
        return;
    uint64_t sibling = rkv_segments_take(index->segments);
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

    part->depth = (unsigned)rkv_max(part->depth, depth + 1);
    part->at_depth[depth]--;
    part->at_depth[depth + 1] += 2;
    part->segments++;
    for (unsigned seen = index->depth; seen <= depth;)
        if (atomic_compare_exchange_weak(&index->depth, &seen, depth + 1))
            break;
    index->splits++;
}

/* Takes the place of any split that the partition has begun. */
static bool begin_split(struct rkv_index *index, const struct rkv_chain *chain, unsigned buckets)
{
    if (chain->depth == index->arena->geometry.depth_max)
        return false;
    /* In a full arena, do not sort the entries only to find no room. */
    if (!rkv_segments_stock(index->segments))
        return false;
    struct sorting *sorting = &part_of(index, chain->segment)->sorting;
    sorting->segment = chain->segment;
    sorting->depth = chain->depth;
    sorting->sorted = buckets;
    sort_buckets(index, sorting, 0, buckets);
    return true;
}

static void split_now(struct rkv_index *index, const struct rkv_chain *chain)
{
    if (begin_split(index, chain, RKV_SEGMENT_BUCKETS))
        split(index, part_of(index, chain->segment));
}

void rkv_index_grow(struct rkv_index *index, const struct rkv_chain *chain)
{
    struct index_part *part = part_of(index, chain->segment);
    struct sorting *sorting = &part->sorting;
    if (chain->count > RKV_CHAIN_ENTRIES_MAX / 2) {
        split_now(index, chain);
    } else if (sorting->sorted == RKV_SEGMENT_BUCKETS) {
        split(index, part);
    } else if (sorting->sorted) {
        sort_buckets(index, sorting, sorting->sorted, sorting->sorted + SORT_STEP_BUCKETS);
        sorting->sorted += SORT_STEP_BUCKETS;
    } else if (*entries_of(index, chain->segment) > SPLIT_AT_ENTRIES) {
        (void)begin_split(index, chain, SORT_STEP_BUCKETS); /* A later insert tries again. */
    }
}

static int compare_numbers(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static int compare_new_keys(const void *left, const void *right)
{
    return compare_numbers(&((const struct rkv_new_key *)left)->order,
                           &((const struct rkv_new_key *)right)->order);
}

enum rkv_index_room rkv_index_reserve_all(struct rkv_index *index, struct rkv_new_key *keys,
                                          size_t count)
{
    /* By partition, and within it by chain. */
    for (size_t i = 0; i < count; i++) {
        uint32_t position = rkv_walk_position(keys[i].hash);
        keys[i].order =
            rkv_low_bits(keys[i].hash, index->arena->geometry.depth_min) << 32 | position;
    }
    qsort(keys, count, sizeof *keys, compare_new_keys);
    unsigned promised = 0; /* overflow buckets, to the chains of this partition so far */
    for (size_t first = 0, part_first = 0, end; first < count; first = end) {
        struct index_part *part = part_of(index, keys[first].hash);
        if (part != part_of(index, keys[part_first].hash))
            part_first = first, promised = 0;
        struct rkv_chain chain;
        rkv_index_read(index, keys[first].hash, &chain);
        uint64_t last = keys[first].order | (rkv_walk_span(chain.depth) - 1);
        for (end = first; end < count && keys[end].order <= last;)
            end++;
        size_t entries = chain.count + end - first;
        if (entries <= RKV_CHAIN_ENTRIES_MAX) {
            promised += buckets_for((unsigned)entries) - buckets_for(chain.count);
            if (!stock_spares(index, part, promised))
                return RKV_INDEX_NEEDS_PAGE;
            continue;
        }
        if (chain.depth == index->arena->geometry.depth_max)
            return RKV_INDEX_IS_FULL;
        uint64_t segments = part->segments;
        split_now(index, &chain);
        if (part->segments == segments)
            return RKV_INDEX_NEEDS_PAGE;
        /* That has changed the partition's chains, so count them again. */
        end = part_first, promised = 0;
    }
    return RKV_INDEX_HAS_ROOM;
}

/* ---- Shrinking */

bool rkv_index_is_sparse(const struct rkv_index *index, uint64_t hash, uint64_t keys)
{
    uint64_t segments = part_of(index, hash)->segments;
    return segments > 1 && keys < segments * SPARSE_ENTRIES;
}

/* Returns the overflow buckets that merging the two would add, or -1 if a chain would be long. */
static int plan_merge(const struct rkv_index *index, uint64_t parent, uint64_t sibling)
{
    unsigned overflow = 0;
    struct rkv_chain kept, leaving;
    for (uint64_t at = 0; at < RKV_SEGMENT_BYTES; at += RKV_BUCKET_BYTES) {
        read_chain(index, parent + at, &kept);
        read_chain(index, sibling + at, &leaving);
        if (kept.count + leaving.count > RKV_CHAIN_ENTRIES_MAX / 2)
            return -1;
        overflow += buckets_for(kept.count + leaving.count) - buckets_for(kept.count);
    }
    return (int)overflow;
}

static unsigned depth_at(const struct rkv_index *index, uint64_t segment)
{
    return rkv_scope_depth(((const struct rkv_bucket *)(index->arena->base + segment))->scope);
}

bool rkv_index_merge(struct rkv_index *index, uint64_t hash)
{
    struct index_part *part = part_of(index, hash);
    struct rkv_chain chain, leaving;
    rkv_index_read(index, hash, &chain);
    unsigned depth = chain.depth;
    if (depth == index->arena->geometry.depth_min)
        return false;
    uint32_t low = (uint32_t)rkv_low_bits(hash, depth - 1), high = low | 1U << (depth - 1);
    uint64_t parent = segment_location(index, low), sibling = segment_location(index, high);
    if (depth_at(index, parent) != depth || depth_at(index, sibling) != depth ||
        *entries_of(index, low) + *entries_of(index, high) > MERGE_AT_ENTRIES)
        return false;
    int overflow = plan_merge(index, parent, sibling);
    if (overflow < 0 || !stock_spares(index, part, (unsigned)overflow))
        return false;

    /* Both copies are right until the lock is dropped, and by then the sibling's no longer verify.
     */
    part->sorting.sorted = 0;
    for (uint64_t at = 0; at < RKV_SEGMENT_BYTES; at += RKV_BUCKET_BYTES) {
        read_chain(index, parent + at, &chain);
        read_chain(index, sibling + at, &leaving);
        memcpy(&chain.entries[chain.count], leaving.entries,
               leaving.count * sizeof *leaving.entries);
        chain.count += leaving.count;
        chain.flags |= leaving.flags;
        chain.depth--;
        rkv_index_write(index, &chain);
    }
    publish_segment(index, high, 0);
    for (uint64_t at = 0; at < RKV_SEGMENT_BYTES; at += RKV_BUCKET_BYTES) {
        read_chain(index, sibling + at, &leaving);
        uint64_t spoilt = ~home_checksum(index, sibling + at);
        rkv_arena_write(index->arena, sibling + at, &spoilt, sizeof spoilt); /* step: spoil */
        for (unsigned i = 1; i < buckets_for(leaving.count); i++)
            put_spare(index, part, leaving.buckets[i]);
    }
    rkv_segments_give(index->segments, sibling);

    *entries_of(index, high) = 0;
    part->at_depth[depth] -= 2;
    part->at_depth[depth - 1]++;
    if (depth == part->depth && !part->at_depth[depth])
        part->depth--;
    part->segments--;
    index->merges++;
    return true;
}

void rkv_index_trim(struct rkv_index *index, uint64_t hash)
{
    struct index_part *part = part_of(index, hash);
    size_t count = part->spare_count;
    uint64_t *spares = count >= RKV_SEGMENT_BUCKETS ? malloc(count * sizeof *spares) : NULL;
    if (!spares)
        return;
    for (size_t i = 0; i < count; i++)
        spares[i] = take_spare(index, part);
    qsort(spares, count, sizeof *spares, compare_numbers);
    /* From the highest, so that the lowest are used next, and the others' segments empty. */
    while (count) {
        uint64_t segment = spares[count - 1] / RKV_SEGMENT_BYTES * RKV_SEGMENT_BYTES;
        if (count >= RKV_SEGMENT_BUCKETS && spares[count - RKV_SEGMENT_BUCKETS] == segment) {
            rkv_segments_give(index->segments, segment);
            count -= RKV_SEGMENT_BUCKETS;
        } else {
            put_spare(index, part, spares[--count]);
        }
    }
    free(spares);
}

/* ---- Walks */

static uint32_t reverse_low_bits(uint32_t bits)
{
    uint32_t reversed = 0;
    for (bits = (uint32_t)rkv_low_bits(bits, RKV_DEPTH_MAX); bits; bits &= bits - 1)
        reversed |= 1U << (RKV_DEPTH_MAX - 1 - __builtin_ctz(bits));
    return reversed;
}

uint64_t rkv_walk_hash(uint32_t position)
{
    return (uint64_t)(position >> RKV_DEPTH_MAX) << 32 | reverse_low_bits(position);
}

uint32_t rkv_walk_position(uint64_t hash)
{
    uint32_t bucket = (uint32_t)(hash >> 32) % RKV_SEGMENT_BUCKETS;
    return bucket << RKV_DEPTH_MAX | reverse_low_bits((uint32_t)hash);
}

struct rkv_index_stats rkv_index_stats(const struct rkv_index *index)
{
    uint64_t merges = index->merges, splits = index->splits;
    return (struct rkv_index_stats){
        .bytes = rkv_segments_used_bytes(index->segments),
        .segments = (1U << index->arena->geometry.depth_min) + splits - merges,
        .splits = splits,
        .merges = merges,
        .depth = index->depth,
    };
}

enum rkv_status rkv_index_open(struct rkv_arena *arena, struct rkv_segments *segments,
                               unsigned flags, struct rkv_index **index, struct rkv_error *error)
{
    const struct rkv_geometry *geometry = &arena->geometry;
    uint32_t parts = 1U << geometry->depth_min;
    struct rkv_index *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the index");
    *made = (struct rkv_index){
        .arena = arena,
        .segments = segments,
        .parts = aligned_alloc(_Alignof(struct index_part), parts * sizeof(struct index_part)),
        .entry_counts = calloc((size_t)1 << geometry->depth_max, sizeof(uint16_t)),
        .depth = geometry->depth_min,
    };
    if (!made->parts || !made->entry_counts) {
        rkv_index_close(made);
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the index's tables");
    }
    for (uint32_t segment = 0; segment < parts; segment++) {
        made->parts[segment] = (struct index_part){.depth = geometry->depth_min, .segments = 1};
        if (arena->image)
            continue;
        made->parts[segment].at_depth[geometry->depth_min] = 1;
        uint64_t location = rkv_segments_take(segments);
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

/* A split that has begun has changed nothing yet, so it just begins again. */
void rkv_index_carry(struct rkv_index *index, struct rkv_image *image)
{
    const struct rkv_geometry *geometry = &index->arena->geometry;
    size_t parts = (size_t)1 << geometry->depth_min;
    RKV_CARRY(image, "index.splits", index->splits);
    RKV_CARRY(image, "index.merges", index->merges);
    RKV_CARRY(image, "index.depth", index->depth);
    RKV_CARRY_EACH(image, "index.part.depth", index->parts, parts, depth);
    RKV_CARRY_EACH(image, "index.part.segments", index->parts, parts, segments);
    RKV_CARRY_EACH(image, "index.part.at_depth", index->parts, parts, at_depth);
    RKV_CARRY_EACH(image, "index.part.spare_count", index->parts, parts, spare_count);
    RKV_CARRY_EACH(image, "index.part.first_spare", index->parts, parts, first_spare);
    rkv_image_carry(image, "index.entry_counts", index->entry_counts,
                    sizeof *index->entry_counts << geometry->depth_max, 1, 0);
}

void rkv_index_close(struct rkv_index *index)
{
    if (!index)
        return;
    free(index->entry_counts);
    free(index->parts);
    free(index);
}
