/* Registering and deregistering memory. */
#include <inttypes.h>
#include <stdlib.h>

#include "tests/support/strict/work.h"

/* verbs.h hides these two functions behind macros. */
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

STRICT_EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length,
                                              uint64_t iova, unsigned access)
{
    strict_lock();
    const struct strict_device *device = strict_record_of(pd->context);
    strict_unlock();
    if (length > device->limits.max_mr_size)
        strict_fault("a region has %zu bytes, but max_mr_size is %" PRIu64, length,
                     device->limits.max_mr_size);
    struct ibv_mr *mr = strict_real()->reg_mr_iova2(pd, addr, length, iova, access);
    if (!mr)
        return NULL;
    struct strict_region *region = strict_allocate(sizeof *region);
    *region =
        (struct strict_region){.memory = addr, .iova = iova, .bytes = length, .access = access};
    strict_lock();
    strict_table_add(&region->entry, pd, mr->lkey);
    strict_unlock();
    return mr;
}

STRICT_EXPORT struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length,
                                             uint64_t iova, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, iova, (unsigned)access);
}

STRICT_EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned)access);
}

static void check_unused(struct strict_queue *queue, const struct ibv_mr *mr)
{
    uint64_t wr_id;
    if (strict_work_refers(queue, mr, &wr_id))
        strict_fault("the region of %zu bytes at %p was deregistered while work on %s refers to it "
                     "(wr_id %#" PRIx64 "); poll its completion or destroy the queue pair first",
                     mr->length, mr->addr, queue->name, wr_id);
}

STRICT_EXPORT int ibv_dereg_mr(struct ibv_mr *mr)
{
    strict_lock();
    struct strict_device *device = strict_record_of(mr->context);
    RKV_LIST_EACH (node, &device->pairs) {
        struct strict_qp *pair = RKV_CONTAINER(node, struct strict_qp, in_device);
        check_unused(&pair->sends, mr);
        check_unused(&pair->receives, mr);
    }
    RKV_LIST_EACH (node, &device->shared) {
        struct strict_srq *shared = RKV_CONTAINER(node, struct strict_srq, in_device);
        uint64_t wr_id;
        if (!rkv_list_empty(&shared->feeds))
            check_unused(&shared->queue, mr);
        else if (strict_work_refers(&shared->queue, mr, &wr_id))
            shared->dangling = true; /* harmless until a queue pair uses it again */
    }
    /* Before the real call, after which another thread can be given the same lkey. */
    struct strict_region *region = strict_table_find(mr->pd, mr->lkey);
    if (region)
        strict_table_remove(&region->entry);
    strict_unlock();
    free(region);
    return strict_real()->dereg_mr(mr);
}
