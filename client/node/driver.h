/* Drives the reader's lookups: fetches the bytes that they ask for, by a copy from the mapped arena
 * or by RDMA READ, decides whether the outcome counts, and delivers the value.
 *
 * A short value is read inside the caller's call, with no task. Any other read is a task, and gets
 * a flight, which steps move on. Both begin and end as outcome.h says. */
#ifndef RKV_CLIENT_DRIVER_H
#define RKV_CLIENT_DRIVER_H

#include "client/node/state.h"
#include "client/node/task.h"

#define RKV_MAPPED_READS_MAX 32 /* whose cache misses overlap */

/* Sets node->driver, and node->mapped or node->remote. Close it after a failure too. */
enum rkv_status rkv_driver_open(struct rkv_node *node, struct rkv_error *error);

/* Accepts a node with no driver. Close the transport first. */
void rkv_driver_close(struct rkv_node *node, bool inherited);

/* ---- With no task, for a checked get or exists. It needs one after all if the value is long, only
 * the server can tell, the lease is due for renewal, or there is a failure to report. */

enum rkv_direct_read {
    RKV_DIRECT_NEEDS_TASK,
    RKV_DIRECT_DONE,
    RKV_DIRECT_DONE_NEEDS_STEP, /* of the node, which sends a report of hits */
};

/* False if it needs a task. */
bool rkv_driver_read_mapped(struct rkv_node *node, struct rkv_op *op, struct rkv_pool *pool);

/* The same for several, each on its own node. Those that are done become NULL. */
void rkv_driver_read_many(struct rkv_node *const *nodes, struct rkv_op **ops, size_t count,
                          struct rkv_pool *pool);

/* Polls for up to `spin_ns` in all. It also needs a task if the node is busy, or a READ is late. */
enum rkv_direct_read rkv_driver_read_remote(struct rkv_node *node, struct rkv_op *op,
                                            struct rkv_pool *pool, uint64_t spin_ns);

/* ---- Tasks */

/* Moves the flights on, and begins more for node->lookups. A failure is the connection's. */
enum rkv_status rkv_driver_step(struct rkv_node *node, struct rkv_error *error);

/* Has the next step post a READ, which fails the connection if the server's host is dead. A queue
 * pair with nothing in flight never notices, and one without credits can send nothing else. */
void rkv_driver_probe(struct rkv_node *node);

/* Parts a task from its flight. On return nothing touches its buffers. */
void rkv_driver_forget(struct rkv_node *node, struct rkv_client_task *task);

/* Puts every task in flight back in node->lookups. The rails and the transport must be closed next.
 */
void rkv_driver_recall(struct rkv_node *node);

#endif
