/* The arena in pages of 2 MiB. */
#ifndef RKV_SERVER_HUGE_PAGES_H
#define RKV_SERVER_HUGE_PAGES_H

#include "common/base/error.h"

#define RKV_HUGE_PAGE_BYTES ((uint64_t)2 << 20)

enum rkv_huge_pages {
    RKV_HUGE_PAGES_OFF,
    RKV_HUGE_PAGES_TRANSPARENT, /* where the kernel has some to give */
    RKV_HUGE_PAGES_HUGETLB,     /* from the reserved pool, or not at all */
};

/* Asks for transparent ones. Says why, with the fix, if the kernel will give none. */
void rkv_huge_pages_advise(void *memory, uint64_t bytes);

/* Once the devices have registered the arena: says if that left it in ordinary pages for good. */
void rkv_huge_pages_report_locked(uint64_t arena_bytes);

/* Puts memory behind the huge page at `page`, in one piece if it can. Its bytes stay as they are,
 * and other threads may use them meanwhile. The first refusal is reported. */
void rkv_huge_page_make(void *page);

/* Describes a failure, with errno value `code`, to get an arena from the pool. */
enum rkv_status rkv_huge_pages_explain(uint64_t arena_bytes, int code, struct rkv_error *error);

#endif
