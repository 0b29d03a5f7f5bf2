#include "client/node/mapped.h"

#include <stdlib.h>

#include "client/node/ahead.h"
#include "client/node/copy.h"
#include "client/node/found.h"
#include "client/reader/chunks.h"

#define LOOKUP_COST_BYTES 1024 /* of a step's budget */

struct rkv_mapped {
    struct rkv_client_task *task; /* whose chunks are being copied */
    struct rkv_lookup lookup;
    struct rkv_chunk_walk walk;
    _Alignas(RKV_LINE_BYTES) uint8_t head[RKV_RECORD_BYTES_MAX];
    _Alignas(RKV_LINE_BYTES) uint8_t scratch[RKV_CHUNK_BYTES];
};

enum rkv_status rkv_mapped_open(struct rkv_node *node, struct rkv_error *error)
{
    node->mapped = aligned_alloc(_Alignof(struct rkv_mapped), sizeof *node->mapped);
    if (!node->mapped)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the reader");
    node->mapped->task = NULL;
    return RKV_OK;
}

void rkv_mapped_close(struct rkv_mapped *mapped)
{
    free(mapped);
}

/* After a flush, the arena holds deleted keys until the server has swept them out. */
static inline enum rkv_lookup_step start(struct rkv_node *node, struct rkv_lookup *lookup,
                                         struct rkv_bytes key)
{
    bool stale = atomic_load_explicit(node->session.transport->stale_word, memory_order_acquire);
    enum rkv_lookup_step step = rkv_lookup_start(lookup, &node->reader, key);
    return stale ? RKV_LOOKUP_ASK : step;
}

static inline enum rkv_lookup_step advance(struct rkv_node *node, struct rkv_lookup *lookup,
                                           void *copy)
{
    rkv_copy_mapped(copy, node->session.transport->arena + lookup->location, lookup->bytes);
    return rkv_lookup_advance(lookup, &node->reader, copy);
}

/* ---- Short values, at once */

/* A failure of the link is left for the next step to find. */
__attribute__((noinline)) static void report_use(struct rkv_node *node)
{
    struct rkv_link *link = node->session.transport->link;
    uint64_t now_ns = rkv_now_ns();
    if (rkv_use_due(&node->use, now_ns) && !node->requests.upload_id) {
        (void)rkv_use_report(&node->use, link, now_ns);
        (void)link->ops->flush(link, NULL);
    }
}

static bool deliver_to_buffers(struct rkv_op *op, const struct rkv_record_view *view)
{
    struct rkv_sink sink = {0};
    RKV_ASSERT(op->buffers);
    return rkv_deliver(&sink, op, view, NULL, NULL) == RKV_OK;
}

/* A record is copied to the pool, so that its value can be handed out where it lies. */
__attribute__((flatten)) static bool finish(struct rkv_node *node, struct rkv_op *op,
                                            struct rkv_lookup *lookup, enum rkv_lookup_step step,
                                            struct rkv_pool *pool, struct rkv_ahead next)
{
    bool to_pool = op->kind == RKV_OP_GET && !op->buffers;
    void *copy = NULL;
    while (step == RKV_LOOKUP_READ) {
        copy = to_pool && lookup->state == RKV_LOOKUP_AWAITS_RECORD
                   ? rkv_pool_room(pool, lookup->bytes)
                   : node->mapped->scratch;
        if (!copy)
            return false;
        rkv_ahead_step(&next);
        rkv_copy_mapped(copy, node->session.transport->arena + lookup->location, lookup->bytes);
        rkv_ahead_step(&next);
        step = rkv_lookup_advance(lookup, &node->reader, copy);
    }
    rkv_ahead_step(&next);
    rkv_count_retries(node, lookup);
    if (!rkv_session_alive(&node->session))
        return false;

