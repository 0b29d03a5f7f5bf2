/* The RDMA READs that a connection has in flight. They complete in the order posted, so both their
 * records and the pinned memory that they land in are rings. */
#ifndef RKV_CLIENT_READ_QUEUE_H
#define RKV_CLIENT_READ_QUEUE_H

#include "client/reader/chunks.h"
#include "common/base/clock.h"
#include "common/transport/transport.h"

#define RKV_READ_QUEUE_DEPTH 256
#define RKV_READ_RING_BYTES (512 * RKV_KIB)

struct rkv_posted_read {
    void *owner; /* a flight, or for a chunk a download; NULL if nobody waits for it */
    uint8_t *into;
    uint32_t ring_bytes;
    bool is_chunk;
    struct rkv_chunk_read chunk;
};

struct rkv_read_queue {
    struct rkv_transport *transport;
    uint8_t *ring;
    struct rkv_landing *landing;
    size_t ring_next, ring_used;
    uint32_t posted_count, reaped_count;
    struct rkv_posted_read posted[RKV_READ_QUEUE_DEPTH];
};

/* `queue` starts as zeros. Close it after a failure too. */
enum rkv_status rkv_read_queue_open(struct rkv_read_queue *queue, struct rkv_transport *transport,
                                    struct rkv_error *error);

/* Close the transport first. */
void rkv_read_queue_close(struct rkv_read_queue *queue, bool inherited);

/* From now on nobody waits for this owner's READs. */
void rkv_read_queue_forget(struct rkv_read_queue *queue, const void *owner);

static inline uint32_t rkv_read_queue_length(const struct rkv_read_queue *queue)
{
    return queue->posted_count - queue->reaped_count;
}

/* Queues a READ, into the ring. NULL if there is no room. */
static inline struct rkv_posted_read *rkv_read_queue_post(struct rkv_read_queue *queue, void *owner,
                                                          struct rkv_read read)
{
    if (rkv_read_queue_length(queue) == RKV_READ_QUEUE_DEPTH)
        return NULL;
    if (queue->ring_used == 0)
        queue->ring_next = 0;
    size_t bytes = rkv_round_up(read.bytes, 64);
    bool wraps = queue->ring_next + bytes > RKV_READ_RING_BYTES;
    size_t taken = bytes + (wraps ? RKV_READ_RING_BYTES - queue->ring_next : 0);
    if (queue->ring_used + taken > RKV_READ_RING_BYTES)
        return NULL;
    read.into = queue->ring + (wraps ? 0 : queue->ring_next);
    read.landing = queue->landing;
    struct rkv_posted_read *posted = &queue->posted[queue->posted_count % RKV_READ_QUEUE_DEPTH];
    read.context = posted;
    if (!queue->transport->ops->read(queue->transport, &read))
        return NULL;
    *posted =
        (struct rkv_posted_read){.owner = owner, .into = read.into, .ring_bytes = (uint32_t)taken};
    queue->posted_count++;
    queue->ring_used += taken;
    queue->ring_next = (queue->ring_next + taken) % RKV_READ_RING_BYTES;
    return posted;
}

/* Takes out the oldest READ, which the transport has reported complete with this context. Its
 * bytes last until the next is posted. */
static inline struct rkv_posted_read *rkv_read_queue_take(struct rkv_read_queue *queue,
                                                          const void *context)
{
    struct rkv_posted_read *posted = &queue->posted[queue->reaped_count++ % RKV_READ_QUEUE_DEPTH];
    RKV_ASSERT(context == posted);
    queue->ring_used -= posted->ring_bytes;
    return posted;
}

/* Posts a READ to an empty queue, and polls for it. If *until_ns is 0, that becomes `spin_ns` from
 * now. Returns the bytes, or NULL once *until_ns has come, leaving the READ in the queue. */
static inline const void *rkv_read_queue_fetch(struct rkv_read_queue *queue, uint64_t location,
                                               uint32_t bytes, uint64_t spin_ns, uint64_t *until_ns)
{
    struct rkv_transport *transport = queue->transport;
    struct rkv_posted_read *posted = &queue->posted[queue->posted_count % RKV_READ_QUEUE_DEPTH];
    struct rkv_read read = {location, bytes, queue->ring, queue->landing, posted};
    if (transport->ops->read_alone(transport, &read))
        return queue->ring;
    for (void *context; transport->ops->progress(transport, false, NULL) == RKV_OK;) {
        if (transport->ops->reap(transport, &context, 1)) {
            RKV_ASSERT(context == posted);
            return queue->ring;
        }
        uint64_t now_ns = rkv_now_ns();
        if (!*until_ns)
            *until_ns = now_ns + spin_ns;
        if (now_ns >= *until_ns)
            break;
    }
    queue->ring_next = queue->ring_used = rkv_round_up(read.bytes, 64);
    *posted =
        (struct rkv_posted_read){.into = queue->ring, .ring_bytes = (uint32_t)queue->ring_used};
    queue->posted_count++;
    return NULL;
}

#endif
