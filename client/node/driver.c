#include "client/node/driver.h"

#include <stdlib.h>

#include "client/node/outcome.h"
#include "client/node/prefetch.h"
#include "client/node/read_queue.h"

#define REMOTE_FLIGHTS 128 /* A mapping has one, since a copy never waits. */
#define CHUNK_READS_MAX 16
#define RING_CHUNKS_MAX 3 /* which leaves room for the longest record */
/* Lookups wait until no more READs than this are out, so that many go to each doorbell. */
#define REFILL_READS 32
/* On a fabric that is slower than the spin, a try with no task would only double the READs. */
#define SKIP_AFTER_A_LATE_READ 32
#define COPY_COST_BYTES 512 /* of a step's budget, for each copy of a bucket or record */

enum chunk_trouble {
    CHUNKS_FINE,
    CHUNKS_CHANGED,
    CHUNKS_OUT_OF_BOUNDS
};

/* A task's lookup, and then the reading of its chunks. */
struct rkv_flight {
    struct rkv_list link; /* in one of the driver's lists, unless it only waits for READs */
    struct rkv_client_task *task;
    struct rkv_lookup lookup;
    void *head; /* the record, while its chunks are read */
    struct rkv_chunk_walk walk;
    enum chunk_trouble trouble;
    uint32_t reads, direct_reads; /* of chunks: posted, and not yet complete */
};

struct rkv_driver {
    struct rkv_list free;
    struct rkv_list seeking;   /* flights that want a bucket or record */
    struct rkv_list streaming; /* flights that want a chunk */
    uint8_t *scratch;          /* for copies from a mapping; RKV_CHUNK_BYTES */
    uint32_t chunk_reads, ring_chunks;
    bool wants_probe;
    unsigned reads_to_skip; /* by rkv_driver_read_remote() */
    size_t flight_count;
    struct rkv_flight flights[];
};
_Static_assert(RKV_RECORD_BYTES_MAX <= RKV_CHUNK_BYTES, "the scratch buffer holds either");

enum rkv_status rkv_driver_open(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_transport *transport = node->session.transport;
    size_t count = transport->arena ? 1 : REMOTE_FLIGHTS;
    struct rkv_driver *driver = calloc(1, sizeof *driver + count * sizeof *driver->flights);
    node->driver = driver;
    if (driver && transport->arena)
        driver->scratch = aligned_alloc(RKV_LINE_BYTES, RKV_CHUNK_BYTES);
    else if (driver)
        node->remote = calloc(1, sizeof *node->remote);
    if (!driver || (!driver->scratch && !node->remote))
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the reader");
    node->mapped = transport->arena;
    rkv_list_init(&driver->free);
    rkv_list_init(&driver->seeking);
    rkv_list_init(&driver->streaming);
    while (driver->flight_count < count)
        rkv_list_append(&driver->free, &driver->flights[driver->flight_count++].link);
    return node->remote ? rkv_read_queue_open(node->remote, transport, error) : RKV_OK;
}

void rkv_driver_close(struct rkv_node *node, bool inherited)
{
    struct rkv_driver *driver = node->driver;
    if (!driver)
        return;
    if (node->remote)
        rkv_read_queue_close(node->remote, inherited);
    for (size_t i = 0; i < driver->flight_count; i++)
        free(driver->flights[i].head);
    free(node->remote);
    free(driver->scratch);
    free(driver);
    node->driver = NULL;
    node->remote = NULL;
    node->mapped = NULL;
}

static inline enum rkv_lookup_step copy_and_advance(struct rkv_node *node,
                                                    struct rkv_lookup *lookup)
{
    rkv_copy_mapped(node->driver->scratch, node->mapped + lookup->location, lookup->bytes);
    return rkv_lookup_advance(lookup, &node->reader, node->driver->scratch);
}

/* ---- With no task. `mapped` is a constant in each caller, so each gets code of its own. */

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

/* Runs a lookup to its end, and fills in the result. `next` is prefetched along the way. False if
 * it needs a task. */
