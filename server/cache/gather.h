/* Paces the looks at what idle clients have read, which come before any choice of victims. */
#ifndef RKV_SERVER_GATHER_H
#define RKV_SERVER_GATHER_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Notes the use of the keys that clients have hit and not reported. With `only_idle`, the last call
 * was a moment ago. It may take no lock of the cache. */
typedef void rkv_gather_hits(void *context, bool only_idle);

/* All zeros gathers nothing. The first two are set while no thread evicts. */
struct rkv_gatherer {
    rkv_gather_hits *gather;
    void *context;
    _Atomic uint64_t due_ns;
};

/* From any thread. It gathers every 1 to 50 ms at most, so as to spend 1/32 of the time. */
void rkv_gather(struct rkv_gatherer *gatherer);

#endif
