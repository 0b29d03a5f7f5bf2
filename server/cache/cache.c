#include "server/cache/cache.h"

#include <stdlib.h>

/* More than the placements that one partition can hold back from the total. */
#define PLACEMENTS_LAG_MAX ((uint32_t)1 << 21)

static size_t mark_bytes(const struct rkv_cache *cache)
{
    return cache->arena.geometry.arena_bytes / RKV_BYTES_PER_MARK_WORD * sizeof *cache->marks;
}

enum rkv_status rkv_cache_open(struct rkv_cache *cache, const struct rkv_cache_options *options,
                               struct rkv_error *error)
{
    *cache = (struct rkv_cache){.options = *options};
    struct rkv_arena *arena = &cache->arena;
    enum rkv_status status = rkv_arena_open(arena, options->memory_bytes, options->slice_bytes,
                                            options->huge_pages, options->image, error);
    if (status != RKV_OK)
        return status;
    struct rkv_index_plan plan = rkv_index_plan(&arena->geometry);
    status = rkv_heap_open(arena, plan.pages, options->lanes, &cache->heap, error);
    if (status != RKV_OK)
        return status;
    uint64_t bytes = arena->geometry.arena_bytes;
    cache->partition_count = 1U << arena->geometry.depth_min;
    cache->partitions = aligned_alloc(_Alignof(struct rkv_partition),
                                      cache->partition_count * sizeof *cache->partitions);
    cache->marks = rkv_arena_table(arena, "table.marks", mark_bytes(cache));
    cache->segments = rkv_segments_open(cache->heap, bytes, plan.pages, plan.directory_bytes);
    cache->expiry = rkv_expiry_open(
        bytes, rkv_arena_table(arena, "table.expiry", rkv_expiry_table_bytes(bytes)));
    cache->pins = rkv_pins_open(arena, cache->heap);
    if (!cache->partitions || !cache->marks || !cache->segments || !cache->expiry || !cache->pins ||
        !rkv_pinned_keys_open(&cache->pinned, cache->partition_count, options->pinned_bytes_max) ||
        !rkv_quotas_open(&cache->quotas, cache->partition_count, bytes / RKV_PAGE_BYTES,
                         options->room_bytes))
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the cache's tables");
    for (unsigned i = 0; i < cache->partition_count; i++)
        cache->partitions[i] = (struct rkv_partition){.mutex = PTHREAD_MUTEX_INITIALIZER};
    return rkv_index_open(arena, cache->segments, options->bucket_flags, &cache->index, error);
}

void rkv_cache_close(struct rkv_cache *cache)
{
    rkv_index_close(cache->index);
    rkv_quotas_close(&cache->quotas);
    rkv_pinned_keys_close(&cache->pinned);
    rkv_pins_close(cache->pins);
    rkv_expiry_close(cache->expiry);
    rkv_segments_close(cache->segments);
    free(cache->partitions);
    rkv_heap_close(cache->heap);
    rkv_arena_close(&cache->arena);
}

void rkv_cache_carry(struct rkv_cache *cache, struct rkv_image *image)
{
    struct rkv_partition *all = cache->partitions;
    unsigned count = cache->partition_count;
    RKV_CARRY(image, "cache.keys", cache->keys);
    RKV_CARRY_EACH(image, "partition.flush_version", all, count, flush_version);
    RKV_CARRY_EACH(image, "partition.flushed_keys", all, count, flushed_keys);
    RKV_CARRY_EACH(image, "partition.last_version", all, count, last_version);
    RKV_CARRY_EACH(image, "partition.keys", all, count, counts.keys);
    RKV_CARRY_EACH(image, "partition.record_bytes", all, count, counts.record_bytes);
    RKV_CARRY_EACH(image, "partition.evictions", all, count, counts.evictions);
    RKV_CARRY_EACH(image, "partition.expirations", all, count, counts.expirations);
    RKV_CARRY_EACH(image, "partition.moves", all, count, counts.moves);
    RKV_CARRY_EACH(image, "partition.loads", all, count, counts.loads);
    RKV_CARRY_EACH(image, "partition.evicted_since_flush", all, count, evicted_since_flush);
    rkv_quotas_carry(&cache->quotas, image);
    rkv_heap_carry(cache->heap, image);
    rkv_segments_carry(cache->segments, cache->arena.geometry.arena_bytes, image);
    rkv_index_carry(cache->index, image);
    rkv_pinned_keys_carry(&cache->pinned, image);
}

