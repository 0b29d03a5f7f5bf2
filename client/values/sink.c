#include "client/values/sink.h"

#include <inttypes.h>

uint64_t rkv_op_room(const struct rkv_op *op, uint64_t bytes)
{
    if (!op->buffers)
        return bytes;
    uint64_t room = 0;
    for (size_t i = 0; i < op->buffer_count && room < bytes; i++)
        room += rkv_min(op->buffers[i].size, bytes - room);
    return room;
}

enum rkv_status rkv_sink_open(struct rkv_sink *sink, struct rkv_op *op, uint64_t value_bytes,
                              struct rkv_pool *pool, struct rkv_error *error)
{
    uint64_t bytes = rkv_op_bytes(op, value_bytes);
    uint64_t room = rkv_op_room(op, bytes);
    if (room < bytes)
        return rkv_fail(error, RKV_BUFFER_TOO_SMALL,
                        "the get needs %" PRIu64 " bytes, and its buffers have %" PRIu64, bytes,
                        room);
    if (!op->buffers) {
        if (sink->memory.size <= bytes) {
            void *memory = rkv_pool_take(pool, bytes + 1);
            if (!memory)
                return rkv_fail(error, RKV_NO_RESOURCES,
                                "no memory for a value of %" PRIu64 " bytes", bytes);
            sink->memory = (struct rkv_buffer){memory, bytes + 1};
        }
        ((char *)sink->memory.data)[bytes] = '\0';
    }
    sink->offset = rkv_op_offset(op, value_bytes);
    sink->bytes = bytes;
    sink->buffers = op->buffers ? op->buffers : &sink->memory;
    sink->index = 0;
    sink->start = 0;
    op->result.value = (struct rkv_bytes){op->buffers ? NULL : sink->memory.data, bytes};
    return RKV_OK;
}

struct rkv_buffer rkv_sink_rest(struct rkv_sink *sink, uint64_t position)
{
    while (position < sink->start)
        sink->start -= sink->buffers[--sink->index].size;
    while (position - sink->start >= sink->buffers[sink->index].size)
        sink->start += sink->buffers[sink->index++].size;
    struct rkv_buffer buffer = sink->buffers[sink->index];
    size_t skip = position - sink->start;
    return (struct rkv_buffer){(uint8_t *)buffer.data + skip, buffer.size - skip};
}

void *rkv_sink_span(struct rkv_sink *sink, uint64_t position, size_t bytes)
{
    RKV_ASSERT(bytes > 0 && position + bytes <= sink->bytes);
    struct rkv_buffer rest = rkv_sink_rest(sink, position);
    return bytes <= rest.size ? rest.data : NULL;
}

void rkv_sink_write(struct rkv_sink *sink, uint64_t position, struct rkv_bytes data)
{
    RKV_ASSERT(position + data.size <= sink->bytes);
    for (size_t done = 0; done < data.size;) {
        struct rkv_buffer rest = rkv_sink_rest(sink, position + done);
        size_t bytes = rkv_min(rest.size, data.size - done);
        memcpy(rest.data, (const uint8_t *)data.data + done, bytes);
        done += bytes;
    }
}
