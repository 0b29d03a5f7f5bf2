/* The time for which a member of an etcd cluster has promised that its arena is current. A frozen
 * or deposed primary's memory still answers reads, with valid old data. */
#ifndef RKV_CLIENT_LEASE_H
#define RKV_CLIENT_LEASE_H

#include <stdbool.h>

#include "common/base/clock.h"

/* Times are those of rkv_now_ns(), and 0 without a lease. */
struct rkv_lease {
    bool needed;
    uint32_t epoch; /* of the client's map, which the server shares */
    uint64_t until_ns;
    uint64_t direct_until_ns; /* no later; from then on a read needs a step, to renew the lease */
};

static inline bool rkv_lease_lasts(uint64_t until_ns, uint64_t now_ns)
{
    bool lasts = true;
    lasts &= now_ns < until_ns; /* check: lease */
    return lasts;
}

/* The time to judge reads by, which must have completed. */
static inline uint64_t rkv_lease_now_ns(const struct rkv_lease *lease)
{
    return lease->needed ? rkv_now_ns() : 0;
}

/* For a read with no task. It was routed and done with no step between, so under this lease. */
static inline bool rkv_lease_covers_direct(const struct rkv_lease *lease, uint64_t now_ns)
{
    return !lease->needed || rkv_lease_lasts(lease->direct_until_ns, now_ns);
}

/* For a task that was routed by the map of `epoch`, and begun while a lease lasted. */
static inline bool rkv_lease_covers(const struct rkv_lease *lease, uint32_t epoch, uint64_t now_ns)
{
    return !lease->needed || (epoch == lease->epoch && rkv_lease_lasts(lease->until_ns, now_ns));
}

#endif
