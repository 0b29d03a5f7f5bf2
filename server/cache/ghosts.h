/* The keys that one partition has lately evicted. Its lock guards them.
 *
 * They are forgotten by age, and not by chance. So the blocks of a chain, which leave together, are
 * all known when they return or none is, and they stay equally long. */
#ifndef RKV_SERVER_GHOSTS_H
#define RKV_SERVER_GHOSTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define RKV_GHOST_EPOCHS 1024 /* a ghost's epoch wraps at this */

struct rkv_ghost {
    unsigned uses; /* under 4 */
    unsigned epoch;
};

struct rkv_ghosts {
    struct rkv_ghost_bucket *buckets; /* whole pages of a table of the arena's */
    size_t room_bytes;
    uint64_t count; /* of the buckets in use */
};

/* Starts afresh if its size is far from `capacity`. */
void rkv_ghosts_add(struct rkv_ghosts *ghosts, uint64_t hash, struct rkv_ghost ghost,
                    size_t capacity);

/* Takes the key out, if it is there. About one in 65,000 others is taken for it. */
bool rkv_ghosts_take(struct rkv_ghosts *ghosts, uint64_t hash, struct rkv_ghost *ghost);

#endif
