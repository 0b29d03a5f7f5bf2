/* A take-over, as the new process sees it. */
#ifndef RKV_SERVER_TAKEOVER_SUCCESSOR_H
#define RKV_SERVER_TAKEOVER_SUCCESSOR_H

#include "server/runtime/image.h"
#include "server/takeover/control.h"

/* Has the server at the configuration's socket stop, and gets its image. With no server there, it
 * succeeds and sets neither output. */
enum rkv_status rkv_successor_begin(const struct rkv_config *config, struct rkv_control **control,
                                    struct rkv_image **image, struct rkv_error *error);

/* Tells the old server to exit, or with `failure` to go on, and closes the connection. After a
 * failure, the data directory and the RDMA ports must be free again. Accepts NULL. */
void rkv_successor_end(struct rkv_control *control, const struct rkv_error *failure);

#endif
