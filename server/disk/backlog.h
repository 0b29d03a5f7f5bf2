/* The newest transactions of the log, kept in a ring for other servers to fetch. The disk's mutex
 * guards it. Positions are the stream's. */
#ifndef RKV_SERVER_DISK_BACKLOG_H
#define RKV_SERVER_DISK_BACKLOG_H

#include "server/disk/format.h"

/* It starts as zeros. */
struct rkv_backlog {
    char *bytes;
    uint64_t capacity;
    uint64_t oldest, end;
    uint64_t oldest_version; /* of the transaction that ends at `oldest` */
};

enum rkv_status rkv_backlog_open(struct rkv_backlog *backlog, uint64_t capacity,
                                 struct rkv_error *error);
void rkv_backlog_close(struct rkv_backlog *backlog);

/* One whole transaction, whose last record has `version`. Version 0 is no part of any history, and
 * empties the ring. */
void rkv_backlog_add(struct rkv_backlog *backlog, struct rkv_bytes records, uint64_t version);

/* Where the transaction that starts at `position` ends, and its version. */
uint64_t rkv_backlog_skip(const struct rkv_backlog *backlog, uint64_t position, uint64_t *version);

void rkv_backlog_copy(const struct rkv_backlog *backlog, uint64_t position, void *out,
                      uint64_t bytes);

#endif
