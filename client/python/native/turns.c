/* A fair lock whose free path is two stores under the GIL. With a plain mutex, a thread in a loop
 * would take it back each time before a sleeper woke, until the sleeper's call timed out. */
#include "client/python/native/binding.h"

#include <semaphore.h>
#include <time.h>

#define SIGNAL_CHECK_MS 50

struct rkv_py_waiter {
    struct rkv_py_waiter *next;
    sem_t bell;
    bool chosen;
};

static uint64_t now_ms(void)
{
    struct timespec now = {0};
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

/* The link that points to `waiter`; for NULL, the queue's end. */
static struct rkv_py_waiter **link_to(struct rkv_py_turns *turns, struct rkv_py_waiter *waiter)
{
    struct rkv_py_waiter **link = &turns->waiters;
    while (*link && *link != waiter)
        link = &(*link)->next;
    return link;
}

static void doze(struct rkv_py_waiter *waiter)
{
    uint64_t until_ms = now_ms() + SIGNAL_CHECK_MS;
    struct timespec until = {(time_t)(until_ms / 1000), (long)(until_ms % 1000) * 1000000};
    PyThreadState *thread = PyEval_SaveThread();
    (void)sem_clockwait(&waiter->bell, CLOCK_MONOTONIC, &until); /* `chosen` tells how it went. */
    PyEval_RestoreThread(thread);
}

static bool queue(struct rkv_py_turns *turns, uint32_t timeout_ms)
{
    /* Not on the stack, which goes if the interpreter ends this thread as it shuts down. */
    struct rkv_py_waiter *waiter = calloc(1, sizeof *waiter);
    if (!waiter || sem_init(&waiter->bell, 0, 0) != 0) {
        free(waiter);
        PyErr_NoMemory();
        return false;
    }
    uint64_t deadline_ms = timeout_ms ? now_ms() + timeout_ms : UINT64_MAX;
    *link_to(turns, NULL) = waiter;
    bool interrupted = false;
    while (!waiter->chosen && !interrupted && now_ms() < deadline_ms) {
        doze(waiter);
        interrupted = !waiter->chosen && PyErr_CheckSignals() < 0;
    }
    bool chosen = waiter->chosen;
    struct rkv_py_waiter **link = link_to(turns, waiter);
    if (*link)
        *link = waiter->next;
    (void)sem_destroy(&waiter->bell);
    free(waiter);
    if (chosen && !interrupted)
        return true;
    if (chosen)
        rkv_py_end_turn(turns);
    rkv_py_raise(RKV_TIMEOUT, "other threads' calls took up the whole timeout, and nothing was "
                              "sent; give each thread its own client");
    return false;
}

bool rkv_py_take_turn(struct rkv_py_turns *turns, uint32_t timeout_ms)
{
    unsigned long thread = PyThread_get_thread_ident();
    if (turns->inside && turns->owner == thread) {
        PyErr_SetString(PyExc_RuntimeError, "this thread is already in a call on this client; a "
                                            "signal's handler or a finalizer needs its own");
        return false;
    }
    if (turns->taken && !queue(turns, timeout_ms))
        return false;
    turns->taken = turns->inside = true;
    turns->owner = thread;
    return true;
}

void rkv_py_end_turn(struct rkv_py_turns *turns)
{
    struct rkv_py_waiter *next = turns->waiters;
    turns->inside = false;
    turns->taken = next != NULL;
    if (!next)
        return;
    turns->waiters = next->next;
    next->chosen = true;
    (void)sem_post(&next->bell); /* Its doze ends by itself, too. */
}
