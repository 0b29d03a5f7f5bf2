/* Registered buffers of one message each, which the links of one thread take and give back. */
#ifndef RKV_COMMON_RDMA_BUFFERS_H
#define RKV_COMMON_RDMA_BUFFERS_H

#include "common/base/list.h"
#include "common/link/rdma_terms.h"
#include "common/verbs/region.h"

struct rkv_message_buffer {
    struct rkv_list node; /* its holder's to use */
    struct rkv_buffer_slab *slab;
    uint8_t *memory; /* RKV_RDMA_MESSAGE_BYTES */
    uint32_t lkey;
};

/* It grows a slab at a time, and may not move. */
struct rkv_buffer_pool {
    struct rkv_domain *domain;
    unsigned slab_buffers;
    struct rkv_list roomy, full; /* slabs; the first roomy one is taken from */
};

void rkv_buffer_pool_init(struct rkv_buffer_pool *pool, struct rkv_domain *domain,
                          unsigned slab_buffers);

/* The adapter must be done with every buffer. `inherited` is for a forked child. */
void rkv_buffer_pool_close(struct rkv_buffer_pool *pool, bool inherited);

/* Frees the slabs of which nothing has been taken since the last call. */
void rkv_buffer_pool_trim(struct rkv_buffer_pool *pool);

enum rkv_status rkv_buffer_take(struct rkv_buffer_pool *pool, struct rkv_message_buffer **buffer,
                                struct rkv_error *error);
void rkv_buffer_give(struct rkv_buffer_pool *pool, struct rkv_message_buffer *buffer);

#endif
