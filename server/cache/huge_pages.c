#include "server/cache/huge_pages.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/runtime/report.h"
#include "server/runtime/sysfs.h"

#define TRANSPARENT "/sys/kernel/mm/transparent_hugepage"
/* The arena is shared memory, which the better known file "enabled" does not govern. */
#define ENABLE "as root, run `echo advise > " TRANSPARENT "/shmem_enabled`"
#define RESERVE "the kernel had no huge page to give; --huge-pages hugetlb uses a reserved pool"
#define POOL "/sys/kernel/mm/hugepages/hugepages-2048kB"

#define COLLAPSE_TRIES 3
#define SUM_TRIES 4

/* Linux 6.1 has it, and older headers do not. */
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

static atomic_bool reported; /* that pages are ordinary */

static struct rkv_sysfs_line shared_policy(void)
{
    return rkv_sysfs_read(TRANSPARENT, "shmem_enabled", "");
}

static uint64_t read_number(const char *folder, const char *name, const char *label)
{
    return strtoull(rkv_sysfs_read(folder, name, label).text, NULL, 10);
}

static bool can_collapse(void *memory)
{
    return madvise(memory, 0, MADV_COLLAPSE) == 0;
}

static void report_once(const char *why)
{
    if (!atomic_exchange(&reported, true))
        rkv_report(RKV_INFO, "using ordinary pages: %s", why);
}

void rkv_huge_pages_advise(void *memory, uint64_t bytes)
{
    struct rkv_sysfs_line policy = shared_policy();
    if (madvise(memory, bytes, MADV_HUGEPAGE))
        report_once("this kernel has no transparent huge pages");
    else if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1)
        report_once("whatever started this process turned transparent huge pages off for it, "
                    "with prctl(PR_SET_THP_DISABLE)");
    else if ((strstr(policy.text, "[never]") && !can_collapse(memory)) ||
             strstr(policy.text, "[deny]"))
        report_once("transparent huge pages are off for shared memory; " ENABLE);
}

void rkv_huge_pages_report_locked(uint64_t arena_bytes)
{
    /* Until a device has locked it, most of the arena has no pages of either kind. */
    if (read_number("/proc/self", "status", "VmPin:") / RKV_KIB < arena_bytes / RKV_MIB)
        return;
    /* The kernel can leave a mapping out of the sum while another thread maps memory. */
    uint64_t huge_bytes = 0;
    for (int i = 0; i < SUM_TRIES && huge_bytes + RKV_HUGE_PAGE_BYTES <= arena_bytes; i++)
        huge_bytes = read_number("/proc/self", "smaps_rollup", "ShmemPmdMapped:") * RKV_KIB;
    if (huge_bytes + RKV_HUGE_PAGE_BYTES > arena_bytes)
        return;
    char why[256];
    rkv_format(why, sizeof why, "RDMA locked the arena with %s of its %s in huge pages; %s",
               rkv_size_text(huge_bytes).text, rkv_size_text(arena_bytes).text,
               strstr(shared_policy().text, "[never]") ? ENABLE : RESERVE);
    report_once(why);
}

/* Every failure leaves ordinary pages, which work as well, only slower. */
void rkv_huge_page_make(void *page)
{
    /* A range with no page at all is refused. */
    (void)madvise(page, 1, MADV_POPULATE_WRITE);
    int code = EAGAIN;
    for (int tries = 0; tries < COLLAPSE_TRIES && code == EAGAIN; tries++)
        code = madvise(page, RKV_HUGE_PAGE_BYTES, MADV_COLLAPSE) ? errno : 0;
    if (!code)
        return;
    (void)madvise(page, RKV_HUGE_PAGE_BYTES, MADV_POPULATE_WRITE);
    /* EAGAIN is a page that was busy or locked, which says nothing of the others. */
    if (code != EAGAIN && can_collapse(page))
        report_once(code == EINVAL ? "the kernel refuses huge ones here, as it does with a "
                                     "--slice-size under 2M"
                                   : "for some of the arena, " RESERVE);
}

enum rkv_status rkv_huge_pages_explain(uint64_t arena_bytes, int code, struct rkv_error *error)
{
    struct rkv_sysfs_line total = rkv_sysfs_read(POOL, "nr_hugepages", "");
    if (!*total.text)
        return rkv_fail_errno(error, RKV_UNSUPPORTED, code,
                              "--huge-pages hugetlb: this kernel has no pool of 2 MiB pages");
    uint64_t needed = arena_bytes / RKV_HUGE_PAGE_BYTES;
    uint64_t unused = read_number(POOL, "free_hugepages", "");
    uint64_t promised = read_number(POOL, "resv_hugepages", "");
    uint64_t spare = unused > promised ? unused - promised : 0;
    if (spare >= needed)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, code,
                              "--huge-pages hugetlb: the pool has enough pages, but this process "
                              "got too few (check its cgroup's hugetlb limit and NUMA policy)");
    return rkv_fail(error, RKV_NO_RESOURCES,
                    "--huge-pages hugetlb: an arena of %s needs %" PRIu64
                    " pages of 2 MiB, and %" PRIu64 " are free; as root, run `echo %" PRIu64
                    " > " POOL "/nr_hugepages`, or use --huge-pages transparent",
                    rkv_size_text(arena_bytes).text, needed, spare,
                    (uint64_t)strtoull(total.text, NULL, 10) + needed - spare);
}
