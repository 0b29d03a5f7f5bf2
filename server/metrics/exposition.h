/* The server's figures, in Prometheus's text format. docs/reference/monitoring.md lists them. */
#ifndef RKV_SERVER_EXPOSITION_H
#define RKV_SERVER_EXPOSITION_H

#include <stdio.h>

#include "server/frontend/stats.h"

/* `service` is NULL while there is none. The stream keeps failures. */
void rkv_expose(struct rkv_service *service, bool ready, FILE *out);

#endif
