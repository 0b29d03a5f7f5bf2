/* A small read-only HTTP server on a thread of its own, so that no client delays a worker. */
#ifndef RKV_SERVER_HTTP_H
#define RKV_SERVER_HTTP_H

#include <stdio.h>

#include "server/config/resolve.h"
#include "server/runtime/image.h"

struct rkv_http;

struct rkv_http_options {
    const struct rkv_config *config;       /* says who may connect; it outlives the server */
    const struct rkv_addresses *addresses; /* their ports are ignored */
    const struct rkv_image *image;         /* or NULL; it may have the listeners */
    uint16_t port;
    uint64_t request_ms; /* how long a connection may last, up to 10 s */
    /* Writes the body for a GET of `path`, and returns the HTTP status. It may change *type. */
    unsigned (*answer)(void *context, const char *path, FILE *body, const char **type);
    void *context;
};

enum rkv_status rkv_http_start(const struct rkv_http_options *options, struct rkv_http **http,
                               struct rkv_error *error);

/* Stops accepting, has a moment for the requests that have begun, and gives its listeners to the
 * image. It can then only be stopped. */
void rkv_http_save(struct rkv_http *http, struct rkv_image *image);

/* Accepts NULL. */
void rkv_http_stop(struct rkv_http *http);

#endif
