/* A library to preload into kvserver. From SIGUSR1 until SIGUSR2 it interrupts each thread every
 * PERIOD_NS of that thread's own CPU time, and appends to the file $RKV_LOCK_SAMPLES which mutexes
 * the thread then holds.
 *
 * No clock is read at a lock, so short sections are not inflated. A thread that is preempted or
 * asleep takes no samples. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#pragma GCC visibility push(default)

#define PERIOD_NS 211000 /* in step with no tick */
#define CALIBRATING_SAMPLES 500
#define THREADS_MAX 1024
#define HELD_MAX 4096
#define SAMPLED_MAX 4 /* the outermost */

struct held {
    const void *mutex, *caller;
};

/* As rows/serial.py reads it. */
struct sample {
    uint32_t thread, waiting;
    uint64_t ns; /* of the program's own work that it stands for */
    struct held held[SAMPLED_MAX];
};

static _Thread_local __attribute__((tls_model("initial-exec"))) struct {
    volatile uint32_t id, waiting, count, samples;
    struct held held[HELD_MAX];
} self;

static struct {
    __typeof__(&pthread_create) create;
    __typeof__(&pthread_mutex_lock) lock, trylock, unlock;
    __typeof__(&pthread_cond_wait) wait;
    __typeof__(&pthread_cond_timedwait) timedwait;
} real;

static int output;
static uint64_t work_ns;
static _Atomic int clocks[THREADS_MAX];
static _Atomic unsigned clock_count;

static void require(bool succeeded, const char *what)
{
    if (succeeded)
        return;
    perror(what);
    _exit(2);
}

static void take_sample(int number)
{
    (void)number;
    int saved = errno;
    struct sample sample = {self.id, self.waiting, work_ns, {{0}}};
    self.samples++;
    for (uint32_t i = 0; i < self.count && i < SAMPLED_MAX; i++)
        sample.held[i] = self.held[i];
    if (write(output, &sample, sizeof sample) != sizeof sample)
        _exit(2);
    errno = saved;
}

