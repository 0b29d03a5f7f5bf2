/* Calls to etcd as one user. It logs in when it has no token, or etcd no longer takes the token. */
#ifndef RKV_SERVER_CLUSTER_ETCD_CLIENT_H
#define RKV_SERVER_CLUSTER_ETCD_CLIENT_H

#include "server/cluster/etcd/gateway.h"

struct rkv_etcd {
    struct rkv_gateway *gateway;
    const char *user, *password_file;
    bool logged_in;
    char *token;              /* NULL if etcd asks for none */
    uint64_t next_login_ns;   /* after a refusal, */
    struct rkv_error refusal; /* which this repeats until then */

    /* Of the latest answer. */
    uint64_t asked_ns;
    uint64_t revision;
};

/* As rkv_registry_check(). The options must pass it before they are opened. */
enum rkv_status rkv_etcd_check(const struct rkv_registry_options *options, struct rkv_error *error);

enum rkv_status rkv_etcd_open(struct rkv_etcd *etcd, const struct rkv_registry_options *options,
                              struct rkv_error *error);
void rkv_etcd_close(struct rkv_etcd *etcd);

/* Takes `request`, where NULL means that memory ran out. The caller frees *reply, which is NULL
 * after a failure. The statuses are those of rkv_gateway_post(). */
enum rkv_status rkv_etcd_call(struct rkv_etcd *etcd, const char *path, json_t *request,
                              uint64_t deadline_ns, json_t **reply, struct rkv_error *error);

/* What a member of etcd says of itself, for the caller to free; NULL if none will say. A refusal
 * costs no login, since etcd may keep this for its administrators. */
json_t *rkv_etcd_status(struct rkv_etcd *etcd, uint64_t deadline_ns);

/* Keys and values travel in base64. NULL in gives NULL out. */
json_t *rkv_etcd_encode(const char *text);

/* The "value" of one of etcd's pairs, whose data the caller frees. */
enum rkv_status rkv_etcd_decode(const json_t *pair, struct rkv_bytes *value,
                                struct rkv_error *error);

#endif
