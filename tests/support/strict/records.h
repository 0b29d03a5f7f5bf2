/* What the layer remembers of each verbs object. The layer's lock guards all of it. */
#ifndef RKV_TESTS_STRICT_RECORDS_H
#define RKV_TESTS_STRICT_RECORDS_H

#include <pthread.h>

#include "common/base/list.h"
#include "tests/support/strict/layer.h"
#include "tests/support/strict/table.h"

struct strict_device {
    struct strict_entry entry;
    struct ibv_context_ops real; /* the provider's own */
    struct ibv_device_attr limits;
    bool soft;
    struct rkv_list pairs;   /* of strict_qp */
    struct rkv_list shared;  /* of strict_srq */
    struct rkv_list orphans; /* work of destroyed shared receive queues */
};

struct strict_region {
    struct strict_entry entry;
    const uint8_t *memory;
    uint64_t iova, bytes; /* the address that work requests use for `memory`, and its size */
    unsigned access;
};

struct strict_cq {
    struct strict_entry entry;
    struct strict_device *device;
    uint32_t capacity;
    uint32_t pending; /* work that may yet complete here, except that of shared receive queues */
    struct rkv_list feeds;   /* of strict_feed */
    struct rkv_list orphans; /* work of destroyed queue pairs, until the queue is seen empty */
};

/* A send queue, a receive queue or a shared receive queue. */
struct strict_queue {
    char name[56]; /* for messages */
    struct ibv_pd *pd;
    struct strict_cq *cq; /* NULL for a shared one */
    bool sends;
    uint32_t capacity, sges;
    uint32_t count;
    struct rkv_list work; /* of strict_work, oldest first */
};

struct strict_srq {
    struct strict_entry entry;
    struct rkv_list in_device;
    struct strict_device *device;
    struct strict_queue queue;
    struct rkv_list feeds; /* of strict_feed; empty if no queue pair uses it */
    bool dangling;         /* a region that its receives refer to has been deregistered */
};

/* Says that a shared receive queue's completions can come to a completion queue. */
struct strict_feed {
    struct rkv_list in_cq, in_srq;
    struct strict_cq *cq;
    struct strict_srq *srq;
    uint32_t pairs; /* that join the two */
};

struct strict_qp {
    struct strict_entry entry;
    struct rkv_list in_device;
    struct strict_device *device;
    struct ibv_qp *verbs;
    struct ibv_qp_cap granted;
    struct strict_queue sends, receives;
    struct strict_feed *feed; /* NULL without a shared receive queue */
    /* Keeps sends in the same order here and in the device. Taken before the layer's lock. */
    pthread_mutex_t posting;

    /* From ibv_modify_qp. On iWARP the kernel sets these, and the layer never learns them. */
    bool has_read_depth;
    uint8_t read_depth;
    uint32_t peer_number;
    union ibv_gid gid;
    uint64_t peer_key; /* under which the peer publishes the depth that it accepts */

    bool ece_set;
    uint32_t ece_options;
};

#endif
