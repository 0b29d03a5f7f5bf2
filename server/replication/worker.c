#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "server/replication/job.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/copies.h"

#define RETRY_MS 1
#define LOOK_MS 50

struct rkv_repl_worker {
    struct rkv_repl_worker_options options;
    struct rkv_thread thread;
    int wake_fd;
    atomic_bool listening; /* a job runs, and may wait for the log */
    atomic_bool replaced;  /* `job` is not the one that runs */
    atomic_bool aside;

    pthread_mutex_t mutex;
    pthread_cond_t assigned;
    struct rkv_repl_job job;
    struct rkv_repl_report report;
    bool closing;

    struct rkv_repl_run run;
};

static _Thread_local bool on_worker;

static void wake(struct rkv_repl_worker *worker)
{
    RKV_ASSERT(eventfd_write(worker->wake_fd, 1) == 0);
}

void rkv_repl_worker_notice(struct rkv_repl_worker *worker)
{
    if (worker->listening && !on_worker)
        wake(worker);
}

/* ---- Waiting */

static void sleep_on(struct rkv_repl_worker *worker, int fd, uint64_t ms)
{
    struct pollfd fds[] = {{.fd = worker->wake_fd, .events = POLLIN}, {.fd = fd, .events = POLLIN}};
    eventfd_t count;
    /* Every caller looks again, so a failure or an interruption only makes that sooner. */
    if (poll(fds, RKV_COUNT(fds), (int)rkv_min(ms, LOOK_MS)) > 0 && fds[0].revents)
        RKV_ASSERT(eventfd_read(worker->wake_fd, &count) == 0);
}

enum rkv_status rkv_repl_wait(struct rkv_repl_run *run, uint64_t ms, struct rkv_error *error)
{
    struct rkv_disk *disk = run->options->disk;
    if (run->worker->replaced)
        return rkv_fail(error, RKV_CANCELLED, "the shard has changed");
    bool idle = !rkv_disk_poll(disk, run->options->engine->options.lanes - 1);
    enum rkv_status status = run->tend ? run->tend(run->context, &idle, error) : RKV_OK;
    if (status != RKV_OK || !idle)
        return status;
    if (rkv_disk_has_failed(disk))
        return rkv_fail(error, RKV_IO, "the disk has failed");
    sleep_on(run->worker, run->tend ? run->fd : -1, ms);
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
    struct rkv_disk *disk = run->options->disk;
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
        enum rkv_status status = rkv_engine_apply(run->options->engine, changes, count, end, error);
        if (status != RKV_BUSY || (status = rkv_repl_wait(run, RETRY_MS, error)) != RKV_OK)
            return status;
    }
}

static void end_job(struct rkv_disk_job *base, enum rkv_status status, const char *cause)
{
    struct rkv_repl_disk_job *job = RKV_CONTAINER(base, struct rkv_repl_disk_job, job);
    struct rkv_repl_worker *worker = job->worker;
    job->status = rkv_fail(&job->error, status, "%s", cause);
    /* Under the lock, which the thread takes before it ends and the descriptor is closed. */
    rkv_lock(&worker->mutex);
    job->ended = true;
    wake(worker);
    rkv_unlock(&worker->mutex);
}

enum rkv_status rkv_repl_run_disk_job(struct rkv_repl_run *run, struct rkv_repl_disk_job *job,
                                      struct rkv_error *error)
{
    job->worker = run->worker;
    job->ended = false;
    job->job.done = end_job;
    rkv_disk_start(run->options->disk, &job->job);
    enum rkv_status status = RKV_OK;
    while (status == RKV_OK && !job->ended)
        status = rkv_repl_wait(run, LOOK_MS, error);
    while (!job->ended)
        sleep_on(run->worker, -1, LOOK_MS);
    if (status != RKV_OK || job->status == RKV_OK)
        return status;
    return rkv_fail(error, job->status, "%s", job->error.text);
}

/* ---- The thread */

void rkv_repl_publish(struct rkv_repl_run *run)
{
    struct rkv_repl_worker *worker = run->worker;
    const struct rkv_repl_report *now = &run->report;
    rkv_lock(&worker->mutex);
    bool differs = now->ended != worker->report.ended || now->copying != worker->report.copying;
    worker->report = *now;
    rkv_unlock(&worker->mutex);
    if (differs)
        worker->options.alert(worker->options.context);
}

