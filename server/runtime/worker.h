/* A thread that owns connections. It polls for a bounded time after work, then arms, polls again
 * and sleeps in its loop. */
#ifndef RKV_SERVER_WORKER_H
#define RKV_SERVER_WORKER_H

#include "common/base/list.h"
#include "common/loop/loop.h"

#define RKV_WORKERS_MAX 256
#define RKV_TICK_MS 250

struct rkv_worker;

/* Work handed to a worker. */
struct rkv_task {
    struct rkv_list node;
    void (*run)(struct rkv_task *task);
};

/* Something that a worker looks at on every turn, such as a completion queue. Any may be NULL. */
struct rkv_poller {
    struct rkv_list node;
    /* Returns whether it found work. */
    bool (*poll)(struct rkv_poller *poller);
    /* Before a sleep: arm, poll again, and return whether that found work. */
    bool (*arm)(struct rkv_poller *poller);
    /* Every RKV_TICK_MS. Count deadlines in ticks: then a server that was stopped for a while does
     * not blame its clients for the gap. */
    void (*tick)(struct rkv_poller *poller);
};

enum rkv_status rkv_worker_start(unsigned number, bool try_io_uring, uint64_t poll_ns,
                                 struct rkv_worker **worker, struct rkv_error *error);

/* Runs the tasks already posted, ends the thread and frees the worker. Accepts NULL. */
void rkv_worker_stop(struct rkv_worker *worker);

/* From any thread. Tasks run in the order posted. */
void rkv_worker_post(struct rkv_worker *worker, struct rkv_task *task);

/* From a thread that is no worker: runs `function` on the worker, and waits for it. */
void rkv_worker_call(struct rkv_worker *worker, void (*function)(void *context), void *context);

unsigned rkv_worker_number(const struct rkv_worker *worker);

/* From any thread: when it last ticked, which a worker does whether idle or busy, unless stuck. */
uint64_t rkv_worker_ticked_ns(const struct rkv_worker *worker);

/* The rest is for the worker's own thread. */

struct rkv_loop *rkv_worker_loop(struct rkv_worker *worker);
void rkv_worker_add_poller(struct rkv_worker *worker, struct rkv_poller *poller);
/* A poller's callbacks may remove it or one that was added later, and no other. */
void rkv_worker_remove_poller(struct rkv_poller *poller);

/* The clock, as read on this turn or the last; and how long the worker polls after work. */
uint64_t rkv_worker_turn_ns(const struct rkv_worker *worker);
uint64_t rkv_worker_poll_ns(const struct rkv_worker *worker);
void rkv_worker_set_poll_ns(struct rkv_worker *worker, uint64_t poll_ns); /* from any thread */

/* The rest of a value is on its way: poll for longer, so that its pieces need no wake-ups. */
void rkv_worker_expect_more(struct rkv_worker *worker);

/* If this turn finds no work, it does not offer the core to other threads. */
void rkv_worker_keep_core(struct rkv_worker *worker);

/* A client waits for this core: offer it within `ns`, however much work there is. */
void rkv_worker_yield_within(struct rkv_worker *worker, uint64_t ns);

/* Keeps the next sleep under `ns`. */
void rkv_worker_wake_within(struct rkv_worker *worker, uint64_t ns);

#endif
