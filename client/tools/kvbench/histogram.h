/* Every latency, to within 1 part in 128, in constant space and time. */
#ifndef RKV_KVBENCH_HISTOGRAM_H
#define RKV_KVBENCH_HISTOGRAM_H

#include <stddef.h>
#include <stdint.h>

#define RKV_HISTOGRAM_BITS 7
#define RKV_HISTOGRAM_BUCKETS ((size_t)(65 - RKV_HISTOGRAM_BITS) << RKV_HISTOGRAM_BITS)

struct rkv_histogram {
    uint64_t count, sum_ns, max_ns;
    uint64_t buckets[RKV_HISTOGRAM_BUCKETS];
};

static inline void rkv_histogram_add(struct rkv_histogram *histogram, uint64_t ns)
{
    int shift = 63 - RKV_HISTOGRAM_BITS - __builtin_clzll(ns | 1U << RKV_HISTOGRAM_BITS);
    histogram->buckets[((uint64_t)shift << RKV_HISTOGRAM_BITS) + (ns >> shift)]++;
    histogram->count++;
    histogram->sum_ns += ns;
    if (ns > histogram->max_ns)
        histogram->max_ns = ns;
}

void rkv_histogram_merge(struct rkv_histogram *into, const struct rkv_histogram *from);

/* The longest latency that a bucket holds. */
uint64_t rkv_histogram_top_ns(size_t bucket);

/* The latency that `fraction` of the samples do not exceed, rounded up. 0 with no samples. */
double rkv_histogram_us(const struct rkv_histogram *histogram, double fraction);

#endif
