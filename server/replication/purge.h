/* Deleting the keys of slots that this shard does not own. The deletes go through the log, so the
 * replicas get them too. */
#ifndef RKV_SERVER_REPLICATION_PURGE_H
#define RKV_SERVER_REPLICATION_PURGE_H

#include "server/replication/job.h"

enum rkv_status rkv_repl_purge(struct rkv_repl_run *run, struct rkv_error *error);

/* From the disk alone, and it does not wait for the deletes to commit. */
enum rkv_status rkv_repl_delete_slots(struct rkv_repl_run *run, struct rkv_error *error);

/* For a replica that takes a snapshot over its old keys: deletes the keys from after `after` up to
 * the last of a page, or with `to_end` all the rest, but for those that the page's records have.
 * Each of its transactions ends with `mark`. */
enum rkv_status rkv_repl_delete_unlisted(struct rkv_repl_run *run, struct rkv_bytes after,
                                         struct rkv_bytes page, bool to_end,
                                         const struct rkv_change *mark, struct rkv_error *error);

/* Empty if there are no records. */
struct rkv_bytes rkv_page_last_key(struct rkv_bytes page);

#endif
