/* The unit of work that a node takes, and the group that tasks report to. */
#ifndef RKV_CLIENT_TASK_H
#define RKV_CLIENT_TASK_H

#include "client/node/slots.h"
#include "client/values/sink.h"
#include "common/base/list.h"
#include "common/format/wire.h"

/* The tasks of one batch, on whichever nodes. */
struct rkv_task_group {
    struct rkv_list link;
    struct rkv_list *ended; /* `link` moves here when the last task ends; may be NULL */
    size_t pending;
    uint64_t deadline_ns; /* set before any step; the batch's owner enforces it */
    struct rkv_pool pool;
    bool lost_write;             /* its later writes must not overtake one that may yet apply */
    const struct rkv_op *failed; /* the first in the batch's order, or NULL */
    struct rkv_error error;      /* of that one */
};

/* How a long put's value travels; see staging.h. */
enum rkv_put_way {
    RKV_PUT_UNDECIDED,
    RKV_PUT_IN_PIECES,
    RKV_PUT_AWAITS_RAILS,
    RKV_PUT_STAGED,
};

struct rkv_client_task {
    struct rkv_op *op;
    struct rkv_task_group *group;
    /* For a type with no key, op->value is the request's data, op->delta its number, and
     * op->result.value the reply's data. */
    enum rkv_frame_type type;
    uint32_t value_bytes; /* of a put or scan, all pieces together */
    /* In an etcd cluster, of a map by which its node is the right one. 0 if there is none. */
    uint32_t epoch;

    /* The rest is the node's, and starts as zeros. */
    struct rkv_node *node; /* NULL until it is routed */
    bool ended;
    bool probing; /* a put that first finds out, as a read, whether its key exists */
    bool refused; /* by a member of an etcd cluster, at least once */
    enum rkv_put_way way;
    uint64_t serial;           /* of a write: its place in the node's order */
    uint32_t *key_writes;      /* the counter of unfinished writes that it has raised */
    struct rkv_list link;      /* awaits a lookup, or a slot for a read request */
    struct rkv_list order;     /* a write that is not yet sent in full */
    struct rkv_flight *flight; /* is being read one-sidedly */
    struct rkv_slot *slot;     /* awaits a reply */
    struct rkv_sink sink;
};

static inline bool rkv_status_is_failure(enum rkv_status status)
{
    return status > RKV_UNCHANGED;
}

static inline bool rkv_task_writes(const struct rkv_client_task *task)
{
    return rkv_request_writes(task->type);
}

/* Ends an operation in failure. */
void rkv_group_fail(struct rkv_task_group *group, struct rkv_op *op, enum rkv_status status,
                    const struct rkv_error *why);

/* Ends a task that has no flight or slot. `why` is needed for a failure. */
void rkv_task_end(struct rkv_client_task *task, enum rkv_status status,
                  const struct rkv_error *why);

/* The same for the outcome of a read, which for a probing put may only be its first step. */
void rkv_task_end_read(struct rkv_client_task *task, enum rkv_status status,
                       const struct rkv_error *why);

/* Whether a read is content with a key of this type. */
static inline bool rkv_op_takes(const struct rkv_op *op, enum rkv_type type)
{
    return (type == RKV_TYPE_HASH) == ((op->flags & RKV_HASH) != 0) || op->kind != RKV_OP_GET ||
           op->flags & RKV_ANY_TYPE;
}

/* A put's value, whichever way it was given. */
static inline const struct rkv_bytes *rkv_op_pieces(const struct rkv_op *op)
{
    return op->pieces ? op->pieces : &op->value;
}

#endif
