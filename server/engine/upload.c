/* A put's value, taken in piece by piece: a long one straight into its chunks. */
#include <stdlib.h>

#include "server/store/internal.h"

enum rkv_status rkv_upload_begin(struct rkv_request *request, uint64_t value_bytes)
{
    if (value_bytes > RKV_VALUE_BYTES_MAX)
        return rkv_fail(&request->error, RKV_TOO_LARGE,
                        "a value of %llu bytes is over the limit of 512 MiB",
                        (unsigned long long)value_bytes);
    if (value_bytes > RKV_INLINE_BYTES_MAX) {
        enum rkv_status status =
            rkv_budget_admit_upload(request->engine, value_bytes, &request->error);
        return status == RKV_OK ? rkv_hold_create(request, value_bytes) : status;
    }
    request->buffer = malloc(value_bytes + 1);
    if (!request->buffer)
        return rkv_fail(&request->error, RKV_NO_RESOURCES, "the server is out of memory");
    request->value = (struct rkv_bytes){request->buffer, 0};
    return RKV_OK;
}

enum rkv_status rkv_upload_add(struct rkv_request *request, struct rkv_bytes *piece)
{
    struct rkv_pin *pin = request->pin;
    if (!hold) {
        rkv_copy(request->buffer + request->value.size, *piece);
        request->value.size += piece->size;
        piece->size = 0;
    }
    while (piece->size) {
        uint32_t number = (uint32_t)(hold->filled_bytes / RKV_CHUNK_BYTES);
        if (number == hold->chunks_allocated) {
            enum rkv_status status = rkv_hold_allocate_chunk(request);
            if (status != RKV_OK)
                return status;
        }
        uint64_t offset = hold->filled_bytes % RKV_CHUNK_BYTES;
        uint64_t room = rkv_chunk_bytes(hold->value_bytes, number) - offset;
        size_t bytes = rkv_min(piece->size, room);
        rkv_arena_write(&request->engine->arena, hold->chunks[number].location + offset, piece->data,
                        bytes);
        if (bytes == room)
            rkv_hold_seal_chunk(request->engine, hold, number);
        hold->filled_bytes += bytes;
        *piece = (struct rkv_bytes){(const uint8_t *)piece->data + bytes, piece->size - bytes};
    }
    return RKV_OK;
}
