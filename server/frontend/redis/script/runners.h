/* The threads that run slow scripts, so that workers go on serving. They start when needed. */
#ifndef RKV_SERVER_SCRIPT_RUNNERS_H
#define RKV_SERVER_SCRIPT_RUNNERS_H

#include "server/frontend/redis/script/interpreter.h"

struct rkv_runner_job {
    struct rkv_list node;
    /* On a runner. `killed` is set by rkv_runners_kill(). */
    void (*work)(struct rkv_runner_job *job, struct rkv_interpreter **interpreter,
                 const atomic_bool *killed);
    void (*done)(struct rkv_runner_job *job); /* after that; it may free the job */
};

struct rkv_runners;

/* NULL if there is no memory. */
struct rkv_runners *rkv_runners_open(void);

/* Accepts NULL. No job may be outstanding. */
void rkv_runners_close(struct rkv_runners *runners);

/* Jobs start in order. It fails only if there is no thread, and none can be started. */
enum rkv_status rkv_runners_submit(struct rkv_runners *runners, struct rkv_runner_job *job,
                                   struct rkv_error *error);

/* Of the jobs that have started. Returns whether there was any. */
bool rkv_runners_kill(struct rkv_runners *runners);

#endif
