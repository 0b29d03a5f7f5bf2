#include "server/net/rdma/lane.h"

#include <stdlib.h>

#include "common/base/util.h"
#include "server/runtime/report.h"

/* Each further queue is larger, so that a few clients pin little and many need few polls. One under
 * a power of two, since drivers add an entry and round up. */
#define QUEUE_ENTRIES_FIRST 1023
#define QUEUE_ENTRIES_MAX 65535

/* A link's tag is its entry, and how often the entry had been vacated before. That tells a member's
 * completions from those that the entry's earlier links left behind. */
#define ENTRY_BITS 24
#define ENTRY_MASK ((1U << ENTRY_BITS) - 1)

struct rkv_lane_entry {
    struct rkv_lane_member *member;
    uint32_t generation;
    uint32_t next_free;
};

struct rkv_lane_queue {
    struct rkv_lane_queue *next;
    struct rkv_cq *cq;
    uint32_t reserved; /* entries that its links could fill */
    uint32_t leaving;  /* of those, for links that have gone since it was last seen empty */
    bool dead;
};

static void fail_members(struct rkv_lane *lane, const struct rkv_lane_queue *queue,
                         const char *reason)
{
    for (uint32_t i = 0; i < lane->entry_count; i++) {
        struct rkv_lane_member *member = lane->entries[i].member;
        if (member && (!queue || member->queue == queue)) {
            rkv_rdma_link_fail(member->link, RKV_UNAVAILABLE, reason);
            member->stirred(member);
        }
    }
}

void rkv_lane_fail_all(struct rkv_lane *lane, const char *reason)
{
    fail_members(lane, NULL, reason);
}

static void deliver(struct rkv_lane *lane, const struct ibv_wc *completion)
{
    uint64_t tag = completion->wr_id >> RKV_RDMA_TAG_SHIFT;
    uint32_t number = (uint32_t)tag & ENTRY_MASK;
    RKV_ASSERT(number < lane->entry_count);
    struct rkv_lane_member *member = lane->entries[number].member;
    if (member && lane->entries[number].generation == tag >> ENTRY_BITS) {
        rkv_rdma_link_complete(member->link, completion);
        member->stirred(member);
    }
}

static bool poll_queue(struct rkv_lane *lane, struct rkv_lane_queue *queue, bool arm)
{
    struct rkv_completions found;
    struct rkv_error error;
    enum rkv_status status =
        arm ? rkv_cq_arm(queue->cq, &found, &error) : rkv_cq_poll(queue->cq, &found, &error);
    if (status != RKV_OK) {
        rkv_report(RKV_WARNING, "%s", error.text);
        queue->dead = true;
        fail_members(lane, queue, error.text);
        return true;
    }
    if (found.count < RKV_POLL_BATCH) {
        queue->reserved -= queue->leaving;
        queue->leaving = 0;
    }
    for (unsigned i = 0; i < found.count; i++)
        deliver(lane, &found.entries[i]);
    return found.count > 0;
}

