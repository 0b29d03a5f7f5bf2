/* The connection manager's events, and the addresses that it deals in. */
#ifndef RKV_COMMON_VERBS_CM_H
#define RKV_COMMON_VERBS_CM_H

#include <netinet/in.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>

#include "common/base/error.h"

#define RKV_SOFT_ROCE_HINT                                                                         \
    "make a soft-RoCE device as root with `modprobe -a rdma_rxe rdma_ucm && rdma link add rxe0 "   \
    "type rxe netdev INTERFACE`"

/* A channel that does not block. RKV_UNSUPPORTED, with the fix, on a machine without RDMA. */
enum rkv_status rkv_cm_open(struct rdma_event_channel **channel, struct rkv_error *error);

/* RKV_NOT_FOUND when none is waiting. Pass each event to rdma_ack_cm_event(), which frees its
 * private data. Until then its id cannot be destroyed, by any thread. */
enum rkv_status rkv_cm_next_event(struct rdma_event_channel *channel, struct rdma_cm_event **event,
                                  struct rkv_error *error);

/* Whether the machine still has the device. */
bool rkv_cm_device_exists(const struct ibv_device *device);

/* Call it for an id whose device is being removed, before destroying the id. librdmacm keeps each
 * device open for good, and the removal of a software device waits until nobody has it open. */
void rkv_cm_let_go(struct rdma_cm_id *id);

static inline struct rkv_bytes rkv_cm_private_data(const struct rdma_cm_event *event)
{
    const struct rdma_conn_param *sent = &event->param.conn;
    return (struct rkv_bytes){sent->private_data, sent->private_data ? sent->private_data_len : 0};
}

/* Before resolving or listening. 0 keeps the machine's default. On RoCE, an accepted connection
 * has its client's class, whatever the listener's is. Returns -1 with errno on failure. */
static inline int rkv_cm_set_traffic_class(struct rdma_cm_id *id, uint8_t traffic_class)
{
    return traffic_class ? rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class,
                                           sizeof traffic_class)
                         : 0;
}

/* These take IPv4 and IPv6 addresses. */

struct sockaddr_storage rkv_cm_with_port(const struct sockaddr *address, uint16_t port);
uint16_t rkv_cm_port(const struct sockaddr *address);
bool rkv_cm_same_host(const struct sockaddr *a, const struct sockaddr *b);
/* The address itself, of 4 or 16 bytes. */
struct rkv_buffer rkv_cm_host(const struct sockaddr *address);

bool rkv_cm_is_loopback(const struct sockaddr *address);
bool rkv_cm_is_wildcard(const struct sockaddr *address);

struct rkv_cm_name {
    char host[INET6_ADDRSTRLEN];
    char text[INET6_ADDRSTRLEN + 8]; /* with the port, as in a URL */
};

struct rkv_cm_name rkv_cm_name(const struct sockaddr *address);

#endif
