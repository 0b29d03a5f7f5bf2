/* Where a server is, and which ways to reach it are allowed. */
#ifndef RKV_CLIENT_URL_H
#define RKV_CLIENT_URL_H

#include <netinet/in.h>

#include "common/cluster/map.h"
#include "common/format/namespace.h"
#include "common/transport/name_query.h"

#define RKV_URL_ADDRESSES_MAX 8
#define RKV_SOCKET_PATH_BYTES 108 /* with its terminator */

enum rkv_scheme {
    RKV_SCHEME_BEST,
    RKV_SCHEME_RDMA,
    RKV_SCHEME_TCP,
    RKV_SCHEME_TLS,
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
    uint64_t asked_ns; /* when the latest lookup of its name began, or 0 */
};

/* Which copies of a shard a client reads from. */
enum rkv_read_source {
    RKV_READS_PRIMARY,
    RKV_READS_REPLICA,
    RKV_READS_ANY,
};

/* As an address has it, after "reads=". */
const char *rkv_read_source_name(enum rkv_read_source source);

struct rkv_url_list {
    struct rkv_url *urls; /* for the caller to free, after a failure too */
    unsigned count;
    bool alone;                               /* one server, even if it is a shard */
    struct rkv_namespace_name namespace_name; /* empty for the default one */
    enum rkv_read_source reads;
};

/* A whole address, as users write it. `list` starts as zeros. */
enum rkv_status rkv_url_list_parse(const char *text, struct rkv_url_list *list,
                                   struct rkv_error *error);

/* The length of a whole address without its parameters, such as ?namespace=NAME. */
size_t rkv_url_bytes_before_namespace(const char *text);

void rkv_url_of_shard(enum rkv_scheme scheme, const struct rkv_shard *shard, struct rkv_url *url);

/* One server's. */
enum rkv_status rkv_url_parse(const char *text, struct rkv_url *url, struct rkv_error *error);

/* By name and port, whatever the schemes. */
bool rkv_url_same_server(const struct rkv_url *a, const struct rkv_url *b);

/* Whether the two were resolved to some address in common. */
bool rkv_url_shares_address(const struct rkv_url *a, const struct rkv_url *b);

bool rkv_url_has_address(const struct rkv_url *url, const union rkv_address *address);

/* Whether its host is a name, whose addresses can change, and not an address or a path. */
bool rkv_url_has_name(const struct rkv_url *url);

/* Takes the addresses that a lookup has found. The first one stays first if it is among them, since
 * a name may stand for several shards. After a failure the old ones stay. */
enum rkv_status rkv_url_adopt(struct rkv_url *url, const struct rkv_name_query *query,
                              struct rkv_error *error);

/* Waits for the addresses; for a name, no longer than until the deadline. */
enum rkv_status rkv_url_resolve_by(struct rkv_url *url, uint64_t deadline_ns,
                                   struct rkv_error *error);

/* The same, for as long as the system's resolver takes. */
enum rkv_status rkv_url_resolve(struct rkv_url *url, struct rkv_error *error);

#endif
