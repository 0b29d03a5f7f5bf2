/* The whole server: puts its parts together, and takes them apart. */
#ifndef RKV_SERVER_SERVER_H
#define RKV_SERVER_SERVER_H

#include "server/config/config.h"
#include "server/runtime/image.h"

struct rkv_server;

/* What a server starts after. */
enum rkv_start {
    RKV_AFTER_STOP, /* or a crash, or nothing */
    /* It waits to go on, so memory that cannot be loaded is a failure and not an empty cache. */
    RKV_AFTER_PREDECESSOR,
    /* It was to be taken over, and is gone or going. */
    RKV_AFTER_LOST_PREDECESSOR,
    RKV_AFTER_FAILED_SUCCESSOR, /* for rkv_server_resume() alone */
};

/* Returns once it serves. `config` is resolved, and outlives it. The same thread stops it.
 *
 * `image` is the last server's, or NULL. It is claimed only when little else can fail. */
enum rkv_status rkv_server_start(struct rkv_config *config, struct rkv_image *image,
                                 enum rkv_start start, struct rkv_server **server,
                                 struct rkv_error *error);

/* Stops serving, and saves the cache and the listeners. With `live`, a successor is waiting: it
 * gets the Redis connections too, and the pause is kept short. A failure is the disk's. */
enum rkv_status rkv_server_suspend(struct rkv_server *server, struct rkv_image *image, bool live,
                                   struct rkv_error *error);

/* Serves again from that image, with the secrets that it had. Stop it even after a failure. */
enum rkv_status rkv_server_resume(struct rkv_server *server, struct rkv_image *image,
                                  struct rkv_error *error);

/* Reads the secrets and the TLS files again. */
void rkv_server_reload(struct rkv_server *server);

/* Frees it even if the last checkpoint fails. */
enum rkv_status rkv_server_stop(struct rkv_server *server, struct rkv_error *error);

#endif
