/* What dispatch.c calls for each type of frame. */
#ifndef RKV_SERVER_NATIVE_HANDLERS_H
#define RKV_SERVER_NATIVE_HANDLERS_H

#include "server/frontend/native/call.h"

/* Starts the call, or replies to it. Or it returns a failure, described in request.error, which
 * becomes the reply; but RKV_PROTOCOL ends the connection. */
typedef enum rkv_status rkv_handler(struct rkv_call *call, const struct rkv_frame *frame);

/* ---- admin.c, followers.c and scan.c */

rkv_handler rkv_handle_hello, rkv_handle_ping, rkv_handle_stats, rkv_handle_backup, rkv_handle_map,
    rkv_handle_cluster;
rkv_handler rkv_handle_follow, rkv_handle_fetch;
rkv_handler rkv_handle_scan;

/* Replies to another server with a value, which lasts as long as the call. The call has begun a
 * request, which this ends. */
void rkv_send_summed_value(struct rkv_call *call, struct rkv_bytes value, uint64_t digest);

/* ---- repairs.c */

rkv_handler rkv_handle_copy, rkv_handle_repair;

/* ---- control.c */

rkv_handler rkv_handle_control;

/* ---- prefix.c and namespaces.c */

rkv_handler rkv_handle_delete_prefix, rkv_handle_namespaces;

#define RKV_NO_ETCD "this server is in no etcd cluster; start it with --etcd"

/* A failure of any that follow ends the connection. */

enum rkv_status rkv_take_ack(struct rkv_native_connection *connection,
                             const struct rkv_frame *frame, struct rkv_error *error);

/* ---- admission.c */

void rkv_admission_begin(struct rkv_native_connection *connection);

/* For each frame until the connection has some access. The one that gains it is the greeting. */
enum rkv_status rkv_admission_take(struct rkv_native_connection *connection,
                                   const struct rkv_frame *frame, struct rkv_error *error);

/* ---- upload.c */

/* `call` is NULL for a put that is refused already. */
void rkv_upload_open(struct rkv_native_connection *connection, struct rkv_call *call,
                     const struct rkv_frame *frame);
enum rkv_status rkv_upload_take(struct rkv_native_connection *connection,
                                const struct rkv_frame *frame, struct rkv_error *error);

/* Answers the put now, with the message in its request.error, and drops the rest of its pieces. */
void rkv_upload_refuse(struct rkv_native_connection *connection, enum rkv_status status);

#endif
