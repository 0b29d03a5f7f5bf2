/* The arena as one device exposes it, with a lane for each worker. Unless a comment says otherwise,
 * it is for the listener's thread. */
#ifndef RKV_SERVER_RDMA_DEVICE_H
#define RKV_SERVER_RDMA_DEVICE_H

#include "common/format/layout.h"
#include "common/verbs/region.h"
#include "server/net/rdma/lane.h"

struct rkv_device_options {
    struct rkv_rdma_worker *workers;
    unsigned worker_count;
    uint8_t *arena; /* its slices lie end to end */
    const struct rkv_geometry *geometry;
    uint8_t traffic_class; /* 0 follows each client */
};

struct rkv_device {
    const struct rkv_device_options *options;
    struct rkv_domain *domain;
    struct rkv_region *regions[RKV_SLICES_MAX];
    struct rkv_region *tokens; /* an rkv_token for each slice, which rails READ */
    struct rkv_lane *lanes;
    _Atomic unsigned users; /* queue pairs, and requests for one */
    bool failed, closing;
};

/* Registers each slice, with READ as its only remote right. `options` outlives the device. */
enum rkv_status rkv_device_open(struct ibv_device *verbs, const struct rkv_device_options *options,
                                struct rkv_device **device, struct rkv_error *error);

/* Ends its connections. Once it has no users, it can be closed. */
void rkv_device_begin_closing(struct rkv_device *device, const char *reason);

/* Accepts NULL. */
void rkv_device_close(struct rkv_device *device);

/* Call it when domain->context->async_fd is readable. Returns how many events there were. */
unsigned rkv_device_take_events(struct rkv_device *device);

/* From any thread: the key by which a receive names that place in the arena. */
static inline uint32_t rkv_device_lkey(const struct rkv_device *device, const void *place)
{
    const struct rkv_device_options *options = device->options;
    uint64_t location = (uint64_t)((const uint8_t *)place - options->arena);
    return device->regions[location >> options->geometry->slice_shift]->mr->lkey;
}

#endif
