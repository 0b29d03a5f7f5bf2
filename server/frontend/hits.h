/* Taking the hits that local clients have not reported. One that goes idle after a read reports
 * nothing more, so whoever is about to evict looks into the memory that it shares. */
#ifndef RKV_SERVER_HITS_H
#define RKV_SERVER_HITS_H

#include "common/link/ring_link.h"
#include "server/engine/engine.h"

/* All zeros, for a connection that has no rings. Its context's mutex guards it. */
struct rkv_local_hits {
    struct rkv_recent_hits *recent;
    uint64_t count_seen, count_taken; /* the client's, at the last look and the last taking */
};

/* `count` is that of the client's hits so far. With `only_idle`, a client that has read since the
 * last look is left alone: it will report by itself, or be idle at the next. */
void rkv_local_hits_take(struct rkv_local_hits *hits, struct rkv_engine *engine, uint64_t count,
                         bool only_idle);

#endif
