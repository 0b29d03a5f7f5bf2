/* Batches, from their start to their reaping. A blocking call is a batch that is waited for. */
#include <stdlib.h>

#include "client/api/client.h"

#define KEPT_TASKS_MAX 16384 /* between blocking calls */
/* What a batch copies from a mapping as it starts. The rest waits for steps, and their clock. */
#define AT_ONCE_BYTES (32 * RKV_MIB)
/* It comes on top of the timeout. */
#define AT_ONCE_SPIN_NS_MAX (500 * RKV_NS_PER_US)

static const enum rkv_frame_type frame_types[] = {
    [RKV_OP_GET] = RKV_FRAME_GET,       [RKV_OP_EXISTS] = RKV_FRAME_GET,
    [RKV_OP_PUT] = RKV_FRAME_PUT,       [RKV_OP_DELETE] = RKV_FRAME_DELETE,
    [RKV_OP_INCREMENT] = RKV_FRAME_ADD, [RKV_OP_EXPIRE] = RKV_FRAME_EXPIRE,
    [RKV_OP_PIN] = RKV_FRAME_PIN,
};

/* ---- Starting */

struct starting {
    struct rkv_client *client;
    struct rkv_client_batch *batch;
    size_t op_count;
    uint64_t spent_bytes;
    size_t read_count;
    struct rkv_node *nodes[RKV_MAPPED_READS_MAX];
    struct rkv_op *reads[RKV_MAPPED_READS_MAX];
};

static void begin(struct rkv_client *client, struct rkv_client_batch *batch)
{
    struct rkv_task_group *group = &batch->group;
    rkv_list_init(&group->link);
    group->pending = 0;
    group->pool = (struct rkv_pool){.cache = &client->block_cache};
    group->lost_write = false;
    group->failed = NULL;
    batch->task_count = 0;
    batch->reads = NULL;
    batch->borrowed = client->lent;
    client->lent = group->pool;
}

static void add_task(struct rkv_client *client, struct rkv_client_batch *batch, size_t op_count,
                     struct rkv_node *node, struct rkv_op *op, enum rkv_frame_type type,
                     uint32_t value_bytes)
{
    /* Tasks are linked, so they get their room once, before the first. */
    if (batch->task_capacity < op_count) {
        free(batch->tasks);
        batch->tasks = reallocarray(NULL, op_count, sizeof *batch->tasks);
        batch->task_capacity = batch->tasks ? op_count : 0;
    }
    if (!batch->tasks) {
        struct rkv_error why;
        rkv_fail(&why, RKV_NO_RESOURCES, "no memory for a batch of %zu", op_count);
        rkv_group_fail(&batch->group, op, RKV_NO_RESOURCES, &why);
        return;
    }
    struct rkv_client_task *task = &batch->tasks[batch->task_count++];
    rkv_zero(task, sizeof *task);
    task->op = op;
    task->group = &batch->group;
    task->type = type;
    task->value_bytes = value_bytes;
    op->result = (struct rkv_result){0};
    batch->group.pending++;
    rkv_router_start(&client->router, task, node);
}

static void read_at_once(struct starting *starting)
{
    struct rkv_pool *pool = &starting->batch->group.pool;
    struct rkv_op *left[RKV_MAPPED_READS_MAX];
    size_t count = starting->read_count;
    starting->read_count = 0;
    memcpy(left, starting->reads, sizeof left);
    rkv_driver_read_many(starting->nodes, left, count, pool);
    for (size_t i = 0; i < count; i++) {
        if (left[i])
            add_task(starting->client, starting->batch, starting->op_count, starting->nodes[i],
                     left[i], RKV_FRAME_GET, 0);
        else
            starting->spent_bytes +=
                256 + rkv_min(starting->reads[i]->result.value_size, RKV_INLINE_BYTES_MAX);
    }
}

static struct rkv_op *op_at(struct rkv_op *ops, size_t index)
{
    return (struct rkv_op *)((char *)ops + index * ops->size);
}

