/* A snapshot to read from: the memtables, laid over some of the index's trees. */
#ifndef RKV_SERVER_DISK_READ_H
#define RKV_SERVER_DISK_READ_H

#include "server/storage/parts.h"
#include "server/storage/resolve.h"

#define RKV_ALL_TREES UINT32_MAX

/* A segment may be dropped after a snapshot has named it. The reader then takes a new one, though
 * not for ever. */
#define RKV_SNAPSHOTS_MAX 64

struct rkv_disk_snapshot {
    struct rkv_store *store;
    struct rkv_view view;
    struct rkv_txn txns[RKV_TREES_MAX];
    uint64_t now_ms;
};

static inline uint32_t rkv_tree_bit(const struct rkv_store *store, struct rkv_bytes key)
{
    return (uint32_t)1 << rkv_tree_of(key, store->manifest.trees);
}

/* Both wait, and take a bit for each tree that will be read. Release it even after a failure. */
enum rkv_status rkv_disk_snapshot_take(struct rkv_disk *disk, uint32_t trees,
                                       struct rkv_disk_snapshot *snapshot, struct rkv_error *error);
enum rkv_status rkv_disk_snapshot_of_index(struct rkv_store *store, uint32_t trees,
                                           struct rkv_disk_snapshot *snapshot,
                                           struct rkv_error *error);

/* Accepts one that is all zeros, or has been released. */
void rkv_disk_snapshot_release(struct rkv_disk_snapshot *snapshot);

/* Finds a key, expired or not, or gives RKV_NOT_FOUND. */
enum rkv_status rkv_disk_snapshot_find(struct rkv_disk_snapshot *snapshot, struct rkv_bytes key,
                                       struct rkv_resolved *resolved, struct rkv_error *error);

static inline bool rkv_disk_snapshot_hides(const struct rkv_disk_snapshot *snapshot,
                                           const struct rkv_disk_job *job,
                                           const struct rkv_resolved *resolved)
{
    uint64_t expiry_ms = resolved->stored.expiry_ms;
    return expiry_ms && expiry_ms <= snapshot->now_ms && !job->with_expired;
}

/* Verifies a value that is inline, or fails for one that is marked as damaged. */
enum rkv_status rkv_disk_snapshot_verify(struct rkv_disk_snapshot *snapshot,
                                         const struct rkv_resolved *resolved,
                                         struct rkv_error *error);

struct rkv_piece_source rkv_disk_snapshot_pieces(struct rkv_disk_snapshot *snapshot,
                                                 struct rkv_bytes key);

#endif
