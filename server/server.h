/* The whole server: puts its parts together, and takes them apart. */
#ifndef RKV_SERVER_SERVER_H
#define RKV_SERVER_SERVER_H

#include "server/config/config.h"
#include "server/runtime/image.h"

struct rkv_server;

/* Returns once it serves. `config` is resolved, and outlives it. The same thread stops it.
 *
 * `image` is the last server's, or NULL. It is claimed only when little else can fail. With `live`,
 * that server waits to go on, so memory that cannot be loaded is a failure and not an empty cache.
 */
enum rkv_status rkv_server_start(struct rkv_config *config, struct rkv_image *image, bool live,
                                 struct rkv_server **server, struct rkv_error *error);

/* Stops serving, and saves the cache and the listeners. With `live`, a successor is waiting: it
 * gets the Redis connections too, and the pause is kept short. A failure is the disk's. */
enum rkv_status rkv_server_suspend(struct rkv_server *server, struct rkv_image *image, bool live,
                                   struct rkv_error *error);

/* Serves again from that image, with the secrets that it had. Stop it even after a failure. */
enum rkv_status rkv_server_resume(struct rkv_server *server, struct rkv_image *image,
                                  struct rkv_error *error);

/* Reads the secret files again. */
void rkv_server_reload(struct rkv_server *server);

/* Frees it even if the last checkpoint fails. */
enum rkv_status rkv_server_stop(struct rkv_server *server, struct rkv_error *error);

#endif
