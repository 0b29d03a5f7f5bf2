/* Ties a data directory to the slots that it was filled under. Started with others, a server would
 * hide the keys of slots that it lost, and bring them back, stale, if it regained them. */
#ifndef RKV_SERVER_DISK_SLOTS_H
#define RKV_SERVER_DISK_SLOTS_H

#include "common/cluster/map.h"
#include "server/storage/files.h"

/* Straight after rkv_disk_open(). `cluster` is NULL for a server with every slot. RKV_INVALID, with
 * the way on, unless the directory has these slots already, or holds no keys, or names no slots and
 * holds keys of these alone. */
enum rkv_status rkv_disk_claim_slots(struct rkv_disk *disk, const char *directory,
                                     const struct rkv_membership *cluster, struct rkv_error *error);

/* Verifies a directory's record of its slots, if it has one, and copies it unless `to` is NULL. */
enum rkv_status rkv_slots_copy(const struct rkv_folder *from, const struct rkv_folder *to,
                               struct rkv_error *error);

#endif
