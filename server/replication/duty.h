/* The thread that changes the disk on the cluster's behalf. It has one chore at a time. */
#ifndef RKV_SERVER_CLUSTER_DUTY_H
#define RKV_SERVER_CLUSTER_DUTY_H

#include "server/cluster/charter.h"
#include "server/config/config.h"
#include "server/engine/engine.h"
#include "server/engine/handover.h"
#include "server/replication/stream.h"

struct rkv_duty;

enum rkv_chore_kind {
    RKV_CHORE_NONE,
    RKV_CHORE_FOLLOW, /* keeps a copy of `source`, and never ends */
    RKV_CHORE_IMPORT, /* deletes the keys of `slots`, and copies them from `source`, once */
    RKV_CHORE_PURGE,  /* deletes the keys of `slots` */
};

/* Two are the same if their bytes are. */
struct rkv_chore {
    struct rkv_follow follow;
    char source[RKV_SHARD_NAME_BYTES];
    enum rkv_chore_kind kind;
    uint32_t lease_ms;
    bool slots[RKV_SLOTS];
};

struct rkv_progress {
    bool ended;             /* with a purge: for good, and it is committed */
    bool connected;         /* to its source */
    bool copying;           /* what it has is not yet whole */
    uint64_t done, total;   /* keys */
    const char *transport;  /* of the latest connection, or NULL */
    struct rkv_error fault; /* the latest, until it gets on again */

    /* Since the server started. */
    uint64_t snapshots, log_catchups, dials;
};

struct rkv_duty_options {
    const struct rkv_config *config;
    const char *address; /* this server's */
    struct rkv_disk *disk;
    struct rkv_engine *engine;
    void (*alert)(void *context); /* its progress has changed in kind */
    void *context;
};

enum rkv_status rkv_duty_open(const struct rkv_duty_options *options, struct rkv_duty **duty,
                              struct rkv_error *error);

/* Ends the thread. The log must be synced, since a write that it began would end with it. */
void rkv_duty_stop(struct rkv_duty *duty);

/* Accepts NULL. */
void rkv_duty_close(struct rkv_duty *duty);

/* Cancels the present chore, unless it is the same. NULL is no chore. It does not wait. */
void rkv_duty_assign(struct rkv_duty *duty, const struct rkv_chore *chore);

/* Of the chore that was assigned last. With none, `ended` says that the disk is left alone. */
struct rkv_progress rkv_duty_progress(struct rkv_duty *duty);

/* From any thread: the log has grown, or committed. */
void rkv_duty_notice(struct rkv_duty *duty);

#endif
