/* What a transaction's files share. */
#ifndef RKV_SERVER_TRANSACTION_PHASES_H
#define RKV_SERVER_TRANSACTION_PHASES_H

#include "server/store/internal.h"
#include "server/store/transaction.h"

#define RKV_HELPERS_RUNNING_MAX 32

/* A request that a transaction makes for one of its keys. */
struct rkv_helper {
    struct rkv_list node;
    struct rkv_transaction *transaction;
    struct rkv_transaction_key *key;
    struct rkv_hold *source; /* of a long value that is being copied */
    uint64_t loaded_bytes;
    struct rkv_request request;
};

/* Each phase either stops the step, and says how, or has set the phase that comes next. */
struct rkv_progress {
    bool goes_on;
    enum rkv_step step;
};

static inline struct rkv_progress rkv_stop_at(enum rkv_step step)
{
    return (struct rkv_progress){.step = step};
}

static inline struct rkv_progress rkv_go_on(void)
{
    return (struct rkv_progress){.goes_on = true};
}

struct rkv_progress rkv_phase_read(struct rkv_transaction *transaction);
struct rkv_progress rkv_phase_fetch(struct rkv_transaction *transaction);
struct rkv_progress rkv_phase_admit(struct rkv_transaction *transaction);
struct rkv_progress rkv_phase_upload(struct rkv_transaction *transaction);
struct rkv_progress rkv_phase_commit(struct rkv_transaction *transaction);

/* ---- transaction.c */

/* Of all its keys, in order; of every key, if it flushes. */
void rkv_transaction_lock(const struct rkv_transaction *transaction);
void rkv_transaction_unlock(const struct rkv_transaction *transaction);

/* Ends it with `status`; or with RKV_BUSY, gives up its claims until the next step. */
struct rkv_progress rkv_transaction_stop(struct rkv_transaction *transaction,
                                         enum rkv_status status);

/* Counts heap against its limit. */
enum rkv_status rkv_transaction_charge(struct rkv_transaction *transaction, uint64_t bytes);
enum rkv_status rkv_transaction_lacks_memory(struct rkv_transaction *transaction);

void rkv_helper_begin(struct rkv_helper *helper, struct rkv_transaction *transaction,
                      struct rkv_transaction_key *key, enum rkv_request_kind kind);

/* Steps the running helpers until all have ended. The first failure becomes request.status. */
enum rkv_step rkv_helpers_run(struct rkv_transaction *transaction,
                              enum rkv_step (*step)(struct rkv_helper *helper));

/* ---- observer.c: the transaction is locked for these */

void rkv_transaction_observe(struct rkv_transaction *transaction);
void rkv_transaction_stop_observing(struct rkv_transaction *transaction);
void rkv_transaction_unclaim(struct rkv_transaction *transaction);

/* RKV_BUSY if another transaction has claimed one of its keys, or a flush is starting. */
enum rkv_status rkv_transaction_check_way(struct rkv_transaction *transaction);

/* ---- snapshot.c */

/* Ends a locked transaction that has nothing to write, once all that it saw is durable. */
enum rkv_step rkv_transaction_end_unwritten(struct rkv_transaction *transaction);

/* Lets go of the values that the snapshot pinned, and of its loads. */
void rkv_snapshot_release(struct rkv_transaction *transaction);

/* ---- prepare.c */

/* Makes a request for each key that decide() has edited. */
enum rkv_status rkv_writes_plan(struct rkv_transaction *transaction);
void rkv_writes_release(struct rkv_transaction *transaction);

#endif
