#include "client/tools/kvctl/import/keys.h"

#include <stdlib.h>

#include "common/format/checksum.h"

void *rkv_import_buffer_extend(struct rkv_import_buffer *buffer, size_t bytes)
{
    if (!buffer->data || bytes > buffer->capacity - buffer->size) {
        size_t capacity = rkv_max(buffer->size + bytes, 2 * buffer->capacity + 4096);
        uint8_t *larger = realloc(buffer->data, capacity);
        if (!larger)
            return NULL;
        buffer->data = larger;
        buffer->capacity = capacity;
    }
    buffer->size += bytes;
    return buffer->data + buffer->size - bytes;
}

bool rkv_import_buffer_add(struct rkv_import_buffer *buffer, struct rkv_bytes bytes)
{
    void *end = rkv_import_buffer_extend(buffer, bytes.size);
    if (end)
        rkv_copy(end, bytes);
    return end != NULL;
}

bool rkv_import_keys_append(struct rkv_import_keys *keys, struct rkv_bytes key)
{
    size_t end = keys->text.size + key.size;
    if (!rkv_import_buffer_add(&keys->text, key))
        return false;
    if (!rkv_import_buffer_add(&keys->ends, (struct rkv_bytes){&end, sizeof end})) {
        keys->text.size -= key.size;
        return false;
    }
    keys->count++;
    return true;
}

struct rkv_bytes rkv_import_keys_at(const struct rkv_import_keys *keys, size_t index)
{
    const size_t *ends = (const size_t *)keys->ends.data;
    size_t start = index ? ends[index - 1] : 0;
    return (struct rkv_bytes){keys->text.data + start, ends[index] - start};
}

/* The entry of the table that has this key, or the free one that would. */
static uint32_t *place_of(const struct rkv_import_keys *keys, struct rkv_bytes key)
{
    for (uint64_t at = rkv_checksum(key.data, key.size, 0);; at++) {
        uint32_t *place = &keys->table[at & (keys->table_size - 1)];
        if (!*place || rkv_bytes_equal(key, rkv_import_keys_at(keys, *place - 1)))
            return place;
    }
}

static bool grow_table(struct rkv_import_keys *keys)
{
    size_t size = rkv_max(2 * keys->table_size, 1024);
    uint32_t *table = calloc(size, sizeof *table);
    if (!table)
        return false;
    free(keys->table);
    keys->table = table;
    keys->table_size = size;
    for (size_t i = 0; i < keys->count; i++)
        *place_of(keys, rkv_import_keys_at(keys, i)) = (uint32_t)i + 1;
    return true;
}

bool rkv_import_keys_insert(struct rkv_import_keys *keys, struct rkv_bytes key)
{
    if (2 * keys->count >= keys->table_size && !grow_table(keys))
        return false;
    uint32_t *place = place_of(keys, key);
    if (!*place && rkv_import_keys_append(keys, key))
        *place = (uint32_t)keys->count;
    return *place != 0;
}

size_t rkv_import_keys_bytes(const struct rkv_import_keys *keys)
{
    return keys->text.size + keys->ends.size + keys->table_size * sizeof *keys->table;
}

void rkv_import_keys_clear(struct rkv_import_keys *keys)
{
    free(keys->text.data);
    free(keys->ends.data);
    free(keys->table);
    *keys = (struct rkv_import_keys){0};
}
