#include "client/node/remote.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "client/node/found.h"
#include "client/reader/chunks.h"

#define FLIGHTS 128
#define READS_MAX 256
#define RING_BYTES (512 * RKV_KIB) /* pinned */
#define CHUNK_READS_MAX 16
#define RING_CHUNKS_MAX 3 /* which leaves room for the longest record */
/* Lookups wait until no more READs than this are out, so that many go to each doorbell. */
#define REFILL_READS 32
/* On a fabric that is slower than the spin, trying at once would only double the READs. */
#define SKIP_AFTER_A_LATE_READ 32

enum chunk_trouble {
    CHUNKS_FINE,
    CHUNKS_CHANGED,
    CHUNKS_OUT_OF_BOUNDS
};

/* A task's lookup, and then the reading of its chunks. */
struct rkv_flight {
    struct rkv_list link; /* free, or has a READ to post */
    struct rkv_client_task *task;
    struct rkv_lookup lookup;
    void *head; /* the record, while its chunks are read */
    struct rkv_chunk_walk walk;
    enum chunk_trouble trouble;
    uint32_t reads, direct_reads; /* posted, and not yet complete */
};

struct posted {
    struct rkv_flight *flight; /* NULL if it has given up, or for a probe */
    uint8_t *into;
    uint32_t ring_bytes; /* 0 if it lands in the caller's memory */
    bool is_chunk;
    struct rkv_chunk_read chunk;
};

/* READs complete in the order posted, so both their notes and their landing space are rings. */
struct rkv_remote {
    struct rkv_list free, seeking, streaming;
    uint8_t *ring;
    struct rkv_landing *landing;
    size_t ring_next, ring_used;
    uint32_t posted_count, reaped_count;
    uint32_t chunk_reads, ring_chunks;
    bool wants_probe;
    unsigned reads_to_skip; /* by rkv_remote_read() */
    struct posted posted[READS_MAX];
    struct rkv_flight flights[FLIGHTS];
};

enum rkv_status rkv_remote_open(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_remote *remote = calloc(1, sizeof *remote);
    if (!remote)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the reader");
    node->remote = remote;
    rkv_list_init(&remote->free);
    rkv_list_init(&remote->seeking);
    rkv_list_init(&remote->streaming);
    for (size_t i = 0; i < FLIGHTS; i++)
        rkv_list_append(&remote->free, &remote->flights[i].link);
    void *ring = mmap(NULL, RING_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (ring == MAP_FAILED)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "map memory for READs");
    remote->ring = ring;
    /* Before Linux 5.12, pinning does this anyway. So no child has it, whatever the kernel. */
    if (madvise(ring, RING_BYTES, MADV_DONTFORK) != 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "keep memory for READs from forks");
    struct rkv_transport *transport = node->session.transport;
    return transport->ops->pin(transport, ring, RING_BYTES, &remote->landing, error);
}

void rkv_remote_close(struct rkv_remote *remote, bool inherited)
{
    if (!remote)
        return;
    for (size_t i = 0; i < FLIGHTS; i++)
        free(remote->flights[i].head);
    /* A child may have mapped something else at that address. */
    if (remote->ring && !inherited)
        munmap(remote->ring, RING_BYTES);
    free(remote);
}

/* ---- A flight's way */

static void drop_head(struct rkv_flight *flight)
{
    if (flight->head)
        free(flight->head);
    flight->head = NULL;
}

/* Frees the flight, and returns its task. */
static struct rkv_client_task *land(struct rkv_node *node, struct rkv_flight *flight)
{
    struct rkv_client_task *task = flight->task;
    RKV_ASSERT(task);
    rkv_count_retries(node, &flight->lookup);
    task->flight = NULL;
    flight->task = NULL;
    flight->reads = flight->direct_reads = 0;
    drop_head(flight);
    rkv_list_remove(&flight->link);
    rkv_list_append(node->remote->free.next, &flight->link); /* in front, to stay in the cache */
    return task;
}

