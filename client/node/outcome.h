/* For the driver: the start of a one-sided lookup, and what its end means for the operation. */
#ifndef RKV_CLIENT_OUTCOME_H
#define RKV_CLIENT_OUTCOME_H

#include "client/node/state.h"
#include "client/node/task.h"
#include "client/reader/lookup.h"

enum rkv_finding {
    RKV_FINDING_ASK,
    RKV_FINDING_DONE,  /* the result is complete, its status included */
    RKV_FINDING_BYTES, /* it lacks only the value's bytes */
};

static inline enum rkv_lookup_step rkv_begin_lookup(struct rkv_node *node, bool mapped,
                                                    struct rkv_lookup *lookup, struct rkv_bytes key)
{
    enum rkv_lookup_step step = rkv_lookup_start(lookup, &node->reader, key);
    /* After a flush, the arena holds deleted keys until the server has swept them out. */
    if (mapped && atomic_load_explicit(node->session.transport->stale_word, memory_order_acquire))
        return RKV_LOOKUP_ASK;
    return step;
}

/* Judges a lookup that has ended, after its last read. *view is set if it found a record. */
static inline enum rkv_finding rkv_judge(struct rkv_node *node, bool mapped, struct rkv_op *op,
                                         enum rkv_lookup_step step, const void *copy,
                                         struct rkv_record_view *view)
{
    op->result = (struct rkv_result){.status = RKV_NOT_FOUND};
    /* A mapping outlives its server. */
    if (mapped && !rkv_session_alive(&node->session))
        return RKV_FINDING_ASK;
    if (step != RKV_LOOKUP_FOUND)
        return step == RKV_LOOKUP_MISS ? RKV_FINDING_DONE : RKV_FINDING_ASK;
    *view = rkv_record_view(copy);
    if (!rkv_op_takes(op, view->type))
        return RKV_FINDING_ASK; /* which says what is wrong */
    if (view->expiry_ms) {
        uint64_t left_ms = rkv_expiry_left_ms(node->session.clock, view->expiry_ms, rkv_now_ns());
        op->result.ttl_ms = rkv_min(left_ms, RKV_TTL_MS_MAX); /* as the server reports it */
        if (op->result.ttl_ms == 0) {
            node->requests.wants_ping = true; /* The doubt may come from an old bound. */
            return RKV_FINDING_ASK;
        }
    }
    bool unchanged = op->flags & RKV_IF_CHANGED && op->version == view->version;
    op->result.status = unchanged ? RKV_UNCHANGED : RKV_OK;
    op->result.type = view->type;
    op->result.value_size = view->value_bytes;
    op->result.version = view->version;
    return op->kind == RKV_OP_GET && !unchanged ? RKV_FINDING_BYTES : RKV_FINDING_DONE;
}

/* Gives a get its range of a record that is not chunked, by a copy. */
static inline enum rkv_status rkv_deliver(struct rkv_sink *sink, struct rkv_op *op,
                                          const struct rkv_record_view *view, struct rkv_pool *pool,
                                          struct rkv_error *error)
{
    bool whole = !op->buffers && !(op->flags & RKV_RANGE);
    char *memory = whole ? rkv_pool_take(pool, view->value_bytes + 1) : NULL;
    if (memory) {
        memcpy(memory, view->body.data, view->value_bytes);
        memory[view->value_bytes] = '\0';
        op->result.value = (struct rkv_bytes){memory, view->value_bytes};
        return RKV_OK;
    }
    enum rkv_status status = rkv_sink_open(sink, op, view->value_bytes, pool, error);
    if (status == RKV_OK)
        rkv_sink_write(
            sink, 0,
            (struct rkv_bytes){(const uint8_t *)view->body.data + sink->offset, sink->bytes});
    return status;
}

/* Counts a read that ended one-sidedly. Returns whether a use report may be due. */
static inline bool rkv_count_read(struct rkv_node *node, const struct rkv_op *op,
                                  const struct rkv_lookup *lookup)
{
    if (op->kind == RKV_OP_PUT)
        return false;
    bool hit = op->result.status != RKV_NOT_FOUND;
    node->stats.one_sided++;
    node->stats.warm += lookup->state == RKV_LOOKUP_AWAITS_TOKEN_RECORD;
    return rkv_use_read(&node->use, hit, op->kind == RKV_OP_GET, lookup->hash);
}

/* Once for each lookup, however it ended. */
static inline void rkv_count_retries(struct rkv_node *node, const struct rkv_lookup *lookup)
{
    if (lookup->retries == 0)
        return;
    node->stats.retries += lookup->retries;
    rkv_bump(&node->use.counts->retries, lookup->retries);
}

#endif