static inline bool read_direct(struct rkv_node *node, bool mapped, struct rkv_op *op,
                               struct rkv_lookup *lookup, enum rkv_lookup_step step,
                               struct rkv_pool *pool, struct rkv_prefetch_range next,
                               uint64_t spin_ns)
{
    /* A mapped record is copied to the pool, so that its value can be handed out where it lies. */
    bool in_pool = mapped && op->kind == RKV_OP_GET && !op->buffers;
    const void *copy = NULL;
    for (uint64_t until_ns = 0; step == RKV_LOOKUP_READ;) {
        if (mapped) {
            void *into = in_pool && lookup->state == RKV_LOOKUP_AWAITS_RECORD
                             ? rkv_pool_room(pool, lookup->bytes)
                             : node->driver->scratch;
            if (!into)
                return false;
            rkv_prefetch_step(&next);
            rkv_copy_mapped(into, node->mapped + lookup->location, lookup->bytes);
            rkv_prefetch_step(&next);
            copy = into;
        } else {
            node->stats.rdma_reads++;
            node->stats.doorbells++;
            node->stats.round_trips++;
            copy = rkv_read_queue_fetch(node->remote, lookup->location, lookup->bytes, spin_ns,
                                        &until_ns);
            if (!copy) {
                node->driver->reads_to_skip = SKIP_AFTER_A_LATE_READ;
                return false;
            }
            node->proven = true;
        }
        step = rkv_lookup_advance(lookup, &node->reader, copy);
    }
    rkv_prefetch_step(&next);
    rkv_count_retries(node, lookup);

    struct rkv_record_view view;
    enum rkv_finding finding = rkv_judge(node, mapped, op, step, copy, &view);
    if (finding != RKV_FINDING_BYTES)
        return finding == RKV_FINDING_DONE;
    if (view.chunked)
        return false;
    if (!in_pool) {
        struct rkv_sink sink = {0};
        return rkv_deliver(&sink, op, &view, pool, NULL) == RKV_OK;
    }
    rkv_pool_take(pool, lookup->bytes);
    op->result.value =
        (struct rkv_bytes){(const uint8_t *)view.body.data + rkv_op_offset(op, view.value_bytes),
                           rkv_op_bytes(op, view.value_bytes)};
    return true;
}

/* Counts the read, if the lease covers it. `now_ns` is as for rkv_lease_covers(). */
static inline enum rkv_direct_read end_direct(struct rkv_node *node, bool mapped,
                                              const struct rkv_op *op,
                                              const struct rkv_lookup *lookup, uint64_t now_ns)
{
    /* No step has come between its routing and now, so the lease's epoch is the read's. */
    struct rkv_lease *lease = &node->lease;
    if (!rkv_lease_covers(lease, lease->epoch, lease->direct_until_ns, now_ns))
        return RKV_DIRECT_NEEDS_TASK;
    if (!rkv_count_read(node, op, lookup))
        return RKV_DIRECT_DONE;
    if (mapped)
        report_use(node);
    /* Over RDMA a step sends it, and takes in the credits that earlier reports have earned. */
    else if (rkv_use_due(&node->use, rkv_now_ns()))
        return RKV_DIRECT_DONE_NEEDS_STEP;
    return RKV_DIRECT_DONE;
}

static inline enum rkv_direct_read read_one(struct rkv_node *node, bool mapped, struct rkv_op *op,
                                            struct rkv_pool *pool, uint64_t spin_ns)
{
    struct rkv_lookup lookup;
    enum rkv_lookup_step step = rkv_begin_lookup(node, mapped, &lookup, op->key);
    if (mapped && step == RKV_LOOKUP_READ && lookup.state == RKV_LOOKUP_AWAITS_HOME)
        rkv_prefetch_guess(node->mapped, &lookup);
    return read_direct(node, mapped, op, &lookup, step, pool, (struct rkv_prefetch_range){0},
                       spin_ns)
               ? end_direct(node, mapped, op, &lookup, 0)
               : RKV_DIRECT_NEEDS_TASK;
}

__attribute__((flatten, hot)) bool rkv_driver_read_mapped(struct rkv_node *node, struct rkv_op *op,
                                                          struct rkv_pool *pool)
{
    return read_one(node, true, op, pool, 0) == RKV_DIRECT_DONE;
}

