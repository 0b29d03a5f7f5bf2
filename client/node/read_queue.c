#include "client/node/read_queue.h"

#include <errno.h>
#include <sys/mman.h>

enum rkv_status rkv_read_queue_open(struct rkv_read_queue *queue, struct rkv_transport *transport,
                                    struct rkv_error *error)
{
    void *ring =
        mmap(NULL, RKV_READ_RING_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (ring == MAP_FAILED)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "map memory for READs");
    queue->ring = ring;
    queue->transport = transport;
    /* Before Linux 5.12, pinning does this anyway. So no child has it, whatever the kernel. */
    if (madvise(ring, RKV_READ_RING_BYTES, MADV_DONTFORK) != 0)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "keep memory for READs from forks");
    return transport->ops->pin(transport, ring, RKV_READ_RING_BYTES, &queue->landing, error);
}

void rkv_read_queue_close(struct rkv_read_queue *queue, bool inherited)
{
    /* A child may have mapped something else at that address. */
    if (queue->ring && !inherited)
        munmap(queue->ring, RKV_READ_RING_BYTES);
}

void rkv_read_queue_forget(struct rkv_read_queue *queue, const void *owner)
{
    for (uint32_t i = queue->reaped_count; i != queue->posted_count; i++) {
        if (queue->posted[i % RKV_READ_QUEUE_DEPTH].owner == owner)
            queue->posted[i % RKV_READ_QUEUE_DEPTH].owner = NULL;
    }
}
