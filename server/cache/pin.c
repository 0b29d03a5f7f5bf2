#include "server/cache/pin.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/util.h"
#include "server/cache/record.h"

#define STRIPES 256

/* The pins of some keys. Only those that have a chunk are listed. */
struct stripe {
    pthread_mutex_t mutex;
    struct rkv_list pins;
};

struct rkv_pins {
    struct rkv_arena *arena;
    struct rkv_heap *heap;
    _Atomic uint64_t upload_bytes;
    struct stripe stripes[STRIPES];
};

struct rkv_pins *rkv_pins_open(struct rkv_arena *arena, struct rkv_heap *heap)
{
    struct rkv_pins *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    made->arena = arena;
    made->heap = heap;
    for (unsigned i = 0; i < STRIPES; i++) {
        made->stripes[i].mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
        rkv_list_init(&made->stripes[i].pins);
    }
    return made;
}

void rkv_pins_close(struct rkv_pins *pins)
{
    free(pins);
}

uint64_t rkv_pins_upload_bytes(const struct rkv_pins *pins)
{
    return pins->upload_bytes;
}

static struct stripe *lock_stripe(struct rkv_pins *pins, uint64_t hash)
{
    struct stripe *stripe = &pins->stripes[hash % STRIPES];
    rkv_lock(&stripe->mutex);
    return stripe;
}

static struct rkv_pin *new_pin(struct rkv_pins *pins, uint64_t hash, uint64_t value_bytes)
{
    struct rkv_pin *pin =
        malloc(sizeof *pin + rkv_chunk_count(value_bytes) * sizeof(struct rkv_chunk));
    if (pin) {
        *pin = (struct rkv_pin){
            .pins = pins, .hash = hash, .references = 1, .value_bytes = value_bytes};
        rkv_list_init(&pin->node);
    }
    return pin;
}

/* ---- A new value */

enum rkv_status rkv_pin_create(struct rkv_pins *pins, uint64_t hash, uint64_t value_bytes,
                               struct rkv_pin **pin, struct rkv_error *error)
{
    /* Uploads cannot be evicted, so if together they could outgrow the arena, none might finish. */
    uint64_t limit = rkv_heap_capacity_bytes(pins->heap) / 2, taken = pins->upload_bytes;
    do {
        if (taken && taken + value_bytes > limit)
            return rkv_fail(
                error, RKV_BUSY,
                "other long values fill the room for uploads, which is half of --memory");
    } while (!atomic_compare_exchange_weak(&pins->upload_bytes, &taken, taken + value_bytes));
    struct rkv_pin *made = new_pin(pins, hash, value_bytes);
    if (!made) {
        pins->upload_bytes -= value_bytes;
        return rkv_fail(error, RKV_NO_RESOURCES, "the server is out of memory");
    }
    made->quota_bytes = value_bytes;
    *pin = made;
    return RKV_OK;
}

static void return_quota(struct rkv_pin *pin)
{
    if (pin->quota_bytes)
        pin->pins->upload_bytes -= pin->quota_bytes;
    pin->quota_bytes = 0;
}

uint32_t rkv_chunk_block_bytes(uint64_t value_bytes, uint32_t number)
{
    return (uint32_t)rkv_round_up(RKV_CHUNK_HEADER_BYTES + rkv_chunk_bytes(value_bytes, number), 8);
}

void rkv_pin_add_chunk(struct rkv_pin *pin, uint64_t block)
{
    struct rkv_chunk_header header = {
        .hash = pin->hash,
        .shape = rkv_shape(0, 0, RKV_RECORD_IS_CHUNK),
        .block_bytes = rkv_chunk_block_bytes(pin->value_bytes, pin->chunks_allocated),
        .number = pin->chunks_allocated++,
    };
    rkv_arena_write(pin->pins->arena, block, &header, sizeof header);
    pin->chunks[header.number].location = block + RKV_CHUNK_HEADER_BYTES;
    if (header.number == 0) {
        struct stripe *stripe = lock_stripe(pin->pins, pin->hash);
        rkv_list_append(&stripe->pins, &pin->node);
        rkv_unlock(&stripe->mutex);
    }
}

void rkv_pin_seal_chunk(struct rkv_pin *pin, uint32_t number)
{
    struct rkv_bytes bytes = rkv_pin_bytes_at(pin, number * RKV_CHUNK_BYTES);
    pin->chunks[number].checksum =
        rkv_checksum(bytes.data, bytes.size, pin->pins->arena->geometry.seal_seed);
}

void rkv_pin_fill(struct rkv_pin *pin, struct rkv_bytes *piece)
{
    uint32_t number = pin->chunks_allocated - 1;
    uint64_t offset = pin->filled_bytes % RKV_CHUNK_BYTES;
    uint64_t room = rkv_chunk_bytes(pin->value_bytes, number) - offset;
    size_t bytes = rkv_min(piece->size, room);
    rkv_arena_write(pin->pins->arena, pin->chunks[number].location + offset, piece->data, bytes);
    if (bytes == room)
        rkv_pin_seal_chunk(pin, number);
    pin->filled_bytes += bytes;
    *piece = (struct rkv_bytes){(const uint8_t *)piece->data + bytes, piece->size - bytes};
}

