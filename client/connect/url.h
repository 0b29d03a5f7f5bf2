/* Where a server is, and which ways to reach it are allowed. */
#ifndef RKV_CLIENT_URL_H
#define RKV_CLIENT_URL_H

#include <netinet/in.h>

#include "common/cluster/map.h"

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

struct rkv_url_list {
    struct rkv_url *urls; /* for the caller to free, after a failure too */
    unsigned count;
    bool alone; /* one server, even if it is a shard */
};

/* A whole address, as users write it. `list` starts as zeros. */
enum rkv_status rkv_url_list_parse(const char *text, struct rkv_url_list *list,
                                   struct rkv_error *error);

void rkv_url_of_shard(enum rkv_scheme scheme, const struct rkv_shard *shard, struct rkv_url *url);

/* One server's. */
enum rkv_status rkv_url_parse(const char *text, struct rkv_url *url, struct rkv_error *error);

/* By name and port, whatever the schemes. */
bool rkv_url_same_server(const struct rkv_url *a, const struct rkv_url *b);

/* Whether the two were resolved to some address in common. */
bool rkv_url_shares_address(const struct rkv_url *a, const struct rkv_url *b);

/* For a host name, this takes as long as the system's resolver does. */
enum rkv_status rkv_url_resolve(struct rkv_url *url, struct rkv_error *error);

#endif
