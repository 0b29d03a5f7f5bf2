#include "client/node/driver.h"

#include <stdlib.h>

#include "client/node/download.h"
#include "client/node/outcome.h"
#include "client/node/prefetch.h"

#define REMOTE_FLIGHTS 128 /* A mapping has one, since a copy never waits. */
/* Lookups wait until no more READs than this are out, so that many go to each doorbell. */
#define REFILL_READS 32
/* On a fabric that is slower than the spin, a try with no task would only double the READs. */
#define SKIP_AFTER_A_LATE_READ 32
#define COPY_COST_BYTES 512 /* of a step's budget, for each copy of a bucket or record */

/* A task's lookup. */
struct rkv_flight {
    struct rkv_list link; /* in one of the driver's lists, unless it only waits for READs */
    struct rkv_client_task *task;
    struct rkv_lookup lookup;
    bool is_long;
};

/* One that has found a long value. It has memory of its own, so that lookups never wait for it. */
struct long_flight {
    struct rkv_flight flight;
    struct rkv_list node;
    struct rkv_download download;
    uint64_t record[];
};

struct rkv_driver {
    struct rkv_list free;
    struct rkv_list seeking; /* flights that want a bucket or record */
    struct rkv_list long_flights;
    struct rkv_downloads downloads;
    uint8_t *scratch; /* for copies from a mapping; RKV_CHUNK_BYTES */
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
    if (!driver)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the reader");
    node->driver = driver;
    rkv_list_init(&driver->long_flights);
    if (transport->arena)
        driver->scratch = aligned_alloc(RKV_LINE_BYTES, RKV_CHUNK_BYTES);
    else
        node->remote = calloc(1, sizeof *node->remote);
    if (!driver->scratch && !node->remote)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the reader");
    node->mapped = transport->arena;
    rkv_list_init(&driver->free);
    rkv_list_init(&driver->seeking);
    rkv_downloads_init(&driver->downloads, node, driver->scratch);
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
    RKV_LIST_EACH (link, &driver->long_flights)
        free(RKV_CONTAINER(link, struct long_flight, node));
    rkv_downloads_close(&driver->downloads);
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
    /* Over RDMA, a first hit after a run of misses may have credit to be reported at once. */
    if (!rkv_count_read(node, op, lookup) && (mapped || node->use.next != 1))
        return RKV_DIRECT_DONE;
    if (mapped)
        report_use(node);
    /* Over RDMA a step sends it, and takes in the credits that earlier reports have earned. */
    else if (rkv_use_due_at_rest(&node->use, rkv_now_ns()))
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

static struct long_flight *long_flight_of(struct rkv_flight *flight)
{
    return RKV_CONTAINER(flight, struct long_flight, flight);
}

static void free_flight(struct rkv_driver *driver, struct rkv_flight *flight)
{
    flight->task = NULL;
    rkv_list_remove(&flight->link);
    if (flight->is_long) {
        rkv_list_remove(&long_flight_of(flight)->node);
        free(long_flight_of(flight));
    } else {
        rkv_list_append(driver->free.next, &flight->link); /* in front, to stay in the cache */
    }
}

/* Frees the flight, and returns its task. */
static struct rkv_client_task *release(struct rkv_node *node, struct rkv_flight *flight)
{
    struct rkv_client_task *task = flight->task;
    RKV_ASSERT(task);
    rkv_count_retries(node, &flight->lookup);
    task->flight = NULL;
    free_flight(node->driver, flight);
    return task;
}

static void ask_server(struct rkv_node *node, struct rkv_flight *flight)
{
    rkv_list_append(&node->asks, &release(node, flight)->link);
}

static void end_flight(struct rkv_node *node, struct rkv_flight *flight, enum rkv_status status,
                       const struct rkv_error *why)
{
    const struct rkv_op *op = flight->task->op;
    if (flight->is_long)
        node->use.long_bytes += op->result.value_size;
    /* A step may end more mapped reads than the sample holds. It sees to the other reports. */
    if (rkv_count_read(node, op, &flight->lookup) && node->use.wrapped && node->mapped)
        report_use(node);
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
    struct rkv_driver *driver = node->driver;
    struct long_flight *made = malloc(sizeof *made + flight->lookup.bytes);
    if (!made) {
        ask_server(node, flight);
        return;
    }
    made->flight = (struct rkv_flight){.task = task, .lookup = flight->lookup, .is_long = true};
    memcpy(made->record, record, flight->lookup.bytes);
    rkv_list_init(&made->flight.link);
    rkv_list_append(&driver->long_flights, &made->node);
    task->flight = &made->flight;
    free_flight(driver, flight);
    node->stats.round_trips += !node->mapped;
    rkv_download_start(&driver->downloads, &made->download, rkv_record_view(made->record),
                       &task->sink, task->group->deadline_ns);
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

static void end_downloads(struct rkv_node *node)
{
    for (struct rkv_list *link; (link = rkv_list_take(&node->driver->downloads.ended));) {
        struct long_flight *ended = RKV_CONTAINER(link, struct long_flight, download.link);
        struct rkv_flight *flight = &ended->flight;
        if (ended->download.trouble == RKV_CHUNKS_OUT_OF_BOUNDS)
            ask_server(node, flight);
        else if (ended->download.trouble == RKV_CHUNKS_CHANGED)
            seek(node, flight, rkv_lookup_retry(&flight->lookup, &node->reader));
        else
            end_flight(node, flight, RKV_OK, NULL);
        node->moved = true;
    }
}

/* ---- Fetching for flights from a mapping, a bounded amount in each step */

static enum rkv_status step_mapped(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_driver *driver = node->driver;
    for (size_t spent = 0; spent < RKV_STEP_BYTES; node->moved = true) {
        if (!rkv_session_alive(&node->session))
            return rkv_fail(error, RKV_UNAVAILABLE,
                            "the server has ended, or the namespace has changed");
        spent += COPY_COST_BYTES;
        if (!rkv_list_empty(&driver->seeking)) {
            struct rkv_flight *flight = flight_of(rkv_list_take(&driver->seeking));
            spent += flight->lookup.bytes;
            follow(node, true, flight, copy_and_advance(node, &flight->lookup), driver->scratch, 0);
        } else if (!begin_flight(node, true)) {
            if (rkv_list_empty(&driver->downloads.waiting))
                return RKV_OK;
            rkv_downloads_copy(&driver->downloads);
            end_downloads(node);
            spent += RKV_CHUNK_BYTES;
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
        struct rkv_flight *flight = posted->owner;
        if (posted->is_chunk)
            rkv_downloads_take(&node->driver->downloads, posted);
        else if (flight)
            follow(node, false, flight,
                   rkv_lookup_advance(&flight->lookup, &node->reader, posted->into), posted->into,
                   now_ns);
    }
    node->moved |= count > 0;
    node->proven |= count > 0;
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

static enum rkv_status ring_for_lookups(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_read_queue *queue = node->remote;
    uint32_t before = queue->posted_count;
    post_lookups(node);
    /* Any READ in flight serves as the probe. With none, there is room for one. */
    if (node->driver->wants_probe && !rkv_read_queue_length(queue))
        (void)rkv_read_queue_post(queue, NULL, (struct rkv_read){.bytes = 1});
    node->driver->wants_probe = false;
    if (queue->posted_count == before)
        return RKV_OK;
    node->stats.rdma_reads += queue->posted_count - before;
    node->stats.doorbells++;
    node->moved = true;
    return queue->transport->ops->ring(queue->transport, error);
}

static enum rkv_status step_remote(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_driver *driver = node->driver;
    /* A wait for a reply spins through here. */
    if (!rkv_read_queue_length(node->remote) && !driver->wants_probe &&
        rkv_list_empty(&node->lookups) && rkv_list_empty(&driver->seeking) &&
        rkv_list_empty(&driver->long_flights))
        return RKV_OK;
    take_completions(node);
    /* Chunks take their room in the ring first. They leave enough for any lookup. */
    enum rkv_status status = RKV_OK;
    if (!rkv_list_empty(&driver->long_flights)) {
        status = rkv_downloads_step(&driver->downloads, error);
        end_downloads(node);
    }
    return status == RKV_OK ? ring_for_lookups(node, error) : status;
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

void rkv_driver_forget(struct rkv_node *node, struct rkv_client_task *task)
{
    if (task->flight->is_long)
        rkv_download_cancel(&node->driver->downloads, &long_flight_of(task->flight)->download);
    if (node->remote)
        rkv_read_queue_forget(node->remote, task->flight);
    release(node, task->flight);
}

void rkv_driver_recall(struct rkv_node *node)
{
    struct rkv_driver *driver = node->driver;
    if (!driver)
        return;
    RKV_LIST_EACH (link, &driver->long_flights) {
        struct rkv_flight *flight = &RKV_CONTAINER(link, struct long_flight, node)->flight;
        rkv_list_append(&node->lookups, &release(node, flight)->link);
    }
    for (size_t i = 0; i < driver->flight_count; i++) {
        RKV_ASSERT(!driver->flights[i].is_long);
        if (driver->flights[i].task)
            rkv_list_append(&node->lookups, &release(node, &driver->flights[i])->link);
    }
}