/* Without `hot`, GCC takes what follows so many early returns to be rare, and makes it small. */
__attribute__((flatten, hot)) enum rkv_direct_read rkv_driver_read_remote(struct rkv_node *node,
                                                                          struct rkv_op *op,
                                                                          struct rkv_pool *pool,
                                                                          uint64_t spin_ns)
{
    struct rkv_driver *driver = node->driver;
    /* A range is usually of a chunked value, whose record a task would have to read again. */
    if (op->flags & RKV_RANGE)
        return RKV_DIRECT_NEEDS_TASK;
    if (driver->reads_to_skip) {
        driver->reads_to_skip--;
        return RKV_DIRECT_NEEDS_TASK;
    }
    if (node->task_count || rkv_read_queue_length(node->remote) || driver->wants_probe)
        return RKV_DIRECT_NEEDS_TASK;
    return read_one(node, false, op, pool, spin_ns);
}

/* Each stage is done for all the keys before the next, so that their cache misses overlap. */
__attribute__((flatten, hot)) void rkv_driver_read_many(struct rkv_node *const *nodes,
                                                        struct rkv_op **ops, size_t count,
                                                        struct rkv_pool *pool)
{
    struct rkv_lookup lookups[RKV_MAPPED_READS_MAX];
    enum rkv_lookup_step steps[RKV_MAPPED_READS_MAX];
    struct rkv_prefetch_range rests[RKV_MAPPED_READS_MAX];
    RKV_ASSERT(count <= RKV_MAPPED_READS_MAX);
    for (size_t i = 0; i < count; i++) {
        steps[i] = rkv_begin_lookup(nodes[i], true, &lookups[i], ops[i]->key);
        if (steps[i] == RKV_LOOKUP_READ)
            rkv_prefetch_begin(nodes[i]->mapped, &lookups[i]);
    }
    for (size_t i = 0; i < count; i++) {
        if (steps[i] == RKV_LOOKUP_READ)
            steps[i] = copy_and_advance(nodes[i], &lookups[i]);
        rests[i] = steps[i] == RKV_LOOKUP_READ ? rkv_prefetch_begin(nodes[i]->mapped, &lookups[i])
                                               : (struct rkv_prefetch_range){0};
    }
    bool found[RKV_MAPPED_READS_MAX];
    for (size_t i = 0; i < count; i++) {
        if (steps[i] == RKV_LOOKUP_READ)
            rkv_prefetch_target(ops[i], &lookups[i]);
        found[i] = read_direct(nodes[i], true, ops[i], &lookups[i], steps[i], pool,
                               i + 1 < count ? rests[i + 1] : (struct rkv_prefetch_range){0}, 0);
    }
    /* A client's nodes all need leases, or none does. */
    uint64_t now_ns = count ? rkv_lease_now_ns(&nodes[0]->lease) : 0;
    for (size_t i = 0; i < count; i++) {
        if (found[i] && end_direct(nodes[i], true, ops[i], &lookups[i], now_ns) == RKV_DIRECT_DONE)
            ops[i] = NULL;
    }
}

/* ---- A flight, from its task's start to its end */

static struct rkv_flight *flight_of(struct rkv_list *link)
{
    return RKV_CONTAINER(link, struct rkv_flight, link);
}

static void drop_head(struct rkv_flight *flight)
{
    if (flight->head)
        free(flight->head);
    flight->head = NULL;
}

/* Frees the flight, and returns its task. */
static struct rkv_client_task *release(struct rkv_node *node, struct rkv_flight *flight)
{
    struct rkv_client_task *task = flight->task;
    RKV_ASSERT(task);
    rkv_count_retries(node, &flight->lookup);
    task->flight = NULL;
    flight->task = NULL;
    flight->reads = flight->direct_reads = 0;
    drop_head(flight);
    rkv_list_remove(&flight->link);
    rkv_list_append(node->driver->free.next, &flight->link); /* in front, to stay in the cache */
    return task;
}

static void ask_server(struct rkv_node *node, struct rkv_flight *flight)
{
    rkv_list_append(&node->asks, &release(node, flight)->link);
}

static void end_flight(struct rkv_node *node, struct rkv_flight *flight, enum rkv_status status,
                       const struct rkv_error *why)
{
    (void)rkv_count_read(node, flight->task->op, &flight->lookup); /* The step sees to reports. */
    rkv_task_end_read(release(node, flight), status, why);
}

