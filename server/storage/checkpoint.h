/* Applies a memtable to LMDB, in key order, in transactions of bounded size.
 *
 * Only the last transaction moves state.checkpointed. A crash before it leaves some keys new and
 * some old, and replay applies them all again, which is harmless. */
#ifndef RKV_SERVER_DISK_CHECKPOINT_H
#define RKV_SERVER_DISK_CHECKPOINT_H

#include "server/storage/memtable.h"
#include "server/storage/tree.h"

#define RKV_PROGRESS_WHOLE 1024

struct rkv_checkpoint {
    const struct rkv_memtable *memtable;
    const struct rkv_view *view; /* of all of that memtable, and no other */
    uint64_t horizon_ms;         /* keys that expire by then are dropped */
    uint64_t reap_max;           /* of those that are in LMDB already */
    uint64_t txn_bytes;          /* about how many bytes of pages a transaction may change */
    _Atomic unsigned *progress;  /* rises to RKV_PROGRESS_WHOLE */
    uint64_t reaped;             /* set by rkv_checkpoint_apply() */
};

enum rkv_status rkv_checkpoint_apply(struct rkv_tree *tree, struct rkv_checkpoint *checkpoint,
                                     struct rkv_error *error);

/* Removes the files of blobs that nothing refers to. Only after a whole checkpoint: until then the
 * log may need them. */
enum rkv_status rkv_checkpoint_collect(struct rkv_tree *tree, const struct rkv_folder *blobs,
                                       struct rkv_error *error);

#endif
