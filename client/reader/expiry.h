/* A bound on the server's clock, by which a reader tells that a value is surely unexpired. */
#ifndef RKV_CLIENT_EXPIRY_H
#define RKV_CLIENT_EXPIRY_H

#include <stdbool.h>
#include <stdint.h>

#include "common/base/clock.h"

/* The server's clock may gain one part in this many. NTP slews each side by up to one in 2,000. */
#define RKV_READER_DRIFT_PARTS 500
/* A reading past this is a lie, and could overflow the sums below. */
#define RKV_CLOCK_MS_MAX ((uint64_t)1 << 62)

/* The server read `server_ms`, rounded down, no earlier than our own `asked_ns`. */
struct rkv_clock_bound {
    uint64_t server_ms;
    uint64_t asked_ns;
};

/* What the server's clock reads at most at `now_ns`. */
static inline uint64_t rkv_clock_latest_ms(struct rkv_clock_bound bound, uint64_t now_ns)
{
    uint64_t elapsed_ns = now_ns - bound.asked_ns;
    return bound.server_ms + 1 + (elapsed_ns + elapsed_ns / RKV_READER_DRIFT_PARTS) / RKV_NS_PER_MS;
}

/* Keeps the tighter of the two: a ping that was answered late says little. */
static inline void rkv_clock_tighten(struct rkv_clock_bound *bound, struct rkv_clock_bound newer)
{
    if (rkv_clock_latest_ms(newer, newer.asked_ns) <= rkv_clock_latest_ms(*bound, newer.asked_ns))
        *bound = newer;
}

/* The time left, or 0 if the value may have expired. Take `now_ns` after the read completed. */
static inline uint64_t rkv_expiry_left_ms(struct rkv_clock_bound bound, uint64_t expiry_ms,
                                          uint64_t now_ns)
{
    if (rkv_clock_latest_ms(bound, now_ns) >= expiry_ms)
        return 0;
    return expiry_ms - (bound.server_ms + 1 + (now_ns - bound.asked_ns) / RKV_NS_PER_MS);
}

#endif
