/* Drives the reader by RDMA READ, many lookups at a time. */
#ifndef RKV_CLIENT_REMOTE_H
#define RKV_CLIENT_REMOTE_H

#include "client/node/node.h"

/* Sets node->remote, which must be closed even after a failure. */
enum rkv_status rkv_remote_open(struct rkv_node *node, struct rkv_error *error);

/* Accepts NULL. Close the transport first. */
void rkv_remote_close(struct rkv_remote *remote, bool inherited);

/* Judges the READs that have completed, and posts more for node->lookups. */
enum rkv_status rkv_remote_step(struct rkv_node *node, struct rkv_error *error);

/* Tries a checked get or exists at once, with no task, polling for up to `spin_ns` in all. False if
 * it needs a task: the node is busy, a READ is late, the value is long, only the server can tell,
 * or there is a failure to report. */
bool rkv_remote_read(struct rkv_node *node, struct rkv_op *op, struct rkv_pool *pool,
                     uint64_t spin_ns);

/* Has the next step post a READ, which fails the connection if the server's host is dead. A queue
 * pair with nothing in flight never notices, and one without credits can send nothing else. */
void rkv_remote_probe(struct rkv_remote *remote);

/* Parts a task from its flight. False if READs are on their way into the caller's memory, which
 * only closing the transport can stop. */
bool rkv_remote_forget(struct rkv_node *node, struct rkv_client_task *task);

/* Puts every task in flight back in node->lookups. The transport must be closed next. */
void rkv_remote_recall(struct rkv_node *node);

#endif