static void ask(struct rkv_node *node, struct rkv_flight *flight)
{
    rkv_list_append(&node->asks, &land(node, flight)->link);
}

static void end(struct rkv_node *node, struct rkv_flight *flight, enum rkv_status status,
                const struct rkv_error *why)
{
    (void)rkv_count_read(node, flight->task->op, &flight->lookup); /* The step sees to reports. */
    rkv_task_end_read(land(node, flight), status, why);
}

static void start_chunks(struct rkv_node *node, struct rkv_flight *flight, const void *record,
                         uint64_t value_bytes)
{
    struct rkv_client_task *task = flight->task;
    struct rkv_error why;
    enum rkv_status status =
        rkv_sink_open(&task->sink, task->op, value_bytes, &task->group->pool, &why);
    if (status != RKV_OK || task->sink.bytes == 0) {
        end(node, flight, status, &why);
        return;
    }
    flight->head = malloc(flight->lookup.bytes);
    if (!flight->head) {
        ask(node, flight);
        return;
    }
    memcpy(flight->head, record, flight->lookup.bytes);
    flight->walk =
        rkv_chunk_walk(rkv_record_view(flight->head), task->sink.offset, task->sink.bytes);
    flight->trouble = CHUNKS_FINE;
    node->stats.round_trips++;
    rkv_list_append(&node->remote->streaming, &flight->link);
}

/* Acts on the reader's latest step. */
static void follow(struct rkv_node *node, struct rkv_flight *flight, enum rkv_lookup_step step,
                   const void *copy, uint64_t now_ns)
{
    if (step == RKV_LOOKUP_READ) {
        rkv_list_append(&node->remote->seeking, &flight->link);
        return;
    }
    struct rkv_client_task *task = flight->task;
    /* The record's checksums tie its chunks to it, so they need no lease of their own. */
    if (!rkv_lease_covers(&node->lease, task->epoch, now_ns))
        step = RKV_LOOKUP_ASK;
    struct rkv_record_view view;
    struct rkv_error why;
    enum rkv_finding finding = rkv_judge(node, task->op, step, copy, &view);
    if (finding == RKV_FINDING_ASK)
        ask(node, flight);
    else if (finding == RKV_FINDING_DONE)
        end(node, flight, task->op->result.status, NULL);
    else if (view.chunked)
        start_chunks(node, flight, copy, view.value_bytes);
    else
        end(node, flight, rkv_deliver(&task->sink, task->op, &view, &task->group->pool, &why),
            &why);
}

/* Nothing else may fill the task's buffers until the last READ into them has completed. */
static void settle_chunks(struct rkv_node *node, struct rkv_flight *flight)
{
    if (flight->trouble != CHUNKS_FINE)
        rkv_list_remove(&flight->link);
    if (flight->reads > 0)
        return;
    if (flight->trouble == CHUNKS_OUT_OF_BOUNDS) {
        ask(node, flight);
    } else if (flight->trouble == CHUNKS_CHANGED) {
        drop_head(flight);
        if (rkv_lookup_retry(&flight->lookup, &node->reader) == RKV_LOOKUP_READ)
            rkv_list_append(&node->remote->seeking, &flight->link);
        else
            ask(node, flight);
    } else if (flight->walk.next == flight->walk.end) {
        end(node, flight, RKV_OK, NULL);
    }
}

static void take_chunk(struct rkv_node *node, const struct posted *posted)
{
    struct rkv_flight *flight = posted->flight;
    const struct rkv_chunk_read *chunk = &posted->chunk;
    flight->direct_reads -= posted->ring_bytes == 0;
    if (flight->trouble == CHUNKS_FINE) {
        if (!rkv_chunk_valid(chunk, &node->reader.geometry, posted->into))
            flight->trouble = CHUNKS_CHANGED;
        else if (posted->ring_bytes == 0)
            node->stats.direct_bytes += chunk->bytes;
        else
            rkv_sink_write(&flight->task->sink, chunk->position,
                           (struct rkv_bytes){posted->into + chunk->skip, chunk->keep});
    }
    settle_chunks(node, flight);
}