/* For a lookup that has just begun, or begun again. */
static void seek(struct rkv_node *node, struct rkv_flight *flight, enum rkv_lookup_step step)
{
    if (step == RKV_LOOKUP_READ)
        rkv_list_append(&node->driver->seeking, &flight->link);
    else
        ask_server(node, flight);
}

/* False if no task waits, or no flight is free. */
static bool begin_flight(struct rkv_node *node, bool mapped)
{
    if (rkv_list_empty(&node->lookups) || rkv_list_empty(&node->driver->free))
        return false;
    struct rkv_flight *flight = flight_of(rkv_list_take(&node->driver->free));
    flight->task = RKV_CONTAINER(rkv_list_take(&node->lookups), struct rkv_client_task, link);
    flight->task->flight = flight;
    seek(node, flight, rkv_begin_lookup(node, mapped, &flight->lookup, flight->task->op->key));
    return true;
}

static void start_chunks(struct rkv_node *node, struct rkv_flight *flight, const void *record,
                         uint64_t value_bytes)
{
    struct rkv_client_task *task = flight->task;
    struct rkv_error why;
    enum rkv_status status =
        rkv_sink_open(&task->sink, task->op, value_bytes, &task->group->pool, &why);
    if (status != RKV_OK || task->sink.bytes == 0) {
        end_flight(node, flight, status, &why);
        return;
    }
    flight->head = malloc(flight->lookup.bytes);
    if (!flight->head) {
        ask_server(node, flight);
        return;
    }
    memcpy(flight->head, record, flight->lookup.bytes);
    flight->walk =
        rkv_chunk_walk(rkv_record_view(flight->head), task->sink.offset, task->sink.bytes);
    flight->trouble = CHUNKS_FINE;
    node->stats.round_trips += !node->mapped;
    rkv_list_append(&node->driver->streaming, &flight->link);
}

/* Acts on the lookup's latest step. `now_ns` is as for rkv_lease_covers(). */
static void follow(struct rkv_node *node, bool mapped, struct rkv_flight *flight,
                   enum rkv_lookup_step step, const void *copy, uint64_t now_ns)
{
    if (step == RKV_LOOKUP_READ) {
        rkv_list_append(&node->driver->seeking, &flight->link);
        return;
    }
    struct rkv_client_task *task = flight->task;
    /* The record's checksums tie its chunks to it, so they need no lease of their own. */
    if (!rkv_lease_covers(&node->lease, task->epoch, node->lease.until_ns, now_ns))
        step = RKV_LOOKUP_ASK;
    struct rkv_record_view view;
    struct rkv_error why;
    enum rkv_finding finding = rkv_judge(node, mapped, task->op, step, copy, &view);
    if (finding == RKV_FINDING_ASK)
        ask_server(node, flight);
    else if (finding == RKV_FINDING_DONE)
        end_flight(node, flight, task->op->result.status, NULL);
    else if (view.chunked)
        start_chunks(node, flight, copy, view.value_bytes);
    else
        end_flight(node, flight,
                   rkv_deliver(&task->sink, task->op, &view, &task->group->pool, &why), &why);
}

/* Nothing else may fill the task's buffers until the last READ into them has completed. */
static void review_chunks(struct rkv_node *node, struct rkv_flight *flight)
{
    if (flight->trouble != CHUNKS_FINE)
        rkv_list_remove(&flight->link);
    if (flight->reads > 0)
        return;
    if (flight->trouble == CHUNKS_OUT_OF_BOUNDS) {
        ask_server(node, flight);
    } else if (flight->trouble == CHUNKS_CHANGED) {
        drop_head(flight);
        seek(node, flight, rkv_lookup_retry(&flight->lookup, &node->reader));
    } else if (flight->walk.next == flight->walk.end) {
        end_flight(node, flight, RKV_OK, NULL);
    }
}

/* Describes the flight's next chunk, and sets *span to its place in the task's buffers, or to NULL
 * unless it goes there whole. False if it is out of bounds, which stops the flight. */
static bool peek_chunk(struct rkv_node *node, struct rkv_flight *flight,
                       struct rkv_chunk_read *chunk, void **span)
{
    RKV_ASSERT(flight->task);
    if (!rkv_chunk_peek(&flight->walk, &node->reader.geometry, chunk)) {
        flight->trouble = CHUNKS_OUT_OF_BOUNDS;
        review_chunks(node, flight);
        return false;
    }
    *span = chunk->keep == chunk->bytes
                ? rkv_sink_span(&flight->task->sink, chunk->position, chunk->bytes)
                : NULL;
    return true;
}