static void start_ops(struct rkv_client *client, struct rkv_client_batch *batch, struct rkv_op *ops,
                      size_t count)
{
    struct starting starting = {.client = client, .batch = batch, .op_count = count};
    bool named = rkv_in_namespace(client);
    batch->reads = named && count > 1 ? ops : NULL;
    batch->read_count = count;
    batch->namespace_changes = client->router.own_namespace.changes;
    for (size_t i = 0; i < count; i++) {
        struct rkv_op *op = op_at(ops, i);
        struct rkv_error why;
        uint32_t value_bytes;
        enum rkv_status status = rkv_check_op(op, &value_bytes, &why);
        if (status == RKV_OK && named)
            status = rkv_check_key_in_namespace(true, op->key, &why);
        if (status != RKV_OK) {
            rkv_group_fail(&batch->group, op, status, &why);
            continue;
        }
        bool reads = frame_types[op->kind] == RKV_FRAME_GET;
        client->reads += reads;
        if (!reads)
            batch->reads = NULL;
        struct rkv_node *node = reads ? rkv_router_reader(&client->router, op->key)
                                      : rkv_router_node(&client->router, op->key);
        if (!reads || !node || !node->mapped || starting.spent_bytes > AT_ONCE_BYTES) {
            add_task(client, batch, count, node, op, frame_types[op->kind], value_bytes);
            continue;
        }
        starting.nodes[starting.read_count] = node;
        starting.reads[starting.read_count++] = op;
        if (starting.read_count == RKV_MAPPED_READS_MAX)
            read_at_once(&starting);
    }
    if (starting.read_count > 0)
        read_at_once(&starting);
}

static void enlist(struct rkv_client *client, struct rkv_client_batch *batch, uint64_t deadline_ns)
{
    batch->timeout_ms = client->timeout_ms;
    batch->group.deadline_ns = deadline_ns ? deadline_ns : rkv_deadline(client);
    struct rkv_list *later = &client->running;
    while (later->previous != &client->running &&
           rkv_batch_of(later->previous)->group.deadline_ns > batch->group.deadline_ns)
        later = later->previous;
    rkv_list_append(later, &batch->group.link);
}

static enum rkv_status check_batch(struct rkv_client *client, struct rkv_op *ops, size_t count)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    if (!ops && count > 0)
        return rkv_fail(rkv_thread_error(), RKV_INVALID, "the operations are NULL");
    for (size_t i = 0; i < count; i++) {
        const struct rkv_op *op = op_at(ops, i);
        if (op->size != ops->size)
            return rkv_fail(rkv_thread_error(), RKV_INVALID,
                            "operation %zu has another size; start each from RKV_OP_INIT", i);
        if (op->size == sizeof *op)
            continue;
        enum rkv_status status =
            rkv_check_struct(op, sizeof *op, "RKV_OP_INIT", rkv_thread_error());
        if (status != RKV_OK)
            return status;
    }
    return RKV_OK;
}

/* ---- Ending */

/* For a batch with no task left. Starts it again, and returns true, if its results may be from both
 * sides of a swap. One that has failed stays so. */
static bool run_again(struct rkv_client *client, struct rkv_client_batch *batch)
{
    if (!batch->reads || batch->namespace_changes == client->router.own_namespace.changes ||
        (batch->group.failed && batch->group.failed->result.status != RKV_BUFFER_TOO_SMALL))
        return false;
    rkv_list_remove(&batch->group.link);
    rkv_pool_clear(&batch->group.pool);
    batch->group.failed = NULL;
    batch->task_count = 0;
    start_ops(client, batch, batch->reads, batch->read_count);
    return true;
}

/* Lends the batch's values to the caller, and gives its status. */
static enum rkv_status hand_over(struct rkv_client *client, struct rkv_client_batch *batch)
{
    rkv_list_remove(&batch->group.link);
    rkv_pool_clear(&batch->borrowed);
    rkv_pool_absorb(&client->lent, &batch->group.pool);
    if (!batch->group.failed)
        return RKV_OK;
    *rkv_thread_error() = batch->group.error;
    return batch->group.failed->result.status;
}

static void abandon(struct rkv_client_batch *batch, enum rkv_status status,
                    const struct rkv_error *why)
{
    for (size_t i = 0; i < batch->task_count; i++) {
        if (!batch->tasks[i].ended)
            rkv_router_abandon(&batch->tasks[i], status, why);
    }
}

