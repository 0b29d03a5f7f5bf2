/* Drives the reader over a local mapping of the arena. */
#ifndef RKV_CLIENT_MAPPED_H
#define RKV_CLIENT_MAPPED_H

#include "client/node/node.h"

#define RKV_MAPPED_READS_MAX 32 /* whose cache misses overlap */

/* Sets node->mapped. */
enum rkv_status rkv_mapped_open(struct rkv_node *node, struct rkv_error *error);

/* Accepts NULL. */
void rkv_mapped_close(struct rkv_mapped *mapped);

/* Tries a checked get or exists at once, with no task. False if it needs one: the value is long,
 * only the server can tell, or there is a failure to report. */
bool rkv_mapped_read(struct rkv_node *node, struct rkv_op *op, struct rkv_pool *pool);

/* The same for several, each on its own node. Those that are done become NULL. */
void rkv_mapped_read_many(struct rkv_node *const *nodes, struct rkv_op **ops, size_t count,
                          struct rkv_pool *pool);

/* Works on node->lookups. It fails if the server has ended. */
enum rkv_status rkv_mapped_step(struct rkv_node *node, struct rkv_error *error);

/* Stops copying for this task, if it was. */
void rkv_mapped_forget(struct rkv_node *node, const struct rkv_client_task *task);

/* Puts the task that is half done, if any, back in node->lookups. */
void rkv_mapped_recall(struct rkv_node *node);

#endif