void rkv_pin_seal(struct rkv_pin *pin)
{
    for (uint32_t i = 0; i < pin->chunks_allocated; i++)
        rkv_pin_seal_chunk(pin, i);
}

/* ---- A value that a record lists */

static struct rkv_pin *find(struct stripe *stripe, struct rkv_bytes body)
{
    struct rkv_chunk first = rkv_record_chunk(&(struct rkv_record_view){.body = body}, 0);
    RKV_LIST_EACH (node, &stripe->pins) {
        struct rkv_pin *pin = RKV_CONTAINER(node, struct rkv_pin, node);
        if (pin->chunks[0].location == first.location)
            return pin;
    }
    return NULL;
}

struct rkv_pin *rkv_pin_take(struct rkv_pins *pins, uint64_t hash, struct rkv_bytes body)
{
    uint64_t value_bytes;
    memcpy(&value_bytes, body.data, sizeof value_bytes);
    struct stripe *stripe = lock_stripe(pins, hash);
    struct rkv_pin *pin = find(stripe, body);
    if (pin) {
        pin->references++;
    } else if ((pin = new_pin(pins, hash, value_bytes))) {
        pin->indexed = true;
        pin->chunks_allocated = rkv_chunk_count(value_bytes);
        memcpy(pin->chunks, (const uint8_t *)body.data + 8, body.size - 8);
        rkv_list_append(&stripe->pins, &pin->node);
    }
    rkv_unlock(&stripe->mutex);
    return pin;
}

bool rkv_is_pinned(struct rkv_pins *pins, uint64_t hash, struct rkv_bytes body)
{
    struct stripe *stripe = lock_stripe(pins, hash);
    bool pinned = find(stripe, body);
    rkv_unlock(&stripe->mutex);
    return pinned;
}

void rkv_chunks_enter(struct rkv_pins *pins, uint64_t hash, struct rkv_bytes body)
{
    struct stripe *stripe = lock_stripe(pins, hash);
    struct rkv_pin *pin = find(stripe, body);
    RKV_ASSERT(pin && !pin->indexed);
    pin->indexed = true;
    return_quota(pin);
    rkv_unlock(&stripe->mutex);
}

static void free_chunk(struct rkv_pins *pins, struct rkv_chunk chunk, uint64_t value_bytes,
                       uint32_t number)
{
    rkv_heap_free(pins->heap, chunk.location - RKV_CHUNK_HEADER_BYTES,
                  rkv_chunk_block_bytes(value_bytes, number));
}

void rkv_chunks_leave(struct rkv_pins *pins, uint64_t hash, const struct rkv_record_view *record)
{
    struct stripe *stripe = lock_stripe(pins, hash);
    struct rkv_pin *pin = find(stripe, record->body);
    if (pin)
        pin->indexed = false;
    rkv_unlock(&stripe->mutex);
    for (uint32_t i = 0; !pin && i < rkv_chunk_count(record->value_bytes); i++)
        free_chunk(pins, rkv_record_chunk(record, i), record->value_bytes, i);
}

/* ---- Any pin */

struct rkv_pin *rkv_pin_retain(struct rkv_pin *pin)
{
    struct stripe *stripe = lock_stripe(pin->pins, pin->hash);
    pin->references++;
    rkv_unlock(&stripe->mutex);
    return pin;
}

void rkv_pin_release(struct rkv_pin *pin)
{
    if (!pin)
        return;
    struct stripe *stripe = lock_stripe(pin->pins, pin->hash);
    bool last = --pin->references == 0;
    if (last)
        rkv_list_remove(&pin->node);
    rkv_unlock(&stripe->mutex);
    if (!last)
        return;
    for (uint32_t i = 0; !pin->indexed && i < pin->chunks_allocated; i++)
        free_chunk(pin->pins, pin->chunks[i], pin->value_bytes, i);
    return_quota(pin);
    free(pin);
}

struct rkv_bytes rkv_pin_body(const struct rkv_pin *pin)
{
    return (struct rkv_bytes){(const uint8_t *)pin + offsetof(struct rkv_pin, value_bytes),
                              rkv_chunked_body_bytes(pin->value_bytes)};
}

struct rkv_bytes rkv_pin_bytes_at(const struct rkv_pin *pin, uint64_t offset)
{
    uint32_t number = (uint32_t)(offset / RKV_CHUNK_BYTES);
    offset %= RKV_CHUNK_BYTES;
    return (struct rkv_bytes){pin->pins->arena->base + pin->chunks[number].location + offset,
                              rkv_chunk_bytes(pin->value_bytes, number) - offset};
}
