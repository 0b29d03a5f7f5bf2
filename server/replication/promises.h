/* A replica's promises to its primary. Each says that this server will not serve the shard within
 * a lease of when it was made. The replication worker makes them, and the member's thread says
 * whether it may. */
#ifndef RKV_SERVER_REPLICATION_PROMISES_H
#define RKV_SERVER_REPLICATION_PROMISES_H

#include "common/base/util.h"

/* It starts as zeros, but for the mutex. */
struct rkv_promises {
    pthread_mutex_t mutex;
    uint64_t term;    /* of the primary that may have them; 0 for none */
    uint64_t made_ns; /* the latest */
};

/* Whether the primary of `term` may have one now. If so, it counts as made. */
bool rkv_promises_make(struct rkv_promises *promises, uint64_t term);

void rkv_promises_allow(struct rkv_promises *promises, uint64_t term);

/* No more are made until they are allowed again. Returns when the last one was, or 0. */
uint64_t rkv_promises_withhold(struct rkv_promises *promises);

uint64_t rkv_promises_latest_ns(struct rkv_promises *promises);

#endif
