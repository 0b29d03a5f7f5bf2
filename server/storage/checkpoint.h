/* Applies a memtable to the index: several trees side by side, each in key order, in transactions
 * of bounded size.
 *
 * A crash before the manifest has recorded it leaves some keys new and some old. Replay then
 * applies them all again, which is harmless. */
#ifndef RKV_SERVER_DISK_CHECKPOINT_H
#define RKV_SERVER_DISK_CHECKPOINT_H

#include "server/storage/memtable.h"
#include "server/storage/store.h"

#define RKV_PROGRESS_WHOLE 1024

/* A value that the collector has copied. It counts only if the key still refers to `from`. */
struct rkv_value_move {
    struct rkv_list node;
    struct rkv_extent from, to;
    size_t key_bytes;
    uint8_t key[];
};

void rkv_moves_free(struct rkv_list *moves);

struct rkv_checkpoint {
    const struct rkv_memtable *memtable; /* with its placements */
    const struct rkv_view *view;         /* of all of that memtable, and no other */
    const struct rkv_list *moves;
    uint64_t horizon_ms;        /* keys that expire by then are dropped */
    uint64_t reap_max;          /* of those that each tree has already */
    uint64_t txn_bytes;         /* about how many bytes of pages a transaction may change */
    unsigned threads;           /* at most, with the caller's */
    _Atomic unsigned *progress; /* rises to RKV_PROGRESS_WHOLE */
    _Atomic uint64_t reaped;    /* set by rkv_checkpoint_apply() */
};

enum rkv_status rkv_checkpoint_apply(struct rkv_store *store, struct rkv_checkpoint *checkpoint,
                                     struct rkv_error *error);

#endif
