/* /metrics, /healthz and /readyz. They answer from before recovery to after the last checkpoint. */
#ifndef RKV_SERVER_MONITOR_H
#define RKV_SERVER_MONITOR_H

#include "server/config/resolve.h"
#include "server/frontend/service.h"

struct rkv_monitor;

/* With no `service`, it begins as starting, and so not ready. `image` may have its listeners. */
enum rkv_status rkv_monitor_open(const struct rkv_config *config,
                                 const struct rkv_addresses *addresses,
                                 const struct rkv_image *image, struct rkv_service *service,
                                 struct rkv_monitor **monitor, struct rkv_error *error);

/* The rest accept NULL. */

void rkv_monitor_serving(struct rkv_monitor *monitor, struct rkv_service *service);

/* On return it has let go of the service. */
void rkv_monitor_stopping(struct rkv_monitor *monitor);

/* From now on, requests wait for the next server. */
void rkv_monitor_save(struct rkv_monitor *monitor, struct rkv_image *image);

void rkv_monitor_close(struct rkv_monitor *monitor);

#endif