/* The first of the set from `number` on, or else the count of partitions. */
static unsigned next_in(const struct rkv_cache *cache, const struct rkv_partition_set *set,
                        unsigned number)
{
    for (; set && number < cache->partition_count; number = number / 64 * 64 + 64)
        if (set->bits[number / 64] >> number % 64)
            return number + (unsigned)__builtin_ctzll(set->bits[number / 64] >> number % 64);
    return number;
}

void rkv_partitions_lock(const struct rkv_cache *cache, const struct rkv_partition_set *set)
{
    for (unsigned i = 0; (i = next_in(cache, set, i)) < cache->partition_count; i++)
        rkv_partition_lock(cache, i);
}

void rkv_partitions_unlock(const struct rkv_cache *cache, const struct rkv_partition_set *set)
{
    for (unsigned i = 0; (i = next_in(cache, set, i)) < cache->partition_count; i++)
        rkv_partition_unlock(&cache->partitions[i]);
}

/* ---- Finding */

/* Reads the chain, and points at no entry. */
static void open_cursor(struct rkv_cache *cache, uint64_t hash, struct rkv_cursor *cursor)
{
    cursor->partition = rkv_partition_of(cache, hash);
    cursor->hash = hash;
    cursor->entry = -1;
    rkv_index_read(cache->index, hash, &cursor->chain);
}

void rkv_cursor_select(struct rkv_cache *cache, struct rkv_cursor *cursor, int entry)
{
    cursor->entry = entry;
    cursor->location = rkv_place_location(cursor->chain.entries[entry].place);
    cursor->record = rkv_record_view(cache->arena.base + cursor->location);
}

/* Selects the next entry that has the hash's fingerprint. */
static bool select_next(struct rkv_cache *cache, struct rkv_cursor *cursor)
{
    for (int i = cursor->entry + 1; i < (int)cursor->chain.count; i++)
        if (rkv_place_fingerprint(cursor->chain.entries[i].place) ==
            rkv_hash_fingerprint(cursor->hash)) {
            rkv_cursor_select(cache, cursor, i);
            return true;
        }
    cursor->entry = -1;
    return false;
}

bool rkv_cursor_find(struct rkv_cache *cache, uint64_t hash, struct rkv_bytes key,
                     struct rkv_cursor *cursor)
{
    open_cursor(cache, hash, cursor);
    while (select_next(cache, cursor))
        if (rkv_bytes_equal(cursor->record.key, key))
            return true;
    return false;
}

static uint32_t chunks_of(const struct rkv_record_view *record)
{
    return record->chunked ? rkv_chunk_count(record->value_bytes) : 0;
}

static uint64_t chunk_block(const struct rkv_record_view *record, uint32_t number)
{
    return rkv_record_chunk(record, number).location - RKV_CHUNK_HEADER_BYTES;
}

bool rkv_cursor_find_block(struct rkv_cache *cache, uint64_t hash, uint64_t location,
                           struct rkv_cursor *cursor)
{
    open_cursor(cache, hash, cursor);
    while (select_next(cache, cursor)) {
        bool found = cursor->location == location;
        for (uint32_t i = 0; !found && i < chunks_of(&cursor->record); i++)
            found = chunk_block(&cursor->record, i) == location;
        if (found)
            return true;
    }
    return false;
}

