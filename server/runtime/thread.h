/* Background threads, and waiting on them. */
#ifndef RKV_SERVER_RUNTIME_THREAD_H
#define RKV_SERVER_RUNTIME_THREAD_H

#include "common/base/util.h"

struct rkv_thread {
    pthread_t id;
    bool started;
};

/* The thread takes no signal but its own faults. */
enum rkv_status rkv_thread_start(struct rkv_thread *thread, const char *name, void *(*run)(void *),
                                 void *argument, struct rkv_error *error);

/* Harmless if it never started. */
void rkv_thread_join(struct rkv_thread *thread);

void rkv_mutex_init(pthread_mutex_t *mutex);
void rkv_condition_init(pthread_cond_t *condition);
void rkv_wait(pthread_cond_t *condition, pthread_mutex_t *mutex);
void rkv_wait_ms(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t ms);
void rkv_wake_one(pthread_cond_t *condition);
void rkv_wake_all(pthread_cond_t *condition);

#define RKV_UNTIL_WOKEN UINT64_MAX

/* A background thread that sleeps between rounds of work. */
struct rkv_sleeper {
    struct rkv_thread thread;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    _Atomic bool woken; /* its next sleep ends at once */
    _Atomic bool stopping;
};

void rkv_sleeper_init(struct rkv_sleeper *sleeper);
void rkv_sleeper_wake(struct rkv_sleeper *sleeper);

/* For the thread itself. Returns false once it is to stop. */
bool rkv_sleeper_sleep(struct rkv_sleeper *sleeper, uint64_t ms);

/* Waits for the thread to end. */
void rkv_sleeper_stop(struct rkv_sleeper *sleeper);

#endif
