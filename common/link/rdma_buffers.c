#include "common/link/rdma_buffers.h"

#include <stdlib.h>

struct rkv_buffer_slab {
    struct rkv_list node;
    struct rkv_region *region;
    struct rkv_list free; /* the latest is first, since it is still in the processor's cache */
    unsigned taken;
    bool used; /* since the last trim */
    struct rkv_message_buffer buffers[];
};

static struct rkv_buffer_slab *slab_of(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct rkv_buffer_slab, node);
}

void rkv_buffer_pool_init(struct rkv_buffer_pool *pool, struct rkv_domain *domain,
                          unsigned slab_buffers)
{
    pool->domain = domain;
    pool->slab_buffers = slab_buffers;
    rkv_list_init(&pool->roomy);
    rkv_list_init(&pool->full);
}

static void free_slab(struct rkv_buffer_slab *slab, bool inherited)
{
    rkv_list_remove(&slab->node);
    (inherited ? rkv_region_abandon : rkv_region_close)(slab->region);
    free(slab);
}

void rkv_buffer_pool_close(struct rkv_buffer_pool *pool, bool inherited)
{
    rkv_list_splice(&pool->roomy, &pool->full);
    RKV_LIST_EACH (node, &pool->roomy)
        free_slab(slab_of(node), inherited);
}

void rkv_buffer_pool_trim(struct rkv_buffer_pool *pool)
{
    RKV_LIST_EACH (node, &pool->roomy) {
        struct rkv_buffer_slab *slab = slab_of(node);
        if (slab->taken || slab->used)
            slab->used = false;
        else
            free_slab(slab, false);
    }
}

static enum rkv_status grow(struct rkv_buffer_pool *pool, struct rkv_error *error)
{
    struct rkv_buffer_slab *slab =
        calloc(1, sizeof *slab + pool->slab_buffers * sizeof *slab->buffers);
    if (!slab)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for RDMA buffers");
    enum rkv_status status =
        rkv_region_allocate(pool->domain, (size_t)pool->slab_buffers * RKV_RDMA_MESSAGE_BYTES,
                            RKV_REGION_MESSAGES, &slab->region, error);
    if (status != RKV_OK) {
        free(slab);
        return status;
    }
    rkv_list_init(&slab->free);
    struct rkv_slice whole = rkv_region_whole(slab->region);
    for (size_t i = 0; i < pool->slab_buffers; i++) {
        slab->buffers[i] = (struct rkv_message_buffer){
            .slab = slab, .memory = whole.memory + i * RKV_RDMA_MESSAGE_BYTES, .lkey = whole.lkey};
        rkv_list_append(&slab->free, &slab->buffers[i].node);
    }
    rkv_list_append(&pool->roomy, &slab->node);
    return RKV_OK;
}

enum rkv_status rkv_buffer_take(struct rkv_buffer_pool *pool, struct rkv_message_buffer **buffer,
                                struct rkv_error *error)
{
    enum rkv_status status = rkv_list_empty(&pool->roomy) ? grow(pool, error) : RKV_OK;
    if (status != RKV_OK)
        return status;
    struct rkv_buffer_slab *slab = slab_of(pool->roomy.next);
    *buffer = RKV_CONTAINER(rkv_list_take(&slab->free), struct rkv_message_buffer, node);
    slab->used = true;
    if (++slab->taken == pool->slab_buffers) {
        rkv_list_remove(&slab->node);
        rkv_list_append(&pool->full, &slab->node);
    }
    return RKV_OK;
}

void rkv_buffer_give(struct rkv_buffer_pool *pool, struct rkv_message_buffer *buffer)
{
    struct rkv_buffer_slab *slab = buffer->slab;
    rkv_list_append(slab->free.next, &buffer->node);
    /* One that was nearly full is used first, so that the others can empty. */
    if (slab->taken-- == pool->slab_buffers) {
        rkv_list_remove(&slab->node);
        rkv_list_append(pool->roomy.next, &slab->node);
    }
}
