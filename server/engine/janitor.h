/* The engine's background thread, and how it waits for its own requests and jobs. */
#ifndef RKV_SERVER_JANITOR_H
#define RKV_SERVER_JANITOR_H

#include <stdatomic.h>

#include "server/storage/disk.h"

struct rkv_janitor;

/* It calls `turn` again and again, and in between sleeps for as many ms as that returns, or until
 * it is woken. NULL if there is no memory. */
struct rkv_janitor *rkv_janitor_open(uint64_t (*turn)(void *context), void *context);
enum rkv_status rkv_janitor_start(struct rkv_janitor *janitor, struct rkv_error *error);

/* Both accept NULL, and one that is not running. */
void rkv_janitor_stop(struct rkv_janitor *janitor);
void rkv_janitor_close(struct rkv_janitor *janitor);

/* From any thread. */
void rkv_janitor_wake(struct rkv_janitor *janitor);

/* ---- For the janitor's own thread */

bool rkv_janitor_is_stopping(const struct rkv_janitor *janitor);

/* Waits for a millisecond, or until it is woken. */
void rkv_janitor_nap(struct rkv_janitor *janitor);

struct rkv_janitor_job {
    struct rkv_disk_job job;
    struct rkv_janitor *janitor;
    enum rkv_status status; /* RKV_OK also if nothing was found */
    struct rkv_error error;
};

/* Start any number, and then await them all. */
void rkv_janitor_start_job(struct rkv_janitor *janitor, struct rkv_disk *disk,
                           struct rkv_janitor_job *job);
void rkv_janitor_await_jobs(struct rkv_janitor *janitor);

#endif
