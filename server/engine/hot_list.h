/* The keys that were in use, as the file HOT lists them. docs/internals/storage.md has the layout.
 */
#ifndef RKV_SERVER_HOT_LIST_H
#define RKV_SERVER_HOT_LIST_H

#include "common/base/util.h"

#define RKV_HOT_KEYS_MAX 262144

struct rkv_hot_key {
    struct rkv_bytes key;
    uint32_t value_bytes;
    uint16_t uses;            /* as history.h counts them */
    uint64_t pinned_until_ms; /* 0 for no pin */
};

/* All zeros is an empty one. */
struct rkv_hot_list {
    uint8_t *data;
    size_t bytes, capacity, count;
};

/* False at either limit, or with no memory. */
bool rkv_hot_list_add(struct rkv_hot_list *list, const struct rkv_hot_key *hot, size_t bytes_max);

/* Takes the key at *offset, and moves that on. False at the end, and at anything but a key. */
bool rkv_hot_list_next(const struct rkv_hot_list *list, size_t *offset, struct rkv_hot_key *hot);

void rkv_hot_list_clear(struct rkv_hot_list *list);

#endif
