/* The arena as one device exposes it, with a lane for each worker. */
#ifndef RKV_SERVER_RDMA_DEVICE_H
#define RKV_SERVER_RDMA_DEVICE_H

#include "common/format/layout.h"
#include "common/verbs/region.h"
#include "server/net/rdma/lane.h"

struct rkv_device_options {
    struct rkv_worker *const *workers; /* running; the first also handles connection events */
    unsigned worker_count;
    uint8_t *arena; /* its slices lie end to end */
    const struct rkv_geometry *geometry;
    uint8_t traffic_class; /* 0 follows each client */
};

struct rkv_device {
    struct rkv_domain *domain;
    struct rkv_region *regions[RKV_SLICES_MAX];
    struct rkv_token tokens[RKV_SLICES_MAX];
    struct rkv_lane *lanes;
    unsigned lane_count;
    struct rkv_loop *loop;
    struct rkv_watch *watch;
    _Atomic uint64_t async_events;
};

/* Registers each slice, with remote READ as its only right. */
enum rkv_status rkv_device_open(struct ibv_device *verbs, const struct rkv_device_options *options,
                                struct rkv_device **device, struct rkv_error *error);

/* Accepts NULL. It must be unwatched, and its lanes stopped. */
void rkv_device_close(struct rkv_device *device);

/* These two start and end the handling of async events, on the first worker. */
enum rkv_status rkv_device_watch(struct rkv_device *device, struct rkv_loop *loop,
                                 struct rkv_error *error);
void rkv_device_unwatch(struct rkv_device *device);

#endif
