/* Checks each frame, and starts what it asks for. Arguments that a caller could get wrong earn an
 * error reply; a frame that no client library would send ends the connection. */
#ifndef RKV_SERVER_NATIVE_DISPATCH_H
#define RKV_SERVER_NATIVE_DISPATCH_H

#include "server/frontend/native/handlers.h"

enum rkv_status rkv_dispatch(struct rkv_native_connection *connection,
                             const struct rkv_frame *frame, struct rkv_error *error);

/* NULL for a type that no client sends. */
const char *rkv_frame_name(unsigned type);

#endif