static void pass_chunk(struct rkv_flight *flight)
{
    if (++flight->walk.next == flight->walk.end)
        rkv_list_remove(&flight->link);
}

/* `copy` is NULL if the chunk went straight to its place. */
static void take_chunk(struct rkv_node *node, struct rkv_flight *flight,
                       const struct rkv_chunk_read *chunk, bool valid, const uint8_t *copy)
{
    if (flight->trouble == CHUNKS_FINE && !valid)
        flight->trouble = CHUNKS_CHANGED;
    if (flight->trouble == CHUNKS_FINE && copy)
        rkv_sink_write(&flight->task->sink, chunk->position,
                       (struct rkv_bytes){copy + chunk->skip, chunk->keep});
    review_chunks(node, flight);
}

/* ---- Fetching for flights from a mapping, a bounded amount in each step */

static void copy_chunk(struct rkv_node *node, struct rkv_flight *flight)
{
    struct rkv_chunk_read chunk;
    void *span;
    if (!peek_chunk(node, flight, &chunk, &span))
        return;
    uint8_t *scratch = node->driver->scratch;
    uint64_t computed = rkv_checksum_copy(span ? span : scratch, node->mapped + chunk.location,
                                          chunk.bytes, node->reader.geometry.seal_seed);
    pass_chunk(flight);
    take_chunk(node, flight, &chunk, rkv_chunk_matches(&chunk, computed), span ? NULL : scratch);
}

static enum rkv_status step_mapped(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_driver *driver = node->driver;
    for (size_t spent = 0; spent < RKV_STEP_BYTES; node->moved = true) {
        if (!rkv_session_alive(&node->session))
            return rkv_fail(error, RKV_UNAVAILABLE, "the server has ended");
        spent += COPY_COST_BYTES;
        if (!rkv_list_empty(&driver->streaming)) {
            copy_chunk(node, flight_of(driver->streaming.next));
            spent += RKV_CHUNK_BYTES;
        } else if (!rkv_list_empty(&driver->seeking)) {
            struct rkv_flight *flight = flight_of(rkv_list_take(&driver->seeking));
            spent += flight->lookup.bytes;
            follow(node, true, flight, copy_and_advance(node, &flight->lookup), driver->scratch, 0);
        } else if (!begin_flight(node, true)) {
            return RKV_OK;
        }
    }
    node->unfinished = true;
    return RKV_OK;
}

/* ---- Fetching for flights by RDMA READ */

__attribute__((flatten, hot)) static void take_completions(struct rkv_node *node)
{
    struct rkv_read_queue *queue = node->remote;
    void *contexts[RKV_READ_QUEUE_DEPTH];
    size_t count = queue->transport->ops->reap(queue->transport, contexts, RKV_COUNT(contexts));
    uint64_t now_ns = count ? rkv_lease_now_ns(&node->lease) : 0;
    for (size_t i = 0; i < count; i++) {
        struct rkv_posted_read *posted = rkv_read_queue_take(queue, contexts[i]);
        struct rkv_flight *flight = posted->flight;
        if (!posted->is_chunk) {
            if (flight)
                follow(node, false, flight,
                       rkv_lookup_advance(&flight->lookup, &node->reader, posted->into),
                       posted->into, now_ns);
            continue;
        }
        bool direct = posted->ring_bytes == 0;
        node->driver->chunk_reads--;
        node->driver->ring_chunks -= !direct;
        if (!flight)
            continue;
        flight->reads--;
        flight->direct_reads -= direct;
        bool valid = flight->trouble == CHUNKS_FINE &&
                     rkv_chunk_valid(&posted->chunk, &node->reader.geometry, posted->into);
        node->stats.direct_bytes += valid && direct ? posted->chunk.bytes : 0;
        take_chunk(node, flight, &posted->chunk, valid, direct ? NULL : posted->into);
    }
    node->moved |= count > 0;
    node->proven |= count > 0;
}

