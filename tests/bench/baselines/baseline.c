#include "tests/bench/baselines/baseline.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "common/base/util.h"

void rkv_baseline_fail(const char *what)
{
    (void)fprintf(stderr, "%s: %s (errno: %s)\n", program_invocation_short_name, what,
                  strerror(errno));
    exit(2);
}

uint64_t rkv_baseline_number(const char *text)
{
    uint64_t number;
    rkv_require(rkv_parse_count(text, &number), "an argument is not a number");
    return number;
}

void *rkv_baseline_memory(size_t bytes)
{
    void *memory = aligned_alloc(RKV_PAGE_BYTES, rkv_round_up(bytes, RKV_PAGE_BYTES));
    rkv_require(memory, "allocate");
    return memset(memory, 'x', bytes);
}

void rkv_baseline_report(const struct rkv_histogram *latency, uint64_t took_ns)
{
    (void)printf("{\"ops\": %" PRIu64 ", \"ops_per_s\": %.9g, \"p50_us\": %.9g, \"p99_us\": %.9g, "
                 "\"p999_us\": %.9g, \"max_us\": %.9g}\n",
                 latency->count, (double)latency->count * 1e9 / (double)took_ns,
                 rkv_histogram_us(latency, 0.5), rkv_histogram_us(latency, 0.99),
                 rkv_histogram_us(latency, 0.999), rkv_histogram_us(latency, 1));
}
