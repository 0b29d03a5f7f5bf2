/* An image in systemd's file descriptor store, where it outlasts a restart of the service. */
#ifndef RKV_SERVER_TAKEOVER_FD_STORE_H
#define RKV_SERVER_TAKEOVER_FD_STORE_H

#include "server/config/config.h"
#include "server/runtime/image.h"

/* A failure of any of these is only reported, and costs the cache. */

/* The image to suspend the server into, or NULL if the service manager has no store. */
struct rkv_image *rkv_fd_store_begin(const struct rkv_config *config);
void rkv_fd_store_put(struct rkv_image *image);

/* The last server's image, less what the settings no longer suit; or NULL. */
struct rkv_image *rkv_fd_store_get(const struct rkv_config *config);

/* Once the server has started. Until then, another try may use the image. */
void rkv_fd_store_clear(void);

#endif
