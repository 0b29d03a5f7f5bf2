/* What the server cannot see of one-sided reads: their counts, for its stats, and a sample of their
 * keys, by which it chooses what to evict. The sample holds the latest hits since the last report,
 * so a slow reader reports them all.
 *
 * Reports are paced, so that a fast reader costs the server little. But a client earns credit while
 * it sends none, and spends it on reports ahead of time, so that a burst is reported whole. No call
 * may follow a burst's last: a local client's sample lies where the server can take it, and over
 * RDMA each call that has credit ends with a report. */
#ifndef RKV_CLIENT_USE_H
#define RKV_CLIENT_USE_H

#include <stdatomic.h>

#include "common/base/clock.h"
#include "common/base/util.h"
#include "common/link/ring_link.h"

#define RKV_USE_INTERVAL_NS_MAX (50 * RKV_NS_PER_MS)
_Static_assert(sizeof(struct rkv_frame_header) + sizeof(struct rkv_use) +
                       sizeof(struct rkv_recent_hits) <=
                   RKV_FRAME_BYTES_MIN,
               "a report is one frame");

/* All zeros has nothing to report. */
struct rkv_use_sample {
    uint32_t countdown; /* reads to report until it is worth looking at the clock */
    uint32_t stride;
    uint32_t next;
    bool wrapped;
    bool pending; /* there is something to report */
    bool wants_hashes;
    struct rkv_read_counts *counts; /* memory that the server sees, or else `unreported` */
    struct rkv_recent_hits *recent; /* likewise, or else `own` */
    struct rkv_read_counts unreported;
    uint32_t credit;     /* in reports */
    uint64_t earned_ns;  /* the time up to which credit has been given */
    uint64_t long_bytes; /* of the long values in the sample */
    uint64_t interval_ns;
    uint64_t reported_ns;
    uint64_t put_off_ns; /* since when a report has been kept for the end of a call, or 0 */
    struct rkv_recent_hits own;
};

/* `rings` is NULL unless the connection has them. */
void rkv_use_start(struct rkv_use_sample *use, const struct rkv_welcome *welcome,
                   struct rkv_link *rings);

/* Whether it is time for a report of its own. Call it whenever rkv_use_read() has returned true. */
bool rkv_use_due(struct rkv_use_sample *use, uint64_t now_ns);

/* Likewise, when the last read that was under way has ended. */
bool rkv_use_due_at_rest(struct rkv_use_sample *use, uint64_t now_ns);

/* And until then. An RDMA link may have room for few messages, so it keeps that for the end. */
bool rkv_use_due_under_way(struct rkv_use_sample *use, uint64_t now_ns);

/* Appends a report, unless the link has no room or its peer is behind. */
bool rkv_use_report(struct rkv_use_sample *use, struct rkv_link *link, uint64_t now_ns);

static inline bool rkv_use_pending(const struct rkv_use_sample *use)
{
    return use->pending;
}

/* Returns whether a report may be due. Only a hit that `gets_value` makes its key a used one. */
static inline bool rkv_use_read(struct rkv_use_sample *use, bool hit, bool gets_value,
                                uint64_t hash)
{
    rkv_bump(hit ? &use->counts->hits : &use->counts->misses, 1);
    if (hit && gets_value && use->wants_hashes) {
        atomic_store_explicit(&use->recent->hashes[use->next++], hash, memory_order_relaxed);
        if (use->next == RKV_RECENT_HITS) {
            use->next = 0;
            use->wrapped = true;
            use->countdown = 1;
        }
    } else if (use->counts != &use->unreported) {
        return false;
    }
    use->pending = true;
    if (use->countdown == 1)
        return true;
    use->countdown--;
    return false;
}

#endif
