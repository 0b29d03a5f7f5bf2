/* Reading a transaction's keys at one moment. As a write does, it sees the writes that are still
 * waiting for the log. A key that is only on disk is fetched by a get, whose load then stays
 * current until the key is next written. */
#ifndef RKV_SERVER_SNAPSHOT_H
#define RKV_SERVER_SNAPSHOT_H

#include "server/engine/transaction.h"

/* Under the locks: shows each key to decide(). RKV_NOT_FOUND if some must be fetched first. */
enum rkv_status rkv_snapshot_take(struct rkv_transaction *transaction);

struct rkv_phase_end rkv_phase_fetch(struct rkv_transaction *transaction);

/* Lets go of the values that the snapshot pinned, and of its loads. */
void rkv_snapshot_release(struct rkv_transaction *transaction);

#endif
