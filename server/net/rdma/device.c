#include "server/net/rdma/device.h"

#include <stdlib.h>

#include "common/base/util.h"
#include "server/net/rdma/end.h"
#include "server/runtime/report.h"

static enum rkv_status expose_arena(struct rkv_device *device, struct rkv_error *error)
{
    const struct rkv_geometry *geometry = device->options->geometry;
    uint64_t slice_bytes = (uint64_t)1 << geometry->slice_shift;
    enum rkv_status status =
        rkv_region_allocate(device->domain, geometry->slice_count * sizeof(struct rkv_token),
                            RKV_REGION_EXPOSED, &device->tokens, error);
    for (uint32_t i = 0; status == RKV_OK && i < geometry->slice_count; i++) {
        uint64_t start = i * slice_bytes;
        status = rkv_region_borrow(device->domain, device->options->arena + start,
                                   rkv_min(slice_bytes, geometry->arena_bytes - start),
                                   RKV_REGION_ARENA, &device->regions[i], error);
        if (status == RKV_OK)
            ((struct rkv_token *)(void *)device->tokens->memory)[i] =
                rkv_slice_token(rkv_region_whole(device->regions[i]));
    }
    return status;
}

enum rkv_status rkv_device_open(struct ibv_device *verbs, const struct rkv_device_options *options,
                                struct rkv_device **device, struct rkv_error *error)
{
    struct rkv_device *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for an RDMA device");
    made->options = options;
    enum rkv_status status = rkv_domain_open(verbs, &made->domain, error);
    if (status == RKV_OK)
        status = expose_arena(made, error);
    if (status == RKV_OK)
        made->lanes =
            aligned_alloc(_Alignof(struct rkv_lane), options->worker_count * sizeof *made->lanes);
    if (!made->lanes) {
        rkv_device_close(made);
        return status ? status
                      : rkv_fail(error, RKV_NO_RESOURCES, "out of memory for an RDMA device");
    }
    made->domain->traffic_class = options->traffic_class;
    for (unsigned i = 0; i < options->worker_count; i++)
        rkv_lane_init(&made->lanes[i], &options->workers[i], made->domain);
    *device = made;
    return RKV_OK;
}

struct lane_call {
    struct rkv_lane *lane;
    const char *reason;
};

static void begin_closing_lane(void *context)
{
    const struct lane_call *call = context;
    rkv_lane_begin_closing(call->lane, call->reason);
}

static void stop_lane(void *lane)
{
    rkv_lane_stop(lane);
}

void rkv_device_begin_closing(struct rkv_device *device, const char *reason)
{
    device->closing = true;
    for (unsigned i = 0; i < device->options->worker_count; i++)
        rkv_worker_call(device->options->workers[i].worker, begin_closing_lane,
                        &(struct lane_call){&device->lanes[i], reason});
}

void rkv_device_close(struct rkv_device *device)
{
    if (!device)
        return;
    for (unsigned i = 0; device->lanes && i < device->options->worker_count; i++)
        rkv_worker_call(device->options->workers[i].worker, stop_lane, &device->lanes[i]);
    for (size_t i = 0; i < RKV_SLICES_MAX; i++)
        rkv_region_close(device->regions[i]);
    rkv_region_close(device->tokens);
    rkv_domain_close(device->domain);
    free(device->lanes);
    free(device);
}

static void fault(struct rkv_device *device, const char *cause)
{
    if (!device->failed)
        rkv_report(RKV_ERROR, "%s: %s", device->domain->name, cause);
    device->failed = true;
}

static void handle_event(struct rkv_device *device, const struct ibv_async_event *event)
{
    const char *what = ibv_event_type_str(event->event_type);
    switch (event->event_type) {
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        rkv_end_hear(event);
        break;
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_DEVICE_FATAL:
        fault(device, what);
        break;
    /* A connection may outlive these, and a heartbeat finds the one that does not. */
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_GID_CHANGE:
        rkv_report(event->event_type == IBV_EVENT_PORT_ERR ? RKV_WARNING : RKV_INFO,
                   "%s port %d: %s", device->domain->name, event->element.port_num, what);
        break;
    default:
        rkv_report(RKV_DEBUG, "%s: %s", device->domain->name, what);
    }
}

unsigned rkv_device_take_events(struct rkv_device *device)
{
    struct ibv_async_event event;
    struct rkv_error error;
    enum rkv_status status;
    unsigned count = 0;
    for (; (status = rkv_domain_next_event(device->domain, &event, &error)) == RKV_OK; count++) {
        handle_event(device, &event);
        ibv_ack_async_event(&event);
    }
    if (status != RKV_NOT_FOUND)
        fault(device, error.text);
    return count;
}
