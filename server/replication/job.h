/* The jobs of the replication worker, and the ways in which a job waits. */
#ifndef RKV_SERVER_REPLICATION_JOB_H
#define RKV_SERVER_REPLICATION_JOB_H

#include "common/cluster/map.h"
#include "server/config/config.h"
#include "server/engine/engine.h"
#include "server/engine/handover.h"
#include "server/replication/promises.h"
#include "server/replication/stream.h"

enum rkv_repl_job_kind {
    RKV_REPL_NONE,
    RKV_REPL_FOLLOW, /* keeps a copy of `source`, and never ends */
    RKV_REPL_IMPORT, /* deletes the keys of `slots`, and copies them from `source`, once */
    RKV_REPL_PURGE,  /* deletes the keys of `slots` */
};

/* Jobs are compared byte by byte, so each must start as zeros. */
struct rkv_repl_job {
    struct rkv_follow follow;
    char source[RKV_SHARD_NAME_BYTES];
    enum rkv_repl_job_kind kind;
    uint32_t lease_ms;
    bool slots[RKV_SLOTS];
};

struct rkv_repl_report {
    bool ended;           /* a purge that ends with no fault has committed */
    bool connected;       /* to its source */
    bool unanswered;      /* the source has closed the connection or fallen silent, and not answered
                             since */
    bool copying;         /* what it has is not yet whole */
    uint64_t done, total; /* keys */
    const char *transport;  /* of the latest connection, or NULL */
    struct rkv_error fault; /* the latest, until the job makes progress again */

    /* Since the server started. */
    uint64_t snapshots, log_catchups, dials;
};

struct rkv_repl_worker_options {
    const struct rkv_config *config;
    const char *address; /* this server's */
    struct rkv_disk *disk;
    struct rkv_engine *engine;
    void (*alert)(void *context); /* one of a report's flags has changed */
    void *context;
    struct rkv_promises *promises;
};

/* The job that is running. But for the atomics, it is for the worker's thread. */
struct rkv_repl_run {
    struct rkv_repl_worker_options options;
    struct rkv_repl_job job;
    struct rkv_repl_report report;
    void (*publish)(struct rkv_repl_run *run); /* lets other threads see `report` */
    int wake_fd;                               /* an eventfd, which ends a wait early */
    pthread_mutex_t ending;                    /* held while a disk job reports its end */
    bool writes_log;                           /* its waits move the log on */
    uint64_t waits;                            /* how many there have been */
    atomic_bool cancelled;
    atomic_bool stopping; /* the server is, so a replica asks its primary to let it go */

    /* If set, every wait calls poll(), which clears *idle if it has work, and then sleeps on fd. */
    enum rkv_status (*poll)(void *context, bool *idle, struct rkv_error *error);
    void *context;
    int fd;
};

/* It starts as zeros. Close it even after a failure. */
enum rkv_status rkv_repl_run_open(struct rkv_repl_run *run,
                                  const struct rkv_repl_worker_options *options,
                                  struct rkv_error *error);
void rkv_repl_run_close(struct rkv_repl_run *run);

/* From any thread. */
void rkv_repl_wake(struct rkv_repl_run *run);

/* Waits, with no polling, for a flag that is set under `ending`, along with rkv_repl_wake(). */
void rkv_repl_await_flag(struct rkv_repl_run *run, const atomic_bool *flag);

/* Sleeps until something happens, for at most `ms`. Any of these waits ends
 * with RKV_CANCELLED once there is another job. */
enum rkv_status rkv_repl_wait(struct rkv_repl_run *run, uint64_t ms, struct rkv_error *error);

/* The same, for all of `ms`. */
enum rkv_status rkv_repl_pause(struct rkv_repl_run *run, uint64_t ms, struct rkv_error *error);

/* Until all that is appended by now has committed. */
enum rkv_status rkv_repl_await_commit(struct rkv_repl_run *run, struct rkv_error *error);

/* One transaction. It waits for room, and sets *end to the position after it. */
enum rkv_status rkv_repl_append(struct rkv_repl_run *run, const struct rkv_change *changes,
                                size_t count, uint64_t *end, struct rkv_error *error);

struct rkv_repl_disk_job {
    struct rkv_disk_job job; /* the caller sets all but done() */
    struct rkv_repl_run *run;
    enum rkv_status status;
    struct rkv_error error;
    atomic_bool ended;
};

/* Starts it. A wait ends once `ended` is set. */
void rkv_repl_start_disk_job(struct rkv_repl_run *run, struct rkv_repl_disk_job *job);

/* Gives its status. If it has yet to end, this waits, and polls nothing meanwhile. */
enum rkv_status rkv_repl_end_disk_job(struct rkv_repl_run *run, struct rkv_repl_disk_job *job,
                                      struct rkv_error *error);

/* Both, with the usual waits. The job has ended on return, whatever the status. */
enum rkv_status rkv_repl_run_disk_job(struct rkv_repl_run *run, struct rkv_repl_disk_job *job,
                                      struct rkv_error *error);

#endif
