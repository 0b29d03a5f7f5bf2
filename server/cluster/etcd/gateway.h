/* Requests to etcd's HTTP gateway, at whichever endpoint answers. A request goes first to the one
 * that answered last. If that fails, or is silent for a moment, the next is asked as well, and the
 * first answer counts. So etcd may see a request more than once, and even after the call is over.
 */
#ifndef RKV_SERVER_CLUSTER_ETCD_GATEWAY_H
#define RKV_SERVER_CLUSTER_ETCD_GATEWAY_H

#include <jansson.h>

#include "common/cluster/map.h"
#include "server/cluster/etcd/options.h"

#define RKV_ENDPOINTS_MAX 9

struct rkv_gateway;

struct rkv_gateway_request {
    const char *path; /* such as "kv/txn" */
    const char *body;
    const char *token;    /* or NULL */
    unsigned patience_ms; /* before another endpoint is asked too */
    uint64_t deadline_ns;
};

/* The URLs, and that the files for TLS suit them. It reads no file. */
enum rkv_status rkv_gateway_check(const struct rkv_registry_options *options,
                                  struct rkv_error *error);

/* It uses the endpoints and the files for TLS. */
enum rkv_status rkv_gateway_open(const struct rkv_registry_options *options,
                                 struct rkv_gateway **gateway, struct rkv_error *error);

/* Accepts NULL. */
void rkv_gateway_close(struct rkv_gateway *gateway);

/* With RKV_OK the caller owns *reply, and *asked_ns is from before the answered request went out.
 * etcd's refusals are RKV_DENIED, RKV_NOT_FOUND, RKV_FULL and RKV_INVALID, with its words in the
 * error. */
enum rkv_status rkv_gateway_post(struct rkv_gateway *gateway,
                                 const struct rkv_gateway_request *request, json_t **reply,
                                 uint64_t *asked_ns, struct rkv_error *error);

#endif
