/* What to reply about a slot that this server cannot serve: what Redis Cluster would, or in a
 * cluster of one shard, what a plain Redis with replicas would. */
#ifndef RKV_SERVER_RESP_REDIRECT_H
#define RKV_SERVER_RESP_REDIRECT_H

#include "server/frontend/redis/client.h"

/* Of a server in a cluster; 0 while there is no map. With one, any keys may share a command. */
unsigned rkv_shard_count(const struct rkv_service *service);

/* For HELLO and INFO. */
const char *rkv_redis_mode(const struct rkv_service *service);

/* Whether it is a primary on etcd, though its lease may have lapsed. */
bool rkv_is_serving_member(const struct rkv_service *service);

/* A server's Redis port, or 0 if it has none. */
unsigned rkv_resp_port_of(const struct rkv_resp *resp, const struct rkv_shard *server);

struct rkv_node_id {
    char text[41];
};

/* Every server works out the same one from the map. */
struct rkv_node_id rkv_node_id_of(const struct rkv_shard *server);

/* Whether no other static shard claims the slot, which may be RKV_NO_SLOT. The error is the reply.
 */
bool rkv_slot_is_undisputed(const struct rkv_resp *resp, int slot, struct rkv_error *error);

/* Whether the slot is this server's, or in transit. The error is the reply. */
bool rkv_slot_is_served(const struct rkv_resp *resp, int slot, struct rkv_error *error);

/* Whether this server is a replica that may answer the command: a read, but no script, of a client
 * that has sent READONLY, or that has come to it as to a plain Redis's replica. */
bool rkv_replica_answers(const struct rkv_command *command);

/* On a replica of the only shard, replaces the error with what a plain Redis would say, unless the
 * client has shown that it knows slots.
 *
 * Most cluster clients do not show that on each connection, and Sentinel clients do not act on
 * errors. But both look for the primary again when they lose a connection. So one that last knew
 * this server as the primary gets no reply, if `may_hang_up`: the error is made empty, and its
 * connection ends. */
void rkv_redirect_plainly(struct rkv_resp_client *client, bool writes, bool may_hang_up,
                          struct rkv_error *error);

/* If a member's request failed for the state of the cluster, replies and returns true. `is_last` is
 * false if later commands of the client have begun. */
bool rkv_reply_rerouted(struct rkv_resp_client *client, const struct rkv_request *request, int slot,
                        bool writes, bool is_last);

#endif
