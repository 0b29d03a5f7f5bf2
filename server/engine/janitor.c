/* The store's background thread. */
#include <errno.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "server/store/internal.h"

#define IDLE_MS 250
#define EXPIRY_SLICE_MS 2 /* of every ten, when there is that much to expire */
#define EXPIRY_REST_MS 8

struct rkv_janitor {
    pthread_t thread;
    atomic_bool stopping;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool woken;

    /* The one job that it waits for. */
    struct rkv_error *job_error;
    enum rkv_status job_status;
    bool job_done;

    struct rkv_key_cursor budget_cursor;
};

static void wake_locked(struct rkv_janitor *janitor)
{
    janitor->woken = true;
    RKV_ASSERT(pthread_cond_signal(&janitor->changed) == 0);
}

void rkv_janitor_wake(struct rkv_engine *engine)
{
    struct rkv_janitor *janitor = store->janitor;
    if (!janitor)
        return;
    rkv_lock(&janitor->mutex);
    wake_locked(janitor);
    rkv_unlock(&janitor->mutex);
}

static void doze(struct rkv_janitor *janitor, uint64_t ms)
{
    struct timespec until = rkv_timespec(rkv_clock_ns(CLOCK_MONOTONIC) + ms * RKV_NS_PER_MS);
    rkv_lock(&janitor->mutex);
    if (!janitor->woken) {
        int code = pthread_cond_timedwait(&janitor->changed, &janitor->mutex, &until);
        RKV_ASSERT(code == 0 || code == ETIMEDOUT);
    }
    janitor->woken = false;
    rkv_unlock(&janitor->mutex);
}

static void chore_ready(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    RKV_CONTAINER(request, struct rkv_janitor_call, request)->ready = true;
    rkv_janitor_wake(engine);
}

void rkv_janitor_run(struct rkv_engine *engine, struct rkv_janitor_call *chores, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        chores[i].request.notify = chore_ready;
        chores[i].step = RKV_STEP_BUSY;
        chores[i].ready = false;
    }
    for (;;) {
        size_t unfinished = 0;
        for (struct rkv_janitor_call *chore = chores; chore < chores + count; chore++) {
            if (chore->step == RKV_STEP_BUSY && store->janitor->stopping)
                chore->step = rkv_request_end(&chore->request, RKV_CANCELLED);
            else if (chore->step == RKV_STEP_BUSY || atomic_exchange(&chore->ready, false))
                chore->step = rkv_request_step(&chore->request);
            unfinished += chore->step != RKV_STEP_DONE;
        }
        bool polled = rkv_engine_poll(engine);
        if (!unfinished)
            return;
        if (!polled)
            doze(store->janitor, 1);
    }
}

static void job_done(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    struct rkv_janitor *janitor = RKV_CONTAINER(job, struct rkv_errand, job)->engine->janitor;
    rkv_lock(&janitor->mutex);
    janitor->job_status = rkv_fail(janitor->job_error, status, "%s", cause ? cause : "");
    janitor->job_done = true;
    wake_locked(janitor);
    rkv_unlock(&janitor->mutex);
}

enum rkv_status rkv_janitor_run_job(struct rkv_errand *errand, struct rkv_error *error)
{
    struct rkv_janitor *janitor = errand->engine->janitor;
    janitor->job_error = error;
    janitor->job_done = false;
    errand->job.done = job_done;
    rkv_disk_start(errand->engine->options.disk, &errand->job);
    rkv_lock(&janitor->mutex);
    while (!janitor->job_done)
        RKV_ASSERT(pthread_cond_wait(&janitor->changed, &janitor->mutex) == 0);
    rkv_unlock(&janitor->mutex);
    return janitor->job_status == RKV_NOT_FOUND ? RKV_OK : janitor->job_status;
}

static bool expire_for_a_while(struct rkv_engine *engine)
{
    uint64_t until = rkv_now_ns() + EXPIRY_SLICE_MS * RKV_NS_PER_MS;
    bool more = true;
    while (more && rkv_now_ns() < until) {
        rkv_lock(&store->reclaim_mutex);
        more = rkv_expire_page(engine);
        rkv_unlock(&store->reclaim_mutex);
    }
    return more;
}

static void *work(void *argument)
{
    struct rkv_engine *engine = argument;
    struct rkv_janitor *janitor = store->janitor;
    (void)pthread_setname_np(pthread_self(), "janitor"); /* only a help to whoever runs top */
    while (!janitor->stopping) {
        if (rkv_flush_sweep(engine))
            continue;
        bool hurry = rkv_warm_some(engine);
        hurry |= rkv_budget_keep(engine, &janitor->budget_cursor);
        bool expiring = expire_for_a_while(engine);
        /* Waiting for a chore may have used up the wake-up that a flush sent. */
        if (!hurry && store->flush_state != RKV_FLUSH_SWEEPING && !janitor->stopping)
            doze(janitor, expiring ? EXPIRY_REST_MS : IDLE_MS);
    }
    return NULL;
}

enum rkv_status rkv_engine_start_janitor(struct rkv_engine *engine, struct rkv_error *error)
{
    struct rkv_janitor *janitor = malloc(sizeof *janitor);
    if (!janitor)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for the janitor");
    *janitor = (struct rkv_janitor){.mutex = PTHREAD_MUTEX_INITIALIZER};
    pthread_condattr_t attributes;
    RKV_ASSERT(pthread_condattr_init(&attributes) == 0);
    RKV_ASSERT(pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC) == 0);
    RKV_ASSERT(pthread_cond_init(&janitor->changed, &attributes) == 0);
    RKV_ASSERT(pthread_condattr_destroy(&attributes) == 0);
    store->janitor = janitor;
    int code = pthread_create(&janitor->thread, NULL, work, engine);
    if (code) {
        store->janitor = NULL;
        free(janitor);
        return rkv_fail_errno(error, RKV_NO_RESOURCES, code, "start the janitor");
    }
    return RKV_OK;
}

void rkv_engine_stop_janitor(struct rkv_engine *engine)
{
    struct rkv_janitor *janitor = store->janitor;
    if (!janitor || janitor->stopping)
        return;
    janitor->stopping = true;
    rkv_janitor_wake(engine);
    RKV_ASSERT(pthread_join(janitor->thread, NULL) == 0);
}

void rkv_janitor_free(struct rkv_engine *engine)
{
    rkv_engine_stop_janitor(engine);
    if (store->janitor)
        RKV_ASSERT(pthread_cond_destroy(&store->janitor->changed) == 0);
    free(store->janitor);
}
