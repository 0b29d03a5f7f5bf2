#include "server/engine/hot_list.h"

#include <stdlib.h>

struct hot_entry {
    uint16_t key_bytes, uses;
    uint32_t value_bytes;
    uint64_t pinned_until_ms;
};
_Static_assert(sizeof(struct hot_entry) == 16, "stored format");

bool rkv_hot_list_add(struct rkv_hot_list *list, const struct rkv_hot_key *hot, size_t bytes_max)
{
    struct hot_entry entry = {(uint16_t)hot->key.size, hot->uses, hot->value_bytes,
                              hot->pinned_until_ms};
    size_t end = list->bytes + sizeof entry + hot->key.size;
    if (end > bytes_max || list->count == RKV_HOT_KEYS_MAX)
        return false;
    if (end > list->capacity) {
        size_t capacity = rkv_min(2 * end, bytes_max);
        uint8_t *larger = realloc(list->data, capacity);
        if (!larger)
            return false;
        list->data = larger;
        list->capacity = capacity;
    }
    memcpy(list->data + list->bytes, &entry, sizeof entry);
    rkv_copy(list->data + list->bytes + sizeof entry, hot->key);
    list->bytes = end;
    list->count++;
    return true;
}

bool rkv_hot_list_next(const struct rkv_hot_list *list, size_t *offset, struct rkv_hot_key *hot)
{
    struct hot_entry entry;
    size_t left = list->bytes - *offset;
    if (left < sizeof entry)
        return false;
    memcpy(&entry, list->data + *offset, sizeof entry);
    if (!entry.key_bytes || entry.key_bytes > rkv_min(RKV_KEY_BYTES_MAX, left - sizeof entry))
        return false;
    *hot = (struct rkv_hot_key){.key = {list->data + *offset + sizeof entry, entry.key_bytes},
                                .value_bytes = entry.value_bytes,
                                .uses = entry.uses,
                                .pinned_until_ms = entry.pinned_until_ms};
    *offset += sizeof entry + entry.key_bytes;
    return true;
}

void rkv_hot_list_clear(struct rkv_hot_list *list)
{
    free(list->data);
    *list = (struct rkv_hot_list){0};
}
