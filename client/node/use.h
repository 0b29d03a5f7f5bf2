/* A sample of the keys that were read one-sidedly, which the server needs to choose what to evict.
 * It holds the latest hits since the last report, so a slow reader reports them all. */
#ifndef RKV_CLIENT_USE_H
#define RKV_CLIENT_USE_H

#include "common/link/link.h"

#define RKV_USE_HASHES_MAX                                                                         \
    ((RKV_FRAME_BYTES_MIN - sizeof(struct rkv_frame_header) - sizeof(struct rkv_use)) / 8)

/* All zeros samples nothing. */
struct rkv_use_sample {
    uint32_t countdown; /* hits until it is worth looking at the clock; 0 if nothing is wanted */
    uint32_t stride;
    uint32_t next;
    bool wrapped;
    struct rkv_use counts;
    uint64_t interval_ns;
    uint64_t reported_ns;
    uint64_t hashes[RKV_USE_HASHES_MAX];
};

void rkv_use_start(struct rkv_use_sample *use, const struct rkv_welcome *welcome);

/* Whether it is time for a report of its own. Call it whenever rkv_use_hit() has returned true. */
bool rkv_use_due(struct rkv_use_sample *use, uint64_t now_ns);

/* Appends a report, unless the link has no room or its peer is behind. */
bool rkv_use_report(struct rkv_use_sample *use, struct rkv_link *link, uint64_t now_ns);

static inline bool rkv_use_pending(const struct rkv_use_sample *use)
{
    return use->next > 0 || use->wrapped;
}

/* Returns whether a report may be due. */
static inline bool rkv_use_hit(struct rkv_use_sample *use, uint64_t hash)
{
    if (use->countdown == 0)
        return false;
    use->hashes[use->next++] = hash;
    if (use->next == RKV_USE_HASHES_MAX) {
        use->next = 0;
        use->wrapped = true;
        use->countdown = 1;
    }
    if (use->countdown == 1)
        return true;
    use->countdown--;
    return false;
}

#endif
