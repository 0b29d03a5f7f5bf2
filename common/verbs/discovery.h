/* Which RDMA devices this machine has, and the IP addresses that lead to them. */
#ifndef RKV_COMMON_VERBS_DISCOVERY_H
#define RKV_COMMON_VERBS_DISCOVERY_H

#include <net/if.h>

#include "common/verbs/cm.h"

#define RKV_DISCOVERY_MAX 256 /* more are left out */

/* One address of one port, or a device that has no address. */
struct rkv_device_address {
    struct ibv_device *device;
    struct sockaddr_storage address; /* with port 0; of family AF_UNSPEC if it has none */
    char interface[IF_NAMESIZE];
    uint8_t port;
    bool active;
};

struct rkv_discovery {
    struct ibv_device **devices; /* ends with NULL */
    unsigned count;
    struct rkv_device_address found[RKV_DISCOVERY_MAX];
};

/* The device and port that have one of this machine's addresses, with no `interface`. RKV_NOT_FOUND
 * if none has. Sends nothing. */
enum rkv_status rkv_locate(struct rdma_event_channel *channel, const struct sockaddr *address,
                           struct rkv_device_address *found, struct rkv_error *error);

/* The same for the address from which this machine's routes reach `peer`. */
enum rkv_status rkv_locate_route(struct rdma_event_channel *channel, const struct sockaddr *peer,
                                 struct rkv_device_address *found, struct rkv_error *error);

/* Leaves out loopback and link-local addresses. Sends nothing. */
enum rkv_status rkv_discover(struct rdma_event_channel *channel, struct rkv_discovery **discovery,
                             struct rkv_error *error);

/* Accepts NULL. */
void rkv_discovery_free(struct rkv_discovery *discovery);

#endif
