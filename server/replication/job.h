/* What the jobs share. All of it is for the replication worker's thread. */
#ifndef RKV_SERVER_REPLICATION_JOB_H
#define RKV_SERVER_REPLICATION_JOB_H

#include "server/replication/worker.h"

/* One run of a job. */
struct rkv_repl_run {
    struct rkv_repl_worker *worker;
    const struct rkv_repl_worker_options *options;
    struct rkv_repl_job job;
    struct rkv_repl_report report; /* others see it after rkv_repl_publish() */

    /* If set, every wait calls tend(), which clears *idle if it has work, and then sleeps on fd. */
    enum rkv_status (*tend)(void *context, bool *idle, struct rkv_error *error);
    void *context;
    int fd;
};

void rkv_repl_publish(struct rkv_repl_run *run);

/* Round a call that may block and cannot be cancelled. A takeover does not wait for it, so the
 * job must wait, and see whether it is cancelled, before it next changes the disk. */
void rkv_repl_step_aside(struct rkv_repl_run *run, bool aside);

/* Moves the log on, and sleeps until something happens, for at most `ms`. Any of these waits ends
 * with RKV_CANCELLED once there is another job. */
enum rkv_status rkv_repl_wait(struct rkv_repl_run *run, uint64_t ms, struct rkv_error *error);

/* Lets all of `ms` pass. */
enum rkv_status rkv_repl_pause(struct rkv_repl_run *run, uint64_t ms, struct rkv_error *error);

/* Until all that is appended by now has committed. */
enum rkv_status rkv_repl_await_commit(struct rkv_repl_run *run, struct rkv_error *error);

/* One transaction. It waits for room, and sets *end to the position after it. */
enum rkv_status rkv_repl_append(struct rkv_repl_run *run, const struct rkv_change *changes,
                                size_t count, uint64_t *end, struct rkv_error *error);

struct rkv_repl_disk_job {
    struct rkv_disk_job job; /* the caller sets all but done() */
    struct rkv_repl_worker *worker;
    enum rkv_status status;
    struct rkv_error error;
    atomic_bool ended;
};

/* The job has ended on return, whatever the status. */
enum rkv_status rkv_repl_run_disk_job(struct rkv_repl_run *run, struct rkv_repl_disk_job *job,
                                      struct rkv_error *error);

/* ---- The jobs */

enum rkv_status rkv_repl_follow(struct rkv_repl_run *run, struct rkv_error *error);
enum rkv_status rkv_repl_import(struct rkv_repl_run *run, struct rkv_error *error);
enum rkv_status rkv_repl_purge(struct rkv_repl_run *run, struct rkv_error *error);

/* From the disk alone, and it does not wait for the deletes to commit. */
enum rkv_status rkv_repl_delete_slots(struct rkv_repl_run *run, struct rkv_error *error);

#endif
