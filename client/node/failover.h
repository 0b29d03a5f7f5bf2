/* What a node does besides when its server is a member of an etcd cluster: it renews the read
 * lease, fetches the map, sends again what was refused, and notices silence. */
#ifndef RKV_CLIENT_FAILOVER_H
#define RKV_CLIENT_FAILOVER_H

#include "client/node/state.h"

/* For the router: the node's part in a new map, and whether its server's own word agrees. */
void rkv_failover_place(struct rkv_node *node, uint32_t epoch, unsigned shard, uint64_t now_ns);
void rkv_failover_confirm(struct rkv_node *node, bool agrees);

/* After placing it as no shard's primary: the client reads this shard's keys from it. */
void rkv_failover_place_as_replica(struct rkv_node *node, unsigned shard);

/* For a replica that does not serve reads: connects, or asks for a lease if it is time to. */
void rkv_failover_ask_replica(struct rkv_node *node, uint64_t now_ns);

/* Whether the server has refused a request of late. `refusal` then says why. */
bool rkv_failover_refusing(const struct rkv_node_failover *failover, uint64_t now_ns);

/* ---- For the rest of the node */

/* The connection has been made, or dropped. */
void rkv_failover_reset(struct rkv_node *node);

/* In a step: after the replies. Returns whether lookups may begin; if not, they wait or ask. */
bool rkv_failover_prepare(struct rkv_node *node, uint64_t now_ns);

/* At a step's end, connected or not. Returns why the connection must be dropped, or NULL. */
const char *rkv_failover_review(struct rkv_node *node, uint64_t now_ns);

uint64_t rkv_failover_wake_ns(const struct rkv_node *node);

/* For a failure's reply. True if the slot's task has been taken back, to be sent again. */
bool rkv_failover_take_refusal(struct rkv_node *node, struct rkv_slot *slot, enum rkv_status status,
                               const struct rkv_error *why);

void rkv_failover_take_lease(struct rkv_node *node, const struct rkv_frame_header *pong,
                             uint64_t sent_ns);

#endif
