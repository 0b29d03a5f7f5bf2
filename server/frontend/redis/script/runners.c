#include "server/frontend/redis/script/runners.h"

#include <stdlib.h>

#include "server/runtime/thread.h"

#define RUNNERS_MAX 4

struct runner {
    struct rkv_runners *all;
    struct rkv_thread thread;
    bool busy;
    atomic_bool killed;
};

struct rkv_runners {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    struct rkv_list jobs;
    size_t outstanding; /* jobs that wait or run */
    size_t count;
    bool closing;
    struct runner runners[RUNNERS_MAX];
};

struct rkv_runners *rkv_runners_open(void)
{
    struct rkv_runners *runners = calloc(1, sizeof *runners);
    if (!runners)
        return NULL;
    rkv_mutex_init(&runners->mutex);
    rkv_condition_init(&runners->changed);
    rkv_list_init(&runners->jobs);
    return runners;
}

void rkv_runners_close(struct rkv_runners *runners)
{
    if (!runners)
        return;
    rkv_lock(&runners->mutex);
    runners->closing = true;
    rkv_wake_all(&runners->changed);
    rkv_unlock(&runners->mutex);
    for (size_t i = 0; i < runners->count; i++)
        rkv_thread_join(&runners->runners[i].thread);
    free(runners);
}

/* NULL once they are closing. */
static struct rkv_runner_job *await_job(struct runner *runner)
{
    struct rkv_runners *runners = runner->all;
    rkv_lock(&runners->mutex);
    while (rkv_list_empty(&runners->jobs) && !runners->closing)
        rkv_wait(&runners->changed, &runners->mutex);
    struct rkv_list *node = rkv_list_take(&runners->jobs);
    runner->busy = node;
    runner->killed = false;
    rkv_unlock(&runners->mutex);
    return node ? RKV_CONTAINER(node, struct rkv_runner_job, node) : NULL;
}

static void *serve(void *context)
{
    struct runner *runner = context;
    struct rkv_interpreter *interpreter = NULL;
    for (struct rkv_runner_job *job; (job = await_job(runner));) {
        job->work(job, &interpreter, &runner->killed);
        rkv_lock(&runner->all->mutex);
        runner->busy = false;
        runner->all->outstanding--;
        rkv_unlock(&runner->all->mutex);
        job->done(job);
    }
    rkv_interpreter_close(interpreter);
    return NULL;
}

enum rkv_status rkv_runners_submit(struct rkv_runners *runners, struct rkv_runner_job *job,
                                   struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    rkv_lock(&runners->mutex);
    if (runners->outstanding >= runners->count && runners->count < RUNNERS_MAX) {
        struct runner *runner = &runners->runners[runners->count];
        runner->all = runners;
        status = rkv_thread_start(&runner->thread, "rkv-script", serve, runner, error);
        runners->count += status == RKV_OK;
    }
    if (runners->count) {
        status = RKV_OK;
        rkv_list_append(&runners->jobs, &job->node);
        runners->outstanding++;
        rkv_wake_one(&runners->changed);
    }
    rkv_unlock(&runners->mutex);
    return status;
}

bool rkv_runners_kill(struct rkv_runners *runners)
{
    bool any = false;
    rkv_lock(&runners->mutex);
    for (size_t i = 0; i < runners->count; i++) {
        runners->runners[i].killed = true;
        any |= runners->runners[i].busy;
    }
    rkv_unlock(&runners->mutex);
    return any;
}