static void free_batch(struct rkv_client_batch *batch)
{
    rkv_pool_clear(&batch->borrowed);
    rkv_pool_clear(&batch->group.pool);
    free(batch->tasks);
    free(batch);
}

void rkv_free_batches(struct rkv_client *client)
{
    rkv_list_splice(&client->ended, &client->running);
    RKV_LIST_EACH (link, &client->ended) {
        free_batch(rkv_batch_of(link));
    }
    free(client->blocking.tasks);
}

/* ---- Blocking */

static bool blocking_ended(const struct rkv_client *client)
{
    return client->blocking.group.pending == 0;
}

static enum rkv_status await(struct rkv_client *client, uint64_t deadline_ns)
{
    struct rkv_client_batch *batch = &client->blocking;
    while (batch->group.pending > 0) {
        enlist(client, batch, deadline_ns);
        deadline_ns = batch->group.deadline_ns;
        if (!rkv_drive_call(client, blocking_ended, UINT64_MAX)) {
            abandon(batch, RKV_CANCELLED, rkv_thread_error());
            rkv_drive(client, blocking_ended, 0, false); /* An upload's abort should not wait. */
        }
        rkv_list_remove(&batch->group.link);
        (void)run_again(client, batch);
        rkv_watch_update(client);
    }
    if (batch->task_capacity > KEPT_TASKS_MAX) {
        free(batch->tasks);
        batch->tasks = NULL;
        batch->task_capacity = 0;
    }
    return hand_over(client, batch);
}

enum rkv_status rkv_run_until(struct rkv_client *client, struct rkv_op *ops, size_t count,
                              uint64_t deadline_ns)
{
    enum rkv_status status = check_batch(client, ops, count);
    if (status != RKV_OK)
        return status;
    begin(client, &client->blocking);
    start_ops(client, &client->blocking, ops, count);
    return await(client, deadline_ns);
}

/* The shortest way to a short value: in a mapping, or over RDMA for a client with nothing else to
 * move on. */
static bool read_directly(struct rkv_client *client, struct rkv_op *op)
{
    struct rkv_error why;
    uint32_t value_bytes;
    if (!rkv_usable(client) || !op || op->size != sizeof *op ||
        (op->kind != RKV_OP_GET && op->kind != RKV_OP_EXISTS) ||
        rkv_check_op(op, &value_bytes, &why) != RKV_OK)
        return false;
    struct rkv_node *node = rkv_router_reader(&client->router, op->key);
    struct rkv_pool pool = {.cache = &client->block_cache};
    if (node && node->mapped)
        return rkv_end_direct_read(client, &pool, rkv_driver_read_mapped(node, op, &pool));
    if (!node || !node->remote || !client->spin.limit_ns || client->unreaped ||
        client->watch.poller >= 0)
        return false;
    uint64_t spin_ns = rkv_min(client->spin.limit_ns, AT_ONCE_SPIN_NS_MAX);
    enum rkv_direct_read outcome = rkv_driver_read_remote(node, op, &pool, spin_ns);
    if (outcome == RKV_DIRECT_DONE_NEEDS_STEP)
        rkv_node_step(node, rkv_now_ns(), false);
    return rkv_end_direct_read(client, &pool, outcome != RKV_DIRECT_NEEDS_TASK);
}

enum rkv_status rkv_run(struct rkv_client *client, struct rkv_op *ops, size_t count)
{
    if (count == 1 && read_directly(client, ops))
        return RKV_OK;
    return rkv_run_until(client, ops, count, 0);
}

enum rkv_status rkv_run_commands(struct rkv_client *client, enum rkv_frame_type type,
                                 struct rkv_op *ops, struct rkv_node *const *nodes, size_t count,
                                 uint64_t deadline_ns)
{
    begin(client, &client->blocking);
    for (size_t i = 0; i < count; i++)
        add_task(client, &client->blocking, count, nodes[i], &ops[i], type,
                 rkv_request_is_admin(type) ? (uint32_t)ops[i].value.size : 0);
    return await(client, deadline_ns);
}

/* ---- Asynchronous */

static bool any_ended(const struct rkv_client *client)
{
    return !rkv_list_empty(&client->ended);
}

