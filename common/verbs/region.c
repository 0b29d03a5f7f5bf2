#include "common/verbs/region.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "common/verbs/memlock.h"

static size_t page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static unsigned access_flags(const struct rkv_domain *domain, enum rkv_region_use use)
{
    unsigned flags = use == RKV_REGION_EXPOSED ? 0 : IBV_ACCESS_LOCAL_WRITE;
    if (use == RKV_REGION_EXPOSED || use == RKV_REGION_ARENA)
        flags |= IBV_ACCESS_REMOTE_READ;
    /* iWARP delivers the answer to a READ as a remote write. */
    if (use == RKV_REGION_LANDING && domain->iwarp)
        flags |= IBV_ACCESS_REMOTE_WRITE;
    /* Some hosts need this for full bandwidth. It gives up only the order in which bytes land, and
     * nothing here looks at them before their completion. A device without it ignores the flag. */
    return flags | IBV_ACCESS_RELAXED_ORDERING;
}

static enum rkv_status explain(const struct rkv_domain *domain, const void *memory, size_t bytes,
                               int code, struct rkv_error *error)
{
    char action[48];
    rkv_format(action, sizeof action, "register %s", rkv_size_text(bytes).text);
    uint64_t pinned = rkv_round_up((uintptr_t)memory % page_bytes() + bytes, page_bytes());
    /* A limit of zero gives EPERM. */
    if ((code == ENOMEM || code == EPERM) &&
        rkv_memlock_check(rkv_memlock_used() + pinned, error) != RKV_OK)
        return rkv_fail_within(error, RKV_NO_RESOURCES, "cannot %s on %s", action, domain->name);
    if (code == EFAULT)
        return rkv_fail(error, RKV_INVALID,
                        "cannot %s on %s: the memory is unmapped, read-only or backed by a file",
                        action, domain->name);
    return rkv_verbs_fail(error, code, action, domain->name);
}

enum rkv_status rkv_region_borrow(struct rkv_domain *domain, void *memory, size_t bytes,
                                  enum rkv_region_use use, struct rkv_region **region,
                                  struct rkv_error *error)
{
    if (bytes == 0 || bytes > domain->limits.max_mr_size)
        return rkv_fail(error, RKV_INVALID, "cannot register %zu bytes: %s takes 1 B to %s at once",
                        bytes, domain->name, rkv_size_text(domain->limits.max_mr_size).text);
    struct rkv_region *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for a region");
    *made = (struct rkv_region){.memory = memory, .bytes = bytes};
    made->mr = ibv_reg_mr(domain->pd, memory, bytes, access_flags(domain, use));
    if (!made->mr) {
        int code = errno;
        free(made);
        return explain(domain, memory, bytes, code, error);
    }
    *region = made;
    return RKV_OK;
}

enum rkv_status rkv_region_allocate(struct rkv_domain *domain, size_t bytes,
                                    enum rkv_region_use use, struct rkv_region **region,
                                    struct rkv_error *error)
{
    bytes = rkv_round_up(bytes, page_bytes());
    if (bytes == 0)
        return rkv_fail(error, RKV_INVALID, "a region needs a size");
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot map %s",
                              rkv_size_text(bytes).text);
    enum rkv_status status;
    if (madvise(memory, bytes, MADV_DONTFORK) != 0)
        status = rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot keep a region from forks");
    else
        status = rkv_region_borrow(domain, memory, bytes, use, region, error);
    if (status != RKV_OK) {
        munmap(memory, bytes);
        return status;
    }
    (*region)->owned = true;
    return RKV_OK;
}

void rkv_region_close(struct rkv_region *region)
{
    if (!region)
        return;
    /* If this fails the kernel keeps the pages pinned, so unmapping them is still safe. */
    (void)ibv_dereg_mr(region->mr);
    if (region->owned)
        munmap(region->memory, region->bytes);
    free(region);
}

void rkv_region_abandon(struct rkv_region *region)
{
    /* No munmap: the child never had these pages, and may have put others at their address. */
    free(region);
}

struct rkv_slice rkv_region_whole(const struct rkv_region *region)
{
    return (struct rkv_slice){region->memory, region->bytes, region->mr->lkey, region->mr->rkey};
}

bool rkv_region_carve(struct rkv_region *region, size_t bytes, size_t alignment,
                      struct rkv_slice *slice)
{
    RKV_ASSERT(alignment > 0);
    uintptr_t start = (uintptr_t)region->memory;
    size_t offset = rkv_round_up(start + region->carved_bytes, alignment) - start;
    if (offset > region->bytes || bytes > region->bytes - offset)
        return false;
    region->carved_bytes = offset + bytes;
    *slice = rkv_region_whole(region);
    slice->memory += offset;
    slice->bytes = bytes;
    return true;
}