uint32_t rkv_cache_walk(struct rkv_cache *cache, uint32_t position,
                        void (*visit)(void *context, struct rkv_cursor *cursor), void *context)
{
    struct rkv_cursor cursor;
    uint64_t hash = rkv_walk_hash(position);
    struct rkv_partition *partition = rkv_partition_lock(cache, hash);
    open_cursor(cache, hash, &cursor);
    for (unsigned i = 0; i < cursor.chain.count; i++)
        __builtin_prefetch(cache->arena.base + rkv_place_location(cursor.chain.entries[i].place));
    position = rkv_walk_next(position, cursor.chain.depth);
    __builtin_prefetch(cache->arena.base +
                       rkv_index_guess_bucket(cache->index, rkv_walk_hash(position)));
    visit(context, &cursor);
    rkv_partition_unlock(partition);
    return position;
}

bool rkv_cache_identify(struct rkv_cache *cache, uint64_t location, struct rkv_block *block,
                        uint64_t *hash)
{
    pthread_mutex_t *mutex = rkv_heap_lock_page(cache->heap, (uint32_t)(location / RKV_PAGE_BYTES));
    if (!mutex)
        return false;
    /* Marked, so it is filled; and it cannot be freed while the page is locked. */
    bool marked = rkv_mark_get(cache->marks, location) != RKV_UNMARKED;
    if (marked)
        *block = rkv_block_at(&cache->arena, location);
    if (marked && hash)
        *hash = rkv_block_hash(&cache->arena, location);
    rkv_unlock(mutex);
    return marked;
}

/* ---- Changing */

static void add_to_totals(struct rkv_cache *cache, unsigned number,
                          struct rkv_namespace_tally *tally)
{
    struct rkv_totals *totals = &cache->quotas.totals[number];
    totals->placements += tally->new_placements;
    totals->keys += tally->new_keys;
    totals->bytes += tally->new_bytes;
    cache->keys += tally->new_keys;
    tally->new_placements = 0;
    tally->new_keys = 0;
    tally->new_bytes = 0;
    tally->changed_bytes = 0;
    rkv_quotas_include(&cache->quotas, number);
}

/* A change to the records of a namespace, in one partition. */
struct record_change {
    unsigned number;
    int keys;
    uint64_t record_bytes_before; /* the partition's */
    uint64_t written_bytes;
    int expiring;
};

/* A line that every write changed would be a limit on all the workers together. */
static inline void count_change(struct rkv_cache *cache, struct rkv_partition *partition,
                                struct record_change change)
{
    struct rkv_namespace_tally *tally = rkv_tally_of(cache, change.number, partition);
    int64_t bytes = (int64_t)(partition->counts.record_bytes - change.record_bytes_before) +
                    (int64_t)change.keys * RKV_INDEX_BYTES_PER_KEY;
    partition->counts.keys += (uint64_t)change.keys;
    tally->keys += (uint64_t)change.keys;
    tally->expiring += (uint64_t)change.expiring;
    tally->bytes += (uint64_t)bytes;
    tally->new_keys += change.keys;
    tally->new_bytes += bytes;
    tally->changed_bytes += change.written_bytes + (uint64_t)(bytes < 0 ? -bytes : 0);
    if (tally->changed_bytes >=
            atomic_load_explicit(&cache->quotas.batch_bytes[change.number], memory_order_relaxed) ||
        (uint64_t)abs(tally->new_keys) * 16 > tally->keys)
        add_to_totals(cache, change.number, tally);
}

void rkv_cache_fill(struct rkv_cache *cache, struct rkv_partition *partition, uint64_t location,
                    struct rkv_bytes key, const struct rkv_key_state *state)
{
    /* A tally's salts only rise, and keep up with the total, so that they tell a record's age. */
    unsigned number = rkv_namespace_of(key);
    struct rkv_namespace_tally *tally = rkv_tally_of(cache, number, partition);
    uint32_t total =
        atomic_load_explicit(&cache->quotas.totals[number].placements, memory_order_relaxed) +
        ++tally->new_placements;
    tally->salt = (int32_t)(total - tally->salt) > 0 ? total : tally->salt + 1;
    rkv_record_write(&cache->arena, location, tally->salt, key, state);
}

