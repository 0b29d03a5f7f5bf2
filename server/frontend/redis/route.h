/* Where a key belongs, on a static shard or on a member of an etcd cluster. */
#ifndef RKV_SERVER_RESP_ROUTE_H
#define RKV_SERVER_RESP_ROUTE_H

#include "server/frontend/redis/internal.h"

static inline bool rkv_resp_is_clustered(const struct rkv_resp *resp)
{
    return resp->options.cluster || resp->options.member;
}

/* NULL while there is no cluster. Unlock it soon, in either case. */
const struct rkv_membership *rkv_resp_lock_map(const struct rkv_resp *resp);
void rkv_resp_unlock_map(const struct rkv_resp *resp);

/* 0 unless the map can change. */
uint32_t rkv_resp_epoch(const struct rkv_resp *resp);

/* A server's Redis port, or 0 if it has none. */
unsigned rkv_resp_port_of(const struct rkv_resp *resp, const struct rkv_shard *server);

/* Whether the map lists this server as a replica, and if so of which primary. */
bool rkv_resp_is_replica(const struct rkv_resp *resp, struct rkv_shard *primary);

/* RKV_UNAVAILABLE and the cause, if etcd does not answer this member, or another static shard
 * claims its slots. Not with the map locked. */
enum rkv_status rkv_resp_check_cluster(const struct rkv_resp *resp, struct rkv_error *why);

/* Whether no other static shard claims the slot, which may be RKV_NO_SLOT. The error is the reply.
 */
bool rkv_slot_is_undisputed(const struct rkv_resp *resp, int slot, struct rkv_error *error);

/* Whether a command's keys are in one slot, which is this server's or in transit. The error is
 * the reply. The store checks again as it runs the command, since both map and lease may change. */
bool rkv_route(const struct rkv_command *command, int *slot, struct rkv_error *error);

/* Whether this server has yet to take the slot over, or may have given it up to one that has yet to
 * hear so, and would send a client straight back. */
bool rkv_slot_is_in_transit(const struct rkv_resp *resp, int slot);

/* If a member's call failed for the state of the cluster, replies as Redis Cluster would. */
bool rkv_reply_rerouted(struct rkv_output *out, const struct rkv_resp_call *call);

#endif
