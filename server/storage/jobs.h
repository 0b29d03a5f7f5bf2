/* Two pools of threads, so that long values never hold up gets. */
#ifndef RKV_SERVER_DISK_JOBS_H
#define RKV_SERVER_DISK_JOBS_H

#include <semaphore.h>

#include "server/storage/parts.h"

/* Starts the threads. Closing runs the jobs that are queued first. */
enum rkv_status rkv_jobs_open(struct rkv_disk *disk, struct rkv_error *error);
void rkv_jobs_close(struct rkv_disk_jobs *jobs);

struct rkv_awaited_job {
    struct rkv_disk_job job; /* the caller sets all but done() */
    sem_t ended;
    enum rkv_status status;
    struct rkv_error *error;
};

/* Starts a job, and waits for its status. */
enum rkv_status rkv_jobs_run(struct rkv_disk *disk, struct rkv_awaited_job *awaited,
                             struct rkv_error *error);

#endif
