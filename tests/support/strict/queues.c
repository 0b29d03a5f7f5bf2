/* Making, changing and destroying queues. Each is granted exactly what was asked for, the least
 * that an adapter may grant, whereas soft devices round up.
 *
 * A destroyed object's record goes after the real call has succeeded. By then another thread may
 * have made an object at the same address, but the table finds the newer record first. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/support/strict/profile.h"
#include "tests/support/strict/read_depth.h"
#include "tests/support/strict/work.h"

#define ECE_VENDOR 0x15b3 /* Mellanox */
#define ECE_OPTIONS 0x3U  /* made up: a program only passes them on */

static void *look_up(const void *object)
{
    strict_lock();
    void *record = strict_record_of(object);
    strict_unlock();
    return record;
}

static void *refuse(int code)
{
    errno = code;
    return NULL;
}

/* ---- Completion queues */

STRICT_EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                                           struct ibv_comp_channel *channel, int comp_vector)
{
    struct ibv_cq *cq = strict_real()->create_cq(context, cqe, cq_context, channel, comp_vector);
    if (!cq)
        return NULL;
    struct strict_cq *record = strict_allocate(sizeof *record);
    record->device = look_up(context);
    /* An adapter's provider may index its ring with this field. */
    if (record->device->soft)
        cq->cqe = cqe;
    record->capacity = (uint32_t)cq->cqe;
    rkv_list_init(&record->feeds);
    rkv_list_init(&record->orphans);
    strict_lock();
    strict_table_add(&record->entry, cq, STRICT_ITSELF);
    strict_unlock();
    return cq;
}

STRICT_EXPORT int ibv_destroy_cq(struct ibv_cq *cq)
{
    struct strict_cq *record = look_up(cq);
    int code = strict_real()->destroy_cq(cq);
    if (code)
        return code;
    strict_lock();
    strict_work_forget(&record->orphans);
    strict_table_remove(&record->entry);
    strict_unlock();
    free(record);
    return 0;
}

/* ---- Shared receive queues */

STRICT_EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd,
                                             struct ibv_srq_init_attr *srq_init_attr)
{
    struct strict_device *device = look_up(pd->context);
    const struct ibv_srq_attr asked = srq_init_attr->attr;
    if (device->limits.max_srq == 0)
        strict_fault("%s has no shared receive queues: max_srq is 0", strict_profile()->name);
    if (asked.max_sge > (uint32_t)device->limits.max_srq_sge)
        return refuse(EINVAL);
    struct ibv_srq *srq = strict_real()->create_srq(pd, srq_init_attr);
    if (!srq)
        return NULL;
    srq_init_attr->attr = asked;
    struct strict_srq *shared = strict_allocate(sizeof *shared);
    shared->device = device;
    shared->queue = (struct strict_queue){.name = "a shared receive queue",
                                          .pd = pd,
                                          .capacity = asked.max_wr,
                                          .sges = asked.max_sge};
    rkv_list_init(&shared->queue.work);
    rkv_list_init(&shared->feeds);
    strict_lock();
    rkv_list_append(&device->shared, &shared->in_device);
    strict_table_add(&shared->entry, srq, STRICT_ITSELF);
    strict_unlock();
    return srq;
}

STRICT_EXPORT int ibv_destroy_srq(struct ibv_srq *srq)
{
    struct strict_srq *shared = look_up(srq);
    int code = strict_real()->destroy_srq(srq);
    if (code)
        return code;
    strict_lock();
    strict_work_orphan(&shared->queue, &shared->device->orphans);
    rkv_list_remove(&shared->in_device);
    strict_table_remove(&shared->entry);
    strict_unlock();
    free(shared);
    return 0;
}

static struct strict_feed *join(struct strict_srq *shared, struct strict_cq *cq)
{
    if (shared->dangling)
        strict_fault("a queue pair was made on a shared receive queue whose receives lie in a "
                     "deregistered region");
    RKV_LIST_EACH (node, &cq->feeds) {
        struct strict_feed *feed = RKV_CONTAINER(node, struct strict_feed, in_cq);
        if (feed->srq == shared) {
            feed->pairs++;
            return feed;
        }
    }
    struct strict_feed *feed = strict_allocate(sizeof *feed);
    *feed = (struct strict_feed){.cq = cq, .srq = shared, .pairs = 1};
    rkv_list_append(&cq->feeds, &feed->in_cq);
    rkv_list_append(&shared->feeds, &feed->in_srq);
    strict_work_check_room(cq);
    return feed;
}

static void leave(struct strict_feed *feed)
{
    if (!feed || --feed->pairs > 0)
        return;
    rkv_list_remove(&feed->in_cq);
    rkv_list_remove(&feed->in_srq);
    free(feed);
}

/* ---- Queue pairs */

