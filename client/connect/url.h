/* Where a server is, and which ways to reach it are allowed. */
#ifndef RKV_CLIENT_URL_H
#define RKV_CLIENT_URL_H

#include <netinet/in.h>

#include "common/base/error.h"

#define RKV_URL_ADDRESSES_MAX 8
#define RKV_SOCKET_PATH_BYTES 108 /* with its terminator */

enum rkv_scheme {
    RKV_SCHEME_BEST,
    RKV_SCHEME_RDMA,
    RKV_SCHEME_TCP,
    RKV_SCHEME_LOCAL,
};

union rkv_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct rkv_url {
    enum rkv_scheme scheme;
    char text[288];  /* for messages */
    char place[256]; /* the host, or the socket's path */
    uint16_t port;
    size_t address_count; /* set by rkv_url_resolve() */
    union rkv_address addresses[RKV_URL_ADDRESSES_MAX];
};

enum rkv_status rkv_url_parse(const char *text, struct rkv_url *url, struct rkv_error *error);

/* For a host name, this takes as long as the system's resolver does. */
enum rkv_status rkv_url_resolve(struct rkv_url *url, struct rkv_error *error);

#endif
