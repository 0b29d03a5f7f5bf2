/* Completion queues, and the channels that wake their owner. One thread owns a channel and all of
 * its queues. */
#ifndef RKV_COMMON_VERBS_COMPLETION_H
#define RKV_COMMON_VERBS_COMPLETION_H

#include "common/verbs/domain.h"

#define RKV_POLL_BATCH 32

struct rkv_channel {
    struct rkv_domain *domain;
    struct ibv_comp_channel *verbs; /* its fd does not block */
    unsigned armed_count;
};

struct rkv_cq {
    struct rkv_channel *channel;
    struct ibv_cq *verbs;
    uint32_t capacity; /* as granted */
    unsigned unacked;
    bool armed;
};

struct rkv_completions {
    unsigned count; /* under RKV_POLL_BATCH only if that emptied the queue */
    struct ibv_wc entries[RKV_POLL_BATCH];
};

enum rkv_status rkv_channel_open(struct rkv_domain *domain, struct rkv_channel **channel,
                                 struct rkv_error *error);

/* Accepts NULL. Its queues must be closed. */
void rkv_channel_close(struct rkv_channel *channel);
void rkv_channel_abandon(struct rkv_channel *channel);

/* Call it when the descriptor is readable. The queues that fired are no longer armed. */
enum rkv_status rkv_channel_drain(struct rkv_channel *channel, struct rkv_error *error);

/* An overrun kills a queue, so `entries` must cover every work request that can be outstanding,
 * unsignalled ones too. More than the device allows is RKV_INVALID. Queues with different values
 * of `vector` interrupt different processors, where the device can. */
enum rkv_status rkv_cq_open(struct rkv_channel *channel, uint32_t entries, unsigned vector,
                            struct rkv_cq **cq, struct rkv_error *error);

/* Accepts NULL. Its queue pairs must be closed. */
void rkv_cq_close(struct rkv_cq *cq);
void rkv_cq_abandon(struct rkv_cq *cq);

static inline enum rkv_status rkv_cq_poll(struct rkv_cq *cq, struct rkv_completions *found,
                                          struct rkv_error *error)
{
    int count = ibv_poll_cq(cq->verbs, RKV_POLL_BATCH, found->entries);
    found->count = count < 0 ? 0 : (unsigned)count;
    if (count < 0)
        return rkv_fail(error, RKV_IO, "a completion queue of %s failed",
                        cq->channel->domain->name);
    return RKV_OK;
}

/* Arms and then polls, since arming ignores what is already queued. If it finds nothing, the next
 * completion makes the channel readable. */
enum rkv_status rkv_cq_arm(struct rkv_cq *cq, struct rkv_completions *found,
                           struct rkv_error *error);

#endif
