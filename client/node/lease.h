/* The time for which a member of an etcd cluster has promised that its arena is current. A frozen
 * or deposed primary's memory still answers reads, with valid old data. */
#ifndef RKV_CLIENT_LEASE_H
#define RKV_CLIENT_LEASE_H

#include <stdbool.h>

#include "client/node/ticks.h"

/* Times are those of rkv_now_ns(), and 0 without a lease. */
struct rkv_lease {
    bool needed;
    uint32_t epoch; /* of the client's map, which the server shares */
    uint64_t until_ns;
    uint64_t direct_until_ns; /* no later; from then on a read needs a step, to renew the lease */
    bool counts_ticks;
    uint64_t sure_from_tick, sure_ticks; /* within these, it lasts with no look at the clock */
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

static inline bool rkv_lease_check_clock(struct rkv_lease *lease)
{
    uint64_t tick = lease->counts_ticks ? rkv_ticks() : 0;
    uint64_t now_ns = rkv_now_ns();
    bool lasts = rkv_lease_lasts(lease->direct_until_ns, now_ns);
    bool sure = lasts && lease->counts_ticks && now_ns + RKV_MOMENT_NS < lease->until_ns;
    lease->sure_from_tick = tick;
    lease->sure_ticks = sure ? RKV_MOMENT_TICKS : 0;
    return lasts;
}

/* For a read with no task. It was routed and done with no step between, so under this lease. */
static inline bool rkv_lease_covers_direct_at(const struct rkv_lease *lease, uint64_t now_ns)
{
    return !lease->needed || rkv_lease_lasts(lease->direct_until_ns, now_ns);
}

/* The same, now. A counter that has gone back, as after a suspend, is far outside the moment. */
static inline bool rkv_lease_covers_direct(struct rkv_lease *lease)
{
    return !lease->needed ||
           (lease->sure_ticks && rkv_ticks() - lease->sure_from_tick < lease->sure_ticks) ||
           rkv_lease_check_clock(lease);
}

/* For a task that was routed by the map of `epoch`, and begun while a lease lasted. */
static inline bool rkv_lease_covers(const struct rkv_lease *lease, uint32_t epoch, uint64_t now_ns)
{
    return !lease->needed || (epoch == lease->epoch && rkv_lease_lasts(lease->until_ns, now_ns));
}

#endif
