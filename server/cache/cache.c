/* How records enter and leave the index. Everything that changes what a reader finds is here. */
#include "server/store/internal.h"

void rkv_spot_open(struct rkv_engine *engine, uint64_t hash, struct rkv_spot *spot)
{
    spot->partition = rkv_partition_of(engine, hash);
    spot->hash = hash;
    spot->entry = -1;
    rkv_index_read(store->index, hash, &spot->chain);
}

void rkv_spot_select(struct rkv_engine *engine, struct rkv_spot *spot, int entry)
{
    spot->entry = entry;
    spot->location = rkv_place_location(spot->chain.entries[entry].place);
    spot->record = rkv_record_view(store->arena.base + spot->location);
}

/* Selects the next entry that has the hash's fingerprint. */
static bool select_next(struct rkv_engine *engine, struct rkv_spot *spot)
{
    for (int i = spot->entry + 1; i < (int)spot->chain.count; i++)
        if (rkv_place_fingerprint(spot->chain.entries[i].place) ==
            rkv_hash_fingerprint(spot->hash)) {
            rkv_spot_select(engine, spot, i);
            return true;
        }
    spot->entry = -1;
    return false;
}

bool rkv_spot_find(struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key,
                   struct rkv_spot *spot)
{
    rkv_spot_open(engine, hash, spot);
    while (select_next(engine, spot))
        if (rkv_bytes_equal(spot->record.key, key))
            return true;
    return false;
}

bool rkv_spot_find_block(struct rkv_engine *engine, uint64_t hash, uint64_t location,
                         struct rkv_spot *spot)
{
    rkv_spot_open(engine, hash, spot);
    while (select_next(engine, spot)) {
        uint32_t chunks = spot->record.chunked ? rkv_chunk_count(spot->record.value_bytes) : 0;
        bool found = spot->location == location;
        for (uint32_t i = 0; !found && i < chunks; i++)
            found =
                rkv_record_chunk(&spot->record, i).location == location + RKV_CHUNK_HEADER_BYTES;
        if (found)
            return true;
    }
    return false;
}

void rkv_engine_note_use(struct rkv_engine *engine, uint64_t hash)
{
    struct rkv_partition *partition = rkv_partition_of(engine, hash);
    struct rkv_chain chain;
    rkv_lock(&partition->mutex);
    rkv_index_read(store->index, hash, &chain);
    for (unsigned i = 0; i < chain.count; i++)
        if (rkv_place_fingerprint(chain.entries[i].place) == rkv_hash_fingerprint(hash))
            rkv_mark_change(store->marks, rkv_place_location(chain.entries[i].place), RKV_USED);
    rkv_unlock(&partition->mutex);
}

bool rkv_is_expired(uint64_t expiry_ms)
{
    return expiry_ms && expiry_ms <= rkv_server_ms();
}

struct rkv_request *rkv_pending_write(const struct rkv_engine *engine, uint64_t hash,
                                      struct rkv_bytes key)
{
    if (!store->options.sync)
        return NULL;
    struct rkv_list *writes = &rkv_bin_of(engine, hash)->writes;
    for (struct rkv_list *node = writes->previous; node != writes; node = node->previous) {
        struct rkv_request *write = RKV_CONTAINER(node, struct rkv_request, node);
        if (write->hash == hash && rkv_bytes_equal(write->key, key))
            return write;
    }
    return NULL;
}

bool rkv_spot_drop_if_dead(struct rkv_engine *engine, struct rkv_spot *spot)
{
    if (spot->record.version > store->flush_version) {
        /* A pending write may have extended the key's life before it ran out. */
        if (!rkv_is_expired(spot->record.expiry_ms) ||
            rkv_pending_write(engine, spot->hash, spot->record.key))
            return false;
        spot->partition->expirations++;
    }
    rkv_spot_remove(engine, spot, false);
    return true;
}

static void count_keys(struct rkv_partition *partition, int change)
{
    uint64_t keys = atomic_load_explicit(&partition->keys, memory_order_relaxed);
    atomic_store_explicit(&partition->keys, keys + (uint64_t)change, memory_order_relaxed);
}

