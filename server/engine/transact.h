/* Taking a transaction through its phases: read, fetch, decide, upload, commit. */
#ifndef RKV_SERVER_TRANSACT_H
#define RKV_SERVER_TRANSACT_H

#include "server/engine/snapshot.h"

/* As rkv_request_step() and rkv_request_finish(). */
enum rkv_step rkv_transaction_step(struct rkv_transaction *transaction);
void rkv_transaction_finish(struct rkv_transaction *transaction);

#endif
