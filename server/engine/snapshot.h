/* Reading a transaction's keys at one moment. As a write does, it sees the writes that are still
 * waiting for the log. A key that is only on disk is fetched by a get, whose load then stays
 * current until the key is next written. */
#ifndef RKV_SERVER_SNAPSHOT_H
#define RKV_SERVER_SNAPSHOT_H

#include "server/engine/transaction.h"

/* Under the locks: shows each key to decide(). RKV_NOT_FOUND if some must be fetched first. */
enum rkv_status rkv_snapshot_take(struct rkv_transaction *transaction);

/* For the decide() of one that may write: shows it a key that it may lack, or more of one that it
 * has. Its other keys may move. RKV_NOT_FOUND if only another try can, as when the disk must be
 * asked; the key is then part of that try's snapshot. */
enum rkv_status rkv_transaction_join(struct rkv_transaction *transaction, struct rkv_bytes name,
                                     enum rkv_need need);

/* After that RKV_NOT_FOUND, on a thread that is no worker: the same, but it waits for the disk. */
enum rkv_status rkv_transaction_load(struct rkv_transaction *transaction, struct rkv_bytes name,
                                     enum rkv_need need);

struct rkv_phase_end rkv_phase_fetch(struct rkv_transaction *transaction);

/* Lets go of the values that the snapshot pinned, and of its loads. */
void rkv_snapshot_release(struct rkv_transaction *transaction);

#endif
