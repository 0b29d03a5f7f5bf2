/* What the chores share. All of it is for the duty's thread. */
#ifndef RKV_SERVER_CLUSTER_CHORES_H
#define RKV_SERVER_CLUSTER_CHORES_H

#include "server/replication/duty.h"

/* One run of a chore. */
struct rkv_labour {
    struct rkv_duty *duty;
    const struct rkv_duty_options *options;
    struct rkv_chore chore;
    struct rkv_progress progress; /* others see it after rkv_labour_report() */

    /* If set, every wait calls tend(), which clears *idle if it has work, and then sleeps on fd. */
    enum rkv_status (*tend)(void *context, bool *idle, struct rkv_error *error);
    void *context;
    int fd;
};

void rkv_labour_report(struct rkv_labour *labour);

/* Round a call that may block and cannot be cancelled. A takeover does not wait for it, so the
 * chore must wait, and see whether it is cancelled, before it next changes the disk. */
void rkv_labour_step_aside(struct rkv_labour *labour, bool aside);

/* Moves the log on, and sleeps until something happens, for at most `ms`. Any of these waits ends
 * with RKV_CANCELLED once there is another chore. */
enum rkv_status rkv_labour_wait(struct rkv_labour *labour, uint64_t ms, struct rkv_error *error);

/* Lets all of `ms` pass. */
enum rkv_status rkv_labour_pause(struct rkv_labour *labour, uint64_t ms, struct rkv_error *error);

/* Until all that is appended by now has committed. */
enum rkv_status rkv_labour_settle(struct rkv_labour *labour, struct rkv_error *error);

/* One transaction. It waits for room, and sets *end to the position after it. */
enum rkv_status rkv_labour_append(struct rkv_labour *labour, const struct rkv_change *changes,
                                  size_t count, uint64_t *end, struct rkv_error *error);

struct rkv_labour_job {
    struct rkv_disk_job job; /* the caller sets all but done() */
    struct rkv_duty *duty;
    enum rkv_status status;
    struct rkv_error error;
    atomic_bool ended;
};

/* The job has ended on return, whatever the status. */
enum rkv_status rkv_labour_run(struct rkv_labour *labour, struct rkv_labour_job *job,
                               struct rkv_error *error);

/* ---- The chores */

enum rkv_status rkv_chore_follow(struct rkv_labour *labour, struct rkv_error *error);
enum rkv_status rkv_chore_import(struct rkv_labour *labour, struct rkv_error *error);
enum rkv_status rkv_chore_purge(struct rkv_labour *labour, struct rkv_error *error);

/* From the disk alone, and it does not wait for the deletes to commit. */
enum rkv_status rkv_delete_slots(struct rkv_labour *labour, struct rkv_error *error);

#endif
