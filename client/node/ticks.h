/* The processor's own counter. The clock waits for every earlier load, which costs a fifth of a
 * mapped read; the counter does not wait. It serves only to tell that little time has passed since
 * the clock was read.
 *
 * It may be sampled ahead of the loads before it. But whatever stops the thread between the two is
 * an interrupt, and that discards the sample. */
#ifndef RKV_CLIENT_TICKS_H
#define RKV_CLIENT_TICKS_H

#include <stdatomic.h>
#include <stdbool.h>

#include "common/base/clock.h"

/* So many ticks take no longer than this, on a counter of 132 MHz or more. */
#define RKV_MOMENT_TICKS (1U << 18)
#define RKV_MOMENT_NS (2 * RKV_NS_PER_MS)

#ifdef __x86_64__
#include <cpuid.h>

#define RKV_CPUID_POWER_LEAF 0x80000007
#define RKV_CPUID_INVARIANT_TSC (1U << 8)

/* Whether it keeps its rate in every power state. Slow. */
static inline bool rkv_ticks_are_steady(void)
{
    unsigned a, b, c, d;
    return __get_cpuid(RKV_CPUID_POWER_LEAF, &a, &b, &c, &d) && d & RKV_CPUID_INVARIANT_TSC;
}

static inline uint64_t rkv_ticks(void)
{
    atomic_signal_fence(memory_order_seq_cst);
    uint64_t ticks = __builtin_ia32_rdtsc();
    atomic_signal_fence(memory_order_seq_cst);
    return ticks;
}
#else
static inline bool rkv_ticks_are_steady(void)
{
    return false;
}

static inline uint64_t rkv_ticks(void)
{
    return 0;
}
#endif

#endif
