/* Each watch is one multishot poll. */
#include <errno.h>
#include <liburing.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/loop/backend.h"

#define SUBMISSIONS 64
#define COMPLETIONS 1024
#define EVENTS_PER_RUN 256

static bool is_transient(int result)
{
    return result == -EINTR || result == -EAGAIN || result == -EBUSY || result == -ETIME;
}

/* Submits at once: a queued poll names a descriptor that may be closed before the next wait, and a
 * poll that is not yet removed keeps its file open. What the kernel cannot take now stays queued.
 */
static void submit(struct rkv_loop *loop)
{
    int result = io_uring_submit(loop->ring);
    RKV_ASSERT(result >= 0 || is_transient(result));
}

static struct io_uring_sqe *next_submission(struct rkv_loop *loop)
{
    struct io_uring_sqe *sqe;
    while (!(sqe = io_uring_get_sqe(loop->ring)))
        submit(loop);
    return sqe;
}

static int add(struct rkv_loop *loop, struct rkv_watch *watch)
{
    struct io_uring_sqe *sqe = next_submission(loop);
    io_uring_prep_poll_multishot(sqe, watch->fd, watch->events);
    io_uring_sqe_set_data(sqe, watch);
    watch->in_kernel = true;
    submit(loop);
    return 0;
}

static void remove_watch(struct rkv_loop *loop, struct rkv_watch *watch)
{
    if (!watch->in_kernel)
        return;
    /* Not POLL_REMOVE, which gives up on a poll that is firing just then. */
    struct io_uring_sqe *sqe = next_submission(loop);
    io_uring_prep_cancel(sqe, watch, 0);
    io_uring_sqe_set_data(sqe, NULL);
    submit(loop);
}

static bool deliver(struct rkv_loop *loop, struct rkv_watch *watch, int result, unsigned flags)
{
    if (!watch)
        return false;
    if (!(flags & IORING_CQE_F_MORE)) {
        /* An overflow of the completion ring ends a multishot poll. */
        watch->in_kernel = false;
        if (watch->ready && (result >= 0 || result == -ECANCELED || result == -ENOMEM))
            add(loop, watch);
    }
    if (!watch->ready || result == -ECANCELED || result == -ENOMEM)
        return false;
    watch->ready(watch->context, result < 0 ? POLLERR : (uint32_t)result);
    return true;
}

static unsigned run(struct rkv_loop *loop, uint64_t timeout_ns)
{
    struct io_uring_cqe *cqe;
    if (io_uring_sq_ready(loop->ring))
        submit(loop);
    if (timeout_ns) {
        struct timespec wait = rkv_timespec(timeout_ns);
        struct __kernel_timespec timeout = {wait.tv_sec, wait.tv_nsec};
        int result = io_uring_wait_cqe_timeout(loop->ring, &cqe, &timeout);
        RKV_ASSERT(result >= 0 || is_transient(result));
    }
    unsigned ran = 0;
    for (int i = 0; i < EVENTS_PER_RUN && io_uring_peek_cqe(loop->ring, &cqe) == 0; i++) {
        struct rkv_watch *watch = io_uring_cqe_get_data(cqe);
        int result = cqe->res;
        unsigned flags = cqe->flags;
        io_uring_cqe_seen(loop->ring, cqe);
        ran += deliver(loop, watch, result, flags);
    }
    return ran;
}

static void close_loop(struct rkv_loop *loop)
{
    /* Reap the cancellations, so that their files are closed by the time that this returns. */
    run(loop, 0);
    io_uring_queue_exit(loop->ring);
    free(loop->ring);
}

static int set_up(struct io_uring *ring, unsigned flags)
{
    struct io_uring_params params = {.flags = flags | IORING_SETUP_CQSIZE,
                                     .cq_entries = COMPLETIONS};
    int result = io_uring_queue_init_params(SUBMISSIONS, ring, &params);
    /* Multishot poll has no feature bit, but came in the same kernel as this one. */
    if (result == 0 && !(params.features & IORING_FEAT_RSRC_TAGS)) {
        io_uring_queue_exit(ring);
        return ENOSYS;
    }
    return -result;
}

int rkv_loop_use_io_uring(struct rkv_loop *loop)
{
    static const struct rkv_loop_backend backend = {add, remove_watch, run, close_loop};
    struct io_uring *ring = calloc(1, sizeof *ring);
    if (!ring)
        return ENOMEM;
    /* With these flags a polling thread sees events in shared memory, and is not interrupted. */
    int code = set_up(ring, IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG);
    if (code == EINVAL)
        code = set_up(ring, 0);
    if (code) {
        free(ring);
        return code;
    }
    loop->ring = ring;
    loop->backend = &backend;
    return 0;
}
