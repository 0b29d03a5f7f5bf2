#include "common/link/rdma_receives.h"

#include <errno.h>

void rkv_receives_init(struct rkv_receives *receives, struct rkv_buffer_pool *pool)
{
    *receives = (struct rkv_receives){.pool = pool};
    rkv_list_init(&receives->posted);
}

enum rkv_status rkv_receives_share(struct rkv_receives *receives, uint32_t capacity,
                                   struct rkv_error *error)
{
    const struct rkv_domain *domain = receives->pool->domain;
    struct ibv_srq_init_attr attributes = {.attr = {.max_wr = capacity, .max_sge = 1}};
    receives->shared = ibv_create_srq(domain->pd, &attributes);
    return receives->shared
               ? RKV_OK
               : rkv_verbs_fail(error, errno, "make a shared receive queue", domain->name);
}

void rkv_receives_close(struct rkv_receives *receives)
{
    if (receives->shared)
        (void)ibv_destroy_srq(receives->shared); /* fails only once the device is gone */
    for (struct rkv_list *node; (node = rkv_list_take(&receives->posted));)
        rkv_buffer_give(receives->pool, RKV_CONTAINER(node, struct rkv_message_buffer, node));
}

static enum rkv_status post_one(struct rkv_receives *receives, struct rkv_error *error)
{
    struct rkv_message_buffer *buffer;
    enum rkv_status status = rkv_buffer_take(receives->pool, &buffer, error);
    if (status != RKV_OK)
        return status;
    struct ibv_sge piece = {(uintptr_t)buffer->memory, RKV_RDMA_MESSAGE_BYTES, buffer->lkey};
    struct ibv_recv_wr *refused, request = {.sg_list = &piece, .num_sge = 1};
    request.wr_id =
        (uintptr_t)buffer | (receives->shared ? RKV_WORK_SHARED_RECEIVE : RKV_WORK_RECEIVE);
    int code = receives->shared ? ibv_post_srq_recv(receives->shared, &request, &refused)
                                : ibv_post_recv(receives->pair->verbs, &request, &refused);
    if (code) {
        rkv_buffer_give(receives->pool, buffer);
        (void)rkv_verbs_fail(error, code, "post a receive", receives->pool->domain->name);
        return RKV_UNAVAILABLE;
    }
    rkv_list_append(&receives->posted, &buffer->node);
    receives->posted_count++;
    return RKV_OK;
}

enum rkv_status rkv_receives_reserve(struct rkv_receives *receives, uint32_t count,
                                     struct rkv_error *error)
{
    while (receives->posted_count < receives->reserved + count) {
        enum rkv_status status = post_one(receives, error);
        if (status != RKV_OK)
            return status;
    }
    receives->reserved += count;
    return RKV_OK;
}

struct rkv_message_buffer *rkv_receives_take(struct rkv_receives *receives,
                                             const struct ibv_wc *completion)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): a wr_id is a number */
    struct rkv_message_buffer *buffer = (void *)(uintptr_t)(completion->wr_id & ~(uint64_t)3);
    rkv_list_remove(&buffer->node);
    receives->posted_count--;
    return buffer;
}
