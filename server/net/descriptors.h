/* How the limit on open files is shared, so that clients cannot take what storage needs.
 *
 * The kernel gives out the lowest free number, and none at or above the limit. So if no connection
 * may keep one of the highest numbers, that many descriptors are always there for other uses. */
#ifndef RKV_SERVER_DESCRIPTORS_H
#define RKV_SERVER_DESCRIPTORS_H

#include "common/base/error.h"
#include "server/config/config.h"

#define RKV_METRICS_CONNECTIONS_MAX 64

/* How many connections the metrics port holds. They have their own share, so that a health check
 * is answered while the other ports are full. */
unsigned rkv_descriptors_for_metrics(void);

/* RKV_NO_RESOURCES, with words for the peer, if a connection may not keep this descriptor. */
enum rkv_status rkv_descriptors_admit(const struct rkv_config *config, int fd,
                                      struct rkv_error *error);

/* Once the server has opened all else. Reports a limit that leaves
 * fewer connections than --max-connections, and fails if it leaves none. */
enum rkv_status rkv_descriptors_check(const struct rkv_config *config, struct rkv_error *error);

#endif
