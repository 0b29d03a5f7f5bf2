/* A primary's part in a move of slots. Each step starts from what the cluster config says, so
 * whoever leads either shard next carries on. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_MOVES_H
#define RKV_SERVER_CLUSTER_MEMBER_MOVES_H

#include "server/cluster/member/ownership.h"

/* It starts each term as zeros. */
struct rkv_moves {
    struct rkv_repl_job import; /* for the latest attempt that it has made */
    uint64_t retry_ns;          /* before which no failed job runs again */
    uint64_t probed; /* the attempt for whose end it has tried whether etcd takes edits, or 0 */
};

/* For a primary that serves. Assigns the job that the move needs of it, and returns whether it has
 * edited the draft. */
bool rkv_moves_step(struct rkv_moves *moves, struct rkv_turn *turn,
                    struct rkv_ownership *ownership);

/* The draft has been stored. If it gave this primary's era to a new attempt, the import may begin.
 */
void rkv_moves_note_stored(struct rkv_moves *moves, struct rkv_turn *turn, uint64_t era);

/* Cancels the present job. An import then needs a new attempt. */
void rkv_moves_cancel_job(struct rkv_moves *moves, struct rkv_turn *turn);

#endif
