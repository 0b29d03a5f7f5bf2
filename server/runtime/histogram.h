/* Durations, counted by powers of two. One thread at a time adds to a histogram; any may read. */
#ifndef RKV_SERVER_HISTOGRAM_H
#define RKV_SERVER_HISTOGRAM_H

#include <stdatomic.h>

#include "common/base/clock.h"
#include "common/base/util.h"

/* Bucket n ends at 2^n microseconds, but the last has no end. */
#define RKV_DURATION_BUCKETS 25

struct rkv_durations {
    _Atomic uint64_t sum_ns;
    _Atomic uint64_t buckets[RKV_DURATION_BUCKETS];
};

static inline void rkv_durations_add(struct rkv_durations *durations, uint64_t ns, uint64_t times)
{
    uint64_t whole_us = ns ? (ns - 1) / RKV_NS_PER_US : 0;
    unsigned bucket = whole_us ? 64U - (unsigned)__builtin_clzll(whole_us) : 0;
    rkv_bump(&durations->buckets[rkv_min(bucket, RKV_DURATION_BUCKETS - 1)], times);
    rkv_bump(&durations->sum_ns, ns * times);
}

static inline void rkv_durations_merge(struct rkv_durations *total,
                                       const struct rkv_durations *part)
{
    rkv_bump(&total->sum_ns, part->sum_ns);
    for (unsigned i = 0; i < RKV_DURATION_BUCKETS; i++)
        rkv_bump(&total->buckets[i], part->buckets[i]);
}

static inline uint64_t rkv_durations_count(const struct rkv_durations *durations)
{
    uint64_t count = 0;
    for (unsigned i = 0; i < RKV_DURATION_BUCKETS; i++)
        count += durations->buckets[i];
    return count;
}

static inline double rkv_durations_mean_us(const struct rkv_durations *durations)
{
    uint64_t count = rkv_durations_count(durations);
    return count ? (double)durations->sum_ns / 1000 / (double)count : 0;
}

/* The end of the bucket that holds that percentile, or 0 if it is empty. */
static inline uint64_t rkv_durations_percentile_us(const struct rkv_durations *durations,
                                                   unsigned percent)
{
    uint64_t count = rkv_durations_count(durations), below = 0;
    unsigned bucket = 0;
    while (bucket + 1 < RKV_DURATION_BUCKETS &&
           (below += durations->buckets[bucket]) * 100 < count * percent)
        bucket++;
    return count ? (uint64_t)1 << bucket : 0;
}

#endif
