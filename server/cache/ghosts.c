#include "server/cache/ghosts.h"

#include <sys/mman.h>

#include "common/base/util.h"

#define WAYS 16

/* An entry has 20 bits of the hash, 10 of epoch and 2 of uses. 0 is none. */
#define TAG_MASK 0xfffff000U

struct rkv_ghost_bucket {
    _Alignas(64) uint32_t entries[WAYS]; /* the newest first */
};

static uint32_t tag_of(uint64_t hash)
{
    uint32_t tag = (uint32_t)(hash >> 32) & TAG_MASK;
    return tag ? tag : TAG_MASK;
}

static uint32_t *entries_of(const struct rkv_ghosts *ghosts, uint64_t hash)
{
    return ghosts->buckets[(uint32_t)(hash >> 12) * (uint64_t)ghosts->count >> 32].entries;
}

void rkv_ghosts_add(struct rkv_ghosts *ghosts, uint64_t hash, struct rkv_ghost ghost,
                    size_t capacity)
{
    size_t wanted = rkv_min(capacity / WAYS + 2, ghosts->room_bytes / sizeof *ghosts->buckets);
    if (wanted > 2 * ghosts->count || 4 * wanted < ghosts->count) {
        if (wanted < ghosts->count) /* A failure only keeps the memory. */
            (void)madvise(ghosts->buckets, ghosts->room_bytes, MADV_REMOVE);
        memset(ghosts->buckets, 0, wanted * sizeof *ghosts->buckets);
        ghosts->count = wanted;
    }
    uint32_t *entries = entries_of(ghosts, hash);
    memmove(entries + 1, entries, (WAYS - 1) * sizeof *entries);
    entries[0] = tag_of(hash) | ghost.epoch % RKV_GHOST_EPOCHS << 2 | ghost.uses;
}

bool rkv_ghosts_take(struct rkv_ghosts *ghosts, uint64_t hash, struct rkv_ghost *ghost)
{
    if (!ghosts->count)
        return false;
    uint32_t *entries = entries_of(ghosts, hash), tag = tag_of(hash), matches = 0;
    /* Most keys are new, and this loop has no branch. */
    for (unsigned i = 0; i < WAYS; i++)
        matches += (entries[i] & TAG_MASK) == tag;
    if (!matches)
        return false;
    unsigned way = 0;
    while ((entries[way] & TAG_MASK) != tag)
        way++;
    *ghost = (struct rkv_ghost){entries[way] & 3, (entries[way] >> 2) % RKV_GHOST_EPOCHS};
    memmove(entries + way, entries + way + 1, (WAYS - 1 - way) * sizeof *entries);
    entries[WAYS - 1] = 0;
    return true;
}