__attribute__((flatten, hot)) static void take_completions(struct rkv_node *node)
{
    struct rkv_remote *remote = node->remote;
    struct rkv_transport *transport = node->session.transport;
    void *contexts[READS_MAX];
    size_t count = transport->ops->reap(transport, contexts, READS_MAX);
    uint64_t now_ns = count ? rkv_lease_now_ns(&node->lease) : 0;
    for (size_t i = 0; i < count; i++) {
        struct posted *posted = &remote->posted[remote->reaped_count++ % READS_MAX];
        RKV_ASSERT(contexts[i] == posted);
        remote->ring_used -= posted->ring_bytes;
        remote->chunk_reads -= posted->is_chunk;
        remote->ring_chunks -= posted->is_chunk && posted->ring_bytes > 0;
        struct rkv_flight *flight = posted->flight;
        if (!flight)
            continue;
        flight->reads--;
        if (posted->is_chunk)
            take_chunk(node, posted);
        else
            follow(node, flight, rkv_lookup_advance(&flight->lookup, &node->reader, posted->into),
                   posted->into, now_ns);
    }
    node->moved |= count > 0;
    node->proven |= count > 0;
}

/* ---- Posting */

/* Queues a READ, into the ring unless read.into is set. NULL if there is no room. */
static struct posted *post(struct rkv_node *node, struct rkv_flight *flight, struct rkv_read read)
{
    struct rkv_remote *remote = node->remote;
    struct rkv_transport *transport = node->session.transport;
    if (remote->posted_count - remote->reaped_count == READS_MAX)
        return NULL;
    if (remote->ring_used == 0)
        remote->ring_next = 0;
    size_t taken = 0;
    if (!read.into) {
        size_t bytes = rkv_round_up(read.bytes, 64);
        bool wraps = remote->ring_next + bytes > RING_BYTES;
        taken = bytes + (wraps ? RING_BYTES - remote->ring_next : 0);
        if (remote->ring_used + taken > RING_BYTES)
            return NULL;
        read.into = remote->ring + (wraps ? 0 : remote->ring_next);
        read.landing = remote->landing;
    }
    struct posted *posted = &remote->posted[remote->posted_count % READS_MAX];
    read.context = posted;
    if (!transport->ops->read(transport, &read))
        return NULL;
    *posted = (struct posted){.flight = flight, .into = read.into, .ring_bytes = (uint32_t)taken};
    remote->posted_count++;
    remote->ring_used += taken;
    remote->ring_next = (remote->ring_next + taken) % RING_BYTES;
    if (flight)
        flight->reads++;
    node->stats.rdma_reads++;
    return posted;
}

/* Aims the READ straight at the caller's memory, if the whole chunk goes to a pinned stretch. */
static void aim(struct rkv_node *node, struct rkv_client_task *task,
                const struct rkv_chunk_read *chunk, struct rkv_read *read)
{
    if (!task->op->buffers || chunk->keep != chunk->bytes)
        return;
    void *into = rkv_sink_span(&task->sink, chunk->position, chunk->bytes);
    for (size_t i = 0; into && i < node->region_count; i++) {
        const struct rkv_user_region *region = &node->regions[i];
        uintptr_t offset = (uintptr_t)into - (uintptr_t)region->memory;
        if (region->landing && offset < region->bytes && chunk->bytes <= region->bytes - offset) {
            read->into = into;
            read->landing = region->landing;
            return;
        }
    }
}

