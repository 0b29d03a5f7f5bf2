/* The replication worker: a thread that runs one job at a time, so that the thread which keeps the
 * lease never waits for another server or for the disk. */
#ifndef RKV_SERVER_REPLICATION_WORKER_H
#define RKV_SERVER_REPLICATION_WORKER_H

#include "server/replication/job.h"

struct rkv_repl_worker;

enum rkv_status rkv_repl_worker_open(const struct rkv_repl_worker_options *options,
                                     struct rkv_repl_worker **worker, struct rkv_error *error);

/* For a server that is stopping. If it is a replica with a whole copy and a connection, it tells
 * its primary, and goes on storing writes until that lets it go, for `ns_max` at most. */
void rkv_repl_worker_leave(struct rkv_repl_worker *worker, uint64_t ns_max);

/* Ends the thread. The log must be synced, since a write that it began would end with it. */
void rkv_repl_worker_stop(struct rkv_repl_worker *worker);

/* Accepts NULL. */
void rkv_repl_worker_close(struct rkv_repl_worker *worker);

/* Cancels the present job, unless it is the same. NULL is no job. It does not wait. */
void rkv_repl_worker_assign(struct rkv_repl_worker *worker, const struct rkv_repl_job *job);

/* Of the job that was assigned last. With none, `ended` says that the disk is left alone. */
struct rkv_repl_report rkv_repl_worker_report(struct rkv_repl_worker *worker);

struct rkv_repl_source {
    struct rkv_follow follow;
    char address[RKV_SHARD_NAME_BYTES];
};

/* From any thread. False unless the job that was assigned last is to follow a primary. */
bool rkv_repl_worker_primary(struct rkv_repl_worker *worker, struct rkv_repl_source *primary);

/* From any thread: the log has grown, or committed. */
void rkv_repl_worker_notice(struct rkv_repl_worker *worker);

#endif
