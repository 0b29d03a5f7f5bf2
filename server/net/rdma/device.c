#include "server/net/rdma/device.h"

#include <stdlib.h>

#include "common/base/util.h"
#include "server/net/rdma/endpoint.h"
#include "server/runtime/report.h"

static enum rkv_status expose_arena(struct rkv_device *device,
                                    const struct rkv_device_options *options,
                                    struct rkv_error *error)
{
    const struct rkv_geometry *geometry = options->geometry;
    uint64_t slice_bytes = (uint64_t)1 << geometry->slice_shift;
    for (uint32_t i = 0; i < geometry->slice_count; i++) {
        uint64_t start = i * slice_bytes;
        enum rkv_status status =
            rkv_region_borrow(device->domain, options->arena + start,
                              rkv_min(slice_bytes, geometry->arena_bytes - start),
                              RKV_REGION_EXPOSED, &device->regions[i], error);
        if (status != RKV_OK)
            return status;
        device->tokens[i] = rkv_slice_token(rkv_region_whole(device->regions[i]));
    }
    return RKV_OK;
}

enum rkv_status rkv_device_open(struct ibv_device *verbs, const struct rkv_device_options *options,
                                struct rkv_device **device, struct rkv_error *error)
{
    struct rkv_device *made = calloc(1, sizeof *made);
    if (made)
        made->lanes =
            aligned_alloc(_Alignof(struct rkv_lane), options->worker_count * sizeof *made->lanes);
    if (!made || !made->lanes) {
        free(made);
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for an RDMA device");
    }
    enum rkv_status status = rkv_domain_open(verbs, &made->domain, error);
    if (status == RKV_OK)
        status = expose_arena(made, options, error);
    if (status != RKV_OK) {
        rkv_device_close(made);
        return status;
    }
    made->domain->traffic_class = options->traffic_class;
    made->lane_count = options->worker_count;
    for (unsigned i = 0; i < made->lane_count; i++)
        rkv_lane_init(&made->lanes[i], options->workers[i], made->domain);
    *device = made;
    return RKV_OK;
}

void rkv_device_close(struct rkv_device *device)
{
    if (!device)
        return;
    for (size_t i = 0; i < RKV_SLICES_MAX; i++)
        rkv_region_close(device->regions[i]);
    rkv_domain_close(device->domain);
    free(device->lanes);
    free(device);
}

static void fault(struct rkv_device *device, const char *cause)
{
    rkv_report(RKV_ERROR, "%s: %s; ending its connections", device->domain->name, cause);
    for (unsigned i = 0; i < device->lane_count; i++)
        atomic_store(&device->lanes[i].faulted, true);
}

static void handle_event(struct rkv_device *device, const struct ibv_async_event *event)
{
    const char *what = ibv_event_type_str(event->event_type);
    switch (event->event_type) {
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        rkv_endpoint_hear(event);
        break;
    case IBV_EVENT_CQ_ERR:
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

static void on_events(void *context, uint32_t events)
{
    (void)events;
    struct rkv_device *device = context;
    struct ibv_async_event event;
    struct rkv_error error;
    enum rkv_status status;
    while ((status = rkv_domain_next_event(device->domain, &event, &error)) == RKV_OK) {
        device->async_events++;
        handle_event(device, &event);
        ibv_ack_async_event(&event);
    }
    if (status != RKV_NOT_FOUND) {
        fault(device, error.text);
        rkv_device_unwatch(device);
    }
}

enum rkv_status rkv_device_watch(struct rkv_device *device, struct rkv_loop *loop,
                                 struct rkv_error *error)
{
    device->loop = loop;
    return rkv_loop_watch(loop, device->domain->context->async_fd, POLLIN, on_events, device,
                          &device->watch, error);
}

void rkv_device_unwatch(struct rkv_device *device)
{
    if (device->watch)
        rkv_loop_unwatch(device->loop, device->watch);
    device->watch = NULL;
}
