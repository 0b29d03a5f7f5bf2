/* The keys that clients have pinned against eviction, each until some time. They have nothing to do
 * with pin.h, which keeps the chunks of a value whole while it is in transit. */
#ifndef RKV_SERVER_PINNED_KEYS_H
#define RKV_SERVER_PINNED_KEYS_H

#include "common/format/namespace.h"
#include "server/runtime/image.h"

#define RKV_PINNED_KEYS_MAX 65536
#define RKV_PINNED_KEY_OVERHEAD_BYTES 128 /* counted beside its key and value */

struct rkv_pinned_key {
    struct rkv_pinned_key *next;
    uint64_t hash, until_ms, value_bytes;
    size_t key_bytes;
    uint8_t key[];
};

struct rkv_pinned_keys {
    struct rkv_pinned_key **bins; /* a partition's lock guards the bins of its hashes */
    unsigned partition_count;
    uint64_t bytes_max;
    _Atomic uint64_t count, bytes; /* these include pins that have run out, until they are pruned */
    _Atomic uint64_t dropped;      /* because their values grew past the cap */
    /* By namespace, so that one cannot keep borrowed memory. Each cap starts as `bytes_max`. */
    _Atomic uint64_t own_bytes[RKV_NAMESPACE_NUMBERS], own_bytes_max[RKV_NAMESPACE_NUMBERS];
};

/* False if there is no memory. Close it either way. */
bool rkv_pinned_keys_open(struct rkv_pinned_keys *pinned, unsigned partition_count,
                          uint64_t bytes_max);
void rkv_pinned_keys_close(struct rkv_pinned_keys *pinned);

/* Pins that a lower cap has no room for count as dropped. */
void rkv_pinned_keys_carry(struct rkv_pinned_keys *pinned, struct rkv_image *image);

static inline bool rkv_any_key_is_pinned(const struct rkv_pinned_keys *pinned)
{
    return atomic_load_explicit(&pinned->count, memory_order_relaxed) > 0;
}

/* ---- The partition is locked for these */

bool rkv_key_is_pinned(const struct rkv_pinned_keys *pinned, uint64_t hash, struct rkv_bytes key);

/* Pins the key, or changes its time. RKV_FULL at any cap. */
enum rkv_status rkv_pinned_keys_add(struct rkv_pinned_keys *pinned, uint64_t hash,
                                    struct rkv_bytes key, uint64_t value_bytes, uint64_t until_ms,
                                    struct rkv_error *error);

/* Returns whether it was pinned. */
bool rkv_pinned_keys_remove(struct rkv_pinned_keys *pinned, uint64_t hash, struct rkv_bytes key);

/* The key has a new value. If it is pinned, it stays so unless that would pass the cap. */
void rkv_pinned_keys_resize(struct rkv_pinned_keys *pinned, uint64_t hash, struct rkv_bytes key,
                            uint64_t value_bytes);

/* Removes the partition's pins that have run out, and those that `keep` refuses; with NULL, all. */
void rkv_pinned_keys_prune(struct rkv_pinned_keys *pinned, unsigned partition,
                           bool (*keep)(void *context, const struct rkv_pinned_key *pin),
                           void *context);

#endif
