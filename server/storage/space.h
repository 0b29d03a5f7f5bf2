/* Room in the index's files. A put is accepted only if the disk space to checkpoint it is already
 * ours, allocated past the end of LMDB's pages. So whatever else fills the disk, what was accepted
 * can be checkpointed, deletes can follow it, and the server can start again. */
#ifndef RKV_SERVER_DISK_SPACE_H
#define RKV_SERVER_DISK_SPACE_H

#include "server/storage/stream.h"

struct rkv_tree_space {
    uint64_t used_bytes, end_bytes; /* as in struct rkv_tree_usage */
    uint64_t charge;
    uint64_t reserved_bytes; /* how much of the file has disk space behind it */
};

struct rkv_space_state {
    struct rkv_tree_usage usage; /* of all trees, as of the last checkpoint */
    struct rkv_tree_space trees[RKV_TREES_MAX];
    uint64_t refused_puts, refused_bytes; /* of a transaction that waits for room */
    bool short_of_room;                   /* the disk would not give a file all that it asked for */
    bool checkpoint_blocked;              /* a checkpoint is waiting for room */
    bool reported_full;
};

enum rkv_status rkv_space_open(struct rkv_disk *disk, struct rkv_error *error);

struct rkv_space_state rkv_space_state(struct rkv_space *space);

/* Whether the memtables will add to the index. */
static inline bool rkv_space_is_owed(const struct rkv_stream_state *stream)
{
    return stream->active.tree_items || stream->frozen.tree_items;
}

/* Whether there is room for one more put, after `puts` others that take `bytes` of the log. */
bool rkv_space_fits(struct rkv_disk *disk, const struct rkv_space_state *space,
                    const struct rkv_stream_state *stream, uint64_t puts, uint64_t bytes);

/* Has the files grow until such a transaction fits. 0 bytes takes that back. */
void rkv_space_ask_for(struct rkv_space *space, uint64_t puts, uint64_t bytes);

/* Whether a put that finds the disk full should wait for the room that `pending` deletes will free.
 * A steady stream of them must not put off the answer for ever, so that lasts a moment from the
 * first such put. For appends that hold the stream's mutex. */
bool rkv_space_await_deletes(struct rkv_space *space, bool pending);

/* Waits: allocates what writers will need next, as far as the disk allows. */
void rkv_space_extend(struct rkv_space *space);

/* The rest are for the thread that checkpoints, between LMDB's transactions. */

/* After a checkpoint, which is then no longer blocked. */
enum rkv_status rkv_space_measure(struct rkv_space *space, struct rkv_error *error);
void rkv_space_set_blocked(struct rkv_space *space, bool blocked);

/* Gives back what a burst of writes had allocated. */
void rkv_space_trim(struct rkv_space *space);

#endif
