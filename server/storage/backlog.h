/* The newest transactions of the stream, kept in a ring for other servers to fetch. It copies them
 * from the memtable when they are asked for, or about to be dropped, so appends do nothing for it.
 */
#ifndef RKV_SERVER_DISK_BACKLOG_H
#define RKV_SERVER_DISK_BACKLOG_H

#include "server/storage/parts.h"

/* Opens none outside a cluster. */
enum rkv_status rkv_backlog_open(struct rkv_disk *disk, struct rkv_error *error);

/* Copies the stream up to `whole`, which it must be. Accepts NULL. */
void rkv_backlog_catch_up(struct rkv_backlog *backlog, uint64_t whole);

#endif
