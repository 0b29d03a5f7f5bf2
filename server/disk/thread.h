/* The disk's threads, and waiting on them. */
#ifndef RKV_SERVER_DISK_THREAD_H
#define RKV_SERVER_DISK_THREAD_H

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

#endif
