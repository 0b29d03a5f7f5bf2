/* What Redis Cluster would reply about a slot that this server cannot serve. */
#ifndef RKV_SERVER_RESP_REDIRECT_H
#define RKV_SERVER_RESP_REDIRECT_H

#include "server/frontend/redis/client.h"

/* A server's Redis port, or 0 if it has none. */
unsigned rkv_resp_port_of(const struct rkv_resp *resp, const struct rkv_shard *server);

/* Whether no other static shard claims the slot, which may be RKV_NO_SLOT. The error is the reply.
 */
bool rkv_slot_is_undisputed(const struct rkv_resp *resp, int slot, struct rkv_error *error);

/* Whether the slot is this server's, or in transit. The error is the reply. */
bool rkv_slot_is_served(const struct rkv_resp *resp, int slot, struct rkv_error *error);

/* If a member's request failed for the state of the cluster, replies and returns true. */
bool rkv_reply_rerouted(struct rkv_output *out, const struct rkv_resp *resp,
                        const struct rkv_request *request, int slot, bool writes);

#endif
