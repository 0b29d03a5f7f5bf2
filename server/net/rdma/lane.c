#include "server/net/rdma/lane.h"

#include <stdlib.h>

#include "common/base/util.h"
#include "server/runtime/report.h"

/* Each further queue is larger, so that a few clients pin little and many need few polls. One under
 * a power of two, since drivers add an entry and round up. */
#define QUEUE_ENTRIES_FIRST 1023
#define QUEUE_ENTRIES_MAX 65535

#define SLAB_BUFFERS 16
#define TRIM_TICKS 4

_Static_assert(RKV_RDMA_SERVER_COMPLETIONS <= RKV_LANE_COMPLETIONS &&
                   RKV_RDMA_RECEIVES + RKV_RAIL_RECEIVES <= RKV_LANE_COMPLETIONS,
               "a rail's share also covers receives that an earlier member left in a shared queue");

static struct rkv_lane_member *member_of(struct rkv_list *node)
{
    return RKV_CONTAINER(node, struct rkv_lane_member, node);
}

static struct rkv_lane_member **bucket_of(const struct rkv_lane *lane, uint32_t qp_number)
{
    return &lane->buckets[(qp_number * 2654435761U >> 8) & (lane->bucket_count - 1)];
}

static void fail_members(struct rkv_lane *lane, const struct rkv_lane_queue *queue,
                         const char *reason)
{
    RKV_LIST_EACH (node, &lane->members) {
        struct rkv_lane_member *member = member_of(node);
        if (!queue || member->queue == queue)
            member->ops->fail(member, reason);
    }
}

void rkv_lane_begin_closing(struct rkv_lane *lane, const char *reason)
{
    lane->closing = true;
    fail_members(lane, NULL, reason);
}

/* ---- Completions */

static void deliver(struct rkv_lane *lane, struct rkv_lane_queue *queue,
                    const struct ibv_wc *completion)
{
    struct rkv_lane_member *member = *bucket_of(lane, completion->qp_num);
    while (member && member->qp_number != completion->qp_num)
        member = member->next_in_bucket;
    if (member)
        member->ops->complete(member, completion);
    else if (rkv_work_kind(completion) == RKV_WORK_SHARED_RECEIVE)
        rkv_buffer_give(&lane->pool, rkv_receives_take(&queue->receives, completion));
}

/* Returns how many it found. */
static unsigned poll_queue(struct rkv_lane *lane, struct rkv_lane_queue *queue, bool arm)
{
    struct rkv_completions found;
    struct rkv_error error;
    if (queue->dead)
        return 0;
    enum rkv_status status =
        arm ? rkv_cq_arm(queue->cq, &found, &error) : rkv_cq_poll(queue->cq, &found, &error);
    if (status != RKV_OK) {
        rkv_report(RKV_WARNING, "%s", error.text);
        queue->dead = true;
        fail_members(lane, queue, error.text);
        return 1;
    }
    if (found.count < RKV_POLL_BATCH)
        queue->leavers = 0;
    for (unsigned i = 0; i < found.count; i++)
        deliver(lane, queue, &found.entries[i]);
    return found.count;
}

static void drain(struct rkv_lane *lane)
{
    for (struct rkv_lane_queue *queue = lane->queues; queue; queue = queue->next)
        while (poll_queue(lane, queue, false) == RKV_POLL_BATCH || (queue->leavers && !queue->dead))
            continue;
}

static bool poll_queues(struct rkv_poller *poller, bool arm)
{
    struct rkv_lane *lane = RKV_CONTAINER(poller, struct rkv_lane, poller);
    bool worked = false;
    for (struct rkv_lane_queue *queue = lane->queues; queue; queue = queue->next)
        worked |= poll_queue(lane, queue, arm) > 0;
    return worked;
}

static bool on_poll(struct rkv_poller *poller)
{
    return poll_queues(poller, false);
}

static bool on_arm(struct rkv_poller *poller)
{
    return poll_queues(poller, true);
}

static void on_channel(void *context, uint32_t events)
{
    (void)events;
    struct rkv_lane *lane = context;
    if (rkv_channel_drain(lane->channel, NULL) != RKV_OK)
        lane->faulted = true;
    poll_queues(&lane->poller, false);
}

/* ---- The lane's life */

static void close_empty_queues(struct rkv_lane *lane)
{
    for (struct rkv_lane_queue **link = &lane->queues, *queue; (queue = *link);) {
        if (queue->members) {
            link = &queue->next;
            continue;
        }
        *link = queue->next;
        rkv_receives_close(&queue->receives);
        rkv_cq_close(queue->cq);
        free(queue);
    }
}

static void on_tick(struct rkv_poller *poller)
{
    struct rkv_lane *lane = RKV_CONTAINER(poller, struct rkv_lane, poller);
    if (atomic_exchange(&lane->faulted, false)) {
        for (struct rkv_lane_queue *queue = lane->queues; queue; queue = queue->next)
            queue->dead = true;
        fail_members(lane, NULL, "the RDMA device failed");
    }
    /* So that a member which leaves at this tick has had all of its completions. */
    drain(lane);
    /* A faulty client may have taken others' receives, and ended. A failure is tried again. */
    for (struct rkv_lane_queue *queue = lane->queues; queue; queue = queue->next)
        if (queue->receives.shared && !queue->dead)
            (void)rkv_receives_reserve(&queue->receives, 0, NULL);
    RKV_LIST_EACH (node, &lane->members)
        member_of(node)->ops->tick(member_of(node));
    if (++lane->ticks % TRIM_TICKS == 0) {
        close_empty_queues(lane);
        rkv_buffer_pool_trim(&lane->pool);
    }
}

