#include "server/cache/pin.h"

#include <stdlib.h>

#include "common/base/util.h"
#include "server/cache/record.h"

_Static_assert(sizeof(struct rkv_chunk_header) <= RKV_CHUNK_HEADER_BYTES, "arena layout");

struct rkv_pins {
    struct rkv_arena *arena;
    struct rkv_heap *heap;
    _Atomic uint64_t upload_bytes;
};

struct rkv_pins *rkv_pins_open(struct rkv_arena *arena, struct rkv_heap *heap)
{
    struct rkv_pins *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    made->arena = arena;
    made->heap = heap;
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

/* ---- Chunks */

static struct rkv_chunk_header *header_at(const struct rkv_pins *pins, uint64_t block)
{
    return (void *)(pins->arena->base + block);
}

bool rkv_chunk_is_pinned(struct rkv_pins *pins, uint64_t block)
{
    return header_at(pins, block)->references > 1;
}

void rkv_chunk_retain(struct rkv_pins *pins, uint64_t block)
{
    uint32_t before = header_at(pins, block)->references++;
    RKV_ASSERT(before);
}

void rkv_chunk_release(struct rkv_pins *pins, uint64_t block)
{
    struct rkv_chunk_header *header = header_at(pins, block);
    if (--header->references == 0)
        rkv_heap_free(pins->heap, block, header->block_bytes);
}

static uint64_t block_of(const struct rkv_pin *pin, uint32_t number)
{
    return pin->chunks[number].location - RKV_CHUNK_HEADER_BYTES;
}

static struct rkv_pin *new_pin(struct rkv_pins *pins, uint64_t hash, uint64_t value_bytes)
{
    struct rkv_pin *pin =
        malloc(sizeof *pin + rkv_chunk_count(value_bytes) * sizeof(struct rkv_chunk));
    if (pin)
        *pin = (struct rkv_pin){
            .pins = pins, .hash = hash, .references = 1, .value_bytes = value_bytes};
    return pin;
}

/* Starts a new pin with the chunks of this many bytes, from a list that may not be aligned. */
static void share(struct rkv_pin *pin, const void *chunks, uint64_t bytes)
{
    pin->filled_bytes = bytes;
    pin->chunks_allocated = rkv_chunk_count(bytes);
    memcpy(pin->chunks, chunks, pin->chunks_allocated * sizeof *pin->chunks);
    for (uint32_t i = 0; i < pin->chunks_allocated; i++)
        rkv_chunk_retain(pin->pins, block_of(pin, i));
}

/* ---- A new value */

static enum rkv_status create(struct rkv_pins *pins, uint64_t hash, uint64_t value_bytes,
                              uint64_t new_bytes, struct rkv_pin **pin, struct rkv_error *error)
{
    /* Uploads cannot be evicted, so if together they could outgrow the arena, none might finish. */
    uint64_t limit = rkv_heap_capacity_bytes(pins->heap) / 2, taken = pins->upload_bytes;
    do {
        if (taken && taken + new_bytes > limit)
            return rkv_fail(
                error, RKV_BUSY,
                "other long values fill the room for uploads, which is half of --memory");
    } while (!atomic_compare_exchange_weak(&pins->upload_bytes, &taken, taken + new_bytes));
    struct rkv_pin *made = new_pin(pins, hash, value_bytes);
    if (!made) {
        pins->upload_bytes -= new_bytes;
        return rkv_fail(error, RKV_NO_RESOURCES, "the server is out of memory");
    }
    made->quota_bytes = new_bytes;
    *pin = made;
    return RKV_OK;
}

enum rkv_status rkv_pin_create(struct rkv_pins *pins, uint64_t hash, uint64_t value_bytes,
                               struct rkv_pin **pin, struct rkv_error *error)
{
    return create(pins, hash, value_bytes, value_bytes, pin, error);
}

enum rkv_status rkv_pin_extend(const struct rkv_pin *start, uint64_t value_bytes,
                               struct rkv_pin **pin, struct rkv_error *error)
{
    RKV_ASSERT(value_bytes >= start->value_bytes);
    uint64_t shared = rkv_pin_shared_bytes(start);
    enum rkv_status status =
        create(start->pins, start->hash, value_bytes, value_bytes - shared, pin, error);
    if (status == RKV_OK)
        share(*pin, start->chunks, shared);
    return status;
}

void rkv_pin_end_upload(struct rkv_pin *pin)
{
    if (!pin || !pin->quota_bytes)
        return;
    pin->pins->upload_bytes -= pin->quota_bytes;
    if (pin->also_counted)
        *pin->also_counted -= pin->quota_bytes;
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
        .shape = RKV_CHUNK_SHAPE,
        .block_bytes = rkv_chunk_block_bytes(pin->value_bytes, pin->chunks_allocated),
        .number = pin->chunks_allocated++,
        .references = 1,
    };
    rkv_arena_write(pin->pins->arena, block, &header, sizeof header);
    pin->chunks[header.number].location = block + RKV_CHUNK_HEADER_BYTES;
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

struct rkv_pin *rkv_pin_take(struct rkv_pins *pins, uint64_t hash, struct rkv_bytes body)
{
    uint64_t value_bytes;
    memcpy(&value_bytes, body.data, sizeof value_bytes);
    struct rkv_pin *pin = new_pin(pins, hash, value_bytes);
    if (pin)
        share(pin, (const uint8_t *)body.data + sizeof value_bytes, value_bytes);
    return pin;
}

/* ---- Any pin */

struct rkv_pin *rkv_pin_retain(struct rkv_pin *pin)
{
    pin->references++;
    return pin;
}

void rkv_pin_release(struct rkv_pin *pin)
{
    if (!pin || --pin->references)
        return;
    for (uint32_t i = 0; i < pin->chunks_allocated; i++)
        rkv_chunk_release(pin->pins, block_of(pin, i));
    rkv_pin_end_upload(pin);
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
