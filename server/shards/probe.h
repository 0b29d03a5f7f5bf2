/* One TCP connection to another server, which greets it, asks for its namespaces, and then only
 * waits for it to end. Each call gives RKV_CANCELLED as soon as `cancel_fd` is readable. */
#ifndef RKV_SERVER_SHARDS_PROBE_H
#define RKV_SERVER_SHARDS_PROBE_H

#include "common/transport/transport.h"

/* What a server says of itself. It cannot change while the server runs, unless it is `leased`. */
struct rkv_greeting {
    uint64_t boot_id;
    bool leased;  /* a member of an etcd cluster */
    bool has_map; /* if not, and unless it is leased, it takes every key */
    struct rkv_membership cluster;
};

struct rkv_credentials {
    const char *secret_file;  /* or empty */
    struct rkv_tls_files tls; /* in use if it has a certificate */
};

/* RKV_UNAVAILABLE if nothing takes the connection. Once something has, it waits for the greeting
 * with no limit: a server that is reading its log greets when it has done so. */
enum rkv_status rkv_probe_open(const struct sockaddr *address, const char *host,
                               const struct rkv_credentials *credentials, int cancel_fd,
                               struct rkv_transport **transport, struct rkv_greeting *greeting,
                               struct rkv_error *error);

enum rkv_status rkv_probe_ask_catalog(struct rkv_transport *transport, int cancel_fd,
                                      struct rkv_catalog *catalog);

/* Waits until the connection has ended, and frees it. */
void rkv_probe_await_end(struct rkv_transport *transport, int cancel_fd);

#endif