void rkv_repl_step_aside(struct rkv_repl_run *run, bool aside)
{
    run->worker->aside = aside;
}

/* The counts stay. */
static struct rkv_repl_report afresh(const struct rkv_repl_report *old)
{
    return (struct rkv_repl_report){
        .snapshots = old->snapshots, .log_catchups = old->log_catchups, .dials = old->dials};
}

/* False once it is closing. */
static bool take_job(struct rkv_repl_worker *worker)
{
    rkv_lock(&worker->mutex);
    while (!worker->replaced && !worker->closing)
        rkv_wait(&worker->assigned, &worker->mutex);
    worker->run.job = worker->job;
    worker->report = worker->run.report = afresh(&worker->run.report);
    worker->replaced = false;
    bool closing = worker->closing;
    rkv_unlock(&worker->mutex);
    return !closing;
}

static void *work(void *argument)
{
    static enum rkv_status (*const jobs[])(struct rkv_repl_run *, struct rkv_error *) = {
        [RKV_REPL_FOLLOW] = rkv_repl_follow,
        [RKV_REPL_IMPORT] = rkv_repl_import,
        [RKV_REPL_PURGE] = rkv_repl_purge,
    };
    struct rkv_repl_worker *worker = argument;
    struct rkv_repl_run *run = &worker->run;
    on_worker = true;
    while (take_job(worker)) {
        struct rkv_error error;
        enum rkv_repl_job_kind kind = run->job.kind;
        worker->listening = true;
        enum rkv_status status = jobs[kind] ? jobs[kind](run, &error) : RKV_OK;
        worker->listening = false;
        rkv_disk_signal(worker->options.disk); /* a worker finishes what it has appended */
        run->report.ended = true;
        run->report.fault.text[0] = '\0';
        if (status != RKV_OK)
            run->report.fault = error;
        rkv_repl_publish(run);
    }
    return NULL;
}

enum rkv_status rkv_repl_worker_open(const struct rkv_repl_worker_options *options,
                                     struct rkv_repl_worker **worker, struct rkv_error *error)
{
    struct rkv_repl_worker *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for replication");
    made->options = *options;
    made->report.ended = true;
    made->run.worker = made;
    made->run.options = &made->options;
    rkv_mutex_init(&made->mutex);
    rkv_condition_init(&made->assigned);
    made->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    enum rkv_status status =
        made->wake_fd < 0 ? rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "open an eventfd")
                          : rkv_thread_start(&made->thread, "rkv-replication", work, made, error);
    if (status == RKV_OK)
        *worker = made;
    else
        rkv_repl_worker_close(made);
    return status;
}

void rkv_repl_worker_stop(struct rkv_repl_worker *worker)
{
    rkv_lock(&worker->mutex);
    worker->closing = true;
    worker->replaced = true;
    rkv_wake_one(&worker->assigned);
    rkv_unlock(&worker->mutex);
    rkv_thread_join(&worker->thread);
}

void rkv_repl_worker_close(struct rkv_repl_worker *worker)
{
    if (!worker)
        return;
    rkv_repl_worker_stop(worker);
    if (worker->wake_fd >= 0)
        close(worker->wake_fd);
    free(worker);
}

void rkv_repl_worker_assign(struct rkv_repl_worker *worker, const struct rkv_repl_job *job)
{
    static const struct rkv_repl_job none;
    job = job ? job : &none;
    rkv_lock(&worker->mutex);
    if (!rkv_bytes_equal((struct rkv_bytes){job, sizeof *job},
                         (struct rkv_bytes){&worker->job, sizeof *job})) {
        worker->job = *job;
        worker->replaced = true;
        rkv_wake_one(&worker->assigned);
        wake(worker);
    }
    rkv_unlock(&worker->mutex);
}

struct rkv_repl_report rkv_repl_worker_report(struct rkv_repl_worker *worker)
{
    rkv_lock(&worker->mutex);
    struct rkv_repl_report report = worker->replaced ? afresh(&worker->report) : worker->report;
    report.ended |= worker->job.kind == RKV_REPL_NONE && worker->aside;
    rkv_unlock(&worker->mutex);
    return report;
}