static void post_chunks(struct rkv_node *node)
{
    struct rkv_remote *remote = node->remote;
    while (!rkv_list_empty(&remote->streaming) && remote->chunk_reads < CHUNK_READS_MAX) {
        struct rkv_flight *flight = RKV_CONTAINER(remote->streaming.next, struct rkv_flight, link);
        RKV_ASSERT(flight->task);
        struct rkv_chunk_read chunk;
        if (!rkv_chunk_peek(&flight->walk, &node->reader.geometry, &chunk)) {
            flight->trouble = CHUNKS_OUT_OF_BOUNDS;
            settle_chunks(node, flight);
            continue;
        }
        struct rkv_read read = {.location = chunk.location, .bytes = chunk.bytes};
        aim(node, flight->task, &chunk, &read);
        bool direct = read.into != NULL;
        struct posted *posted =
            direct || remote->ring_chunks < RING_CHUNKS_MAX ? post(node, flight, read) : NULL;
        if (!posted)
            return;
        posted->is_chunk = true;
        posted->chunk = chunk;
        remote->chunk_reads++;
        remote->ring_chunks += !direct;
        flight->direct_reads += direct;
        if (++flight->walk.next == flight->walk.end)
            rkv_list_remove(&flight->link);
    }
}

__attribute__((flatten, hot)) static void post_lookups(struct rkv_node *node)
{
    struct rkv_remote *remote = node->remote;
    if (remote->posted_count - remote->reaped_count > REFILL_READS)
        return;
    while (!rkv_list_empty(&node->lookups) && !rkv_list_empty(&remote->free)) {
        struct rkv_client_task *task =
            RKV_CONTAINER(rkv_list_take(&node->lookups), struct rkv_client_task, link);
        struct rkv_flight *flight =
            RKV_CONTAINER(rkv_list_take(&remote->free), struct rkv_flight, link);
        flight->task = task;
        task->flight = flight;
        if (rkv_lookup_start(&flight->lookup, &node->reader, task->op->key) == RKV_LOOKUP_READ)
            rkv_list_append(&remote->seeking, &flight->link);
        else
            ask(node, flight);
    }
    while (!rkv_list_empty(&remote->seeking)) {
        struct rkv_flight *flight = RKV_CONTAINER(remote->seeking.next, struct rkv_flight, link);
        struct rkv_read read = {.location = flight->lookup.location, .bytes = flight->lookup.bytes};
        if (!post(node, flight, read))
            return;
        node->stats.round_trips++;
        rkv_list_remove(&flight->link);
    }
}

enum rkv_status rkv_remote_step(struct rkv_node *node, struct rkv_error *error)
{
    struct rkv_remote *remote = node->remote;
    struct rkv_transport *transport = node->session.transport;
    /* A wait for a reply spins through here. */
    if (remote->posted_count == remote->reaped_count && !remote->wants_probe &&
        rkv_list_empty(&node->lookups) && rkv_list_empty(&remote->seeking) &&
        rkv_list_empty(&remote->streaming))
        return RKV_OK;
    take_completions(node);
    uint32_t before = remote->posted_count;
    /* Chunks go first. They cannot starve lookups, since only lookups lead to more of them. */
    post_chunks(node);
    post_lookups(node);
    /* Any READ in flight serves as the probe. With none, there is room for one. */
    if (remote->wants_probe && remote->posted_count == remote->reaped_count)
        (void)post(node, NULL, (struct rkv_read){.bytes = 1});
    remote->wants_probe = false;
    if (remote->posted_count == before)
        return RKV_OK;
    node->stats.doorbells++;
    node->moved = true;
    return transport->ops->ring(transport, error);
}

/* ---- One lookup, at once */

/* The copy, which lasts until the next READ is posted. Or NULL, perhaps leaving the READ in flight
 * for a later step to drop. */
