/* The thread that checkpoints. The frozen memtable stays readable until LMDB holds all of it, so a
 * reader never depends on how far a checkpoint has got. */
#ifndef RKV_SERVER_DISK_CHECKPOINTER_H
#define RKV_SERVER_DISK_CHECKPOINTER_H

#include "server/storage/checkpoint.h"
#include "server/storage/stream.h"

enum rkv_status rkv_checkpointer_open(struct rkv_disk *disk, struct rkv_error *error);
enum rkv_status rkv_checkpointer_start(struct rkv_checkpointer *checkpointer,
                                       struct rkv_error *error);
void rkv_checkpointer_stop(struct rkv_checkpointer *checkpointer);

/* Checkpoints on the caller's thread, when the disk's own is not running. A start must not take
 * longer for the time spent stopped, so it looks for expired keys only if it has other work. */
enum rkv_status rkv_checkpointer_run_here(struct rkv_checkpointer *checkpointer,
                                          struct rkv_error *error);

/* Asks for one that starts from now on. `job` may be NULL; it is done on the checkpointer's thread,
 * before the next checkpoint starts. */
void rkv_checkpointer_request(struct rkv_checkpointer *checkpointer, struct rkv_disk_job *job);

/* The fill of the active memtable at which a checkpoint is due, and at which writers must wait. */
uint64_t rkv_checkpointer_due_fill(struct rkv_disk *disk);
uint64_t rkv_checkpointer_fill_max(const struct rkv_checkpointer *checkpointer,
                                   const struct rkv_stream_state *state);

/* Whether a checkpoint now would find keys that have expired. */
bool rkv_checkpointer_can_reap(const struct rkv_checkpointer *checkpointer,
                               const struct rkv_stream_state *state);

/* Takes a list of struct rkv_value_move for the next checkpoint, and returns the number of their
 * batch. *count is how many they are, and then how many that batch has. */
uint64_t rkv_checkpointer_add_moves(struct rkv_checkpointer *checkpointer, struct rkv_list *moves,
                                    uint64_t *count);

/* Whether any has yet to be applied. */
bool rkv_checkpointer_has_moves(const struct rkv_checkpointer *checkpointer);

void rkv_checkpointer_close(struct rkv_checkpointer *checkpointer);

#endif
