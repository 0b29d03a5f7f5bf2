#include "server/runtime/worker.h"

#include <errno.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

/* In the middle of a value, a worker polls this many times as long. */
#define EXPECTING_POLLS 8

struct rkv_worker {
    unsigned number;
    _Atomic uint64_t poll_ns;
    pthread_t thread;
    struct rkv_loop *loop;
    struct rkv_list pollers;
    uint64_t turn_ns, poll_until_ns, sleep_ns_max;
    uint64_t yield_by_ns; /* or 0 */
    bool keeps_core, stopping;
    _Atomic uint64_t ticked_ns;

    int doorbell; /* an eventfd, rung only while the worker sleeps */
    pthread_mutex_t mutex;
    struct rkv_list tasks;
    atomic_bool has_tasks, sleeping;
};

struct blocking_call {
    struct rkv_task task;
    void (*function)(void *context);
    void *context;
    sem_t done;
};

static void answer_doorbell(void *context, uint32_t events)
{
    (void)events;
    struct rkv_worker *worker = context;
    eventfd_t rings;
    RKV_ASSERT(eventfd_read(worker->doorbell, &rings) == 0 || errno == EAGAIN);
}

static bool run_tasks(struct rkv_worker *worker)
{
    if (!atomic_load_explicit(&worker->has_tasks, memory_order_relaxed))
        return false;
    struct rkv_list tasks;
    rkv_list_init(&tasks);
    rkv_lock(&worker->mutex);
    rkv_list_splice(&tasks, &worker->tasks);
    atomic_store_explicit(&worker->has_tasks, false, memory_order_relaxed);
    rkv_unlock(&worker->mutex);
    for (struct rkv_list *node; (node = rkv_list_take(&tasks));) {
        struct rkv_task *task = RKV_CONTAINER(node, struct rkv_task, node);
        task->run(task);
    }
    return true;
}

static bool ask_pollers(struct rkv_worker *worker, bool arming)
{
    bool found = false;
    RKV_LIST_EACH (node, &worker->pollers) {
        struct rkv_poller *poller = RKV_CONTAINER(node, struct rkv_poller, node);
        bool (*ask)(struct rkv_poller *) = arming ? poller->arm : poller->poll;
        found |= ask && ask(poller);
    }
    return found;
}

static void tick(struct rkv_worker *worker)
{
    RKV_LIST_EACH (node, &worker->pollers) {
        struct rkv_poller *poller = RKV_CONTAINER(node, struct rkv_poller, node);
        if (poller->tick)
            poller->tick(poller);
    }
}

static void yield_core(struct rkv_worker *worker)
{
    worker->yield_by_ns = 0;
    sched_yield();
}

/* Returns whether there is work. */
static bool sleep_up_to(struct rkv_worker *worker, uint64_t ns)
{
    if (ask_pollers(worker, true))
        return true;
    /* Sequentially consistent, against rkv_worker_post(): one side sees the other's flag. */
    worker->sleeping = true;
    ns = worker->has_tasks ? 0 : rkv_min(ns, worker->sleep_ns_max);
    bool found = rkv_loop_run(worker->loop, ns) > 0;
    worker->sleeping = false;
    worker->turn_ns = rkv_now_ns();
    return found;
}

static void *work(void *argument)
{
    struct rkv_worker *worker = argument;
    char name[16];
    rkv_format(name, sizeof name, "worker-%u", worker->number);
    (void)pthread_setname_np(pthread_self(), name); /* only a help to whoever runs top */

    uint64_t next_tick = 0;
    bool worked = false;
    while (!worker->stopping) {
        worker->sleep_ns_max = UINT64_MAX;
        worker->keeps_core = false;
        worked |= run_tasks(worker);
        worked |= ask_pollers(worker, false);
        uint64_t now = worker->turn_ns = rkv_now_ns();
        if (now >= next_tick) {
            next_tick = now + RKV_TICK_MS * RKV_NS_PER_MS;
            worker->ticked_ns = now;
            tick(worker);
        }
        if (worked) {
            worker->poll_until_ns = rkv_max(worker->poll_until_ns, now + worker->poll_ns);
            worked = false;
            rkv_loop_run(worker->loop, 0);
        } else if (now < worker->poll_until_ns) {
            worked = rkv_loop_run(worker->loop, 0) > 0;
            /* The thread whose next request we wait for may need this very core. */
            if (!worked && !worker->keeps_core)
                yield_core(worker);
        } else {
            worker->yield_by_ns = 0;
            worked = sleep_up_to(worker, next_tick - now);
        }
        if (worker->yield_by_ns && now >= worker->yield_by_ns)
            yield_core(worker);
    }
    return NULL;
}

/* The start-up of the worker's own thread, where io_uring wants its requests to be made. */
struct start {
    struct rkv_worker *worker;
    bool try_io_uring;
    enum rkv_status status;
    struct rkv_error *error;
    sem_t done;
};