bool rkv_cache_is_new(const struct rkv_cache *cache, struct rkv_block record)
{
    const struct rkv_totals *totals = &cache->quotas.totals[record.namespace_number];
    uint32_t age = totals->placements + PLACEMENTS_LAG_MAX - record.salt;
    return age < (totals->keys + 3) / 4 + PLACEMENTS_LAG_MAX;
}

/* First, always: a reader with a token never looks at the bucket. */
static void retire(struct rkv_cache *cache, const struct rkv_cursor *cursor)
{
    uint64_t retired = ~cursor->chain.entries[cursor->entry].seal;
    rkv_arena_write(&cache->arena, cursor->location, &retired, sizeof retired); /* step: retire */
}

void rkv_cache_mark_chunk(struct rkv_cache *cache, uint64_t block, unsigned number)
{
    ((struct rkv_chunk_header *)(void *)(cache->arena.base + block))->namespace_number = number;
    rkv_mark_set(cache->marks, block, RKV_COLD);
    rkv_page_note_namespace(&cache->quotas, block / RKV_PAGE_BYTES, number);
}

/* These two are for its chunks from number `first` on. */
static void add_chunks(struct rkv_cache *cache, const struct rkv_cursor *cursor, uint32_t first)
{
    for (uint32_t i = first; i < chunks_of(&cursor->record); i++) {
        uint64_t block = chunk_block(&cursor->record, i);
        rkv_chunk_retain(cache->pins, block);
        rkv_cache_mark_chunk(cache, block, rkv_namespace_of(cursor->record.key));
        cursor->partition->counts.record_bytes +=
            rkv_chunk_block_bytes(cursor->record.value_bytes, i);
    }
}

static void drop_chunks(struct rkv_cache *cache, const struct rkv_cursor *cursor, uint32_t first)
{
    for (uint32_t i = first; i < chunks_of(&cursor->record); i++) {
        uint64_t block = chunk_block(&cursor->record, i);
        rkv_mark_clear(cache->marks, block);
        cursor->partition->counts.record_bytes -=
            rkv_chunk_block_bytes(cursor->record.value_bytes, i);
        rkv_chunk_release(cache->pins, block);
    }
}

/* How many chunks the cursor's record and the one at `location` both start with. */
static uint32_t chunks_in_common(const struct rkv_cache *cache, const struct rkv_cursor *cursor,
                                 uint64_t location)
{
    struct rkv_record_view next = rkv_record_view(cache->arena.base + location);
    uint32_t count = 0, most = (uint32_t)rkv_min(chunks_of(&cursor->record), chunks_of(&next));
    while (count < most && chunk_block(&cursor->record, count) == chunk_block(&next, count))
        count++;
    return count;
}

static uint32_t record_bytes_at(const struct rkv_cache *cache, uint64_t location)
{
    const struct rkv_record *record = (const void *)(cache->arena.base + location);
    return rkv_shape_record_bytes(record->shape);
}

/* Once no bucket names it. Returns the warmth that it had. */
static inline enum rkv_warmth free_record(struct rkv_cache *cache, const struct rkv_cursor *cursor)
{
    struct rkv_partition *partition = cursor->partition;
    uint32_t bytes = record_bytes_at(cache, cursor->location);
    enum rkv_warmth warmth = rkv_mark_clear(cache->marks, cursor->location);
    partition->counts.record_bytes -= bytes;
    partition->flushed_keys -= cursor->record.version <= partition->flush_version;
    rkv_heap_free(cache->heap, cursor->location, bytes);
    return warmth;
}

static void install(struct rkv_cache *cache, struct rkv_cursor *cursor, uint64_t location,
                    enum rkv_warmth warmth, bool same_chunks)
{
    bool inserting = cursor->entry < 0;
    int entry = inserting ? (int)cursor->chain.count++ : cursor->entry;
    uint32_t bytes = record_bytes_at(cache, location);
    uint64_t bytes_before = cursor->partition->counts.record_bytes;
    bool had_ttl = !inserting && cursor->record.expiry_ms;
    if (!inserting)
        retire(cache, cursor);
    struct rkv_entry *named = &cursor->chain.entries[entry];
    memcpy(&named->seal, cache->arena.base + location, sizeof named->seal);
    named->place = rkv_place(location, bytes, rkv_hash_fingerprint(cursor->hash));
    rkv_index_write(cache->index, &cursor->chain);

