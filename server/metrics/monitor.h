/* /metrics, /healthz and /readyz. They answer from before recovery to after the last checkpoint. */
#ifndef RKV_SERVER_MONITOR_H
#define RKV_SERVER_MONITOR_H

#include "server/config/resolve.h"
#include "server/frontend/service.h"

struct rkv_monitor;

/* It begins as starting, and so not ready. */
enum rkv_status rkv_monitor_open(const struct rkv_config *config,
                                 const struct rkv_addresses *addresses,
                                 struct rkv_monitor **monitor, struct rkv_error *error);

/* The rest accept NULL. */

void rkv_monitor_serving(struct rkv_monitor *monitor, struct rkv_service *service);

/* On return it has let go of the service. */
void rkv_monitor_stopping(struct rkv_monitor *monitor);

void rkv_monitor_close(struct rkv_monitor *monitor);

#endif