/* First, always: a reader with a token never looks at the bucket. */
static void retire(struct rkv_engine *engine, const struct rkv_spot *spot)
{
    uint64_t retired = ~spot->chain.entries[spot->entry].seal;
    rkv_arena_write(&store->arena, spot->location, &retired, sizeof retired); /* step: retire */
}

/* Once no bucket names it. Returns the warmth that it had. */
static enum rkv_warmth free_record(struct rkv_engine *engine, const struct rkv_spot *spot)
{
    uint32_t bytes = rkv_record_bytes_at(engine, spot->location);
    enum rkv_warmth warmth = rkv_mark_clear(store->marks, spot->location);
    spot->partition->record_bytes -= bytes;
    rkv_heap_free(store->heap, spot->location, bytes);
    return warmth;
}

static void install(struct rkv_engine *engine, struct rkv_spot *spot, uint64_t location,
                    enum rkv_warmth warmth, bool same_chunks)
{
    bool inserting = spot->entry < 0;
    int entry = inserting ? (int)spot->chain.count++ : spot->entry;
    uint32_t bytes = rkv_record_bytes_at(engine, location);
    if (!inserting)
        retire(engine, spot);
    struct rkv_entry *named = &spot->chain.entries[entry];
    memcpy(&named->seal, store->arena.base + location, sizeof named->seal);
    named->place = rkv_place(location, bytes, rkv_hash_fingerprint(spot->hash));
    rkv_index_write(store->index, &spot->chain);

    if (!inserting) {
        if (spot->record.chunked && !same_chunks)
            rkv_chunks_leave(engine, spot);
        enum rkv_warmth before = free_record(engine, spot);
        warmth = before > warmth ? before : warmth;
    }
    rkv_spot_select(engine, spot, entry);
    if (spot->record.chunked && !same_chunks)
        rkv_chunks_enter(engine, spot);
    spot->partition->record_bytes += bytes;
    rkv_mark_set(store->marks, location, warmth);
    if (spot->record.expiry_ms)
        rkv_note_expiry(engine, location, spot->record.expiry_ms);
    if (inserting) {
        count_keys(spot->partition, 1);
        rkv_index_grow(store->index, &spot->chain);
    }
}

void rkv_spot_replace(struct rkv_engine *engine, struct rkv_spot *spot, uint64_t location,
                      enum rkv_warmth warmth)
{
    install(engine, spot, location, warmth, false);
}

void rkv_spot_move(struct rkv_engine *engine, struct rkv_spot *spot, uint64_t location)
{
    spot->partition->moves++;
    install(engine, spot, location, RKV_COLD, true);
}

void rkv_spot_remove(struct rkv_engine *engine, struct rkv_spot *spot, bool on_disk)
{
    struct rkv_chain *chain = &spot->chain;
    if (on_disk) {
        chain->flags |= RKV_BUCKET_EVICTED;
        spot->partition->evicted_since_flush = true;
    }
    if (spot->entry < 0) {
        if (on_disk)
            rkv_index_write(store->index, chain);
        return;
    }
    retire(engine, spot);
    chain->entries[spot->entry] = chain->entries[--chain->count];
    rkv_index_write(store->index, chain);
    if (spot->record.chunked)
        rkv_chunks_leave(engine, spot);
    free_record(engine, spot);
    count_keys(spot->partition, -1);
    spot->entry = -1;
}

uint32_t rkv_walk_segment(struct rkv_engine *engine, uint32_t position,
                          void (*visit)(struct rkv_engine *, struct rkv_spot *, void *),
                          void *context)
{
    struct rkv_partition *partition = rkv_partition_of(engine, rkv_walk_hash(position, 0));
    struct rkv_spot spot;
    rkv_lock(&partition->mutex);
    for (unsigned bucket = 0; bucket < RKV_SEGMENT_BUCKETS; bucket++) {
        rkv_spot_open(engine, rkv_walk_hash(position, bucket), &spot);
        visit(engine, &spot, context);
    }
    rkv_unlock(&partition->mutex);
    return rkv_walk_next(position, spot.chain.depth);
}
