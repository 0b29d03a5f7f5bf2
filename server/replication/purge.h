/* Deleting the keys of slots that this shard does not own. The deletes go through the log, so the
 * replicas get them too. */
#ifndef RKV_SERVER_REPLICATION_PURGE_H
#define RKV_SERVER_REPLICATION_PURGE_H

#include "server/replication/job.h"

enum rkv_status rkv_repl_purge(struct rkv_repl_run *run, struct rkv_error *error);

/* From the disk alone, and it does not wait for the deletes to commit. */
enum rkv_status rkv_repl_delete_slots(struct rkv_repl_run *run, struct rkv_error *error);

#endif
