#include "server/replication/job.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "server/runtime/thread.h"
#include "server/storage/copies.h"

#define RETRY_MS 1
#define LOOK_MS 50

enum rkv_status rkv_repl_run_open(struct rkv_repl_run *run,
                                  const struct rkv_repl_worker_options *options,
                                  struct rkv_error *error)
{
    run->options = *options;
    rkv_mutex_init(&run->ending);
    run->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return run->wake_fd < 0 ? rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "open an eventfd")
                            : RKV_OK;
}

void rkv_repl_run_close(struct rkv_repl_run *run)
{
    if (run->wake_fd >= 0)
        close(run->wake_fd);
}

void rkv_repl_wake(struct rkv_repl_run *run)
{
    RKV_ASSERT(eventfd_write(run->wake_fd, 1) == 0);
}

static void sleep_on(struct rkv_repl_run *run, int fd, uint64_t ms)
{
    struct pollfd fds[] = {{.fd = run->wake_fd, .events = POLLIN}, {.fd = fd, .events = POLLIN}};
    eventfd_t count;
    /* Every caller looks again, so a failure or an interruption only makes that sooner. */
    if (poll(fds, RKV_COUNT(fds), (int)rkv_min(ms, LOOK_MS)) > 0 && fds[0].revents)
        RKV_ASSERT(eventfd_read(run->wake_fd, &count) == 0);
}

void rkv_repl_await_flag(struct rkv_repl_run *run, const atomic_bool *flag)
{
    while (!*flag)
        sleep_on(run, -1, LOOK_MS);
    /* Waits until its setter has done with the descriptor, which may be closed next. */
    rkv_lock(&run->ending);
    rkv_unlock(&run->ending);
}

enum rkv_status rkv_repl_wait(struct rkv_repl_run *run, uint64_t ms, struct rkv_error *error)
{
    struct rkv_disk *disk = run->options.disk;
    if (run->cancelled)
        return rkv_fail(error, RKV_CANCELLED, "the shard has changed");
    run->waits++;
    bool idle = !run->writes_log || !rkv_disk_poll(disk, run->options.engine->options.lanes - 1);
    enum rkv_status status = run->poll ? run->poll(run->context, &idle, error) : RKV_OK;
    if (status != RKV_OK || !idle)
        return status;
    if (rkv_disk_has_failed(disk))
        return rkv_fail(error, RKV_IO, "the disk has failed");
    sleep_on(run, run->poll ? run->fd : -1, ms);
    return RKV_OK;
}

enum rkv_status rkv_repl_pause(struct rkv_repl_run *run, uint64_t ms, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    uint64_t end_ms = rkv_now_ns() / RKV_NS_PER_MS + ms;
    for (uint64_t now_ms; status == RKV_OK && (now_ms = rkv_now_ns() / RKV_NS_PER_MS) < end_ms;)
        status = rkv_repl_wait(run, end_ms - now_ms, error);
    return status;
}

enum rkv_status rkv_repl_await_commit(struct rkv_repl_run *run, struct rkv_error *error)
{
    struct rkv_disk *disk = run->options.disk;
    enum rkv_status status = RKV_OK;
    uint64_t end = rkv_disk_positions(disk).appended;
    while (status == RKV_OK && rkv_disk_positions(disk).committed < end)
        status = rkv_repl_wait(run, LOOK_MS, error);
    return status;
}

enum rkv_status rkv_repl_append(struct rkv_repl_run *run, const struct rkv_change *changes,
                                size_t count, uint64_t *end, struct rkv_error *error)
{
    for (;;) {
        enum rkv_status status = rkv_engine_apply(run->options.engine, changes, count, end, error);
        if (status != RKV_BUSY || (status = rkv_repl_wait(run, RETRY_MS, error)) != RKV_OK)
            return status;
    }
}

static void end_job(struct rkv_disk_job *base, enum rkv_status status, const char *cause)
{
    struct rkv_repl_disk_job *job = RKV_CONTAINER(base, struct rkv_repl_disk_job, job);
    struct rkv_repl_run *run = job->run;
    job->status = rkv_fail(&job->error, status, "%s", cause);
    rkv_lock(&run->ending);
    job->ended = true;
    rkv_repl_wake(run);
    rkv_unlock(&run->ending);
}

void rkv_repl_start_disk_job(struct rkv_repl_run *run, struct rkv_repl_disk_job *job)
{
    job->run = run;
    job->ended = false;
    job->job.done = end_job;
    rkv_disk_start(run->options.disk, &job->job);
}

enum rkv_status rkv_repl_end_disk_job(struct rkv_repl_run *run, struct rkv_repl_disk_job *job,
                                      struct rkv_error *error)
{
    rkv_repl_await_flag(run, &job->ended);
    return job->status == RKV_OK ? RKV_OK : rkv_fail(error, job->status, "%s", job->error.text);
}

enum rkv_status rkv_repl_run_disk_job(struct rkv_repl_run *run, struct rkv_repl_disk_job *job,
                                      struct rkv_error *error)
{
    rkv_repl_start_disk_job(run, job);
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && !job->ended)
        status = rkv_repl_wait(run, LOOK_MS, error);
    enum rkv_status outcome = rkv_repl_end_disk_job(run, job, status == RKV_OK ? error : NULL);
    return status == RKV_OK ? outcome : status;
}
