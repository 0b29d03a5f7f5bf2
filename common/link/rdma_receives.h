/* The receives that are posted for one link, or to a queue that many share. Each link reserves as
 * many as its peer may send, and that many are kept posted. So no message finds the queue empty. */
#ifndef RKV_COMMON_RDMA_RECEIVES_H
#define RKV_COMMON_RDMA_RECEIVES_H

#include "common/link/rdma_buffers.h"
#include "common/verbs/queue_pair.h"

/* The low bits of a wr_id, since a failed completion has no opcode. The rest is a receive's buffer,
 * or how many requests of its kind have been posted. */
enum rkv_work {
    RKV_WORK_RECEIVE,
    RKV_WORK_SHARED_RECEIVE,
    RKV_WORK_SEND,
    RKV_WORK_READ,
};

static inline uint64_t rkv_work_id(enum rkv_work kind, uint32_t number)
{
    return (uint64_t)number << 2 | kind;
}

static inline enum rkv_work rkv_work_kind(const struct ibv_wc *completion)
{
    return (enum rkv_work)(completion->wr_id & 3);
}

static inline uint32_t rkv_work_number(const struct ibv_wc *completion)
{
    return (uint32_t)(completion->wr_id >> 2);
}

struct rkv_receives {
    struct rkv_buffer_pool *pool;
    struct rkv_queue_pair *pair; /* where they are posted: the owner sets this, */
    struct ibv_srq *shared;      /* or rkv_receives_share() makes this */
    struct rkv_list posted;
    uint32_t posted_count, reserved;
};

void rkv_receives_init(struct rkv_receives *receives, struct rkv_buffer_pool *pool);

/* Makes it a shared queue, for links that together never reserve more than `capacity`. */
enum rkv_status rkv_receives_share(struct rkv_receives *receives, uint32_t capacity,
                                   struct rkv_error *error);

/* Its queue pairs must be closed, and no more of their completions may be taken. */
void rkv_receives_close(struct rkv_receives *receives);

/* Posts what is lacking. After a failure, nothing more is reserved. */
enum rkv_status rkv_receives_reserve(struct rkv_receives *receives, uint32_t count,
                                     struct rkv_error *error);

/* A receive cannot be taken back. It stays posted, for whoever reserves next. */
static inline void rkv_receives_release(struct rkv_receives *receives, uint32_t count)
{
    receives->reserved -= count;
}

/* The buffer of a receive that has completed, well or not. It is now the caller's. */
struct rkv_message_buffer *rkv_receives_take(struct rkv_receives *receives,
                                             const struct ibv_wc *completion);

#endif
