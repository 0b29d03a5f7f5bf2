/* The way in for every change: checks it, and holds writers to the limits of memory and disk. */
#ifndef RKV_SERVER_DISK_APPEND_H
#define RKV_SERVER_DISK_APPEND_H

#include "server/storage/parts.h"

/* Changed under the stream's mutex. */
struct rkv_write_limits {
    _Atomic uint64_t busy_refusals, full_refusals;
    uint64_t grace_until_ns; /* see refuse_for_space() */
};

/* Without a ticket the changes are not screened. `end`, unless NULL, gets the position after them.
 */
enum rkv_status rkv_append(struct rkv_disk *disk, const struct rkv_change *changes, size_t count,
                           struct rkv_ticket *ticket, uint64_t *end, struct rkv_error *error);

#endif
