/* Reads back the part of the log that LMDB lacks. */
#ifndef RKV_SERVER_DISK_REPLAY_H
#define RKV_SERVER_DISK_REPLAY_H

#include "server/storage/directory.h"
#include "server/storage/memtable.h"

/* Gives a memtable of the whole records past state->checkpointed, and changes no file. A torn tail
 * is left out. RKV_CORRUPT if anything that is known to have been synced is damaged or missing. */
enum rkv_status rkv_replay(const struct rkv_directory *directory,
                           const struct rkv_tree_state *state, struct rkv_memtable **memtable,
                           struct rkv_error *error);

#endif