static bool poll_queues(struct rkv_poller *poller, bool arm)
{
    struct rkv_lane *lane = RKV_CONTAINER(poller, struct rkv_lane, poller);
    bool worked = false;
    for (struct rkv_lane_queue *queue = lane->queues; queue; queue = queue->next)
        if (!queue->dead)
            worked |= poll_queue(lane, queue, arm);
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

static void on_tick(struct rkv_poller *poller)
{
    struct rkv_lane *lane = RKV_CONTAINER(poller, struct rkv_lane, poller);
    if (atomic_exchange(&lane->faulted, false)) {
        for (struct rkv_lane_queue *queue = lane->queues; queue; queue = queue->next)
            queue->dead = true;
        rkv_lane_fail_all(lane, "the RDMA device failed");
    }
    for (uint32_t i = 0; i < lane->entry_count; i++)
        if (lane->entries[i].member)
            lane->entries[i].member->tick(lane->entries[i].member);
}

static void on_channel(void *context, uint32_t events)
{
    (void)events;
    struct rkv_lane *lane = context;
    if (rkv_channel_drain(lane->channel, NULL) != RKV_OK)
        atomic_store(&lane->faulted, true);
    poll_queues(&lane->poller, false);
}

void rkv_lane_init(struct rkv_lane *lane, struct rkv_worker *worker, struct rkv_domain *domain)
{
    *lane = (struct rkv_lane){
        .poller = {.poll = on_poll, .arm = on_arm, .tick = on_tick},
        .worker = worker,
        .domain = domain,
    };
}

static enum rkv_status start(struct rkv_lane *lane, struct rkv_error *error)
{
    struct rkv_channel *channel;
    enum rkv_status status = rkv_channel_open(lane->domain, &channel, error);
    if (status != RKV_OK)
        return status;
    status = rkv_loop_watch(rkv_worker_loop(lane->worker), channel->verbs->fd, POLLIN, on_channel,
                            lane, &lane->watch, error);
    if (status != RKV_OK) {
        rkv_channel_close(channel);
        return status;
    }
    lane->channel = channel;
    rkv_worker_add_poller(lane->worker, &lane->poller);
    return RKV_OK;
}

void rkv_lane_stop(struct rkv_lane *lane)
{
    RKV_ASSERT(lane->members == 0);
    if (!lane->channel)
        return;
    rkv_worker_remove_poller(&lane->poller);
    rkv_loop_unwatch(rkv_worker_loop(lane->worker), lane->watch);
    while (lane->queues) {
        struct rkv_lane_queue *queue = lane->queues;
        lane->queues = queue->next;
        rkv_cq_close(queue->cq);
        free(queue);
    }
    rkv_channel_close(lane->channel);
    lane->channel = NULL;
    free(lane->entries);
}

/* Sets *found to a queue with room for every completion of one more link. */
static enum rkv_status find_queue(struct rkv_lane *lane, struct rkv_lane_queue **found,
                                  struct rkv_error *error)
{
    uint64_t entries = QUEUE_ENTRIES_FIRST;
    for (struct rkv_lane_queue *queue = lane->queues; queue; queue = queue->next) {
        if (queue->dead)
            continue;
        *found = queue;
        if (queue->cq->capacity - queue->reserved >= RKV_RDMA_LINK_COMPLETIONS)
            return RKV_OK;
        entries = rkv_min(entries * 4 + 3, QUEUE_ENTRIES_MAX);
    }
    struct rkv_lane_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for a completion queue");
    entries = rkv_min(entries, (uint64_t)lane->domain->limits.max_cqe);
    enum rkv_status status = rkv_cq_open(lane->channel, (uint32_t)entries,
                                         rkv_worker_number(lane->worker), &queue->cq, error);
    if (status != RKV_OK) {
        free(queue);
        return status;
    }
    queue->next = lane->queues;
    *found = lane->queues = queue;
    return RKV_OK;
}

/* Makes sure that free_entry names an entry. The list of free entries ends with entry_count. */
static enum rkv_status find_entry(struct rkv_lane *lane, struct rkv_error *error)
{
    if (lane->free_entry < lane->entry_count)
        return RKV_OK;
    uint32_t count = lane->entry_count ? lane->entry_count * 2 : 16;
    struct rkv_lane_entry *entries =
        count <= ENTRY_MASK ? realloc(lane->entries, count * sizeof *entries) : NULL;
    if (!entries)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for more RDMA connections");
    for (uint32_t i = lane->entry_count; i < count; i++)
        entries[i] = (struct rkv_lane_entry){.next_free = i + 1};
    lane->entries = entries;
    lane->entry_count = count;
    return RKV_OK;
}

enum rkv_status rkv_lane_join(struct rkv_lane *lane, struct rkv_lane_member *member,
                              struct rdma_cm_id *id, struct rkv_error *error)
{
    enum rkv_status status = lane->channel ? RKV_OK : start(lane, error);
    if (status == RKV_OK)
        status = find_entry(lane, error);
    if (status == RKV_OK)
        status = find_queue(lane, &member->queue, error);
    if (status != RKV_OK)
        return status;
    struct rkv_lane_entry *entry = &lane->entries[lane->free_entry];
    struct rkv_rdma_link_options options = {
        .cq = member->queue->cq,
        .id = id,
        .tag = (uint64_t)entry->generation << ENTRY_BITS | lane->free_entry,
        .context = member,
        .counters = &lane->counters,
    };
    status = rkv_rdma_link_open(&options, &member->link, error);
    if (status != RKV_OK) {
        entry->generation = (entry->generation + 1) & ENTRY_MASK; /* it may have posted receives */
        return status;
    }
    member->queue->reserved += RKV_RDMA_LINK_COMPLETIONS;
    member->entry = lane->free_entry;
    entry->member = member;
    lane->free_entry = entry->next_free;
    lane->members++;
    return RKV_OK;
}

void rkv_lane_leave(struct rkv_lane *lane, struct rkv_lane_member *member)
{
    rkv_rdma_link_close(member->link);
    member->link = NULL;
    member->queue->leaving += RKV_RDMA_LINK_COMPLETIONS;
    struct rkv_lane_entry *entry = &lane->entries[member->entry];
    *entry = (struct rkv_lane_entry){.generation = (entry->generation + 1) & ENTRY_MASK,
                                     .next_free = lane->free_entry};
    lane->free_entry = member->entry;
    lane->members--;
}
