/* One worker's share of one device: a completion channel, the queues and buffers that its queue
 * pairs there share, and the passing of each completion to its owner. Only that worker may call
 * these. */
#ifndef RKV_SERVER_RDMA_LANE_H
#define RKV_SERVER_RDMA_LANE_H

#include "common/link/rdma_link.h"
#include "server/runtime/worker.h"

/* What a member may have posted, at most. */
#define RKV_LANE_COMPLETIONS 32

/* A worker's part of all devices, which outlives them. */
struct rkv_rdma_worker {
    _Alignas(64) struct rkv_worker *worker;
    struct rkv_list rail_sets; /* of its connections, newest first */
    uint32_t serial;           /* of its latest connection or rail */
    /* Any thread may read these. */
    struct rkv_rdma_counters counters;
    _Atomic uint64_t queue_pairs, rails, rail_bytes;
};

struct rkv_lane_queue {
    struct rkv_lane_queue *next;
    struct rkv_cq *cq;
    struct rkv_receives receives; /* unused, unless `shared` is set */
    uint32_t members;
    uint32_t leavers; /* that have gone since it was last seen empty */
    bool dead;
};

struct rkv_lane_member;

/* Each may make its own member leave, and no other. */
struct rkv_lane_member_ops {
    void (*complete)(struct rkv_lane_member *member, const struct ibv_wc *completion);
    void (*fail)(struct rkv_lane_member *member, const char *reason);
    void (*tick)(struct rkv_lane_member *member);
};

/* The owner of one queue pair. */
struct rkv_lane_member {
    const struct rkv_lane_member_ops *ops;
    struct rkv_lane_queue *queue;
    struct rkv_list node;
    struct rkv_lane_member *next_in_bucket;
    uint32_t qp_number;
};

struct rkv_lane {
    _Alignas(64) struct rkv_poller poller;
    struct rkv_rdma_worker *owner;
    struct rkv_domain *domain;
    struct rkv_channel *channel; /* NULL until the first member joins */
    struct rkv_watch *watch;
    struct rkv_lane_queue *queues;
    struct rkv_buffer_pool pool;
    struct rkv_list members;
    struct rkv_lane_member **buckets; /* by queue pair number */
    uint32_t bucket_count, member_count;
    unsigned ticks;
    bool closing; /* its queues will not be used again */
    /* Any thread may set these. */
    atomic_bool faulted;      /* fails every member at the next tick */
    atomic_bool tells_of_end; /* the device has been seen to report a queue pair's last receive */
};

/* From any thread, before the lane's first use. */
void rkv_lane_init(struct rkv_lane *lane, struct rkv_rdma_worker *owner, struct rkv_domain *domain);

/* Every member must have left. */
void rkv_lane_stop(struct rkv_lane *lane);

/* Sets member->queue to one with room. The caller makes its queue pair there, and then joins. */
enum rkv_status rkv_lane_find_room(struct rkv_lane *lane, struct rkv_lane_member *member,
                                   struct rkv_error *error);
void rkv_lane_join(struct rkv_lane *lane, struct rkv_lane_member *member,
                   const struct rkv_queue_pair *pair);

/* Its queue pair must be closed before the lane is next polled. */
void rkv_lane_leave(struct rkv_lane *lane, struct rkv_lane_member *member);

/* Fails every member, each of which then leaves without waiting for its last completions. */
void rkv_lane_begin_closing(struct rkv_lane *lane, const char *reason);

#endif
