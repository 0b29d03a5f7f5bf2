/* memcpy from each of several sources in turn, as a local GET of several keys does. Both sides
 * start on a page: glibc's copy is several times slower on some processors when the destination
 * lies a few bytes past the source, modulo 4,096. */
#include <stdlib.h>

#include "common/base/util.h"
#include "tests/bench/baselines/baseline.h"

int main(int argc, char **argv)
{
    static struct rkv_histogram latency;
    rkv_require(argc == 4, "usage: bare_copy BYTES SOURCES OPS");
    size_t bytes = rkv_baseline_number(argv[1]), sources = rkv_baseline_number(argv[2]);
    uint64_t ops = rkv_baseline_number(argv[3]), stride = rkv_round_up(bytes, RKV_PAGE_BYTES);
    rkv_require(bytes && sources && ops, "every argument must be at least 1");
    uint8_t *from = rkv_baseline_memory(stride * sources), *to = rkv_baseline_memory(bytes);

    for (uint64_t i = 0; i < ops; i++) {
        uint64_t start_ns = rkv_now_ns();
        memcpy(to, from + i % sources * stride, bytes);
        __asm__ volatile("" : : "r"(to) : "memory"); /* or the unread copy could be dropped */
        rkv_histogram_add(&latency, rkv_now_ns() - start_ns);
    }
    rkv_baseline_report(&latency, latency.sum_ns);
    free(from);
    free(to);
    return 0;
}
