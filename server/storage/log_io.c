#include "server/storage/log_io.h"

#include <errno.h>
#include <liburing.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/files.h"

struct rkv_log_io {
    struct rkv_log_write write; /* what is left of it */
    int signal_fd;
    bool has_ring;
    _Atomic bool ring_usable;
    struct io_uring ring;

    /* The thread is there with a ring too, to take over if the ring refuses a write. */
    struct rkv_thread thread;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool on_thread, requested, stopping;
    _Atomic bool ended;
    int code;
};

static void *write_on_thread(void *argument)
{
    struct rkv_log_io *io = argument;
    rkv_lock(&io->mutex);
    while (!io->stopping) {
        if (!io->requested) {
            rkv_wait(&io->changed, &io->mutex);
            continue;
        }
        io->requested = false;
        struct rkv_log_write write = io->write;
        rkv_unlock(&io->mutex);
        io->code = rkv_file_write(write.fd, write.data, write.bytes, write.offset);
        io->ended = true;
        if (io->signal_fd >= 0)
            RKV_ASSERT(eventfd_write(io->signal_fd, 1) == 0);
        rkv_lock(&io->mutex);
        rkv_wake_all(&io->changed);
    }
    rkv_unlock(&io->mutex);
    return NULL;
}

static int open_ring(struct rkv_log_io *io)
{
    /* No COOP_TASKRUN or DEFER_TASKRUN. The submitting thread posts the completion, and it may be
     * asleep in some other call by then, so the kernel must be free to interrupt it. */
    int result = io_uring_queue_init(2, &io->ring, 0);
    if (result < 0)
        return -result;
    /* The feature came with IORING_OP_WRITE. */
    if (!(io->ring.features & IORING_FEAT_RW_CUR_POS))
        result = -ENOSYS;
    else if (io->signal_fd >= 0)
        result = io_uring_register_eventfd(&io->ring, io->signal_fd);
    if (result < 0)
        io_uring_queue_exit(&io->ring);
    return -result;
}

static void report_fallback(int code)
{
    struct rkv_error why;
    rkv_fail_errno(&why, RKV_UNSUPPORTED, code, "io_uring is unavailable");
    rkv_report(RKV_INFO, "%s; a thread writes the log instead, just as durably", why.text);
}

enum rkv_status rkv_log_io_create(bool try_io_uring, int signal_fd, struct rkv_log_io **io,
                                  struct rkv_error *error)
{
    struct rkv_log_io *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the log's writer");
    made->signal_fd = signal_fd;
    rkv_mutex_init(&made->mutex);
    rkv_condition_init(&made->changed);
    if (try_io_uring) {
        int code = open_ring(made);
        if (code)
            report_fallback(code);
        made->ring_usable = made->has_ring = code == 0;
    }
    enum rkv_status status =
        rkv_thread_start(&made->thread, "rkv-log", write_on_thread, made, error);
    if (status == RKV_OK)
        *io = made;
    else
        rkv_log_io_destroy(made);
    return status;
}

void rkv_log_io_destroy(struct rkv_log_io *io)
{
    if (!io)
        return;
    rkv_lock(&io->mutex);
    io->stopping = true;
    rkv_wake_all(&io->changed);
    rkv_unlock(&io->mutex);
    rkv_thread_join(&io->thread);
    if (io->has_ring)
        io_uring_queue_exit(&io->ring);
    free(io);
}

const char *rkv_log_io_name(const struct rkv_log_io *io)
{
    return io->ring_usable ? "io_uring" : "thread";
}

static void hand_to_thread(struct rkv_log_io *io)
{
    io->on_thread = true;
    rkv_lock(&io->mutex);
    io->requested = true;
    rkv_unlock(&io->mutex);
    rkv_wake_all(&io->changed);
}

void rkv_log_io_start(struct rkv_log_io *io, struct rkv_log_write write)
{
    io->write = write;
    io->on_thread = false;
    if (io->ring_usable) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&io->ring);
        RKV_ASSERT(entry);
        io_uring_prep_write(entry, write.fd, write.data, write.bytes, write.offset);
        int result = io_uring_submit(&io->ring);
        if (result == 1)
            return;
        /* The entry is still queued, and would go with the next one: never enter the ring again. */
        io->ring_usable = false;
        report_fallback(result < 0 ? -result : EAGAIN);
    }
    hand_to_thread(io);
}

bool rkv_log_io_ready(const struct rkv_log_io *io)
{
    const struct io_uring_cq *queue = &io->ring.cq;
    return io->ended || (io->has_ring && __atomic_load_n(queue->ktail, __ATOMIC_SEQ_CST) !=
                                             __atomic_load_n(queue->khead, __ATOMIC_SEQ_CST));
}

bool rkv_log_io_finish(struct rkv_log_io *io, int *code)
{
    if (io->on_thread) {
        if (!io->ended)
            return false;
        *code = io->code;
        io->ended = false;
        return true;
    }
    struct io_uring_cqe *completion = NULL;
    if (io_uring_peek_cqe(&io->ring, &completion) != 0 || !completion)
        return false;
    int result = completion->res;
    io_uring_cqe_seen(&io->ring, completion);
    if (result == -ECANCELED || result == -EINTR || result == -EAGAIN) {
        /* Not the disk's doing: the thread that submitted it has exited, for one. */
        hand_to_thread(io);
        return false;
    }
    if (result > 0 && (uint32_t)result < io->write.bytes) {
        struct rkv_log_write rest = io->write;
        rest.data += result;
        rest.bytes -= (uint32_t)result;
        rest.offset += (uint32_t)result;
        rkv_log_io_start(io, rest);
        return false;
    }
    *code = result > 0 ? 0 : result == 0 ? EIO : -result;
    return true;
}

int rkv_log_io_wait(struct rkv_log_io *io)
{
    int code = 0;
    while (!rkv_log_io_finish(io, &code)) {
        if (io->on_thread) {
            rkv_lock(&io->mutex);
            while (!io->ended)
                rkv_wait(&io->changed, &io->mutex);
            rkv_unlock(&io->mutex);
        } else {
            /* However the wait ends, the queue is looked at again. */
            struct io_uring_cqe *completion;
            (void)io_uring_wait_cqe(&io->ring, &completion);
        }
    }
    return code;
}