    uint32_t kept_chunks = 0;
    if (!inserting) {
        if (cursor->record.chunked && !same_chunks) {
            kept_chunks = chunks_in_common(cache, cursor, location);
            drop_chunks(cache, cursor, kept_chunks);
        }
        enum rkv_warmth before = free_record(cache, cursor);
        warmth = before > warmth ? before : warmth;
    }
    rkv_cursor_select(cache, cursor, entry);
    if (cursor->record.chunked && !same_chunks)
        add_chunks(cache, cursor, kept_chunks);
    cursor->partition->counts.record_bytes += bytes;
    unsigned number = rkv_namespace_of(cursor->record.key);
    rkv_mark_set(cache->marks, location, warmth);
    rkv_page_note_namespace(&cache->quotas, location / RKV_PAGE_BYTES, number);
    if (cursor->record.expiry_ms)
        rkv_expiry_note(cache->expiry, location, cursor->record.expiry_ms);
    count_change(cache, cursor->partition,
                 (struct record_change){number, inserting, bytes_before,
                                        rkv_max(bytes, cursor->record.value_bytes),
                                        (cursor->record.expiry_ms != 0) - had_ttl});
    if (inserting)
        rkv_index_grow(cache->index, &cursor->chain);
}

void rkv_cursor_replace(struct rkv_cache *cache, struct rkv_cursor *cursor, uint64_t location,
                        enum rkv_warmth warmth)
{
    install(cache, cursor, location, warmth, false);
}

void rkv_cursor_move(struct rkv_cache *cache, struct rkv_cursor *cursor, uint64_t location)
{
    cursor->partition->counts.moves++;
    install(cache, cursor, location, RKV_COLD, true);
}

bool rkv_cursor_insert(struct rkv_cache *cache, struct rkv_cursor *cursor, unsigned lane,
                       struct rkv_bytes key, const struct rkv_key_state *state,
                       enum rkv_warmth warmth)
{
    if (!rkv_index_reserve(cache->index, &cursor->chain))
        return false;
    uint64_t location = rkv_heap_allocate(cache->heap, lane, rkv_record_bytes_for(key, state));
    if (!location)
        return false;
    rkv_cache_fill(cache, cursor->partition, location, key, state);
    rkv_cursor_replace(cache, cursor, location, warmth);
    return true;
}

void rkv_cursor_set_flags(struct rkv_cache *cache, struct rkv_cursor *cursor, unsigned flags)
{
    if (flags == cursor->chain.flags)
        return;
    cursor->chain.flags = flags;
    rkv_index_write(cache->index, &cursor->chain);
}

void rkv_cursor_remove(struct rkv_cache *cache, struct rkv_cursor *cursor, bool on_disk)
{
    struct rkv_chain *chain = &cursor->chain;
    unsigned flags = chain->flags | (on_disk ? RKV_BUCKET_EVICTED : 0);
    cursor->partition->evicted_since_flush |= on_disk;
    if (cursor->entry < 0) {
        rkv_cursor_set_flags(cache, cursor, flags);
        return;
    }
    retire(cache, cursor);
    chain->flags = flags;
    chain->entries[cursor->entry] = chain->entries[--chain->count];
    rkv_index_write(cache->index, chain);
    struct record_change change = {.number = rkv_namespace_of(cursor->record.key),
                                   .keys = -1,
                                   .expiring = -(cursor->record.expiry_ms != 0),
                                   .record_bytes_before = cursor->partition->counts.record_bytes};
    if (cursor->record.chunked)
        drop_chunks(cache, cursor, 0);
    free_record(cache, cursor);
    count_change(cache, cursor->partition, change);
    cursor->entry = -1;
}

