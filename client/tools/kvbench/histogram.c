#include "client/tools/kvbench/histogram.h"

#include <math.h>

#include "common/base/util.h"

void rkv_histogram_merge(struct rkv_histogram *into, const struct rkv_histogram *from)
{
    into->count += from->count;
    into->sum_ns += from->sum_ns;
    into->max_ns = rkv_max(into->max_ns, from->max_ns);
    for (size_t i = 0; i < RKV_HISTOGRAM_BUCKETS; i++)
        into->buckets[i] += from->buckets[i];
}

uint64_t rkv_histogram_top_ns(size_t bucket)
{
    uint64_t shift = rkv_max(bucket >> RKV_HISTOGRAM_BITS, 1) - 1;
    return ((bucket - (shift << RKV_HISTOGRAM_BITS) + 1) << shift) - 1;
}

double rkv_histogram_us(const struct rkv_histogram *histogram, double fraction)
{
    uint64_t rank = rkv_max((uint64_t)ceil(fraction * (double)histogram->count), 1), seen = 0;
    for (size_t i = 0; i < RKV_HISTOGRAM_BUCKETS; i++) {
        seen += histogram->buckets[i];
        if (seen >= rank)
            return (double)rkv_min(rkv_histogram_top_ns(i), histogram->max_ns) / 1e3;
    }
    return 0;
}
