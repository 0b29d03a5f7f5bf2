#include "common/verbs/completion.h"

#include <errno.h>

#include <stdlib.h>
#include <unistd.h>

/* Each acknowledgement takes a mutex. */
#define ACK_BATCH 64

enum rkv_status rkv_channel_open(struct rkv_domain *domain, struct rkv_channel **channel,
                                 struct rkv_error *error)
{
    struct rkv_channel *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for a completion channel");
    made->domain = domain;
    made->verbs = ibv_create_comp_channel(domain->context);
    enum rkv_status status =
        made->verbs ? rkv_verbs_unblock(made->verbs->fd, error)
                    : rkv_verbs_fail(error, errno, "make a completion channel", domain->name);
    if (status != RKV_OK) {
        rkv_channel_close(made);
        return status;
    }
    *channel = made;
    return RKV_OK;
}

void rkv_channel_close(struct rkv_channel *channel)
{
    if (channel && channel->verbs)
        (void)ibv_destroy_comp_channel(channel->verbs);
    free(channel);
}

void rkv_channel_abandon(struct rkv_channel *channel)
{
    if (channel)
        close(channel->verbs->fd);
    free(channel);
}

static void disarm(struct rkv_cq *cq)
{
    cq->channel->armed_count -= cq->armed;
    cq->armed = false;
}

static void acknowledge(struct rkv_cq *cq)
{
    ibv_ack_cq_events(cq->verbs, cq->unacked);
    cq->unacked = 0;
}

enum rkv_status rkv_channel_drain(struct rkv_channel *channel, struct rkv_error *error)
{
    /* A queue fires once per arming, so with none armed a further read would find nothing. */
    do {
        struct ibv_cq *verbs;
        void *context;
        if (ibv_get_cq_event(channel->verbs, &verbs, &context) != 0)
            return errno == EAGAIN ? RKV_OK
                                   : rkv_verbs_fail(error, errno, "read completion events",
                                                    channel->domain->name);
        struct rkv_cq *fired = context;
        disarm(fired);
        if (++fired->unacked == ACK_BATCH)
            acknowledge(fired);
    } while (channel->armed_count > 0);
    return RKV_OK;
}

enum rkv_status rkv_cq_open(struct rkv_channel *channel, uint32_t entries, unsigned vector,
                            struct rkv_cq **cq, struct rkv_error *error)
{
    const struct rkv_domain *domain = channel->domain;
    if (entries == 0 || entries > (uint32_t)domain->limits.max_cqe)
        return rkv_fail(error, RKV_INVALID,
                        "a completion queue of %s holds 1 to %d entries, not %u", domain->name,
                        domain->limits.max_cqe, entries);
    struct rkv_cq *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for a completion queue");
    int vectors = domain->context->num_comp_vectors;
    made->verbs = ibv_create_cq(domain->context, (int)entries, made, channel->verbs,
                                vectors > 0 ? (int)(vector % (unsigned)vectors) : 0);
    if (!made->verbs) {
        int code = errno;
        free(made);
        return rkv_verbs_fail(error, code, "make a completion queue", domain->name);
    }
    made->channel = channel;
    made->capacity = (uint32_t)made->verbs->cqe;
    *cq = made;
    return RKV_OK;
}

void rkv_cq_close(struct rkv_cq *cq)
{
    if (!cq)
        return;
    disarm(cq);
    acknowledge(cq); /* or destroying it would wait for ever */
    (void)ibv_destroy_cq(cq->verbs);
    free(cq);
}

void rkv_cq_abandon(struct rkv_cq *cq)
{
    free(cq);
}

enum rkv_status rkv_cq_arm(struct rkv_cq *cq, struct rkv_completions *found,
                           struct rkv_error *error)
{
    if (!cq->armed) {
        int code = ibv_req_notify_cq(cq->verbs, 0);
        if (code) {
            found->count = 0;
            return rkv_verbs_fail(error, code, "arm a completion queue", cq->channel->domain->name);
        }
        cq->armed = true;
        cq->channel->armed_count++;
    }
    return rkv_cq_poll(cq, found, error);
}
