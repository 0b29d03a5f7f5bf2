/* The caller's memory, which adapters then read and write with no copy. */
#include "client/api/client.h"
#include "client/connect/descriptors.h"
#include "client/node/staging.h"

/* Opens the devices that the node will use. Gives that of its connection, with a user counted. */
static struct rkv_open_device *open_devices(struct rkv_node *node)
{
    struct rkv_open_device *device = NULL;
    uint8_t port;
    if (node->rails) {
        rkv_rails_open_more(node->rails, rkv_now_ns());
        device = node->rails->main->device;
        device->users++;
    } else if (node->url.scheme == RKV_SCHEME_RDMA && node->url.address_count) {
        /* With no route now, connecting will say so. */
        (void)rkv_rdma_route(&node->url.addresses->any, node->devices, &device, &port, NULL);
    }
    return device;
}

static bool rails_have_settled(const struct rkv_client *client)
{
    uint64_t now_ns = rkv_now_ns();
    for (unsigned i = 0; i < client->router.count; i++) {
        const struct rkv_rails *rails = client->router.nodes[i]->rails;
        if (rails && rkv_rails_are_coming(rails, now_ns))
            return false;
    }
    return true;
}

enum rkv_status rkv_register(struct rkv_client *client, void *memory, size_t bytes)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    if (!memory || bytes == 0 || bytes > UINTPTR_MAX - (uintptr_t)memory)
        return rkv_fail(rkv_thread_error(), RKV_INVALID,
                        "%zu bytes at %p are no memory to register", bytes, memory);
    struct rkv_router *router = &client->router;
    struct rkv_open_device *needed[RKV_ROUTER_NODES_MAX];
    size_t count = 0;
    rkv_fill_closed_streams();
    for (unsigned i = 0; i < router->count; i++)
        if ((needed[count] = open_devices(router->nodes[i])))
            count++;
    enum rkv_status status = rkv_devices_register(
        &router->devices, (struct rkv_buffer){memory, bytes}, needed, count, rkv_thread_error());
    for (size_t i = 0; i < count; i++)
        needed[i]->users--;
    /* So that even the first long value needs no copy. */
    if (status == RKV_OK && !rails_have_settled(client)) {
        router->awaits_rails = true;
        rkv_drive(client, rails_have_settled, rkv_deadline(client), false);
        router->awaits_rails = false;
    }
    rkv_watch_update(client);
    return status;
}

static bool reads_into(const struct rkv_client_batch *batch, const struct rkv_buffer *region)
{
    for (size_t i = 0; i < batch->task_count; i++) {
        const struct rkv_op *op = batch->tasks[i].op;
        if (batch->tasks[i].ended || op->kind != RKV_OP_GET)
            continue;
        for (size_t j = 0; j < op->buffer_count; j++) {
            if (rkv_region_overlaps(region, op->buffers[j].data, op->buffers[j].size))
                return true;
        }
    }
    return false;
}

enum rkv_status rkv_unregister(struct rkv_client *client, void *memory)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    const struct rkv_buffer *region = rkv_devices_region(&client->router.devices, memory);
    if (!region)
        return rkv_fail(rkv_thread_error(), RKV_INVALID, "no registered memory begins at %p",
                        memory);
    RKV_LIST_EACH (link, &client->running) {
        if (reads_into(rkv_batch_of(link), region))
            return rkv_fail(rkv_thread_error(), RKV_BUSY,
                            "a batch still reads into that memory; reap or cancel it first");
    }
    /* A put that was being sent from there starts again, and is copied. */
    for (unsigned i = 0; i < client->router.count; i++)
        rkv_staging_leave(client->router.nodes[i], region);
    rkv_devices_unregister(&client->router.devices, region);
    rkv_watch_update(client);
    return RKV_OK;
}
