#include "common/verbs/discovery.h"

#include <errno.h>
#include <ifaddrs.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/text.h"

static bool is_routable(const struct sockaddr *address)
{
    if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
        return false;
    return address->sa_family == AF_INET ||
           !IN6_IS_ADDR_LINKLOCAL((const struct in6_addr *)rkv_cm_host(address).data);
}

/* Binding asks the kernel the very question that a listener will, on any kind of fabric. */
enum rkv_status rkv_locate(struct rdma_event_channel *channel, const struct sockaddr *address,
                           struct rkv_device_address *found, struct rkv_error *error)
{
    *found = (struct rkv_device_address){.address = rkv_cm_with_port(address, 0)};
    /* The kernel takes a loopback address for a wildcard. */
    if (rkv_cm_is_loopback(address))
        return RKV_NOT_FOUND;
    struct rdma_cm_id *id;
    if (rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) != 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot look for RDMA devices");
    if (rdma_bind_addr(id, (struct sockaddr *)&found->address) == 0 && id->verbs) {
        struct ibv_port_attr port;
        found->device = id->verbs->device;
        found->port = id->port_num;
        found->active =
            ibv_query_port(id->verbs, id->port_num, &port) == 0 && port.state == IBV_PORT_ACTIVE;
    }
    (void)rdma_destroy_id(id);
    return found->device ? RKV_OK : RKV_NOT_FOUND;
}

enum rkv_status rkv_locate_route(struct rdma_event_channel *channel, const struct sockaddr *peer,
                                 struct rkv_device_address *found, struct rkv_error *error)
{
    /* Connecting a datagram socket only chooses its source. */
    struct sockaddr_storage source, target = rkv_cm_with_port(peer, rkv_cm_port(peer));
    socklen_t bytes = sizeof source;
    int fd = socket(peer->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "cannot look for a route");
    bool routed = connect(fd, (struct sockaddr *)&target, sizeof target) == 0 &&
                  getsockname(fd, (struct sockaddr *)&source, &bytes) == 0;
    close(fd);
    return routed ? rkv_locate(channel, (struct sockaddr *)&source, found, error) : RKV_NOT_FOUND;
}

static enum rkv_status add_address(struct rkv_discovery *discovery,
                                   struct rdma_event_channel *channel,
                                   const struct ifaddrs *interface, struct rkv_error *error)
{
    if (discovery->count == RKV_DISCOVERY_MAX || !is_routable(interface->ifa_addr))
        return RKV_OK;
    struct rkv_device_address found;
    enum rkv_status status = rkv_locate(channel, interface->ifa_addr, &found, error);
    if (status == RKV_OK) {
        rkv_format(found.interface, sizeof found.interface, "%s", interface->ifa_name);
        discovery->found[discovery->count++] = found;
    }
    return status == RKV_NOT_FOUND ? RKV_OK : status;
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