static void *start_and_work(void *argument)
{
    struct start *start = argument;
    struct rkv_worker *worker = start->worker;
    struct rkv_watch *watch = NULL;
    enum rkv_status status = rkv_loop_open(start->try_io_uring, &worker->loop, start->error);
    if (status == RKV_OK)
        status = rkv_loop_watch(worker->loop, worker->doorbell, POLLIN, answer_doorbell, worker,
                                &watch, start->error);
    start->status = status;
    RKV_ASSERT(sem_post(&start->done) == 0);
    if (status == RKV_OK) {
        work(worker);
        rkv_loop_unwatch(worker->loop, watch);
    }
    rkv_loop_close(worker->loop);
    return NULL;
}

static void await(sem_t *done)
{
    while (sem_wait(done))
        RKV_ASSERT(errno == EINTR);
    RKV_ASSERT(sem_destroy(done) == 0);
}

enum rkv_status rkv_worker_start(unsigned number, bool try_io_uring, uint64_t poll_ns,
                                 struct rkv_worker **worker, struct rkv_error *error)
{
    struct rkv_worker *made = malloc(sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a worker");
    *made = (struct rkv_worker){.number = number,
                                .poll_ns = poll_ns,
                                .ticked_ns = rkv_now_ns(),
                                .mutex = PTHREAD_MUTEX_INITIALIZER};
    rkv_list_init(&made->pollers);
    rkv_list_init(&made->tasks);

    struct start start = {.worker = made, .try_io_uring = try_io_uring, .error = error};
    made->doorbell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (made->doorbell < 0) {
        start.status = rkv_fail_errno(error, RKV_NO_RESOURCES, errno, "create an eventfd");
        goto free_worker;
    }
    RKV_ASSERT(sem_init(&start.done, 0, 0) == 0);
    int code = pthread_create(&made->thread, NULL, start_and_work, &start);
    if (code) {
        start.status = rkv_fail_errno(error, RKV_NO_RESOURCES, code, "start a worker");
        goto close_doorbell;
    }
    await(&start.done);
    if (start.status == RKV_OK) {
        *worker = made;
        return RKV_OK;
    }
    RKV_ASSERT(pthread_join(made->thread, NULL) == 0);
close_doorbell:
    close(made->doorbell);
free_worker:
    free(made);
    return start.status;
}

static void stop(void *context)
{
    struct rkv_worker *worker = context;
    worker->stopping = true;
    worker->sleep_ns_max = 0;
}

void rkv_worker_stop(struct rkv_worker *worker)
{
    if (!worker)
        return;
    rkv_worker_call(worker, stop, worker);
    RKV_ASSERT(pthread_join(worker->thread, NULL) == 0);
    close(worker->doorbell);
    free(worker);
}

void rkv_worker_post(struct rkv_worker *worker, struct rkv_task *task)
{
    /* All under the lock: the task may be the last before the worker is freed. */
    rkv_lock(&worker->mutex);
    bool first = rkv_list_empty(&worker->tasks);
    rkv_list_append(&worker->tasks, &task->node);
    if (first) {
        worker->has_tasks = true;
        if (worker->sleeping)
            RKV_ASSERT(eventfd_write(worker->doorbell, 1) == 0);
    }
    rkv_unlock(&worker->mutex);
}

static void run_call(struct rkv_task *task)
{
    struct blocking_call *call = RKV_CONTAINER(task, struct blocking_call, task);
    call->function(call->context);
    RKV_ASSERT(sem_post(&call->done) == 0);
}

void rkv_worker_call(struct rkv_worker *worker, void (*function)(void *context), void *context)
{
    struct blocking_call call = {.task.run = run_call, .function = function, .context = context};
    RKV_ASSERT(sem_init(&call.done, 0, 0) == 0);
    rkv_worker_post(worker, &call.task);
    await(&call.done);
}

unsigned rkv_worker_number(const struct rkv_worker *worker)
{
    return worker->number;
}

uint64_t rkv_worker_ticked_ns(const struct rkv_worker *worker)
{
    return worker->ticked_ns;
}

struct rkv_loop *rkv_worker_loop(struct rkv_worker *worker)
{
    return worker->loop;
}

void rkv_worker_add_poller(struct rkv_worker *worker, struct rkv_poller *poller)
{
    /* In front, so that a transport's poller runs before the worker context's, which it feeds. */
    rkv_list_append(worker->pollers.next, &poller->node);
}

void rkv_worker_remove_poller(struct rkv_poller *poller)
{
    rkv_list_remove(&poller->node);
}

uint64_t rkv_worker_turn_ns(const struct rkv_worker *worker)
{
    return worker->turn_ns;
}

uint64_t rkv_worker_poll_ns(const struct rkv_worker *worker)
{
    return worker->poll_ns;
}

void rkv_worker_set_poll_ns(struct rkv_worker *worker, uint64_t poll_ns)
{
    worker->poll_ns = poll_ns;
}

void rkv_worker_expect_more(struct rkv_worker *worker)
{
    worker->poll_until_ns = worker->turn_ns + EXPECTING_POLLS * worker->poll_ns;
}

void rkv_worker_keep_core(struct rkv_worker *worker)
{
    worker->keeps_core = true;
}

void rkv_worker_yield_within(struct rkv_worker *worker, uint64_t ns)
{
    if (!worker->yield_by_ns)
        worker->yield_by_ns = worker->turn_ns + ns;
}

void rkv_worker_wake_within(struct rkv_worker *worker, uint64_t ns)
{
    worker->sleep_ns_max = rkv_min(worker->sleep_ns_max, ns);
}