/* Puts a submitted batch that has just been started in its list. Returns whether it is running. */
static bool enlist_submitted(struct rkv_client *client, struct rkv_client_batch *batch,
                             uint64_t deadline_ns)
{
    /* Only now: a task that ends as it starts is not the batch's last. */
    batch->group.ended = &client->ended;
    if (batch->group.pending == 0)
        rkv_list_append(&client->ended, &batch->group.link);
    else
        enlist(client, batch, deadline_ns);
    return batch->group.pending > 0;
}

enum rkv_status rkv_submit(struct rkv_client *client, struct rkv_op *ops, size_t count, void *tag)
{
    enum rkv_status status = check_batch(client, ops, count);
    if (status != RKV_OK)
        return status;
    if (client->unreaped == RKV_BATCHES_MAX)
        return rkv_fail(rkv_thread_error(), RKV_BUSY, "%d batches are unreaped; reap some first",
                        RKV_BATCHES_MAX);
    struct rkv_client_batch *batch = calloc(1, sizeof *batch);
    if (!batch)
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a batch");
    client->unreaped++;
    batch->tag = tag;
    begin(client, batch);
    start_ops(client, batch, ops, count);
    if (enlist_submitted(client, batch, 0) && !client->sends_on_reap)
        rkv_drive(client, any_ended, 0, false);
    rkv_watch_update(client);
    return RKV_OK;
}

enum rkv_status rkv_submit_command(struct rkv_client *client, enum rkv_frame_type type,
                                   struct rkv_op *op, struct rkv_node *node, uint64_t deadline_ns,
                                   void *tag)
{
    struct rkv_client_batch *batch = calloc(1, sizeof *batch);
    if (!batch)
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a batch");
    client->unreaped++;
    batch->tag = tag;
    begin(client, batch);
    add_task(client, batch, 1, node, op, type, 0);
    enlist_submitted(client, batch, deadline_ns);
    return RKV_OK;
}

enum rkv_status rkv_reap(struct rkv_client *client, uint32_t wait_ms,
                         struct rkv_completion *completions, size_t capacity, size_t *count)
{
    if (count)
        *count = 0;
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    if (!count || (!completions && capacity > 0))
        return rkv_fail(rkv_thread_error(), RKV_INVALID,
                        "rkv_reap() needs room for completions and their count");
    rkv_pool_clear(&client->lent);
    uint64_t until_ns = wait_ms ? rkv_now_ns() + wait_ms * RKV_NS_PER_MS : 0;
    /* With nothing in flight, a step would only cost system calls, unless it has been called for.
     */
    if (!rkv_list_empty(&client->running) || !any_ended(client))
        rkv_drive(client, any_ended, until_ns, client->watch.poller >= 0);
    while (*count < capacity && any_ended(client)) {
        struct rkv_client_batch *batch = rkv_batch_of(rkv_list_take(&client->ended));
        batch->group.ended = NULL;
        if (run_again(client, batch)) {
            if (enlist_submitted(client, batch, 0))
                rkv_drive(client, any_ended, *count ? 0 : until_ns, false);
            continue;
        }
        completions[(*count)++] = (struct rkv_completion){batch->tag, hand_over(client, batch)};
        free_batch(batch);
        client->unreaped--;
    }
    rkv_watch_update(client);
    return RKV_OK;
}

static struct rkv_client_batch *find_batch(struct rkv_list *list, const void *tag)
{
    RKV_LIST_EACH (link, list) {
        if (rkv_batch_of(link)->tag == tag)
            return rkv_batch_of(link);
    }
    return NULL;
}

enum rkv_status rkv_cancel(struct rkv_client *client, void *tag)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    struct rkv_error why;
    rkv_fail(&why, RKV_CANCELLED, "the batch was cancelled");
    for (struct rkv_client_batch *batch; (batch = find_batch(&client->running, tag));)
        abandon(batch, RKV_CANCELLED, &why);
    if (!find_batch(&client->ended, tag))
        return RKV_NOT_FOUND;
    RKV_LIST_EACH (link, &client->ended)
        if (rkv_batch_of(link)->tag == tag)
            rkv_batch_of(link)->reads = NULL;
    rkv_drive(client, any_ended, 0, false);
    rkv_watch_update(client);
    return RKV_OK;
}
