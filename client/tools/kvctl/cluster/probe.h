/* Asking a member about itself, which works while etcd does not. */
#ifndef RKV_KVCTL_CLUSTER_PROBE_H
#define RKV_KVCTL_CLUSTER_PROBE_H

#include <jansson.h>
#include <stdbool.h>

#include "common/base/error.h"

struct rkv_probe {
    bool is_member; /* it answered, and was started with --etcd */
    char state[24];
    char trouble[RKV_ERROR_BYTES]; /* empty for none */
};

/* `client` is connected to that server alone. */
struct rkv_probe rkv_probe_member(struct rkv_client *client);

/* etcd has lost the presence of a server that it does not answer, or has no room for, as well as of
 * one that has died. So this calls each that the report has as "down", and changes the state of
 * those that answer to "unregistered", with their trouble. It takes about half a second at most for
 * each 64 of them. */
void rkv_probe_absent(json_t *report, const char *url, const struct rkv_options *options);

#endif
