/* The blocks of the arena that hold data: records, and the chunks of long values. */
#ifndef RKV_SERVER_RECORD_H
#define RKV_SERVER_RECORD_H

#include "server/cache/arena.h"

/* What a key holds at some moment. */
struct rkv_key_state {
    bool exists;
    enum rkv_type type;
    uint64_t version, expiry_ms, value_bytes;
    struct rkv_bytes body; /* the value, or its list of chunks; NULL if that is only on disk */
};

/* At the start of a chunk's block, so that whoever walks a page can find its key. */
struct rkv_chunk_header {
    uint64_t hash;
    uint32_t shape; /* RKV_CHUNK_SHAPE, where a record has its shape */
    uint32_t block_bytes;
    uint32_t number;             /* within its value */
    _Atomic uint32_t references; /* by pins, and by the record in the index; see pin.h */
    uint32_t namespace_number;   /* once it is marked */
};

/* What a block of either kind says of itself. Only the first three apply to both. */
struct rkv_block {
    uint32_t bytes;
    bool is_chunk;
    unsigned namespace_number;
    uint32_t chunk_number, salt;
    uint64_t expiry_ms;
};

static inline bool rkv_is_long(uint64_t value_bytes)
{
    return value_bytes > RKV_INLINE_BYTES_MAX;
}

static inline struct rkv_key_state rkv_record_state(const struct rkv_record_view *record)
{
    return (struct rkv_key_state){.exists = true,
                                  .type = record->type,
                                  .version = record->version,
                                  .expiry_ms = record->expiry_ms,
                                  .value_bytes = record->value_bytes,
                                  .body = record->body};
}

uint32_t rkv_record_bytes_for(struct rkv_bytes key, const struct rkv_key_state *state);

/* Fills and seals a block that nothing points to. */
void rkv_record_write(struct rkv_arena *arena, uint64_t location, uint32_t salt,
                      struct rkv_bytes key, const struct rkv_key_state *state);

/* For a block that is filled, and cannot be freed meanwhile. Neither looks at its seal, which may
 * change. The hash is that of its key. */
struct rkv_block rkv_block_at(const struct rkv_arena *arena, uint64_t location);
uint64_t rkv_block_hash(const struct rkv_arena *arena, uint64_t location);

#endif