/* A real-time signal, since those queue up during a long system call. */
static int open_clock(void)
{
    self.id = (uint32_t)gettid();
    struct perf_event_attr clock = {.type = PERF_TYPE_SOFTWARE,
                                    .size = sizeof clock,
                                    .config = PERF_COUNT_SW_TASK_CLOCK,
                                    .sample_period = PERIOD_NS,
                                    .disabled = true};
    int fd = (int)syscall(SYS_perf_event_open, &clock, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
    require(fd >= 0, "perf_event_open (it needs root, or kernel.perf_event_paranoid=1)");
    struct f_owner_ex owner = {F_OWNER_TID, gettid()};
    sigset_t signals;
    require(!fcntl(fd, F_SETOWN_EX, &owner) && !fcntl(fd, F_SETSIG, SIGRTMIN) &&
                !fcntl(fd, F_SETFL, O_ASYNC) && !sigemptyset(&signals) &&
                !sigaddset(&signals, SIGRTMIN) && !pthread_sigmask(SIG_UNBLOCK, &signals, NULL),
            "ask for the clock's signal");
    return fd;
}

static void start_or_stop(int number)
{
    for (unsigned i = 0; i < THREADS_MAX; i++)
        if (clocks[i] &&
            ioctl(clocks[i], number == SIGUSR1 ? PERF_EVENT_IOC_ENABLE : PERF_EVENT_IOC_DISABLE, 0))
            _exit(2);
}

static uint64_t now_ns(void)
{
    struct timespec now;
    require(!clock_gettime(CLOCK_MONOTONIC, &now), "clock_gettime");
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Part of each period goes to the interrupt itself: in a virtual machine, a fifth. A loop that
 * reads the clock sees that part as a gap, and the rest as work. */
static void calibrate(void)
{
    int fd = open_clock();
    require(!ioctl(fd, PERF_EVENT_IOC_ENABLE, 0), "start the clock");
    uint64_t worked_ns = 0;
    for (uint64_t last_ns = now_ns(), ns; self.samples < CALIBRATING_SAMPLES; last_ns = ns)
        if ((ns = now_ns()) - last_ns < 1000)
            worked_ns += ns - last_ns;
    close(fd);
    work_ns = worked_ns / CALIBRATING_SAMPLES;
}

/* Another library's constructor may take a mutex before this one's has run. */
__attribute__((constructor)) static void set_up(void)
{
    if (real.lock)
        return;
    *(void **)&real.lock = dlsym(RTLD_NEXT, "pthread_mutex_lock");
    *(void **)&real.trylock = dlsym(RTLD_NEXT, "pthread_mutex_trylock");
    *(void **)&real.unlock = dlsym(RTLD_NEXT, "pthread_mutex_unlock");
    *(void **)&real.wait = dlsym(RTLD_NEXT, "pthread_cond_wait");
    *(void **)&real.timedwait = dlsym(RTLD_NEXT, "pthread_cond_timedwait");
    *(void **)&real.create = dlsym(RTLD_NEXT, "pthread_create");
    const char *path = getenv("RKV_LOCK_SAMPLES");
    output = open(path ? path : "", O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    require(output >= 0, "open $RKV_LOCK_SAMPLES");
    struct sigaction action = {.sa_handler = take_sample, .sa_flags = SA_RESTART};
    require(!sigaction(SIGRTMIN, &action, NULL), "sigaction");
    action.sa_handler = start_or_stop;
    require(!sigaction(SIGUSR1, &action, NULL) && !sigaction(SIGUSR2, &action, NULL), "sigaction");
    calibrate();
}

static void note_locked(const void *mutex, const void *caller)
{
    require(self.count < HELD_MAX, "too many mutexes are held");
    self.held[self.count] = (struct held){mutex, caller};
    atomic_signal_fence(memory_order_release);
    self.count++;
}

static void note_unlocked(const void *mutex)
{
    for (uint32_t i = self.count; i--;) {
        if (self.held[i].mutex == mutex) {
            self.held[i] = self.held[self.count - 1];
            self.count--;
            return;
        }
    }
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's names are reserved */

int pthread_mutex_trylock(pthread_mutex_t *mutex)
{
    set_up();
    int code = real.trylock(mutex);
    if (!code)
        note_locked(mutex, __builtin_return_address(0));
    return code;
}

int pthread_mutex_lock(pthread_mutex_t *mutex)
{
    set_up();
    int code = real.trylock(mutex);
    if (code == EBUSY) {
        self.waiting = true;
        code = real.lock(mutex);
        self.waiting = false;
    }
    if (!code)
        note_locked(mutex, __builtin_return_address(0));
    return code;
}

int pthread_mutex_unlock(pthread_mutex_t *mutex)
{
    /* The release is part of the hold, but the system call that wakes a waiter comes after it. */
    bool has_waiters = (unsigned)__atomic_load_n(&mutex->__data.__lock, __ATOMIC_RELAXED) > 1;
    if (has_waiters)
        note_unlocked(mutex);
    int code = real.unlock(mutex);
    if (!has_waiters)
        note_unlocked(mutex);
    return code;
}

/* With no deadline if that is NULL. */
static int wait_for(pthread_cond_t *condition, pthread_mutex_t *mutex,
                    const struct timespec *deadline, const void *caller)
{
    note_unlocked(mutex);
    self.waiting = true;
    int code = deadline ? real.timedwait(condition, mutex, deadline) : real.wait(condition, mutex);
    self.waiting = false;
    note_locked(mutex, caller);
    return code;
}

int pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *mutex)
{
    return wait_for(condition, mutex, NULL, __builtin_return_address(0));
}

int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex,
                           const struct timespec *deadline)
{
    return wait_for(condition, mutex, deadline, __builtin_return_address(0));
}

int sched_yield(void)
{
    self.waiting = true;
    int result = (int)syscall(SYS_sched_yield);
    self.waiting = false;
    return result;
}

struct start {
    void *(*run)(void *);
    void *argument;
};

static void *run_sampled(void *argument)
{
    struct start start = *(struct start *)argument;
    free(argument);
    unsigned number = clock_count++;
    require(number < THREADS_MAX, "too many threads");
    clocks[number] = open_clock();
    return start.run(start.argument);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument)
{
    struct start *start = malloc(sizeof *start);
    if (!start)
        return EAGAIN;
    *start = (struct start){run, argument};
    int code = real.create(thread, attributes, run_sampled, start);
    if (code)
        free(start);
    return code;
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
