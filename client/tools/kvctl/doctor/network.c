/* The devices' ports, their interfaces, and the route to a server. */
#include <errno.h>
#include <glob.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "client/tools/kvctl/doctor/doctor.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define DEVICES "/sys/class/infiniband/"
#define ROCE_HEADER_BYTES 60 /* IPv4, UDP, transport headers and the checksum */

/* An iWARP port's GID begins with its interface's MAC address. Empty if none has that. */
static struct rkv_file_line interface_by_gid(const char *device, unsigned port)
{
    struct rkv_file_line name = {0},
                         gid = rkv_doctor_file(DEVICES "%s/ports/%u/gids/0", device, port);
    char mac[32];
    const char *digits = gid.text;
    rkv_format(mac, sizeof mac, "%.2s:%.2s:%.2s:%.2s:%.2s:%.2s", digits, digits + 2, digits + 5,
               digits + 7, digits + 10, digits + 12);
    glob_t found = {0};
    bool listed = *digits && glob("/sys/class/net/*", 0, NULL, &found) == 0;
    for (size_t i = 0; listed && !*name.text && i < found.gl_pathc; i++)
        if (strcmp(rkv_doctor_file("%s/address", found.gl_pathv[i]).text, mac) == 0)
            rkv_format(name.text, sizeof name.text, "%s", basename(found.gl_pathv[i]));
    globfree(&found);
    return name;
}

static struct rkv_file_line interface_of(const char *device, unsigned port)
{
    struct rkv_file_line name =
        rkv_doctor_file(DEVICES "%s/ports/%u/gid_attrs/ndevs/0", device, port);
    if (!*name.text)
        name = rkv_doctor_file(DEVICES "%s/parent", device);
    if (!*name.text)
        name = interface_by_gid(device, port);
    if (*name.text)
        return name;
    char pattern[256];
    glob_t found = {0};
    rkv_format(pattern, sizeof pattern, DEVICES "%s/device/net/*", device);
    bool named = glob(pattern, 0, NULL, &found) == 0 && port <= found.gl_pathc;
    rkv_format(name.text, sizeof name.text, "%s",
               named ? basename(found.gl_pathv[port - 1]) : "INTERFACE");
    globfree(&found);
    return name;
}

static bool is_soft_roce(struct ibv_device *device)
{
    return *rkv_doctor_file(DEVICES "%s/parent", ibv_get_device_name(device)).text;
}

static bool confines_soft_roce(void)
{
    struct utsname system;
    RKV_ASSERT(uname(&system) == 0);
    char *rest;
    long major = strtol(system.release, &rest, 10);
    return major < 7 || (major == 7 && strtol(rest + (*rest == '.'), NULL, 10) < 1);
}

static bool check_namespace(struct rkv_doctor *doctor)
{
    /* The kernel shows this setting to the first namespace alone. */
    if (access("/proc/sys/net/core/netdev_max_backlog", F_OK) == 0) {
        rkv_doctor_say(doctor, RKV_PASSED, "namespace", "the host's network namespace");
        return true;
    }
    bool confined = false;
    for (unsigned i = 0; i < doctor->discovery->count; i++) {
        const struct rkv_device_address *found = &doctor->discovery->found[i];
        if (found->address.ss_family == AF_UNSPEC)
            continue;
        if (!is_soft_roce(found->device) || !confines_soft_roce()) {
            rkv_doctor_say(doctor, RKV_PASSED, "namespace", "not the host's, but it has %s of %s",
                           found->interface, ibv_get_device_name(found->device));
            return true;
        }
        confined = true;
    }
    rkv_doctor_say(doctor, RKV_FAILED, "namespace", "this is not the host's network namespace, %s",
                   confined ? "the only one where this kernel's soft-RoCE carries traffic"
                            : "and none of its addresses leads to an RDMA device");
    rkv_doctor_prescribe(doctor, RKV_FIX_NAMESPACE, "");
    return false;
}

static unsigned payload_bytes(const struct ibv_port_attr *port)
{
    return 128U << port->active_mtu;
}

static void check_mtu(struct rkv_doctor *doctor, const char *name, const char *interface,
                      const struct ibv_port_attr *port)
{
    bool small = port->link_layer == IBV_LINK_LAYER_ETHERNET && port->active_mtu < port->max_mtu;
    rkv_doctor_say(doctor, small ? RKV_WARNED : RKV_PASSED, "mtu", "%s: packets carry %u B%s", name,
                   payload_bytes(port), small ? ", less than the device could send" : "");
    if (small)
        rkv_doctor_prescribe(doctor, RKV_FIX_SMALL_MTU, interface);
}

static void skip(struct rkv_doctor *doctor, size_t first, const char *reason)
{
    static const char *const checks[] = {"namespace", "port", "address", "mtu"};
    for (size_t i = first; i < RKV_COUNT(checks); i++)
        rkv_doctor_say(doctor, RKV_SKIPPED, checks[i], "%s", reason);
}

