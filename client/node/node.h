/* One server, as a client sees it: the connection and its remaking, the reader's state, and the
 * queues of tasks. No call waits. It knows nothing of batches or their deadlines. */
#ifndef RKV_CLIENT_NODE_H
#define RKV_CLIENT_NODE_H

#include "client/node/driver.h"
#include "client/node/failover.h"
#include "client/node/queues.h"

/* `node` starts as zeros, and may not move afterwards. It connects once it has a task. */
void rkv_node_init(struct rkv_node *node, const struct rkv_url *url,
                   const struct rkv_options *options, struct rkv_devices *devices,
                   struct rkv_client_namespace *own_namespace);

/* Drops the connection, with no regard for tasks. */
void rkv_node_close(struct rkv_node *node, bool inherited);

/* From now on its server must be a member of an etcd cluster. It has no shard yet. */
void rkv_node_follow(struct rkv_node *node, bool alone);

/* Drops the connection, and queues its tasks again. Writes that were sent end as unknown instead,
 * unless the server has stopped cleanly. */
void rkv_node_disconnect(struct rkv_node *node, enum rkv_status status, struct rkv_error *why);

/* Starts connecting now. It waits for the resolver if the host's addresses are not yet known. */
void rkv_node_dial(struct rkv_node *node, uint64_t deadline_ns);

/* How long one of several servers may be silent before the rest go on without it. */
uint64_t rkv_node_patience_ns(const struct rkv_node *node);

/* Queues a task, which has been counted in its group. */
void rkv_node_start(struct rkv_node *node, struct rkv_client_task *task);

/* Does what can be done now, and sets `moved`. `woken` if the descriptor may be readable. */
void rkv_node_step(struct rkv_node *node, uint64_t now_ns, bool woken);

/* Before sleeping. False if a step has work now. Otherwise *fd, unless -1, is readable when it
 * has, or it has at *wake_ns. The descriptor is also put in `watcher`, unless that is -1. */
bool rkv_node_arm(struct rkv_node *node, int watcher, int *fd, uint64_t *wake_ns);

/* Ends a task now, with RKV_OUTCOME_UNKNOWN if it is a write that was sent. On return nothing
 * touches its buffers, which may cost rails. */
void rkv_node_abandon(struct rkv_node *node, struct rkv_client_task *task, enum rkv_status status,
                      const struct rkv_error *why);

/* Before closing: sends the last use report. Returns whether to step on for a moment, until
 * requests.taken is 0, since closing this transport could lose it. */
bool rkv_node_prepare_close(struct rkv_node *node);

#endif
