/* A connection's watch: its subscription, and the WATCH that waits for the next page of events. */
#ifndef RKV_SERVER_NATIVE_WATCH_H
#define RKV_SERVER_NATIVE_WATCH_H

#include "server/frontend/native/handlers.h"

#define RKV_WATCHERS_MAX 32

rkv_handler rkv_handle_watch;

/* These two are for a connection that has a watch. The second leaves a WATCH unanswered. */
void rkv_native_watch_tick(struct rkv_native_connection *connection);
void rkv_native_watch_close(struct rkv_native_connection *connection);

#endif