bool rkv_cache_shrink(struct rkv_cache *cache, unsigned number)
{
    uint32_t first = rkv_walk_position(number);
    uint32_t end = rkv_walk_next(first, cache->arena.geometry.depth_min);
    struct rkv_partition *partition = rkv_partition_lock(cache, number);
    bool shrank = false;
    /* A pass may leave pairs that the next can merge. */
    for (bool merged = true;
         merged && rkv_index_is_sparse(cache->index, number, partition->counts.keys);) {
        merged = false;
        for (uint32_t position = first; position < end;) {
            struct rkv_chain chain;
            merged |= rkv_index_merge(cache->index, rkv_walk_hash(position));
            rkv_index_read(cache->index, rkv_walk_hash(position), &chain);
            position = rkv_walk_next(position, chain.depth);
            rkv_partition_unlock(partition);
            rkv_partition_lock(cache, number);
        }
        rkv_index_trim(cache->index, number);
        shrank |= merged;
    }
    rkv_partition_unlock(partition);
    return shrank;
}

/* ---- Figures */

/* Until a flush is swept, all that it has deleted count against the default namespace. Where others
 * have had keys, its reply waits for that. */
static uint64_t unflushed_keys(const struct rkv_partition *partition, uint64_t keys)
{
    return keys - rkv_min(partition->flushed_keys, keys);
}

struct rkv_namespace_tally rkv_cache_count_namespace(struct rkv_cache *cache, unsigned number)
{
    struct rkv_namespace_tally all = {0};
    for (unsigned i = 0; i < cache->partition_count; i++) {
        struct rkv_partition *partition = &cache->partitions[i];
        const struct rkv_namespace_tally *tally = rkv_tally_of(cache, number, partition);
        /* Not rkv_partition_lock(), which would make readers of keys retry. */
        rkv_lock(&partition->mutex);
        all.keys += number ? tally->keys : unflushed_keys(partition, tally->keys);
        all.expiring += tally->expiring;
        all.bytes += tally->bytes;
        all.evictions += tally->evictions;
        rkv_unlock(&partition->mutex);
    }
    return all;
}

void rkv_cache_forget_evictions(struct rkv_cache *cache, unsigned number)
{
    for (unsigned i = 0; i < cache->partition_count; i++) {
        struct rkv_partition *partition = rkv_partition_lock(cache, i);
        rkv_tally_of(cache, number, partition)->evictions = 0;
        rkv_partition_unlock(partition);
    }
}

struct rkv_cache_counts rkv_cache_count(struct rkv_cache *cache, bool *evicted)
{
    struct rkv_cache_counts all = {0};
    *evicted = false;
    for (unsigned i = 0; i < cache->partition_count; i++) {
        struct rkv_partition *partition = rkv_partition_lock(cache, i);
        all.keys +=
            unflushed_keys(partition, partition->counts.keys -
                                          rkv_tally_of(cache, RKV_CATALOG_NUMBER, partition)->keys);
        all.record_bytes += partition->counts.record_bytes;
        all.evictions += partition->counts.evictions;
        all.expirations += partition->counts.expirations;
        all.moves += partition->counts.moves;
        all.loads += partition->counts.loads;
        *evicted |= partition->evicted_since_flush;
        rkv_partition_unlock(partition);
    }
    return all;
}

uint64_t rkv_cache_chunked_bytes_max(const struct rkv_cache *cache)
{
    /* One chunk's room is left for the head record. */
    uint64_t chunks =
        rkv_heap_capacity_bytes(cache->heap) / (RKV_CHUNK_BYTES + RKV_CHUNK_HEADER_BYTES);
    return chunks < 2 ? RKV_INLINE_BYTES_MAX : (chunks - 1) * RKV_CHUNK_BYTES;
}

uint64_t rkv_cache_value_bytes_max(const struct rkv_cache *cache)
{
    return rkv_min(rkv_cache_chunked_bytes_max(cache), RKV_VALUE_BYTES_MAX);
}
