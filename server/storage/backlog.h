/* The newest transactions of the stream, kept in a ring for other servers to fetch. It copies them
 * from the memtable when they are asked for, or about to be dropped, so appends do nothing for it.
 */
#ifndef RKV_SERVER_DISK_BACKLOG_H
#define RKV_SERVER_DISK_BACKLOG_H

#include "server/storage/parts.h"

struct rkv_cut {
    uint64_t from, until; /* `until` may lie past the end */
    size_t bytes_wanted;  /* it stops at the first transaction's end past this */
    size_t room_before;

    char *memory; /* for the caller to free: `room_before`, and then the records */
    uint64_t end;
    uint64_t version;       /* at `end`; 0 if there are no records, and later ones exist */
    uint64_t reap_until_ms; /* for a copy that has reached `end`; 0 unless that is all there is */
};

/* Opens none outside a cluster. */
enum rkv_status rkv_backlog_open(struct rkv_disk *disk, struct rkv_error *error);

/* Copies the stream up to `whole`, which it must be. Accepts NULL. */
void rkv_backlog_catch_up(struct rkv_backlog *backlog, uint64_t whole);

/* As rkv_disk_find_version() and rkv_disk_cut() in copies.h. */
bool rkv_backlog_find(struct rkv_backlog *backlog, uint64_t version, uint64_t *position);
enum rkv_status rkv_backlog_cut(struct rkv_backlog *backlog, struct rkv_cut *cut,
                                uint64_t reap_until_ms, struct rkv_error *error);

#endif
