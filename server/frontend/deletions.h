/* The deletions by prefix that a server knows of. They outlive their clients' connections, and a
 * take-over. One worker runs them all between its connections' turns, a round of each in turn. */
#ifndef RKV_SERVER_DELETIONS_H
#define RKV_SERVER_DELETIONS_H

#include "server/frontend/context.h"

/* Those that are running. The ones that have ended are remembered while there is room. */
#define RKV_DELETIONS_MAX 1024

/* NULL if there is no memory. */
struct rkv_deletions *rkv_deletions_open(void);

/* On a thread that is no worker, while the workers run. It waits until none is being worked on,
 * which once the native port drains is after the round in progress. Returns how many are left
 * unfinished. Accepts NULL. */
unsigned rkv_deletions_await(struct rkv_deletions *deletions);

/* Accepts NULL. */
void rkv_deletions_close(struct rkv_deletions *deletions);

struct rkv_deletion_report {
    bool ended;
    uint64_t deleted; /* since the last report */
};

/* Reports on the deletion with this id and prefix. It begins one that is unknown, and begins again
 * one that ended under another map than that of `epoch`, which is 0 outside an etcd cluster. A
 * deletion's failure is returned once, and the call after that begins it again. */
enum rkv_status rkv_deletions_ask(struct rkv_worker_context *context, uint64_t id,
                                  struct rkv_bytes prefix, uint32_t epoch,
                                  struct rkv_deletion_report *report, struct rkv_error *error);

/* From any thread. Writes lines of "name value" and returns their length. */
size_t rkv_deletions_stats(struct rkv_deletions *deletions, char *out, size_t capacity);

/* Saves those that are left after rkv_deletions_await(). */
void rkv_deletions_save(struct rkv_deletions *deletions, struct rkv_image *image);

/* On a thread that is no worker: goes on with them, each from where it was. */
void rkv_deletions_resume(struct rkv_service *service, const struct rkv_image *image);

#endif