/* A fault of one port fails the check only if no other is `spare`. */
static void check_port(struct rkv_doctor *doctor, struct ibv_context *context, uint8_t number,
                       bool spare)
{
    enum rkv_verdict fault = spare ? RKV_WARNED : RKV_FAILED;
    const char *device = ibv_get_device_name(context->device);
    struct rkv_file_line interface = interface_of(device, number);
    char name[256];
    rkv_format(name, sizeof name, "%s port %u (%s)", device, number, interface.text);
    struct ibv_port_attr port = {0};
    if (ibv_query_port(context, number, &port) != 0 || port.state != IBV_PORT_ACTIVE) {
        rkv_doctor_say(doctor, fault, "port", "%s is not active: %s", name,
                       ibv_port_state_str(port.state));
        rkv_doctor_prescribe(doctor, RKV_FIX_PORT, interface.text);
        skip(doctor, 2, "that port must be active first");
        return;
    }
    rkv_doctor_say(doctor, RKV_PASSED, "port", "%s is active", name);

    char addresses[512];
    size_t used = 0;
    for (unsigned i = 0; i < doctor->discovery->count; i++) {
        const struct rkv_device_address *found = &doctor->discovery->found[i];
        if (found->port == number && strcmp(ibv_get_device_name(found->device), device) == 0)
            used += rkv_format(addresses + used, sizeof addresses - used, "%s%s", used ? ", " : "",
                               rkv_cm_name((const struct sockaddr *)&found->address).host);
    }
    rkv_doctor_say(doctor, used ? RKV_PASSED : fault, "address", "%s has %s", name,
                   used ? addresses : "no IP address");
    if (!used)
        rkv_doctor_prescribe(doctor, RKV_FIX_ADDRESS, interface.text);
    check_mtu(doctor, name, interface.text, &port);
}

bool rkv_doctor_check_ports(struct rkv_doctor *doctor)
{
    if (!doctor->discovery) {
        skip(doctor, 0, "it needs the modules, a device and its provider");
        return false;
    }
    if (!check_namespace(doctor)) {
        skip(doctor, 1, "it needs the device's namespace");
        return false;
    }
    bool fit = false;
    for (unsigned i = 0; i < doctor->discovery->count; i++)
        fit |= doctor->discovery->found[i].active;
    for (struct ibv_device **device = doctor->discovery->devices; *device; device++) {
        struct ibv_context *context = ibv_open_device(*device);
        struct ibv_device_attr attributes;
        if (context && ibv_query_device(context, &attributes) == 0)
            for (unsigned port = 1; port <= attributes.phys_port_cnt; port++)
                check_port(doctor, context, (uint8_t)port, fit);
        else
            rkv_doctor_say(doctor, fit ? RKV_WARNED : RKV_FAILED, "port", "%s does not open",
                           ibv_get_device_name(*device));
        if (context)
            (void)ibv_close_device(context);
    }
    return fit;
}

struct route {
    struct sockaddr_storage source;
    int mtu;
};

/* Connecting a datagram socket sends nothing. Returns an errno value. */
static int find_route(const struct sockaddr *server, struct route *route)
{
    bool six = server->sa_family == AF_INET6;
    socklen_t source_bytes = sizeof route->source, mtu_bytes = sizeof route->mtu;
    int fd = socket(server->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0), code = 0;
    if (fd < 0)
        return errno;
    if (connect(fd, server, six ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in)) ||
        getsockname(fd, (struct sockaddr *)&route->source, &source_bytes) ||
        getsockopt(fd, six ? IPPROTO_IPV6 : IPPROTO_IP, six ? IPV6_MTU : IP_MTU, &route->mtu,
                   &mtu_bytes))
        code = errno;
    close(fd);
    return code;
}

static bool check_path(struct rkv_doctor *doctor, const struct rkv_device_address *found,
                       const struct route *route, const char *host)
{
    const char *device = ibv_get_device_name(found->device);
    struct ibv_port_attr port = {0};
    struct ibv_context *context = ibv_open_device(found->device);
    bool known = context && ibv_query_port(context, found->port, &port) == 0;
    if (context)
        (void)ibv_close_device(context);
    if (!known || !found->active) {
        rkv_doctor_say(doctor, RKV_FAILED, "port", "the route to %s uses %s, which is not active",
                       host, device);
        rkv_doctor_prescribe(doctor, RKV_FIX_PORT, found->interface);
        return false;
    }
    rkv_doctor_say(doctor, RKV_PASSED, "address", "the route to %s uses %s (%s)", host, device,
                   found->interface);
    bool roce = port.link_layer == IBV_LINK_LAYER_ETHERNET &&
                found->device->transport_type == IBV_TRANSPORT_IB;
    if (!roce || (unsigned)route->mtu >= payload_bytes(&port) + ROCE_HEADER_BYTES)
        return true;
    rkv_doctor_say(doctor, RKV_FAILED, "mtu",
                   "the route to %s has an MTU of %d, but %s sends packets of %u B and more", host,
                   route->mtu, device, payload_bytes(&port));
    rkv_doctor_prescribe(doctor, RKV_FIX_PATH_MTU, found->interface);
    return false;
}

const struct rkv_device_address *rkv_doctor_check_route(struct rkv_doctor *doctor,
                                                        const struct sockaddr *server)
{
    struct rkv_cm_name name = rkv_cm_name(server);
    struct route route = {0};
    struct rkv_error error;
    int code = find_route(server, &route);
    if (code) {
        rkv_fail_errno(&error, RKV_IO, code, "there is no route to %s", name.host);
    } else {
        struct rkv_cm_name source = rkv_cm_name((const struct sockaddr *)&route.source);
        for (unsigned i = 0; i < doctor->discovery->count; i++) {
            const struct rkv_device_address *found = &doctor->discovery->found[i];
            if (found->address.ss_family == server->sa_family &&
                strcmp(rkv_cm_name((const struct sockaddr *)&found->address).host, source.host) ==
                    0)
                return check_path(doctor, found, &route, name.host) ? found : NULL;
        }
        rkv_fail(&error, RKV_IO, "the route to %s leaves from %s, which no RDMA device has",
                 name.host, source.host);
    }
    rkv_doctor_say(doctor, RKV_FAILED, "address", "%s", error.text);
    rkv_doctor_prescribe(doctor, RKV_FIX_ROUTE, name.host);
    return NULL;
}
