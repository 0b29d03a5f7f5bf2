#include "server/replication/worker.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "server/replication/follow.h"
#include "server/replication/purge.h"
#include "server/runtime/thread.h"
#include "server/storage/copies.h"

struct rkv_repl_worker {
    struct rkv_repl_run run;
    struct rkv_thread thread;
    atomic_bool listening; /* a job runs, and may wait for the log */

    pthread_mutex_t mutex;
    pthread_cond_t assigned;
    struct rkv_repl_job job; /* the latest; it has yet to start while run.cancelled is set */
    struct rkv_repl_report report;
    bool closing;
};

static _Thread_local bool on_worker;

void rkv_repl_worker_notice(struct rkv_repl_worker *worker)
{
    if (worker->listening && !on_worker)
        rkv_repl_wake(&worker->run);
}

static void publish(struct rkv_repl_run *run)
{
    struct rkv_repl_worker *worker = RKV_CONTAINER(run, struct rkv_repl_worker, run);
    const struct rkv_repl_report *now = &run->report;
    rkv_lock(&worker->mutex);
    bool differs = now->ended != worker->report.ended || now->copying != worker->report.copying ||
                   now->connected != worker->report.connected ||
                   now->unanswered != worker->report.unanswered;
    worker->report = *now;
    rkv_unlock(&worker->mutex);
    if (differs)
        worker->run.options.alert(worker->run.options.context);
}

/* The report of a job that has just begun: only the counts carry over. */
static struct rkv_repl_report afresh(const struct rkv_repl_report *old)
{
    return (struct rkv_repl_report){
        .snapshots = old->snapshots, .log_catchups = old->log_catchups, .dials = old->dials};
}

/* False once it is closing. */
static bool take_job(struct rkv_repl_worker *worker)
{
    rkv_lock(&worker->mutex);
    while (!worker->run.cancelled && !worker->closing)
        rkv_wait(&worker->assigned, &worker->mutex);
    worker->run.job = worker->job;
    worker->report = worker->run.report = afresh(&worker->run.report);
    worker->run.cancelled = false;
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
        rkv_disk_signal(
            worker->run.options.disk); /* so that a client worker syncs what the job appended */
        run->report.ended = true;
        run->report.fault.text[0] = '\0';
        if (status != RKV_OK)
            run->report.fault = error;
        publish(run);
    }
    return NULL;
}

enum rkv_status rkv_repl_worker_open(const struct rkv_repl_worker_options *options,
                                     struct rkv_repl_worker **worker, struct rkv_error *error)
{
    struct rkv_repl_worker *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for replication");
    made->run.writes_log = true;
    made->run.publish = publish;
    made->report.ended = true;
    rkv_mutex_init(&made->mutex);
    rkv_condition_init(&made->assigned);
    enum rkv_status status = rkv_repl_run_open(&made->run, options, error);
    if (status == RKV_OK)
        status = rkv_thread_start(&made->thread, "rkv-replication", work, made, error);
    if (status == RKV_OK)
        *worker = made;
    else
        rkv_repl_worker_close(made);
    return status;
}

void rkv_repl_worker_leave(struct rkv_repl_worker *worker, uint64_t ns_max)
{
    rkv_lock(&worker->mutex);
    bool follows = worker->job.kind == RKV_REPL_FOLLOW;
    rkv_unlock(&worker->mutex);
    for (uint64_t until_ns = rkv_now_ns() + ns_max; follows && rkv_now_ns() < until_ns; rkv_nap()) {
        struct rkv_repl_report report = rkv_repl_worker_report(worker);
        if (!report.connected || report.copying)
            return;
        if (!atomic_exchange(&worker->run.stopping, true))
            rkv_repl_wake(&worker->run);
    }
}

void rkv_repl_worker_stop(struct rkv_repl_worker *worker)
{
    rkv_lock(&worker->mutex);
    worker->closing = true;
    worker->run.cancelled = true;
    rkv_wake_one(&worker->assigned);
    rkv_unlock(&worker->mutex);
    rkv_thread_join(&worker->thread);
}

void rkv_repl_worker_close(struct rkv_repl_worker *worker)
{
    if (!worker)
        return;
    rkv_repl_worker_stop(worker);
    rkv_repl_run_close(&worker->run);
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
        worker->run.cancelled = true;
        rkv_wake_one(&worker->assigned);
        rkv_repl_wake(&worker->run);
    }
    rkv_unlock(&worker->mutex);
}

bool rkv_repl_worker_primary(struct rkv_repl_worker *worker, struct rkv_repl_source *primary)
{
    rkv_lock(&worker->mutex);
    bool follows = worker->job.kind == RKV_REPL_FOLLOW;
    primary->follow = worker->job.follow;
    memcpy(primary->address, worker->job.source, sizeof primary->address);
    rkv_unlock(&worker->mutex);
    return follows;
}

struct rkv_repl_report rkv_repl_worker_report(struct rkv_repl_worker *worker)
{
    rkv_lock(&worker->mutex);
    struct rkv_repl_report report =
        worker->run.cancelled ? afresh(&worker->report) : worker->report;
    rkv_unlock(&worker->mutex);
    return report;
}
