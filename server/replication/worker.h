/* The thread that changes the disk on the cluster's behalf. It has one job at a time. */
#ifndef RKV_SERVER_REPLICATION_WORKER_H
#define RKV_SERVER_REPLICATION_WORKER_H

#include "server/cluster/config.h"
#include "server/config/config.h"
#include "server/engine/engine.h"
#include "server/engine/handover.h"
#include "server/replication/stream.h"

struct rkv_repl_worker;

enum rkv_repl_job_kind {
    RKV_REPL_NONE,
    RKV_REPL_FOLLOW, /* keeps a copy of `source`, and never ends */
    RKV_REPL_IMPORT, /* deletes the keys of `slots`, and copies them from `source`, once */
    RKV_REPL_PURGE,  /* deletes the keys of `slots` */
};

/* Two are the same if their bytes are. */
struct rkv_repl_job {
    struct rkv_follow follow;
    char source[RKV_SHARD_NAME_BYTES];
    enum rkv_repl_job_kind kind;
    uint32_t lease_ms;
    bool slots[RKV_SLOTS];
};

struct rkv_repl_report {
    bool ended;             /* with a purge: for good, and it is committed */
    bool connected;         /* to its source */
    bool copying;           /* what it has is not yet whole */
    uint64_t done, total;   /* keys */
    const char *transport;  /* of the latest connection, or NULL */
    struct rkv_error fault; /* the latest, until it gets on again */

    /* Since the server started. */
    uint64_t snapshots, log_catchups, dials;
};

struct rkv_repl_worker_options {
    const struct rkv_config *config;
    const char *address; /* this server's */
    struct rkv_disk *disk;
    struct rkv_engine *engine;
    void (*alert)(void *context); /* its progress has changed in kind */
    void *context;
};

enum rkv_status rkv_repl_worker_open(const struct rkv_repl_worker_options *options,
                                     struct rkv_repl_worker **worker, struct rkv_error *error);

/* Ends the thread. The log must be synced, since a write that it began would end with it. */
void rkv_repl_worker_stop(struct rkv_repl_worker *worker);

/* Accepts NULL. */
void rkv_repl_worker_close(struct rkv_repl_worker *worker);

/* Cancels the present job, unless it is the same. NULL is no job. It does not wait. */
void rkv_repl_worker_assign(struct rkv_repl_worker *worker, const struct rkv_repl_job *job);

/* Of the job that was assigned last. With none, `ended` says that the disk is left alone. */
struct rkv_repl_report rkv_repl_worker_report(struct rkv_repl_worker *worker);

/* From any thread: the log has grown, or committed. */
void rkv_repl_worker_notice(struct rkv_repl_worker *worker);

#endif
