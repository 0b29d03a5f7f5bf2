/* Turning a transaction's edits into writes, and doing what is slow about them before any lock is
 * taken: a long value goes into chunks, and with a disk into a blob. */
#ifndef RKV_SERVER_PREPARE_H
#define RKV_SERVER_PREPARE_H

#include "server/engine/transaction.h"

/* Begins its commit, with a write for each key that decide() has edited. */
enum rkv_status rkv_writes_plan(struct rkv_transaction *transaction);
void rkv_writes_release(struct rkv_transaction *transaction);

struct rkv_phase_end rkv_phase_admit(struct rkv_transaction *transaction);
struct rkv_phase_end rkv_phase_upload(struct rkv_transaction *transaction);

#endif
