/* Collections of keys, which hold copies of them. Zeroed, each is empty. */
#ifndef RKV_KVCTL_IMPORT_KEYS_H
#define RKV_KVCTL_IMPORT_KEYS_H

#include "common/base/util.h"

struct rkv_import_buffer {
    uint8_t *data;
    size_t size, capacity;
};

/* Lengthens it, and returns its new part. NULL without memory. */
void *rkv_import_buffer_extend(struct rkv_import_buffer *buffer, size_t bytes);
bool rkv_import_buffer_add(struct rkv_import_buffer *buffer, struct rkv_bytes bytes);

/* A list, or a set if all its keys came through rkv_import_keys_insert(). */
struct rkv_import_keys {
    size_t count;
    struct rkv_import_buffer text, ends;
    uint32_t *table; /* of indices, plus one */
    size_t table_size;
};

/* Each gives false without memory. */
bool rkv_import_keys_append(struct rkv_import_keys *keys, struct rkv_bytes key);
bool rkv_import_keys_insert(struct rkv_import_keys *keys, struct rkv_bytes key);

/* It lasts until the collection changes. */
struct rkv_bytes rkv_import_keys_at(const struct rkv_import_keys *keys, size_t index);

size_t rkv_import_keys_bytes(const struct rkv_import_keys *keys);

/* Frees its memory, and leaves it empty. */
void rkv_import_keys_clear(struct rkv_import_keys *keys);

static inline enum rkv_status rkv_import_no_memory(struct rkv_error *error)
{
    (void)rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    return RKV_NO_RESOURCES;
}

#endif