    struct rkv_record_view view;
    enum rkv_finding finding = rkv_judge(node, op, step, copy, &view);
    if (finding == RKV_FINDING_ASK)
        return false;
    if (finding == RKV_FINDING_BYTES) {
        if (view.chunked || (!to_pool && !deliver_to_buffers(op, &view)))
            return false;
        if (to_pool) {
            rkv_pool_take(pool, lookup->bytes);
            op->result.value = (struct rkv_bytes){(const uint8_t *)view.body.data +
                                                      rkv_op_offset(op, view.value_bytes),
                                                  rkv_op_bytes(op, view.value_bytes)};
        }
    }
    return true;
}

static inline void count_read(struct rkv_node *node, const struct rkv_op *op,
                              const struct rkv_lookup *lookup)
{
    if (rkv_count_read(node, op, lookup))
        report_use(node);
}

__attribute__((flatten, hot)) bool rkv_mapped_read(struct rkv_node *node, struct rkv_op *op,
                                                   struct rkv_pool *pool)
{
    struct rkv_lookup lookup;
    enum rkv_lookup_step step = start(node, &lookup, op->key);
    if (step == RKV_LOOKUP_READ && lookup.state == RKV_LOOKUP_AWAITS_HOME)
        rkv_ahead_guess(node->session.transport->arena, &lookup);
    if (!finish(node, op, &lookup, step, pool, (struct rkv_ahead){0}) ||
        !rkv_lease_covers_direct(&node->lease))
        return false;
    count_read(node, op, &lookup);
    return true;
}

void rkv_mapped_read_many(struct rkv_node *const *nodes, struct rkv_op **ops, size_t count,
                          struct rkv_pool *pool)
{
    struct rkv_lookup lookups[RKV_MAPPED_READS_MAX];
    enum rkv_lookup_step steps[RKV_MAPPED_READS_MAX];
    struct rkv_ahead rests[RKV_MAPPED_READS_MAX];
    RKV_ASSERT(count <= RKV_MAPPED_READS_MAX);
    for (size_t i = 0; i < count; i++) {
        steps[i] = start(nodes[i], &lookups[i], ops[i]->key);
        if (steps[i] == RKV_LOOKUP_READ)
            rkv_ahead_begin(nodes[i]->session.transport->arena, &lookups[i]);
    }
    for (size_t i = 0; i < count; i++) {
        if (steps[i] == RKV_LOOKUP_READ)
            steps[i] = advance(nodes[i], &lookups[i], nodes[i]->mapped->scratch);
        rests[i] = steps[i] == RKV_LOOKUP_READ
                       ? rkv_ahead_begin(nodes[i]->session.transport->arena, &lookups[i])
                       : (struct rkv_ahead){0};
    }
    bool found[RKV_MAPPED_READS_MAX];
    for (size_t i = 0; i < count; i++) {
        if (steps[i] == RKV_LOOKUP_READ)
            rkv_ahead_target(ops[i], &lookups[i]);
        found[i] = finish(nodes[i], ops[i], &lookups[i], steps[i], pool,
                          i + 1 < count ? rests[i + 1] : (struct rkv_ahead){0});
    }
    /* A client's nodes all need leases, or none does. */
    uint64_t now_ns = count ? rkv_lease_now_ns(&nodes[0]->lease) : 0;
    for (size_t i = 0; i < count; i++) {
        if (!found[i] || !rkv_lease_covers_direct_at(&nodes[i]->lease, now_ns))
            continue;
        count_read(nodes[i], ops[i], &lookups[i]);
        ops[i] = NULL;
    }
}

/* ---- Tasks, a bounded amount at a time */

static void end_task(struct rkv_node *node, enum rkv_status status, const struct rkv_error *why)
{
    struct rkv_mapped *mapped = node->mapped;
    struct rkv_client_task *task = mapped->task;
    mapped->task = NULL;
    rkv_count_retries(node, &mapped->lookup);
    (void)rkv_count_read(node, task->op, &mapped->lookup); /* The step looks at the clock anyway. */
    rkv_task_end_read(task, status, why);
}

