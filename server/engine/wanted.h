/* Keys that belong in a member's memory, and are only on its disk: long values that were copied,
 * keys that its primary has in use, and those that warming had to pass over. Bringing them in as
 * they came would hold up the primary's writes, so the janitor does it later. */
#ifndef RKV_SERVER_WANTED_H
#define RKV_SERVER_WANTED_H

#include "server/engine/parts.h"

/* NULL if there is no memory. */
struct rkv_wanted *rkv_wanted_open(uint64_t arena_bytes);
void rkv_wanted_close(struct rkv_wanted *wanted);

struct rkv_wanted_key {
    uint64_t hash, value_bytes;
    struct rkv_bytes key;
    bool is_used; /* by the primary's readers */
};

/* ---- From any thread */

/* Copies the key, and makes it the newest. The oldest are forgotten once their values would fill
 * the arena, each counting as 4 KiB at least. Returns whether there was none before. */
bool rkv_wanted_add(struct rkv_wanted *wanted, const struct rkv_wanted_key *key);

/* Takes out the oldest, whose key then lies in `space`. False if there is none. */
bool rkv_wanted_take(struct rkv_wanted *wanted, uint8_t space[RKV_KEY_BYTES_MAX],
                     struct rkv_wanted_key *key);

size_t rkv_wanted_count(const struct rkv_wanted *wanted);

/* How many have ever been added that were not in use. It rises with the writes. */
uint64_t rkv_wanted_arrivals(const struct rkv_wanted *wanted);

#endif
