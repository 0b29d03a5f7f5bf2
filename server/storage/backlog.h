/* The newest transactions of the stream, kept in a ring for other servers to fetch. It copies them
 * from the memtable when they are asked for, or about to be dropped, so appends do nothing for it.
 */
#ifndef RKV_SERVER_DISK_BACKLOG_H
#define RKV_SERVER_DISK_BACKLOG_H

#include "server/storage/parts.h"

/* Opens none outside a cluster. */
enum rkv_status rkv_backlog_open(struct rkv_disk *disk, struct rkv_error *error);

/* Accepts NULL. */
void rkv_backlog_close(struct rkv_backlog *backlog);

/* Copies the stream up to `whole`, which it must be. Returns whether a span is due. Accepts NULL.
 */
bool rkv_backlog_catch_up(struct rkv_backlog *backlog, uint64_t whole);

/* ---- For the archive. Where there is one, the ring is divided into spans of whole transactions. A
 * span is due once half the ring follows its start, and is not overwritten until it is let go. */

struct rkv_log_span {
    uint64_t start, end;
    uint64_t start_version, end_version; /* of the transactions that end there */
};

/* The position that appends must not pass. Accepts NULL. */
uint64_t rkv_backlog_allowance(const struct rkv_backlog *backlog);

/* Nothing before this is part of the present history. */
uint64_t rkv_backlog_history_start(const struct rkv_backlog *backlog);

/* These three are for one thread, and concern the oldest span that has not been let go. */
bool rkv_backlog_first_due(struct rkv_backlog *backlog, struct rkv_log_span *span);
void rkv_backlog_copy(const struct rkv_backlog *backlog, const struct rkv_log_span *span,
                      void *out);
void rkv_backlog_let_go(struct rkv_backlog *backlog);

#endif
