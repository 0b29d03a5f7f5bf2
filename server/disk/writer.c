#include "server/disk/writer.h"

#include <errno.h>
#include <liburing.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "server/disk/files.h"
#include "server/disk/thread.h"
#include "server/report.h"

struct rkv_writer {
    struct rkv_write write; /* what is left of it */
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
    struct rkv_writer *writer = argument;
    rkv_lock(&writer->mutex);
    while (!writer->stopping) {
        if (!writer->requested) {
            rkv_wait(&writer->changed, &writer->mutex);
            continue;
        }
        writer->requested = false;
        struct rkv_write write = writer->write;
        rkv_unlock(&writer->mutex);
        writer->code = rkv_file_write(write.fd, write.data, write.bytes, write.offset);
        writer->ended = true;
        if (writer->signal_fd >= 0)
            RKV_ASSERT(eventfd_write(writer->signal_fd, 1) == 0);
        rkv_lock(&writer->mutex);
        rkv_wake_all(&writer->changed);
    }
    rkv_unlock(&writer->mutex);
    return NULL;
}

static int open_ring(struct rkv_writer *writer)
{
    /* No COOP_TASKRUN or DEFER_TASKRUN. The submitting thread posts the completion, and it may be
     * asleep in some other call by then, so the kernel must be free to interrupt it. */
    int result = io_uring_queue_init(2, &writer->ring, 0);
    if (result < 0)
        return -result;
    /* The feature came with IORING_OP_WRITE. */
    if (!(writer->ring.features & IORING_FEAT_RW_CUR_POS))
        result = -ENOSYS;
    else if (writer->signal_fd >= 0)
        result = io_uring_register_eventfd(&writer->ring, writer->signal_fd);
    if (result < 0)
        io_uring_queue_exit(&writer->ring);
    return -result;
}

static void report_fallback(int code)
{
    struct rkv_error why;
    rkv_fail_errno(&why, RKV_UNSUPPORTED, code, "io_uring is unavailable");
    rkv_report(RKV_INFO, "%s; a thread writes the log instead, just as durably", why.text);
}

enum rkv_status rkv_writer_create(bool try_io_uring, int signal_fd, struct rkv_writer **writer,
                                  struct rkv_error *error)
{
    struct rkv_writer *made = calloc(1, sizeof *made);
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
        *writer = made;
    else
        rkv_writer_destroy(made);
    return status;
}

void rkv_writer_destroy(struct rkv_writer *writer)
{
    if (!writer)
        return;
    rkv_lock(&writer->mutex);
    writer->stopping = true;
    rkv_wake_all(&writer->changed);
    rkv_unlock(&writer->mutex);
    rkv_thread_join(&writer->thread);
    if (writer->has_ring)
        io_uring_queue_exit(&writer->ring);
    free(writer);
}

const char *rkv_writer_name(const struct rkv_writer *writer)
{
    return writer->ring_usable ? "io_uring" : "thread";
}

static void hand_to_thread(struct rkv_writer *writer)
{
    writer->on_thread = true;
    rkv_lock(&writer->mutex);
    writer->requested = true;
    rkv_unlock(&writer->mutex);
    rkv_wake_all(&writer->changed);
}

void rkv_writer_start(struct rkv_writer *writer, struct rkv_write write)
{
    writer->write = write;
    writer->on_thread = false;
    if (writer->ring_usable) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&writer->ring);
        RKV_ASSERT(entry);
        io_uring_prep_write(entry, write.fd, write.data, write.bytes, write.offset);
        int result = io_uring_submit(&writer->ring);
        if (result == 1)
            return;
        /* The entry is still queued, and would go with the next one: never enter the ring again. */
        writer->ring_usable = false;
        report_fallback(result < 0 ? -result : EAGAIN);
    }
    hand_to_thread(writer);
}

bool rkv_writer_ready(const struct rkv_writer *writer)
{
    const struct io_uring_cq *queue = &writer->ring.cq;
    return writer->ended ||
           (writer->has_ring && __atomic_load_n(queue->ktail, __ATOMIC_SEQ_CST) !=
                                    __atomic_load_n(queue->khead, __ATOMIC_SEQ_CST));
}

bool rkv_writer_finish(struct rkv_writer *writer, int *code)
{
    if (writer->on_thread) {
        if (!writer->ended)
            return false;
        *code = writer->code;
        writer->ended = false;
        return true;
    }
    struct io_uring_cqe *completion = NULL;
    if (io_uring_peek_cqe(&writer->ring, &completion) != 0 || !completion)
        return false;
    int result = completion->res;
    io_uring_cqe_seen(&writer->ring, completion);
    if (result == -ECANCELED || result == -EINTR || result == -EAGAIN) {
        /* Not the disk's doing: the thread that submitted it has exited, for one. */
        hand_to_thread(writer);
        return false;
    }
    if (result > 0 && (uint32_t)result < writer->write.bytes) {
        struct rkv_write rest = writer->write;
        rest.data += result;
        rest.bytes -= (uint32_t)result;
        rest.offset += (uint32_t)result;
        rkv_writer_start(writer, rest);
        return false;
    }
    *code = result > 0 ? 0 : result == 0 ? EIO : -result;
    return true;
}

int rkv_writer_wait(struct rkv_writer *writer)
{
    int code = 0;
    while (!rkv_writer_finish(writer, &code)) {
        if (writer->on_thread) {
            rkv_lock(&writer->mutex);
            while (!writer->ended)
                rkv_wait(&writer->changed, &writer->mutex);
            rkv_unlock(&writer->mutex);
        } else {
            /* However the wait ends, the queue is looked at again. */
            struct io_uring_cqe *completion;
            (void)io_uring_wait_cqe(&writer->ring, &completion);
        }
    }
    return code;
}
