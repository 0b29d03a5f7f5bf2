/* Filling the arena from the disk after a start, while requests are served. If every key has been
 * seen, the buckets stop sending readers to the server for their misses.
 *
 * It begins with the keys that the last run had in use. The rest come in rounds. In each, the
 * disk's threads scan several ranges of keys side by side; a range that has ended makes room for
 * half of another. */
#ifndef RKV_SERVER_WARM_H
#define RKV_SERVER_WARM_H

#include "server/engine/parts.h"

enum rkv_warm_state {
    RKV_WARM_NONE,
    RKV_WARM_RUNNING,
    RKV_WARM_DONE,
};

struct rkv_warmth_report {
    enum rkv_warm_state state;
    bool cold; /* some keys may never have been in memory */
    uint64_t keys;
};

/* NULL if there is no memory. */
struct rkv_warmer *rkv_warmer_open(struct rkv_engine *engine, bool cold);
void rkv_warmer_close(struct rkv_warmer *warmer);

/* A run that was under way begins again, and passes over the keys that are in memory. */
void rkv_warmer_carry(struct rkv_warmer *warmer, struct rkv_image *image);

/* From the first key. It is for the janitor, once that runs. */
void rkv_warm_start(struct rkv_warmer *warmer);

/* For the janitor, as the cache is discarded: ends warming, and any census. */
void rkv_warm_stop(struct rkv_warmer *warmer);

/* For the janitor: runs a round, and returns whether there is more to do. Once warming is done,
 * that is a round of a census; `removals` is as in struct rkv_disk_use. */
bool rkv_warm_some(struct rkv_warmer *warmer, uint64_t removals);

/* Whether the arena shows which keys are in use: it has those of the last run back. */
bool rkv_warm_shows_use(const struct rkv_warmer *warmer);

struct rkv_warmth_report rkv_warm_report(const struct rkv_warmer *warmer);

#endif
