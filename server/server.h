/* The whole server: puts its parts together, and takes them apart. */
#ifndef RKV_SERVER_SERVER_H
#define RKV_SERVER_SERVER_H

#include "server/config/config.h"

struct rkv_server;

/* Returns once it serves. `config` is resolved, and outlives it. The same thread stops it. */
enum rkv_status rkv_server_start(struct rkv_config *config, struct rkv_server **server,
                                 struct rkv_error *error);

/* Reads the secret files again. */
void rkv_server_reload(struct rkv_server *server);

/* Frees it even if the last checkpoint fails. */
enum rkv_status rkv_server_stop(struct rkv_server *server, struct rkv_error *error);

#endif
