/* What the baseline programs share. They stop at the first failure, and print kvbench's JSON. */
#ifndef RKV_BENCH_BASELINE_H
#define RKV_BENCH_BASELINE_H

#include <stdbool.h>

#include "client/tools/kvbench/histogram.h"
#include "common/base/clock.h"

#define RKV_PAGE_BYTES 4096
#define RKV_BASELINE_LIFE_SECONDS 300

_Noreturn void rkv_baseline_fail(const char *what);

static inline void rkv_require(bool succeeded, const char *what)
{
    if (!succeeded)
        rkv_baseline_fail(what);
}

uint64_t rkv_baseline_number(const char *text);

/* Aligned to a page, and written to, so that timing meets no page fault. */
void *rkv_baseline_memory(size_t bytes);

void rkv_baseline_report(const struct rkv_histogram *latency, uint64_t took_ns);

#endif
