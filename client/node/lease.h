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
    uint64_t direct_until_ns; /* no later; then reads need tasks, whose steps renew the lease */
    bool counts_ticks;
    uint64_t sure_from_tick, sure_ticks; /* within these, it lasts with no look at the clock */
};

/* One reading of the clock for several reads, all of which have completed. */
static inline uint64_t rkv_lease_now_ns(const struct rkv_lease *lease)
{
    return lease->needed ? rkv_now_ns() : 0;
}

/* Whether a read counts that was routed by the map of `epoch`, and has completed. `until_ns` is one
 * of the lease's two ends. With `now_ns` 0, this finds out the time itself. */
static inline bool rkv_lease_covers(struct rkv_lease *lease, uint32_t epoch, uint64_t until_ns,
                                    uint64_t now_ns)
{
    if (!lease->needed)
        return true;
    bool lasts = true;
    lasts &= epoch == lease->epoch; /* check: lease */
    if (!lasts)
        return false;
    if (!now_ns) {
        /* A counter that has gone back, as after a suspend, is far outside the window. */
        uint64_t tick = lease->counts_ticks ? rkv_ticks() : 0;
        if (tick - lease->sure_from_tick < lease->sure_ticks)
            return true;
        now_ns = rkv_now_ns();
        bool sure = lease->counts_ticks && now_ns < lease->direct_until_ns &&
                    now_ns + RKV_MOMENT_NS < lease->until_ns;
        lease->sure_from_tick = tick;
        lease->sure_ticks = sure ? RKV_MOMENT_TICKS : 0;
    }
    lasts &= now_ns < until_ns; /* check: lease */
    return lasts;
}

#endif
