/* Keeps a connection's writes in order without holding it up. While a long value is on its way to
 * the disk, later writes wait in line behind its put, and their own long values go to the disk
 * meanwhile. Reads of other keys pass them all. */
#ifndef RKV_SERVER_NATIVE_ORDER_H
#define RKV_SERVER_NATIVE_ORDER_H

#include "server/frontend/native/call.h"

/* A connection's frames are left unread while this many are in line. */
#define RKV_LINED_UP_MAX 64

/* Steps a new write, or puts it in line. */
void rkv_order_start(struct rkv_call *call);

/* Whether a frame must wait until the line is empty. */
bool rkv_order_holds_back(const struct rkv_native_connection *connection,
                          const struct rkv_frame *frame);

/* For a connection that has ended: closes the calls in line that the engine is not working on. */
void rkv_order_close(struct rkv_native_connection *connection);

#endif
