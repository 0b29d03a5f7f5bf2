#include "server/storage/guard.h"

#include <setjmp.h>
#include <signal.h>

#include "common/base/util.h"

static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE};
static struct sigaction before[RKV_COUNT(faults)];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local void *volatile current;

void rkv_guard_escape(void)
{
    sigjmp_buf *exit = current;
    if (exit)
        siglongjmp(*exit, 1);
}

static void on_fault(int number, siginfo_t *facts, void *context)
{
    (void)context;
    bool sent = facts->si_code <= 0;
    if (!sent)
        rkv_guard_escape();
    /* Returning repeats the fault, now for the earlier handler. */
    for (size_t i = 0; i < RKV_COUNT(faults); i++)
        if (faults[i] == number)
            (void)sigaction(number, &before[i], NULL);
    if (sent)
        (void)raise(number);
}

void rkv_guard_install(void)
{
    /* SA_NODEFER spares every guard the system call that would save the signal mask. */
    struct sigaction ours = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_NODEFER};
    rkv_lock(&mutex);
    for (size_t i = 0; i < RKV_COUNT(faults); i++) {
        struct sigaction found;
        RKV_ASSERT(sigaction(faults[i], &ours, &found) == 0);
        if (found.sa_sigaction != on_fault)
            before[i] = found;
    }
    rkv_unlock(&mutex);
}

bool rkv_guard(void (*run)(void *context), void *context)
{
    sigjmp_buf exit;
    void *outer = current;
    if (sigsetjmp(exit, 0)) {
        current = outer;
        return false;
    }
    current = &exit;
    run(context);
    current = outer;
    return true;
}

void *rkv_guard_suspend(void)
{
    void *suspended = current;
    current = NULL;
    return suspended;
}

void rkv_guard_resume(void *suspended)
{
    current = suspended;
}
