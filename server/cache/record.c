/* Writing records, and telling what a block of the arena is. */
#include "server/store/internal.h"

static uint32_t shape_for(struct rkv_bytes key, const struct rkv_key_state *state)
{
    unsigned flags = (state->expiry_ms ? RKV_RECORD_EXPIRES : 0) |
                     (state->value_bytes > RKV_INLINE_BYTES_MAX ? RKV_RECORD_CHUNKED : 0);
    return rkv_shape(key.size, state->body.size, flags);
}

uint32_t rkv_record_bytes_for(struct rkv_bytes key, const struct rkv_key_state *state)
{
    return rkv_shape_record_bytes(shape_for(key, state));
}

static uint32_t shape_at(const struct rkv_engine *engine, uint64_t location)
{
    uint32_t shape;
    memcpy(&shape, store->arena.base + location + offsetof(struct rkv_record, shape), sizeof shape);
    return shape;
}

uint32_t rkv_record_bytes_at(const struct rkv_engine *engine, uint64_t location)
{
    return rkv_shape_record_bytes(shape_at(engine, location));
}

struct rkv_key_state rkv_record_state(const struct rkv_record_view *record)
{
    return (struct rkv_key_state){.exists = true,
                                  .version = record->version,
                                  .expiry_ms = record->expiry_ms,
                                  .value_bytes = record->value_bytes,
                                  .body = record->body};
}

void rkv_record_write(struct rkv_engine *engine, struct rkv_partition *partition, uint64_t location,
                      struct rkv_bytes key, const struct rkv_key_state *state)
{
    struct rkv_arena *arena = &store->arena;
    struct {
        struct rkv_record header;
        uint64_t expiry_ms;
    } start = {
        {.shape = shape_for(key, state), .salt = ++partition->salt, .version = state->version},
        state->expiry_ms};
    uint32_t bytes = rkv_shape_record_bytes(start.header.shape);
    uint32_t key_offset = rkv_shape_key_offset(start.header.shape);
    const uint64_t padding = 0;

    rkv_arena_write(arena, location + bytes - 8, &padding, sizeof padding);
    rkv_arena_write(arena, location, &start, key_offset);
    rkv_arena_write(arena, location + key_offset, key.data, key.size);
    if (state->body.size)
        rkv_arena_write(arena, location + key_offset + key.size, state->body.data,
                        state->body.size);
    uint64_t seal = rkv_seal(&arena->geometry, location, arena->base + location, bytes);
    rkv_arena_write(arena, location, &seal, sizeof seal);
}

bool rkv_block_identify(struct rkv_engine *engine, uint64_t location, struct rkv_block *block)
{
    pthread_mutex_t *mutex = rkv_heap_lock_page(store->heap, (uint32_t)(location / RKV_PAGE_BYTES));
    if (!mutex)
        return false;
    /* Marked, so it is filled; and it cannot be freed while the page is locked. Only its seal may
     * change meanwhile, which is not looked at. */
    bool marked = rkv_mark_get(store->marks, location) != RKV_UNMARKED;
    if (marked) {
        const uint8_t *bytes = store->arena.base + location;
        uint32_t shape = shape_at(engine, location);
        *block = (struct rkv_block){.is_chunk = rkv_shape_flags(shape) & RKV_RECORD_IS_CHUNK};
        if (block->is_chunk) {
            const struct rkv_chunk_header *header = (const void *)bytes;
            block->hash = header->hash;
            block->bytes = header->block_bytes;
        } else {
            struct rkv_bytes key = {bytes + rkv_shape_key_offset(shape),
                                    rkv_shape_key_bytes(shape)};
            block->hash = rkv_key_hash(&store->arena.geometry, key);
            block->bytes = rkv_shape_record_bytes(shape);
            memcpy(&block->version, bytes + offsetof(struct rkv_record, version), 8);
            if (rkv_shape_flags(shape) & RKV_RECORD_EXPIRES)
                memcpy(&block->expiry_ms, bytes + sizeof(struct rkv_record), 8);
        }
    }
    rkv_unlock(mutex);
    return marked;
}
