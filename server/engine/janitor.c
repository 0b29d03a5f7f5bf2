#include "server/engine/janitor.h"

#include <sched.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "server/runtime/thread.h"

struct rkv_janitor {
    uint64_t (*turn)(void *context);
    void *context;
    struct rkv_thread thread;
    atomic_bool stopping;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool woken;
    unsigned jobs;
};

struct rkv_janitor *rkv_janitor_open(uint64_t (*turn)(void *context), void *context)
{
    struct rkv_janitor *made = malloc(sizeof *made);
    if (made) {
        *made = (struct rkv_janitor){.turn = turn, .context = context};
        rkv_mutex_init(&made->mutex);
        rkv_condition_init(&made->changed);
    }
    return made;
}

void rkv_janitor_wake(struct rkv_janitor *janitor)
{
    rkv_lock(&janitor->mutex);
    janitor->woken = true;
    rkv_wake_one(&janitor->changed);
    rkv_unlock(&janitor->mutex);
}

static void sleep_for(struct rkv_janitor *janitor, uint64_t ms)
{
    rkv_lock(&janitor->mutex);
    if (!janitor->woken && !janitor->stopping)
        rkv_wait_ms(&janitor->changed, &janitor->mutex, ms);
    janitor->woken = false;
    rkv_unlock(&janitor->mutex);
}

void rkv_janitor_nap(struct rkv_janitor *janitor)
{
    rkv_lock(&janitor->mutex);
    if (!janitor->woken)
        rkv_wait_ms(&janitor->changed, &janitor->mutex, 1);
    janitor->woken = false;
    rkv_unlock(&janitor->mutex);
}

/* Left to the kernel, a long job would keep a worker or a client off its core for a whole time
 * slice. So it offers the core between turns, as long as it has spent less time off the core than
 * on it: a busy machine then slows the job by half at most. */
static void *work(void *argument)
{
    struct rkv_janitor *janitor = argument;
    for (int64_t to_lend_ns = 0; !janitor->stopping;) {
        uint64_t began_ns = rkv_now_ns(), ms = janitor->turn(janitor->context);
        uint64_t ended_ns = rkv_now_ns();
        to_lend_ns += (int64_t)(ended_ns - began_ns);
        if (ms) {
            sleep_for(janitor, ms);
            to_lend_ns = 0;
        } else if (to_lend_ns > 0) {
            sched_yield();
            to_lend_ns -= (int64_t)(rkv_now_ns() - ended_ns);
        }
    }
    return NULL;
}

enum rkv_status rkv_janitor_start(struct rkv_janitor *janitor, struct rkv_error *error)
{
    return rkv_thread_start(&janitor->thread, "janitor", work, janitor, error);
}

void rkv_janitor_stop(struct rkv_janitor *janitor)
{
    if (!janitor)
        return;
    janitor->stopping = true;
    rkv_janitor_wake(janitor);
    rkv_thread_join(&janitor->thread);
}

void rkv_janitor_close(struct rkv_janitor *janitor)
{
    rkv_janitor_stop(janitor);
    free(janitor);
}

bool rkv_janitor_is_stopping(const struct rkv_janitor *janitor)
{
    return janitor->stopping;
}

static void job_done(struct rkv_disk_job *done, enum rkv_status status, const char *cause)
{
    struct rkv_janitor_job *job = RKV_CONTAINER(done, struct rkv_janitor_job, job);
    struct rkv_janitor *janitor = job->janitor;
    job->status = rkv_fail(&job->error, status == RKV_NOT_FOUND ? RKV_OK : status, "%s", cause);
    rkv_lock(&janitor->mutex);
    janitor->jobs--;
    rkv_wake_one(&janitor->changed);
    rkv_unlock(&janitor->mutex);
}

void rkv_janitor_start_job(struct rkv_janitor *janitor, struct rkv_disk *disk,
                           struct rkv_janitor_job *job)
{
    job->janitor = janitor;
    job->job.done = job_done;
    rkv_lock(&janitor->mutex);
    janitor->jobs++;
    rkv_unlock(&janitor->mutex);
    rkv_disk_start(disk, &job->job);
}

void rkv_janitor_await_jobs(struct rkv_janitor *janitor)
{
    rkv_lock(&janitor->mutex);
    while (janitor->jobs)
        rkv_wait(&janitor->changed, &janitor->mutex);
    rkv_unlock(&janitor->mutex);
}
