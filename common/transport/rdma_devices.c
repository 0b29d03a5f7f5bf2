#include "common/transport/rdma_devices.h"

#include <stdlib.h>

static void close_device(const struct rkv_devices *devices, struct rkv_open_device *device,
                         bool inherited)
{
    for (size_t i = 0; i < devices->region_count; i++)
        (inherited ? rkv_region_abandon : rkv_region_close)(device->regions[i]);
    (inherited ? rkv_domain_abandon : rkv_domain_close)(device->domain);
    free(device);
}

void rkv_devices_close(struct rkv_devices *devices, bool inherited)
{
    for (struct rkv_open_device *device; (device = devices->first);) {
        devices->first = device->next;
        close_device(devices, device, inherited);
    }
    free(devices->regions);
    *devices = (struct rkv_devices){0};
}

static enum rkv_status pin(const struct rkv_devices *devices, struct rkv_open_device *device,
                           size_t index, struct rkv_error *error)
{
    struct rkv_buffer memory = devices->regions[index];
    if (device->regions[index] || device->failed)
        return RKV_OK;
    return rkv_region_borrow(device->domain, memory.data, memory.size, RKV_REGION_LANDING,
                             &device->regions[index], error);
}

/* Pins what the device lacks. `why` may be NULL. */
static void complete(const struct rkv_devices *devices, struct rkv_open_device *device,
                     struct rkv_error *why)
{
    device->incomplete = false;
    for (size_t i = 0; i < devices->region_count && !device->incomplete; i++)
        device->incomplete = pin(devices, device, i, why) != RKV_OK;
}

/* After memory was unlocked, there may be room. */
static void complete_all(const struct rkv_devices *devices)
{
    for (struct rkv_open_device *device = devices->first; device; device = device->next)
        if (device->incomplete)
            complete(devices, device, NULL);
}

enum rkv_status rkv_devices_take(struct rkv_devices *devices, struct ibv_device *verbs,
                                 struct rkv_open_device **device, struct rkv_error *error)
{
    for (struct rkv_open_device *each = devices->first; each; each = each->next)
        if (!each->failed && each->domain->context->device == verbs) {
            each->users++;
            *device = each;
            return RKV_OK;
        }
    struct rkv_open_device *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for an RDMA device");
    enum rkv_status status = rkv_domain_open(verbs, &made->domain, error);
    if (status != RKV_OK) {
        free(made);
        return status;
    }
    complete(devices, made, &devices->warning);
    made->users = 1;
    made->next = devices->first;
    *device = devices->first = made;
    return RKV_OK;
}

void rkv_devices_tidy(struct rkv_devices *devices)
{
    for (struct rkv_open_device **link = &devices->first, *device; (device = *link);) {
        if (device->users || (devices->region_count && !device->failed &&
                              rkv_cm_device_exists(device->domain->context->device))) {
            link = &device->next;
            continue;
        }
        *link = device->next;
        close_device(devices, device, false);
        complete_all(devices);
    }
}

enum rkv_status rkv_devices_register(struct rkv_devices *devices, struct rkv_buffer memory,
                                     struct rkv_open_device *const *needed, size_t needed_count,
                                     struct rkv_error *error)
{
    rkv_devices_tidy(devices);
    size_t index = devices->region_count;
    for (size_t i = 0; i < index; i++)
        if (rkv_region_overlaps(&devices->regions[i], memory.data, memory.size))
            return rkv_fail(error, RKV_INVALID, "some of that memory is registered already");
    if (index == RKV_REGIONS_MAX)
        return rkv_fail(error, RKV_NO_RESOURCES,
                        "%d regions are registered, the limit; register a whole pool at once",
                        RKV_REGIONS_MAX);
    struct rkv_buffer *regions = realloc(devices->regions, (index + 1) * sizeof *regions);
    if (!regions)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory to note a region");
    devices->regions = regions;
    regions[devices->region_count++] = memory;
    for (size_t i = 0; i < needed_count; i++) {
        enum rkv_status status = pin(devices, needed[i], index, error);
        if (status == RKV_OK)
            continue;
        if (devices->first->next)
            rkv_fail_within(error, status, "each RDMA device locks it anew (see RDMAKV_RAILS)");
        rkv_devices_unregister(devices, &regions[index]);
        return status;
    }
    for (struct rkv_open_device *device = devices->first; device; device = device->next)
        if (!device->incomplete)
            device->incomplete = pin(devices, device, index, &devices->warning) != RKV_OK;
    return RKV_OK;
}

const struct rkv_buffer *rkv_devices_region(const struct rkv_devices *devices, const void *memory)
{
    for (size_t i = 0; i < devices->region_count; i++)
        if (devices->regions[i].data == memory)
            return &devices->regions[i];
    return NULL;
}

void rkv_devices_unregister(struct rkv_devices *devices, const struct rkv_buffer *region)
{
    size_t index = (size_t)(region - devices->regions), last = --devices->region_count;
    devices->regions[index] = devices->regions[last];
    for (struct rkv_open_device *device = devices->first; device; device = device->next) {
        rkv_region_close(device->regions[index]);
        device->regions[index] = device->regions[last];
        device->regions[last] = NULL;
    }
    complete_all(devices);
}

size_t rkv_devices_find(const struct rkv_devices *devices, struct rkv_bytes bytes)
{
    for (size_t i = 0; i < devices->region_count; i++) {
        const struct rkv_buffer *region = &devices->regions[i];
        uintptr_t offset = (uintptr_t)bytes.data - (uintptr_t)region->data;
        if (offset < region->size && bytes.size <= region->size - offset)
            return i;
    }
    return RKV_REGIONS_MAX;
}