static const void *read_at_once(struct rkv_node *node, const struct rkv_lookup *lookup,
                                uint64_t spin_ns, uint64_t *until_ns)
{
    struct rkv_remote *remote = node->remote;
    struct rkv_transport *transport = node->session.transport;
    struct posted *posted = &remote->posted[remote->posted_count % READS_MAX];
    struct rkv_read read = {lookup->location, lookup->bytes, remote->ring, remote->landing, posted};
    node->stats.rdma_reads++;
    node->stats.doorbells++;
    node->stats.round_trips++;
    if (transport->ops->read_alone(transport, &read))
        return remote->ring;
    for (void *context; transport->ops->progress(transport, false, NULL) == RKV_OK;) {
        if (transport->ops->reap(transport, &context, 1)) {
            RKV_ASSERT(context == posted);
            return remote->ring;
        }
        uint64_t now_ns = rkv_now_ns();
        if (!*until_ns)
            *until_ns = now_ns + spin_ns;
        if (now_ns >= *until_ns)
            break;
    }
    remote->ring_next = remote->ring_used = rkv_round_up(read.bytes, 64);
    *posted = (struct posted){.into = remote->ring, .ring_bytes = (uint32_t)remote->ring_used};
    remote->posted_count++;
    remote->reads_to_skip = SKIP_AFTER_A_LATE_READ;
    return NULL;
}

/* Without `hot`, GCC takes what follows so many early returns to be rare, and makes it small. */
__attribute__((flatten, hot)) bool rkv_remote_read(struct rkv_node *node, struct rkv_op *op,
                                                   struct rkv_pool *pool, uint64_t spin_ns)
{
    struct rkv_remote *remote = node->remote;
    /* A range is usually of a chunked value, whose record a task would have to read again. */
    if (op->flags & RKV_RANGE)
        return false;
    if (remote->reads_to_skip) {
        remote->reads_to_skip--;
        return false;
    }
    if (node->task_count || remote->posted_count != remote->reaped_count || remote->wants_probe)
        return false;
    struct rkv_lookup lookup;
    const void *copy = NULL;
    uint64_t until_ns = 0;
    enum rkv_lookup_step step = rkv_lookup_start(&lookup, &node->reader, op->key);
    while (step == RKV_LOOKUP_READ) {
        copy = read_at_once(node, &lookup, spin_ns, &until_ns);
        if (!copy)
            return false;
        node->proven = true;
        step = rkv_lookup_advance(&lookup, &node->reader, copy);
    }
    rkv_count_retries(node, &lookup);
    if (!rkv_lease_covers_direct(&node->lease))
        return false;

    struct rkv_record_view view;
    struct rkv_sink sink = {0};
    enum rkv_finding finding = rkv_judge(node, op, step, copy, &view);
    if (finding == RKV_FINDING_ASK ||
        (finding == RKV_FINDING_BYTES &&
         (view.chunked || rkv_deliver(&sink, op, &view, pool, NULL) != RKV_OK)))
        return false;
    if (rkv_count_read(node, op, &lookup)) {
        /* A step sends the report, and takes in the credits that earlier ones have earned. */
        uint64_t now_ns = rkv_now_ns();
        if (rkv_use_due(&node->use, now_ns))
            rkv_node_step(node, now_ns, false);
    }
    return true;
}

void rkv_remote_probe(struct rkv_remote *remote)
{
    remote->wants_probe = true;
}

bool rkv_remote_forget(struct rkv_node *node, struct rkv_client_task *task)
{
    struct rkv_remote *remote = node->remote;
    struct rkv_flight *flight = task->flight;
    if (flight->direct_reads > 0)
        return false;
    for (uint32_t i = remote->reaped_count; i != remote->posted_count; i++) {
        if (remote->posted[i % READS_MAX].flight == flight)
            remote->posted[i % READS_MAX].flight = NULL;
    }
    land(node, flight);
    return true;
}

void rkv_remote_recall(struct rkv_node *node)
{
    for (size_t i = 0; i < FLIGHTS; i++) {
        struct rkv_flight *flight = &node->remote->flights[i];
        if (flight->task)
            rkv_list_append(&node->lookups, &land(node, flight)->link);
    }
}
