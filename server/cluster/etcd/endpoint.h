/* One URL of etcd's, with at most one request in flight. gateway.c chooses among them. */
#ifndef RKV_SERVER_CLUSTER_ETCD_ENDPOINT_H
#define RKV_SERVER_CLUSTER_ETCD_ENDPOINT_H

#include <curl/curl.h>
#include <jansson.h>

#include "common/cluster/map.h"
#include "server/cluster/etcd/options.h"

#define RKV_ETCD_REPLY_BYTES_MAX (4 << 20)

struct rkv_endpoint {
    char url[RKV_SHARD_NAME_BYTES + sizeof "https://"];
    CURL *curl;
    char *received;
    size_t size;
    char curl_error[CURL_ERROR_SIZE];
};

/* The endpoint starts as zeros. This checks the URL and sets `url`, and needs no closing. */
enum rkv_status rkv_endpoint_name(struct rkv_endpoint *endpoint, struct rkv_bytes url,
                                  const struct rkv_registry_options *options,
                                  struct rkv_error *error);

/* From then on it must not move, and needs closing even if this fails. */
enum rkv_status rkv_endpoint_open(struct rkv_endpoint *endpoint,
                                  const struct rkv_registry_options *options,
                                  struct rkv_error *error);
void rkv_endpoint_close(struct rkv_endpoint *endpoint);

/* Readies `curl` to be run. The body and headers must outlast the request. */
bool rkv_endpoint_prepare(struct rkv_endpoint *endpoint, const char *path, const char *body,
                          struct curl_slist *headers);

/* What came of it. Besides an answer or a refusal, as for rkv_gateway_post(): RKV_BUSY if etcd is
 * there but cannot answer just now, and RKV_UNAVAILABLE if it is not. */
enum rkv_status rkv_endpoint_result(struct rkv_endpoint *endpoint, CURLcode code, json_t **reply,
                                    struct rkv_error *error);

#endif
