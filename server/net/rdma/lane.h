/* One worker's share of one device: a completion channel, and the completion queues of the links
 * that the worker owns there. Only that worker may call these. */
#ifndef RKV_SERVER_RDMA_LANE_H
#define RKV_SERVER_RDMA_LANE_H

#include "common/link/rdma_link.h"
#include "server/runtime/worker.h"

struct rkv_lane_queue;
struct rkv_lane_entry;

struct rkv_lane_member {
    struct rkv_link *link;
    /* These two may leave the lane, and make no other member leave. */
    void (*stirred)(struct rkv_lane_member *member); /* its link had a completion or failed */
    void (*tick)(struct rkv_lane_member *member);
    struct rkv_lane_queue *queue;
    uint32_t entry;
};

struct rkv_lane {
    _Alignas(64) struct rkv_poller poller;
    struct rkv_worker *worker;
    struct rkv_domain *domain;
    struct rkv_channel *channel; /* NULL until the first member joins */
    struct rkv_watch *watch;
    struct rkv_lane_queue *queues;
    struct rkv_lane_entry *entries;
    uint32_t entry_count, free_entry;
    struct rkv_rdma_counters counters;
    _Atomic uint64_t members;
    _Atomic bool faulted; /* any thread sets it to fail every member at the next tick */
};

/* From any thread, before the lane's first use. */
void rkv_lane_init(struct rkv_lane *lane, struct rkv_worker *worker, struct rkv_domain *domain);

/* Every member must have left. */
void rkv_lane_stop(struct rkv_lane *lane);

/* Opens member->link for the connection request `id`. Async events name `member`. */
enum rkv_status rkv_lane_join(struct rkv_lane *lane, struct rkv_lane_member *member,
                              struct rdma_cm_id *id, struct rkv_error *error);

/* Closes member->link, and sets it to NULL. */
void rkv_lane_leave(struct rkv_lane *lane, struct rkv_lane_member *member);

void rkv_lane_fail_all(struct rkv_lane *lane, const char *reason);

#endif