void rkv_lane_init(struct rkv_lane *lane, struct rkv_rdma_worker *owner, struct rkv_domain *domain)
{
    *lane = (struct rkv_lane){
        .poller = {.poll = on_poll, .arm = on_arm, .tick = on_tick},
        .owner = owner,
        .domain = domain,
    };
    rkv_buffer_pool_init(&lane->pool, domain, SLAB_BUFFERS);
    rkv_list_init(&lane->members);
}

static enum rkv_status start(struct rkv_lane *lane, struct rkv_error *error)
{
    struct rkv_channel *channel;
    enum rkv_status status = rkv_channel_open(lane->domain, &channel, error);
    if (status != RKV_OK)
        return status;
    status = rkv_loop_watch(rkv_worker_loop(lane->owner->worker), channel->verbs->fd, POLLIN,
                            on_channel, lane, &lane->watch, error);
    if (status != RKV_OK) {
        rkv_channel_close(channel);
        return status;
    }
    lane->channel = channel;
    rkv_worker_add_poller(lane->owner->worker, &lane->poller);
    return RKV_OK;
}

void rkv_lane_stop(struct rkv_lane *lane)
{
    RKV_ASSERT(lane->member_count == 0);
    if (!lane->channel)
        return;
    rkv_worker_remove_poller(&lane->poller);
    rkv_loop_unwatch(rkv_worker_loop(lane->owner->worker), lane->watch);
    close_empty_queues(lane);
    rkv_buffer_pool_close(&lane->pool, false);
    rkv_channel_close(lane->channel);
    lane->channel = NULL;
    free(lane->buckets);
}

/* ---- Members */

static enum rkv_status add_queue(struct rkv_lane *lane, uint64_t entries, struct rkv_error *error)
{
    const struct ibv_device_attr *limits = &lane->domain->limits;
    /* On iWARP a message that found no receive would end its connection, so there one client that
     * overspent its credits could end another's. */
    bool shares = !lane->domain->iwarp && limits->max_srq > 0 &&
                  limits->max_srq_wr >= QUEUE_ENTRIES_FIRST / 2;
    struct rkv_lane_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for a completion queue");
    rkv_receives_init(&queue->receives, &lane->pool);
    entries = rkv_min(entries, (uint64_t)limits->max_cqe);
    if (shares)
        entries = rkv_min(entries, (uint64_t)limits->max_srq_wr);
    enum rkv_status status = rkv_cq_open(lane->channel, (uint32_t)entries,
                                         rkv_worker_number(lane->owner->worker), &queue->cq, error);
    if (status == RKV_OK && shares)
        status = rkv_receives_share(&queue->receives,
                                    queue->cq->capacity / RKV_LANE_COMPLETIONS * RKV_RDMA_RECEIVES,
                                    error);
    if (status != RKV_OK) {
        rkv_cq_close(queue->cq);
        free(queue);
        return status;
    }
    queue->next = lane->queues;
    lane->queues = queue;
    return RKV_OK;
}

static void add_to_bucket(struct rkv_lane *lane, struct rkv_lane_member *member)
{
    struct rkv_lane_member **bucket = bucket_of(lane, member->qp_number);
    member->next_in_bucket = *bucket;
    *bucket = member;
}

static enum rkv_status add_buckets(struct rkv_lane *lane, struct rkv_error *error)
{
    uint32_t count = (uint32_t)rkv_max(2 * (uint64_t)lane->bucket_count, 16);
    struct rkv_lane_member **buckets = calloc(count, sizeof(struct rkv_lane_member *));
    if (!buckets)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for more RDMA connections");
    free(lane->buckets);
    lane->buckets = buckets;
    lane->bucket_count = count;
    RKV_LIST_EACH (node, &lane->members)
        add_to_bucket(lane, member_of(node));
    return RKV_OK;
}

enum rkv_status rkv_lane_find_room(struct rkv_lane *lane, struct rkv_lane_member *member,
                                   struct rkv_error *error)
{
    if (lane->closing)
        return rkv_fail(error, RKV_UNAVAILABLE, "its RDMA device is closing");
    enum rkv_status status = lane->channel ? RKV_OK : start(lane, error);
    if (status == RKV_OK && lane->member_count == lane->bucket_count)
        status = add_buckets(lane, error);
    if (status != RKV_OK)
        return status;
    /* The new queue pair may get the number of one that has left completions behind. */
    drain(lane);
    uint64_t entries = QUEUE_ENTRIES_FIRST;
    for (struct rkv_lane_queue *queue = lane->queues; queue; queue = queue->next) {
        if (queue->dead)
            continue;
        member->queue = queue;
        if (queue->members < queue->cq->capacity / RKV_LANE_COMPLETIONS)
            return RKV_OK;
        entries = rkv_min(entries * 4 + 3, QUEUE_ENTRIES_MAX);
    }
    status = add_queue(lane, entries, error);
    member->queue = lane->queues;
    return status;
}

void rkv_lane_join(struct rkv_lane *lane, struct rkv_lane_member *member,
                   const struct rkv_queue_pair *pair)
{
    member->qp_number = pair->verbs->qp_num;
    add_to_bucket(lane, member);
    rkv_list_append(&lane->members, &member->node);
    member->queue->members++;
    lane->member_count++;
    rkv_bump(&lane->owner->queue_pairs, 1);
}

void rkv_lane_leave(struct rkv_lane *lane, struct rkv_lane_member *member)
{
    struct rkv_lane_member **link = bucket_of(lane, member->qp_number);
    while (*link != member)
        link = &(*link)->next_in_bucket;
    *link = member->next_in_bucket;
    rkv_list_remove(&member->node);
    member->queue->members--;
    member->queue->leavers++;
    lane->member_count--;
    rkv_bump(&lane->owner->queue_pairs, UINT64_MAX);
}