static void start_queue(struct strict_queue *queue, const struct strict_qp *pair, bool sends)
{
    const struct ibv_qp *qp = pair->verbs;
    *queue = (struct strict_queue){
        .pd = qp->pd,
        .cq = strict_record_of(sends ? qp->send_cq : qp->recv_cq),
        .sends = sends,
        .capacity = sends ? pair->granted.max_send_wr : pair->granted.max_recv_wr,
        .sges = sends ? pair->granted.max_send_sge : pair->granted.max_recv_sge,
    };
    (void)snprintf(queue->name, sizeof queue->name, "the %s queue of queue pair %u",
                   sends ? "send" : "receive", qp->qp_num);
    rkv_list_init(&queue->work);
}

STRICT_EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    struct strict_device *device = look_up(pd->context);
    struct ibv_qp_cap asked = qp_init_attr->cap;
    if (qp_init_attr->srq)
        asked.max_recv_wr = asked.max_recv_sge = 0;
    /* A refusal is no fault: it is the only way to learn the inline limit. */
    if (asked.max_inline_data > strict_profile()->inline_bytes ||
        asked.max_send_sge > (uint32_t)device->limits.max_sge ||
        asked.max_recv_sge > (uint32_t)device->limits.max_sge)
        return refuse(EINVAL);
    struct ibv_qp *qp = strict_real()->create_qp(pd, qp_init_attr);
    if (!qp)
        return NULL;
    struct strict_qp *pair = strict_allocate(sizeof *pair);
    pair->device = device;
    pair->verbs = qp;
    pair->granted = qp_init_attr->cap = asked;
    strict_must(pthread_mutex_init(&pair->posting, NULL), "make a lock");
    strict_lock();
    start_queue(&pair->sends, pair, true);
    start_queue(&pair->receives, pair, false);
    if (qp_init_attr->srq)
        pair->feed = join(strict_record_of(qp_init_attr->srq), pair->receives.cq);
    rkv_list_append(&device->pairs, &pair->in_device);
    strict_table_add(&pair->entry, qp, STRICT_ITSELF);
    strict_unlock();
    return qp;
}

static void end_work(struct strict_qp *pair)
{
    strict_work_orphan(&pair->sends, &pair->sends.cq->orphans);
    strict_work_orphan(&pair->receives, &pair->receives.cq->orphans);
}

STRICT_EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    struct strict_qp *pair = look_up(qp);
    strict_depth_modify(pair, attr, attr_mask);
    int code = strict_real()->modify_qp(qp, attr, attr_mask);
    if (code == 0 && attr_mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RESET) {
        strict_lock();
        end_work(pair);
        strict_unlock();
    }
    return code;
}

STRICT_EXPORT int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                               struct ibv_qp_init_attr *init_attr)
{
    const struct strict_qp *pair = look_up(qp);
    int code = strict_real()->query_qp(qp, attr, attr_mask, init_attr);
    if (code == 0)
        attr->cap = init_attr->cap = pair->granted;
    return code;
}

STRICT_EXPORT int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct strict_qp *pair = look_up(qp);
    int code = strict_real()->destroy_qp(qp);
    /* EIO says that the device was removed, which has ended the queue pair as well. */
    if (code && code != EIO)
        return code;
    strict_lock();
    end_work(pair);
    leave(pair->feed);
    rkv_list_remove(&pair->in_device);
    strict_table_remove(&pair->entry);
    strict_unlock();
    strict_must(pthread_mutex_destroy(&pair->posting), "destroy a lock");
    free(pair);
    return code;
}

/* ---- Enhanced connection establishment, which no soft device has. The options do nothing here,
 * but the code that negotiates them runs. */

static int fail_ece(int code)
{
    errno = code;
    return code;
}

STRICT_EXPORT int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    if (!strict_profile()->has_ece)
        return fail_ece(EOPNOTSUPP);
    strict_lock();
    const struct strict_qp *pair = strict_record_of(qp);
    *ece = (struct ibv_ece){.vendor_id = ECE_VENDOR,
                            .options = pair->ece_set ? pair->ece_options : ECE_OPTIONS};
    strict_unlock();
    return 0;
}

STRICT_EXPORT int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    if (!strict_profile()->has_ece)
        return fail_ece(EOPNOTSUPP);
    if (ece->vendor_id != ECE_VENDOR || ece->comp_mask)
        return fail_ece(EINVAL);
    if (qp->state == IBV_QPS_RTR || qp->state == IBV_QPS_RTS)
        strict_fault("ECE was set on queue pair %u after its move to RTR", qp->qp_num);
    strict_lock();
    struct strict_qp *pair = strict_record_of(qp);
    pair->ece_set = true;
    pair->ece_options = ece->options &= ECE_OPTIONS;
    strict_unlock();
    return 0;
}
