#ifndef RKV_COMMON_CLOCK_H
#define RKV_COMMON_CLOCK_H

#include <stdint.h>
#include <time.h>

#include "common/base/error.h"

#define RKV_NS_PER_US 1000ULL
#define RKV_NS_PER_MS 1000000ULL
#define RKV_NS_PER_S 1000000000ULL

static inline uint64_t rkv_clock_ns(clockid_t clock)
{
    struct timespec now;
    RKV_ASSERT(clock_gettime(clock, &now) == 0);
    return (uint64_t)now.tv_sec * RKV_NS_PER_S + (uint64_t)now.tv_nsec;
}

/* Never steps, and runs on through a suspend, which expiry needs. */
static inline uint64_t rkv_now_ns(void)
{
    return rkv_clock_ns(CLOCK_BOOTTIME);
}

static inline struct timespec rkv_timespec(uint64_t ns)
{
    return (struct timespec){(time_t)(ns / RKV_NS_PER_S), (long)(ns % RKV_NS_PER_S)};
}

/* A millisecond, or less after a signal, for a loop that looks again. */
static inline void rkv_nap(void)
{
    struct timespec pause = rkv_timespec(RKV_NS_PER_MS);
    (void)nanosleep(&pause, NULL);
}

#endif
