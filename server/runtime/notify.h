/* Tells a service manager how the server is doing, by the protocol of sd_notify(3). */
#ifndef RKV_SERVER_NOTIFY_H
#define RKV_SERVER_NOTIFY_H

#include <stdbool.h>

#include "common/base/error.h"

/* Sends a state such as "READY=1" to $NOTIFY_SOCKET, if that is set. A failure is only reported. */
void rkv_notify(const char *state);

/* The same with a descriptor, unless that is -1. */
enum rkv_status rkv_notify_with(const char *state, int passed_fd, struct rkv_error *error);

/* Whether this process is the main one of a service of systemd's. */
bool rkv_is_systemd_service(void);

#endif
