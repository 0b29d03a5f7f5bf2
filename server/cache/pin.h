/* A pin keeps a long value's chunks whole and in place while it is uploaded, logged, loaded or
 * sent. Any thread may make these calls.
 *
 * A chunk never changes once it is sealed, so the versions of one key can share it. Its header
 * counts the pins that list it, and the record in the index if that does. The last frees it. */
#ifndef RKV_SERVER_PIN_H
#define RKV_SERVER_PIN_H

#include <stdatomic.h>

#include "server/cache/heap.h"

struct rkv_pins;

struct rkv_pin {
    struct rkv_pins *pins;
    uint64_t hash;
    atomic_uint references;
    uint64_t quota_bytes, filled_bytes;
    _Atomic uint64_t *also_counted; /* NULL, or a further count that has its `quota_bytes` */
    uint32_t chunks_allocated;
    uint64_t value_bytes; /* from here on, the body of a chunked record */
    struct rkv_chunk chunks[];
};

/* NULL if there is no memory. */
struct rkv_pins *rkv_pins_open(struct rkv_arena *arena, struct rkv_heap *heap);
void rkv_pins_close(struct rkv_pins *pins);

/* Of values that are not in the index yet. */
uint64_t rkv_pins_upload_bytes(const struct rkv_pins *pins);

/* ---- A new value */

/* With no chunks yet. RKV_BUSY while other new values take half the arena. */
enum rkv_status rkv_pin_create(struct rkv_pins *pins, uint64_t hash, uint64_t value_bytes,
                               struct rkv_pin **pin, struct rkv_error *error);

/* The same for a value that starts with all of `start`, and shares its full chunks. Fill it from
 * its `filled_bytes` on; only those bytes count as an upload. */
enum rkv_status rkv_pin_extend(const struct rkv_pin *start, uint64_t value_bytes,
                               struct rkv_pin **pin, struct rkv_error *error);

/* How much of it an extension shares. */
static inline uint64_t rkv_pin_shared_bytes(const struct rkv_pin *start)
{
    return start->value_bytes - start->value_bytes % RKV_CHUNK_BYTES;
}

uint32_t rkv_chunk_block_bytes(uint64_t value_bytes, uint32_t number);

/* Makes a block of that size the next chunk. */
void rkv_pin_add_chunk(struct rkv_pin *pin, uint64_t block);

/* Copies what fits the last chunk from the front of *piece, and seals the chunk if that fills it.
 */
void rkv_pin_fill(struct rkv_pin *pin, struct rkv_bytes *piece);

/* For chunks that were filled in some other way. */
void rkv_pin_seal_chunk(struct rkv_pin *pin, uint32_t number);
void rkv_pin_seal(struct rkv_pin *pin);

/* The value is in the index, where it can be evicted, so it counts as an upload no longer. One
 * thread at a time. Accepts NULL. The last release does this too. */
void rkv_pin_end_upload(struct rkv_pin *pin);

/* ---- A value that a record lists in `body`. The key's partition is locked. */

/* NULL if there is no memory. */
struct rkv_pin *rkv_pin_take(struct rkv_pins *pins, uint64_t hash, struct rkv_bytes body);

/* Whether more than the record in the index holds the chunk in this block. */
bool rkv_chunk_is_pinned(struct rkv_pins *pins, uint64_t block);

/* A record that lists the chunk has entered the index, while a pin held it; or has left. */
void rkv_chunk_retain(struct rkv_pins *pins, uint64_t block);
void rkv_chunk_release(struct rkv_pins *pins, uint64_t block);

/* ---- Any pin */

struct rkv_pin *rkv_pin_retain(struct rkv_pin *pin);

/* Accepts NULL. */
void rkv_pin_release(struct rkv_pin *pin);

struct rkv_bytes rkv_pin_body(const struct rkv_pin *pin);

/* From `offset` to the end of a chunk. */
struct rkv_bytes rkv_pin_bytes_at(const struct rkv_pin *pin, uint64_t offset);

#endif