/* The pinned region of the caller's that holds these bytes, or NULL. */
static const struct rkv_landing *find_landing(const struct rkv_node *node, const void *span,
                                              size_t bytes)
{
    for (size_t i = 0; i < node->region_count; i++) {
        const struct rkv_user_region *region = &node->regions[i];
        uintptr_t offset = (uintptr_t)span - (uintptr_t)region->memory;
        if (region->landing && offset < region->bytes && bytes <= region->bytes - offset)
            return region->landing;
    }
    return NULL;
}

static void post_chunks(struct rkv_node *node)
{
    struct rkv_driver *driver = node->driver;
    while (!rkv_list_empty(&driver->streaming) && driver->chunk_reads < CHUNK_READS_MAX) {
        struct rkv_flight *flight = flight_of(driver->streaming.next);
        struct rkv_chunk_read chunk;
        void *span;
        if (!peek_chunk(node, flight, &chunk, &span))
            continue;
        const struct rkv_landing *landing =
            span && flight->task->op->buffers ? find_landing(node, span, chunk.bytes) : NULL;
        if (!landing && driver->ring_chunks == RING_CHUNKS_MAX)
            return;
        struct rkv_read read = {chunk.location, chunk.bytes, landing ? span : NULL, landing, NULL};
        struct rkv_posted_read *posted = rkv_read_queue_post(node->remote, flight, read);
        if (!posted)
            return;
        posted->is_chunk = true;
        posted->chunk = chunk;
        driver->chunk_reads++;
        driver->ring_chunks += !landing;
        flight->reads++;
        flight->direct_reads += landing != NULL;
        pass_chunk(flight);
    }
}

__attribute__((flatten, hot)) static void post_lookups(struct rkv_node *node)
{
    struct rkv_driver *driver = node->driver;
    struct rkv_read_queue *queue = node->remote;
    if (rkv_read_queue_length(queue) > REFILL_READS)
        return;
    while (begin_flight(node, false))
        continue;
    while (!rkv_list_empty(&driver->seeking)) {
        struct rkv_flight *flight = flight_of(driver->seeking.next);
        struct rkv_read read = {.location = flight->lookup.location, .bytes = flight->lookup.bytes};
        if (!rkv_read_queue_post(queue, flight, read))
            return;
        node->stats.round_trips++;
        rkv_list_remove(&flight->link);
    }
}

static enum rkv_status step_remote(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_driver *driver = node->driver;
    struct rkv_read_queue *queue = node->remote;
    /* A wait for a reply spins through here. */
    if (!rkv_read_queue_length(queue) && !driver->wants_probe && rkv_list_empty(&node->lookups) &&
        rkv_list_empty(&driver->seeking) && rkv_list_empty(&driver->streaming))
        return RKV_OK;
    take_completions(node);
    uint32_t before = queue->posted_count;
    /* Chunks go first. They cannot starve lookups, since only lookups lead to more of them. */
    post_chunks(node);
    post_lookups(node);
    /* Any READ in flight serves as the probe. With none, there is room for one. */
    if (driver->wants_probe && !rkv_read_queue_length(queue))
        (void)rkv_read_queue_post(queue, NULL, (struct rkv_read){.bytes = 1});
    driver->wants_probe = false;
    if (queue->posted_count == before)
        return RKV_OK;
    node->stats.rdma_reads += queue->posted_count - before;
    node->stats.doorbells++;
    node->moved = true;
    return queue->transport->ops->ring(queue->transport, error);
}

enum rkv_status rkv_driver_step(struct rkv_node *node, struct rkv_error *error)
{
    return node->mapped ? step_mapped(node, error) : step_remote(node, error);
}

void rkv_driver_probe(struct rkv_node *node)
{
    if (node->remote)
        node->driver->wants_probe = true;
}

bool rkv_driver_forget(struct rkv_node *node, struct rkv_client_task *task)
{
    if (task->flight->direct_reads > 0)
        return false;
    if (node->remote)
        rkv_read_queue_forget(node->remote, task->flight);
    release(node, task->flight);
    return true;
}

void rkv_driver_recall(struct rkv_node *node)
{
    for (size_t i = 0; node->driver && i < node->driver->flight_count; i++) {
        struct rkv_flight *flight = &node->driver->flights[i];
        if (flight->task)
            rkv_list_append(&node->lookups, &release(node, flight)->link);
    }
}
