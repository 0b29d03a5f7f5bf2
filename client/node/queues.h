/* Moving tasks into and out of a node's queues, other than by sending them. */
#ifndef RKV_CLIENT_QUEUES_H
#define RKV_CLIENT_QUEUES_H

#include "client/node/state.h"
#include "client/node/task.h"

/* Puts a write that was sent, and is known not to have been applied, back in its place. */
void rkv_node_queue_write_again(struct rkv_node *node, struct rkv_client_task *task);

/* Ends the tasks of one queue of reads, and the writes of which nothing has been sent. */
void rkv_node_fail_queued(struct rkv_node *node, struct rkv_list *reads, enum rkv_status status,
                          const struct rkv_error *why);

/* Takes such a task away, so that it can be started on another node. */
void rkv_node_withdraw(struct rkv_node *node, struct rkv_client_task *task);

#endif
