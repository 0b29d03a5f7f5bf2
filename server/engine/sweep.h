/* What follows a flush. The flush itself only says up to which version records count as gone. The
 * janitor then sweeps the index to retire and free them, and shrinks it.
 *
 * Requests know that version, and local clients are told to send requests until the sweep has
 * ended. But nothing can tell a client that reads by RDMA, so where there are such, the flush's
 * reply waits for the sweep. So it does where several namespaces have had keys, since only the
 * sweep corrects their counts. */
#ifndef RKV_SERVER_SWEEP_H
#define RKV_SERVER_SWEEP_H

#include "server/engine/parts.h"

/* Someone who waits for a commit, or for a sweep. */
struct rkv_waiter {
    struct rkv_waiter *next;
    uint64_t flushes; /* the sweeper's */
    /* From any thread, perhaps under a partition's lock. */
    void (*wake)(struct rkv_waiter *waiter, enum rkv_status status, const char *cause);
};

/* NULL if there is no memory. */
struct rkv_sweeper *rkv_sweeper_open(struct rkv_engine *engine);
void rkv_sweeper_close(struct rkv_sweeper *sweeper);

/* From now on, some readers cannot be told of a flush. False while one that was answered before
 * this call is still being swept. */
bool rkv_sweeper_expect_remote_readers(struct rkv_sweeper *sweeper);

/* ---- Every partition is locked to change these, and any to read them */

/* While a flush awaits the log, writes wait, since they could not tell what their keys hold. */
void rkv_flush_set_pending(struct rkv_sweeper *sweeper, bool pending);
bool rkv_flush_is_pending(const struct rkv_sweeper *sweeper);

/* Makes the flush with this version take effect. With no disk, 0 stands for all versions so far. */
void rkv_flush_publish(struct rkv_sweeper *sweeper, uint64_t version);
uint64_t rkv_flush_count(const struct rkv_sweeper *sweeper);

/* ---- From any thread */

/* After a flush has taken effect. Returns whether its reply must wait for the waiter. */
bool rkv_sweep_await(struct rkv_sweeper *sweeper, struct rkv_waiter *waiter);

bool rkv_sweep_is_running(const struct rkv_sweeper *sweeper);

/* For the janitor: sweeps some more, or shrinks an index that deletes have left sparse. Returns
 * whether there is more to do at once. */
bool rkv_sweep_some(struct rkv_sweeper *sweeper);

#endif
