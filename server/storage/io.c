#include "server/storage/io.h"

#include <errno.h>
#include <liburing.h>
#include <stdlib.h>

#include "server/storage/files.h"

struct rkv_io {
    bool has_ring, ring_usable;
    struct io_uring ring;
    struct rkv_list queued; /* not yet given to the kernel */
    unsigned submitted;
};

struct rkv_io *rkv_io_open(bool try_io_uring)
{
    struct rkv_io *io = calloc(1, sizeof *io);
    if (!io)
        return NULL;
    rkv_list_init(&io->queued);
    /* Since Linux 5.19 a completion need not interrupt its thread. */
    int result = !try_io_uring
                     ? -ENOSYS
                     : io_uring_queue_init(RKV_IO_DEPTH, &io->ring,
                                           IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG);
    if (result == -EINVAL)
        result = io_uring_queue_init(RKV_IO_DEPTH, &io->ring, 0);
    io->has_ring = result == 0;
    /* The feature came with IORING_OP_READ and IORING_OP_WRITE. */
    io->ring_usable = io->has_ring && io->ring.features & IORING_FEAT_RW_CUR_POS;
    return io;
}

void rkv_io_close(struct rkv_io *io)
{
    if (io && io->has_ring)
        io_uring_queue_exit(&io->ring);
    free(io);
}

bool rkv_io_has_ring(const struct rkv_io *io)
{
    return io->ring_usable;
}

void rkv_io_start(struct rkv_io *io, struct rkv_io_request *request)
{
    rkv_list_append(&io->queued, &request->node);
    if (!io->ring_usable)
        return;
    struct io_uring_sqe *entry = io_uring_get_sqe(&io->ring);
    RKV_ASSERT(entry);
    io_uring_prep_rw(request->writes ? IORING_OP_WRITE : IORING_OP_READ, entry, request->fd,
                     request->data, request->bytes, request->offset);
    io_uring_sqe_set_data(entry, request);
}

static void submit(struct rkv_io *io)
{
    while (io->ring_usable && !rkv_list_empty(&io->queued)) {
        int count = io_uring_submit(&io->ring);
        /* Entries that it refused would go with the next ones, so there must be no next. */
        io->ring_usable = count > 0;
        for (; count > 0 && rkv_list_take(&io->queued); count--)
            io->submitted++;
    }
}

/* With a plain system call, from `done` bytes on. */
static struct rkv_io_request *finish(struct rkv_io_request *request, uint32_t done)
{
    char *data = request->data + done;
    uint64_t bytes = request->bytes - done, offset = request->offset + done;
    request->code = request->writes ? rkv_file_write(request->fd, data, bytes, offset)
                                    : rkv_file_read(request->fd, data, bytes, offset);
    /* A direct read cannot go on from the uneven end of a file that was cut short. */
    if (done && !request->writes && request->code == EINVAL)
        request->code = ENODATA;
    return request;
}

static struct rkv_io_request *take(struct rkv_io *io, struct io_uring_cqe *completion)
{
    struct rkv_io_request *request = io_uring_cqe_get_data(completion);
    int result = completion->res;
    io_uring_cqe_seen(&io->ring, completion);
    io->submitted--;
    if (result >= 0 || result == -EAGAIN || result == -EINTR || result == -ECANCELED)
        return finish(request, result > 0 ? (uint32_t)result : 0);
    request->code = -result;
    return request;
}

struct rkv_io_request *rkv_io_poll(struct rkv_io *io)
{
    submit(io);
    struct io_uring_cqe *completion = NULL;
    if (io->submitted && io_uring_peek_cqe(&io->ring, &completion) == 0 && completion)
        return take(io, completion);
    return NULL;
}

struct rkv_io_request *rkv_io_wait(struct rkv_io *io)
{
    for (;;) {
        struct rkv_io_request *ended = rkv_io_poll(io);
        if (ended)
            return ended;
        struct rkv_list *unsent = rkv_list_take(&io->queued);
        if (unsent)
            return finish(RKV_CONTAINER(unsent, struct rkv_io_request, node), 0);
        if (!io->submitted)
            return NULL;
        /* However the wait ends, the queue is looked at again. */
        struct io_uring_cqe *completion;
        (void)io_uring_wait_cqe(&io->ring, &completion);
    }
}
