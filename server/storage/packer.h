/* Writing values to a segment, one after another, each behind a record that names its key. For one
 * thread. Values are copied to aligned buffers, since direct I/O cannot take them from where they
 * lie, and are summed while they are in the processor's cache. */
#ifndef RKV_SERVER_DISK_PACKER_H
#define RKV_SERVER_DISK_PACKER_H

#include "server/storage/io.h"
#include "server/storage/segment.h"

#define RKV_PACKER_BUFFERS 4

struct rkv_packer {
    struct rkv_io *io;
    uint64_t salt;
    struct rkv_segment *segment;
    struct rkv_io_request writes[RKV_PACKER_BUFFERS];
    bool busy[RKV_PACKER_BUFFERS];
    unsigned current;
    uint64_t offset, used; /* where the current buffer goes, and how much it holds */
    int code;              /* the first failure */
    /* Of the long value that is being added. */
    uint64_t id, bytes_left, block_number, block_bytes;
};

/* Of the head sum of a record at that place, which keeps stale bytes from passing for one. */
static inline uint64_t rkv_packed_seed(uint64_t salt, uint64_t segment, uint64_t offset)
{
    return rkv_segment_seed(salt, segment) + offset;
}

/* It starts as all zeros. Close it even after a failure. */
enum rkv_status rkv_packer_open(struct rkv_packer *packer, bool try_io_uring, uint64_t salt,
                                struct rkv_error *error);
void rkv_packer_close(struct rkv_packer *packer);

/* At a block's boundary in a segment that is held for writing. The caller sees that each value's
 * rkv_extent_cost() fits. After RKV_OK, rkv_packer_end() must follow. */
enum rkv_status rkv_packer_begin(struct rkv_packer *packer, struct rkv_segment *segment,
                                 uint64_t offset, struct rkv_error *error);

struct rkv_extent rkv_packer_add(struct rkv_packer *packer, struct rkv_bytes key,
                                 struct rkv_bytes value);

/* All of a long value's bytes must follow, in parts of any size. NULL data stands for zeros. */
struct rkv_reference rkv_packer_begin_long(struct rkv_packer *packer, struct rkv_bytes key,
                                           uint64_t id, uint64_t bytes);
void rkv_packer_add_part(struct rkv_packer *packer, struct rkv_bytes part);

static inline uint64_t rkv_packer_position(const struct rkv_packer *packer)
{
    return packer->offset + packer->used;
}

/* Pads to a block, and waits until all is written. With `sync`, RKV_OUTCOME_UNKNOWN says that the
 * sync failed. */
enum rkv_status rkv_packer_end(struct rkv_packer *packer, bool sync, struct rkv_error *error);

/* ---- A spool packs into segments of its own, and makes the next as each fills */

struct rkv_spool {
    struct rkv_packer packer;
    struct rkv_segment_set *set;
    struct rkv_segment *segment;
    uint64_t offset;
    unsigned drive;
    bool begun;
    bool lost_writes;       /* a write or sync has failed; the caller clears it */
    struct rkv_list filled; /* which stay held until they are handed over */
};

enum rkv_status rkv_spool_open(struct rkv_spool *spool, struct rkv_segment_set *set,
                               bool try_io_uring, uint64_t salt, struct rkv_error *error);

/* Accepts one that is all zeros. */
void rkv_spool_close(struct rkv_spool *spool);

/* Readies its packer for a value of this cost. */
enum rkv_status rkv_spool_make_room(struct rkv_spool *spool, uint64_t cost,
                                    struct rkv_error *error);

/* Makes all that it has packed durable. With `for_good`, it also gives up its segment's spare end.
 */
enum rkv_status rkv_spool_sync(struct rkv_spool *spool, bool for_good, struct rkv_error *error);

/* What it has packed will be in the index once the batch `moves` has been applied. */
void rkv_spool_hand_over(struct rkv_spool *spool, uint64_t moves);

#endif
