#include "common/verbs/discovery.h"

#include <errno.h>
#include <ifaddrs.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

static bool copy_routable(const struct sockaddr *address, struct sockaddr_storage *copy)
{
    if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6) ||
        rkv_cm_is_loopback(address))
        return false;
    if (address->sa_family == AF_INET) {
        memcpy(copy, address, sizeof(struct sockaddr_in));
        return true;
    }
    memcpy(copy, address, sizeof(struct sockaddr_in6));
    return !IN6_IS_ADDR_LINKLOCAL(&((struct sockaddr_in6 *)copy)->sin6_addr);
}

/* Binding asks the kernel the very question that a listener will, on any kind of fabric. */
static enum rkv_status add_address(struct rkv_discovery *discovery,
                                   struct rdma_event_channel *channel,
                                   const struct ifaddrs *interface, struct rkv_error *error)
{
    struct rkv_device_address found = {0};
    if (discovery->count == RKV_DISCOVERY_MAX ||
        !copy_routable(interface->ifa_addr, &found.address))
        return RKV_OK;
    struct rdma_cm_id *id;
    if (rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) != 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot look for RDMA devices");
    if (rdma_bind_addr(id, (struct sockaddr *)&found.address) == 0 && id->verbs) {
        struct ibv_port_attr port;
        found.device = id->verbs->device;
        found.port = id->port_num;
        found.active =
            ibv_query_port(id->verbs, id->port_num, &port) == 0 && port.state == IBV_PORT_ACTIVE;
        rkv_format(found.interface, sizeof found.interface, "%s", interface->ifa_name);
        discovery->found[discovery->count++] = found;
    }
    (void)rdma_destroy_id(id);
    return RKV_OK;
}

static void add_if_missing(struct rkv_discovery *discovery, struct ibv_device *device)
{
    for (unsigned i = 0; i < discovery->count; i++)
        if (discovery->found[i].device == device)
            return;
    if (discovery->count < RKV_DISCOVERY_MAX)
        discovery->found[discovery->count++].device = device;
}

enum rkv_status rkv_discover(struct rdma_event_channel *channel, struct rkv_discovery **discovery,
                             struct rkv_error *error)
{
    struct rkv_discovery *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory for the list of RDMA devices");
    struct ifaddrs *interfaces;
    made->devices = ibv_get_device_list(NULL);
    if (!made->devices || getifaddrs(&interfaces) != 0) {
        int code = errno;
        rkv_discovery_free(made);
        return rkv_fail_errno(error, RKV_IO, code, "cannot list RDMA devices and their addresses");
    }
    enum rkv_status status = RKV_OK;
    for (const struct ifaddrs *each = interfaces; each && status == RKV_OK; each = each->ifa_next)
        status = add_address(made, channel, each, error);
    freeifaddrs(interfaces);
    if (status != RKV_OK) {
        rkv_discovery_free(made);
        return status;
    }
    for (struct ibv_device **device = made->devices; *device; device++)
        add_if_missing(made, *device);
    *discovery = made;
    return RKV_OK;
}

void rkv_discovery_free(struct rkv_discovery *discovery)
{
    if (discovery && discovery->devices)
        ibv_free_device_list(discovery->devices);
    free(discovery);
}