static void requeue(struct rkv_node *node, struct rkv_list *queue)
{
    rkv_count_retries(node, &node->mapped->lookup);
    rkv_list_append(queue, &node->mapped->task->link);
    node->mapped->task = NULL;
}

/* Runs the lookup to its end. The task stays current only if it has chunks to copy. */
static void look_up(struct rkv_node *node, enum rkv_lookup_step step)
{
    struct rkv_mapped *mapped = node->mapped;
    struct rkv_client_task *task = mapped->task;
    while (step == RKV_LOOKUP_READ)
        step = advance(node, &mapped->lookup, mapped->head);
    if (!rkv_session_alive(&node->session)) {
        requeue(node, &node->lookups);
        return;
    }
    /* The record's checksums tie its chunks to it, so they need no lease of their own. */
    if (!rkv_lease_covers(&node->lease, task->epoch, rkv_lease_now_ns(&node->lease)))
        step = RKV_LOOKUP_ASK;
    struct rkv_record_view view;
    struct rkv_error why;
    enum rkv_finding finding = rkv_judge(node, task->op, step, mapped->head, &view);
    if (finding == RKV_FINDING_ASK) {
        requeue(node, &node->asks);
    } else if (finding == RKV_FINDING_DONE) {
        end_task(node, task->op->result.status, NULL);
    } else if (!view.chunked) {
        end_task(node, rkv_deliver(&task->sink, task->op, &view, &task->group->pool, &why), &why);
    } else {
        enum rkv_status status =
            rkv_sink_open(&task->sink, task->op, view.value_bytes, &task->group->pool, &why);
        if (status == RKV_OK && task->sink.bytes > 0)
            mapped->walk = rkv_chunk_walk(view, task->sink.offset, task->sink.bytes);
        else
            end_task(node, status, &why);
    }
}

static void copy_chunk(struct rkv_node *node)
{
    struct rkv_mapped *mapped = node->mapped;
    struct rkv_sink *sink = &mapped->task->sink;
    struct rkv_chunk_read read;
    if (!rkv_chunk_peek(&mapped->walk, &node->reader.geometry, &read)) {
        requeue(node, &node->asks);
        return;
    }
    void *direct = read.keep == read.bytes ? rkv_sink_span(sink, read.position, read.keep) : NULL;
    void *copy = direct ? direct : mapped->scratch;
    uint64_t computed = rkv_checksum_copy(copy, node->session.transport->arena + read.location,
                                          read.bytes, node->reader.geometry.seal_seed);
    if (!rkv_chunk_matches(&read, computed)) {
        look_up(node, rkv_lookup_retry(&mapped->lookup, &node->reader));
        return;
    }
    if (!direct)
        rkv_sink_write(sink, read.position,
                       (struct rkv_bytes){mapped->scratch + read.skip, read.keep});
    if (++mapped->walk.next == mapped->walk.end)
        end_task(node, RKV_OK, NULL);
}

enum rkv_status rkv_mapped_step(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_mapped *mapped = node->mapped;
    for (size_t spent = 0; spent < RKV_STEP_BYTES; node->moved = true) {
        if (!rkv_session_alive(&node->session))
            return rkv_fail(error, RKV_UNAVAILABLE, "the server has ended");
        if (mapped->task) {
            copy_chunk(node);
            spent += RKV_CHUNK_BYTES;
            continue;
        }
        struct rkv_list *link = rkv_list_take(&node->lookups);
        if (!link)
            return RKV_OK;
        mapped->task = RKV_CONTAINER(link, struct rkv_client_task, link);
        look_up(node, start(node, &mapped->lookup, mapped->task->op->key));
        spent += LOOKUP_COST_BYTES + mapped->lookup.bytes;
    }
    node->unfinished = true;
    return RKV_OK;
}

void rkv_mapped_forget(struct rkv_node *node, const struct rkv_client_task *task)
{
    if (node->mapped->task == task)
        node->mapped->task = NULL;
}

void rkv_mapped_recall(struct rkv_node *node)
{
    if (node->mapped->task)
        requeue(node, &node->lookups);
}
