/* Long values that arrive on a connection's rails, ahead of their puts. The adapter writes each
 * chunk straight into the arena, in a receive that was posted on it. Nothing is stored until the
 * put comes and claims the value, so a value can be dropped at any time before that. See
 * RKV_FRAME_STAGE. */
#ifndef RKV_SERVER_NATIVE_STAGES_H
#define RKV_SERVER_NATIVE_STAGES_H

#include "server/frontend/native/call.h"

enum rkv_status rkv_stages_take_frame(struct rkv_native_connection *connection,
                                      const struct rkv_frame *frame, struct rkv_error *error);

/* In each turn of a connection that has some: asks for more chunks, and confirms whole values. */
void rkv_stages_advance(struct rkv_native_connection *connection);

/* For a put with RKV_FRAME_STAGED. Gives its value, or NULL if that was dropped. */
enum rkv_status rkv_stages_claim(struct rkv_native_connection *connection,
                                 const struct rkv_frame *frame, struct rkv_pin **pin,
                                 struct rkv_error *error);

/* Whether they hold memory, which only the client can bring to an end. */
bool rkv_stages_await_client(const struct rkv_native_connection *connection);

/* Frees their memory. A client that goes on is told that they are gone. */
void rkv_stages_drop(struct rkv_native_connection *connection);

/* After the peer's release. */
void rkv_stages_close(struct rkv_native_connection *connection);

#endif
