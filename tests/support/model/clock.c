/* The threads' clocks. None may be told of something that is due later than what another thread,
 * whose clock is behind, could still cause. */
#include <math.h>
#include <sched.h>

#include "common/base/clock.h"
#include "tests/support/model/parts.h"

#define POLL_NS 30   /* what a provider is taken to spend on a poll */
#define IDLE_POLLS 8 /* after which a thread is taken to have nothing to do but wait */
#define GONE_NS (200 * RKV_NS_PER_MS) /* really, after which a thread is no longer waited for */

static struct rkv_list threads = {&threads, &threads};
static _Thread_local struct model_thread *own;
static double reading_ns; /* what reading a thread's CPU time adds to it */
static double latest_ns;

static uint64_t cpu_ns(void)
{
    return rkv_clock_ns(CLOCK_THREAD_CPUTIME_ID);
}

static void calibrate(void)
{
    reading_ns = INFINITY;
    for (int round = 0; round < 20; round++) {
        uint64_t first = cpu_ns(), last = first;
        for (int i = 0; i < 100; i++)
            last = cpu_ns();
        reading_ns = fmin(reading_ns, (double)(last - first) / 100);
    }
}

static bool is_idle(const struct model_thread *thread)
{
    return thread->empty_polls >= IDLE_POLLS;
}

static double next_due_ns(const struct model_thread *thread)
{
    double due_ns = INFINITY;
    RKV_LIST_EACH (node, &thread->queues) {
        const struct rkv_list *pending = &RKV_CONTAINER(node, struct model_cq, node)->pending;
        if (!rkv_list_empty(pending))
            due_ns =
                fmin(due_ns, RKV_CONTAINER(pending->next, struct model_completion, node)->due_ns);
    }
    return due_ns;
}

/* The earliest that anything which other threads have yet to post could arrive. */
static double horizon_ns(const struct model_thread *self)
{
    double earliest_ns = INFINITY;
    uint64_t now_ns = rkv_now_ns();
    RKV_LIST_EACH (node, &threads) {
        const struct model_thread *other = RKV_CONTAINER(node, struct model_thread, node);
        if (other == self || (!is_idle(other) && now_ns > other->seen_ns + GONE_NS))
            continue;
        bool waits = is_idle(other);
        if (!waits || now_ns < other->seen_ns + GONE_NS)
            earliest_ns =
                fmin(earliest_ns, fmax(other->now_ns, waits ? next_due_ns(other) : other->now_ns));
    }
    return earliest_ns + model_link.round_trip_ns / 2;
}

struct model_thread *model_arrive(void)
{
    uint64_t arrived_ns = cpu_ns();
    rkv_lock(&model_mutex);
    if (!own) {
        if (rkv_list_empty(&threads))
            calibrate();
        own = model_allocate(sizeof *own); /* for good, since queues may outlive the thread */
        *own = (struct model_thread){.now_ns = latest_ns, .empty_polls = IDLE_POLLS};
        rkv_list_init(&own->queues);
        rkv_list_append(&threads, &own->node);
    } else if (!is_idle(own)) {
        own->now_ns += fmax((double)(arrived_ns - own->left_cpu_ns) - reading_ns, 0);
    }
    return own;
}

void model_depart(struct model_thread *self)
{
    bool waits = is_idle(self);
    latest_ns = fmax(latest_ns, self->now_ns);
    self->seen_ns = rkv_now_ns();
    rkv_unlock(&model_mutex);
    /* The thread that it waits for may need this core. */
    if (waits)
        sched_yield();
    self->left_cpu_ns = cpu_ns();
}

void model_work(struct model_thread *self, double cost_ns)
{
    /* Something outside the model has given it work, and that was no sooner than now. */
    if (is_idle(self))
        self->now_ns = latest_ns;
    self->now_ns += cost_ns;
    self->empty_polls = 0;
}

double model_poll(struct model_thread *self, struct model_cq *cq)
{
    rkv_list_remove(&cq->node);
    rkv_list_append(&self->queues, &cq->node);
    double limit_ns = horizon_ns(self), due_ns = next_due_ns(self);
    if (!is_idle(self))
        self->now_ns += POLL_NS;
    else if (due_ns <= limit_ns && due_ns < INFINITY)
        self->now_ns = fmax(self->now_ns, due_ns);
    self->empty_polls += !is_idle(self);
    return fmin(self->now_ns, limit_ns);
}

void model_rest(struct model_thread *self)
{
    self->empty_polls = IDLE_POLLS;
}

double model_begin(void)
{
    struct model_thread *self = model_arrive();
    model_rest(self);
    model_work(self, 0);
    model_depart(self);
    return self->now_ns;
}

double model_end(void)
{
    struct model_thread *self = model_arrive();
    model_rest(self);
    /* What is left there is no reason for others to wait. */
    while (rkv_list_take(&self->queues))
        continue;
    model_depart(self);
    return self->now_ns;
}
