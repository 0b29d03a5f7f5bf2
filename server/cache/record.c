#include "server/cache/record.h"

#include "common/format/namespace.h"

static uint32_t shape_for(struct rkv_bytes key, const struct rkv_key_state *state)
{
    unsigned flags = (state->expiry_ms ? RKV_RECORD_EXPIRES : 0) |
                     (rkv_is_long(state->value_bytes) ? RKV_RECORD_CHUNKED : 0) |
                     (state->type == RKV_TYPE_HASH ? RKV_RECORD_HASH : 0);
    return rkv_shape(key.size, state->body.size, flags);
}

uint32_t rkv_record_bytes_for(struct rkv_bytes key, const struct rkv_key_state *state)
{
    return rkv_shape_record_bytes(shape_for(key, state));
}

void rkv_record_write(struct rkv_arena *arena, uint64_t location, uint32_t salt,
                      struct rkv_bytes key, const struct rkv_key_state *state)
{
    struct {
        struct rkv_record header;
        uint64_t expiry_ms;
    } start = {{.shape = shape_for(key, state), .salt = salt, .version = state->version},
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

static struct rkv_bytes key_of(const struct rkv_record *record)
{
    return (struct rkv_bytes){(const uint8_t *)record + rkv_shape_key_offset(record->shape),
                              rkv_shape_key_bytes(record->shape)};
}

struct rkv_block rkv_block_at(const struct rkv_arena *arena, uint64_t location)
{
    const struct rkv_record *record = (const void *)(arena->base + location);
    const struct rkv_chunk_header *chunk = (const void *)record;
    if (record->shape == RKV_CHUNK_SHAPE)
        return (struct rkv_block){.bytes = chunk->block_bytes,
                                  .is_chunk = true,
                                  .namespace_number = chunk->namespace_number,
                                  .chunk_number = chunk->number};
    struct rkv_block block = {.bytes = rkv_shape_record_bytes(record->shape),
                              .namespace_number = rkv_namespace_of(key_of(record)),
                              .salt = record->salt};
    if (rkv_shape_flags(record->shape) & RKV_RECORD_EXPIRES)
        memcpy(&block.expiry_ms, record + 1, sizeof block.expiry_ms);
    return block;
}

uint64_t rkv_block_hash(const struct rkv_arena *arena, uint64_t location)
{
    const struct rkv_record *record = (const void *)(arena->base + location);
    if (record->shape == RKV_CHUNK_SHAPE)
        return ((const struct rkv_chunk_header *)(const void *)record)->hash;
    return rkv_key_hash(&arena->geometry, key_of(record));
}
