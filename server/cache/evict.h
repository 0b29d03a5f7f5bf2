/* Which keys leave memory.
 *
 * Each lane has a hand, and the hands take the arena's pages in turn. A hand cools each record of
 * its page, and evicts those that are cold. So the holes that it leaves are neighbours, which
 * merge, and belong to its own lane. A new key starts cold, since most are never read; history.h
 * says how fast the others cool. The newest quarter of the keys are passed over wherever they lie.
 *
 * Each namespace has hands of its own, which pass over the others' records, and move only while it
 * is the one to give up memory. So it ages its keys as it would alone. */
#ifndef RKV_SERVER_EVICT_H
#define RKV_SERVER_EVICT_H

#include "server/cache/history.h"

struct rkv_evictor;

enum rkv_victims {
    RKV_EVICT_COLD,
    RKV_EVICT_ANY,  /* the next that the hand meets */
    RKV_EVICT_DEAD, /* only flushed and expired ones */
};

struct rkv_eviction {
    uint64_t freed_bytes;
    unsigned pages;  /* that the hand has begun */
    bool met_exempt; /* pinned keys, or mostly those of other namespaces */
};

/* With `to_disk`, an evicted key lives on there. NULL if there is no memory. */
struct rkv_evictor *rkv_evictor_open(struct rkv_cache *cache, struct rkv_history *history,
                                     bool to_disk);
void rkv_evictor_close(struct rkv_evictor *evictor);
void rkv_evictor_carry(struct rkv_evictor *evictor, struct rkv_image *image);

/* Moves a lane's hand on by a few microseconds' work, or a few victims once they have freed
 * `bytes`. `writer` is the number of the namespace that needs them, or RKV_NO_WRITER. No lock is
 * held. */
struct rkv_eviction rkv_evict_step(struct rkv_evictor *evictor, unsigned lane, unsigned writer,
                                   enum rkv_victims victims, uint32_t bytes);

#endif
