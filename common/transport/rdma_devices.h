/* The RDMA devices that one client has open, and the caller's memory that is registered with them.
 * All of its connections through a device share that device's protection domain. So memory is
 * pinned once for each device, however many servers there are and however often they reconnect. */
#ifndef RKV_COMMON_RDMA_DEVICES_H
#define RKV_COMMON_RDMA_DEVICES_H

#include "common/verbs/discovery.h"
#include "common/verbs/region.h"

#define RKV_REGIONS_MAX 1024

struct rkv_open_device {
    struct rkv_open_device *next;
    struct rkv_domain *domain;
    unsigned users;
    uint64_t looked_ns; /* when it was last seen to exist */
    bool failed;        /* its connections must end, and no new one may use it */
    bool incomplete;    /* some of the caller's memory could not be registered with it */
    struct rkv_region *regions[RKV_REGIONS_MAX]; /* NULL for those */
};

/* All zeros is none. */
struct rkv_devices {
    struct rkv_open_device *first;
    struct rkv_buffer *regions;
    size_t region_count;
    /* Why memory could not be registered with a device that was opened after it, or that carries
     * only rails. The client's owner passes it on, and empties it. */
    struct rkv_error warning;
};

/* No connection may be left. */
void rkv_devices_close(struct rkv_devices *devices, bool inherited);

/* Opens the device if need be, and counts a user. */
enum rkv_status rkv_devices_take(struct rkv_devices *devices, struct ibv_device *verbs,
                                 struct rkv_open_device **device, struct rkv_error *error);

/* Closes those with no user, unless they work and have memory registered. */
void rkv_devices_tidy(struct rkv_devices *devices);

/* With every open device. Those that are `needed` go first, and a failure there undoes all. One
 * elsewhere is a warning. */
enum rkv_status rkv_devices_register(struct rkv_devices *devices, struct rkv_buffer memory,
                                     struct rkv_open_device *const *needed, size_t needed_count,
                                     struct rkv_error *error);

/* The region that begins there, or NULL. */
const struct rkv_buffer *rkv_devices_region(const struct rkv_devices *devices, const void *memory);

/* No work may be in flight there. */
void rkv_devices_unregister(struct rkv_devices *devices, const struct rkv_buffer *region);

/* Which region holds all of these bytes, or RKV_REGIONS_MAX. */
size_t rkv_devices_find(const struct rkv_devices *devices, struct rkv_bytes bytes);

static inline bool rkv_region_overlaps(const struct rkv_buffer *region, const void *memory,
                                       size_t bytes)
{
    uintptr_t start = (uintptr_t)region->data;
    uintptr_t other = (uintptr_t)memory;
    return bytes > 0 && (other >= start ? other - start < region->size : start - other < bytes);
}

#endif
