#include "server/runtime/thread.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "common/base/clock.h"

enum rkv_status rkv_thread_start(struct rkv_thread *thread, const char *name, void *(*run)(void *),
                                 void *argument, struct rkv_error *error)
{
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGFPE);
    RKV_ASSERT(pthread_sigmask(SIG_SETMASK, &blocked, &before) == 0);
    int code = pthread_create(&thread->id, NULL, run, argument);
    RKV_ASSERT(pthread_sigmask(SIG_SETMASK, &before, NULL) == 0);
    if (code)
        return rkv_fail_errno(error, RKV_NO_RESOURCES, code, "start the thread %s", name);
    thread->started = true;
    /* Started by a pinned worker, it would compete with it for the one processor. */
    cpu_set_t anywhere;
    if (sched_getaffinity(getpid(), sizeof anywhere, &anywhere) == 0)
        (void)pthread_setaffinity_np(thread->id, sizeof anywhere, &anywhere);
    (void)pthread_setname_np(thread->id, name); /* only a help in top and gdb */
    return RKV_OK;
}

void rkv_thread_join(struct rkv_thread *thread)
{
    if (thread->started)
        RKV_ASSERT(pthread_join(thread->id, NULL) == 0);
    thread->started = false;
}

void rkv_mutex_init(pthread_mutex_t *mutex)
{
    /* Most are held for less time than it takes to sleep and wake. */
    pthread_mutexattr_t attributes;
    RKV_ASSERT(pthread_mutexattr_init(&attributes) == 0);
    RKV_ASSERT(pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ADAPTIVE_NP) == 0);
    RKV_ASSERT(pthread_mutex_init(mutex, &attributes) == 0);
    RKV_ASSERT(pthread_mutexattr_destroy(&attributes) == 0);
}

void rkv_condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    RKV_ASSERT(pthread_condattr_init(&attributes) == 0);
    RKV_ASSERT(pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC) == 0);
    RKV_ASSERT(pthread_cond_init(condition, &attributes) == 0);
    RKV_ASSERT(pthread_condattr_destroy(&attributes) == 0);
}

void rkv_wait(pthread_cond_t *condition, pthread_mutex_t *mutex)
{
    RKV_ASSERT(pthread_cond_wait(condition, mutex) == 0);
}

void rkv_wait_ms(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t ms)
{
    struct timespec deadline = rkv_timespec(rkv_clock_ns(CLOCK_MONOTONIC) + ms * RKV_NS_PER_MS);
    int code = pthread_cond_timedwait(condition, mutex, &deadline);
    RKV_ASSERT(code == 0 || code == ETIMEDOUT);
}

void rkv_wake_one(pthread_cond_t *condition)
{
    RKV_ASSERT(pthread_cond_signal(condition) == 0);
}

void rkv_wake_all(pthread_cond_t *condition)
{
    RKV_ASSERT(pthread_cond_broadcast(condition) == 0);
}

void rkv_sleeper_init(struct rkv_sleeper *sleeper)
{
    rkv_mutex_init(&sleeper->mutex);
    rkv_condition_init(&sleeper->changed);
}

void rkv_sleeper_wake(struct rkv_sleeper *sleeper)
{
    if (atomic_exchange(&sleeper->woken, true))
        return;
    rkv_lock(&sleeper->mutex);
    rkv_wake_one(&sleeper->changed);
    rkv_unlock(&sleeper->mutex);
}

bool rkv_sleeper_sleep(struct rkv_sleeper *sleeper, uint64_t ms)
{
    rkv_lock(&sleeper->mutex);
    while (ms == RKV_UNTIL_WOKEN && !sleeper->woken && !sleeper->stopping)
        rkv_wait(&sleeper->changed, &sleeper->mutex);
    if (!sleeper->woken && !sleeper->stopping)
        rkv_wait_ms(&sleeper->changed, &sleeper->mutex, ms);
    sleeper->woken = false;
    rkv_unlock(&sleeper->mutex);
    return !sleeper->stopping;
}

void rkv_sleeper_stop(struct rkv_sleeper *sleeper)
{
    sleeper->stopping = true;
    rkv_sleeper_wake(sleeper);
    rkv_thread_join(&sleeper->thread);
}
