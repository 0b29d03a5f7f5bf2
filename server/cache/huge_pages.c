#include "server/cache/huge_pages.h"

#include <errno.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/text.h"
#include "server/report.h"

/* The arena is shared memory, which the better known "enabled" beside this does not govern. */
#define SHARED_POLICY "/sys/kernel/mm/transparent_hugepage/shmem_enabled"
#define POOL "/sys/kernel/mm/hugepages/hugepages-2048kB/"

#define COLLAPSE_TRIES 3

/* Linux 6.1 has it, and older headers do not. */
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

struct line {
    char text[128];
};

/* Empty if the kernel has no such file. */
static struct line read_line(const char *path)
{
    struct line line = {""};
    FILE *file = fopen(path, "re");
    if (!file)
        return line;
    if (!fgets(line.text, sizeof line.text, file))
        line.text[0] = '\0';
    (void)fclose(file); /* it was only read */
    return line;
}

void rkv_huge_pages_advise(void *memory, uint64_t bytes)
{
    struct line policy = read_line(SHARED_POLICY);
    bool collapses = madvise(memory, 0, MADV_COLLAPSE) == 0;
    if (madvise(memory, bytes, MADV_HUGEPAGE))
        rkv_report(RKV_INFO, "using ordinary pages: this kernel has no transparent huge pages");
    else if ((strstr(policy.text, "[never]") && !collapses) || strstr(policy.text, "[deny]"))
        rkv_report(RKV_INFO, "using ordinary pages: transparent huge pages are off for shared "
                             "memory; as root, run `echo advise > " SHARED_POLICY "`");
}

/* Every failure leaves ordinary pages, which work as well, only slower. */
void rkv_huge_page_make(void *page)
{
    /* A range with no page at all is refused. */
    (void)madvise(page, 1, MADV_POPULATE_WRITE);
    for (int tries = 0; tries < COLLAPSE_TRIES; tries++) {
        if (madvise(page, RKV_HUGE_PAGE_BYTES, MADV_COLLAPSE) == 0)
            return;
        if (errno != EAGAIN)
            break;
    }
    (void)madvise(page, RKV_HUGE_PAGE_BYTES, MADV_POPULATE_WRITE);
}

enum rkv_status rkv_huge_pages_explain(uint64_t arena_bytes, int code, struct rkv_error *error)
{
    struct line total = read_line(POOL "nr_hugepages");
    if (!*total.text)
        return rkv_fail_errno(error, RKV_UNSUPPORTED, code,
                              "--huge-pages hugetlb: this kernel has no pool of 2 MiB pages");
    uint64_t needed = arena_bytes / RKV_HUGE_PAGE_BYTES;
    uint64_t unused = strtoull(read_line(POOL "free_hugepages").text, NULL, 10);
    uint64_t promised = strtoull(read_line(POOL "resv_hugepages").text, NULL, 10);
    uint64_t spare = unused > promised ? unused - promised : 0;
    if (spare >= needed)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, code,
                              "--huge-pages hugetlb: the pool has enough pages, but this process "
                              "got too few (check its cgroup's hugetlb limit and NUMA policy)");
    return rkv_fail(error, RKV_NO_RESOURCES,
                    "--huge-pages hugetlb: an arena of %s needs %" PRIu64
                    " pages of 2 MiB, and %" PRIu64 " are free; as root, run `echo %" PRIu64
                    " > " POOL "nr_hugepages`, or use --huge-pages transparent",
                    rkv_size_text(arena_bytes).text, needed, spare,
                    (uint64_t)strtoull(total.text, NULL, 10) + needed - spare);
}
