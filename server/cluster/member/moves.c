#include "server/cluster/member/moves.h"

#include "server/runtime/report.h"
#include "server/storage/copies.h"

#define RETRY_NS RKV_NS_PER_S

static bool may_retry(struct rkv_moves *moves)
{
    uint64_t now_ns = rkv_now_ns();
    if (now_ns < moves->retry_ns)
        return false;
    moves->retry_ns = now_ns + RETRY_NS;
    return true;
}

void rkv_moves_cancel_job(struct rkv_moves *moves, struct rkv_turn *turn)
{
    moves->import.kind = RKV_REPL_NONE;
    rkv_repl_worker_assign(turn->worker, NULL);
}

static void make_job(const struct rkv_turn *turn, enum rkv_repl_job_kind kind,
                     const struct rkv_replica_group *source, struct rkv_repl_job *job)
{
    rkv_turn_make_job(turn, kind, source, job);
    job->follow.attempt = turn->draft.move.attempt;
    memcpy(job->slots, turn->draft.move.slots, sizeof job->slots);
}

void rkv_moves_note_stored(struct rkv_moves *moves, struct rkv_turn *turn, uint64_t era)
{
    const struct rkv_move *move = &turn->draft.move;
    if (era != move->attempt || era == moves->import.follow.attempt)
        return;
    make_job(turn, RKV_REPL_IMPORT, rkv_cluster_group(&turn->draft, move->from), &moves->import);
    rkv_report(RKV_INFO, "copying slots from shard %u", move->from);
}

/* The target's part. An attempt runs once. Another try deletes what was copied, so it needs a new
 * attempt, which stops the source from finishing the old one. */
static bool take_slots(struct rkv_moves *moves, struct rkv_turn *turn,
                       struct rkv_ownership *ownership)
{
    struct rkv_repl_job *import = &moves->import;
    struct rkv_move *move = &turn->draft.move;
    const struct rkv_replica_group *source = rkv_cluster_group(&turn->draft, move->from);
    RKV_ASSERT(source);
    if (import->kind && import->follow.attempt == move->attempt &&
        import->follow.term == source->term) {
        rkv_repl_worker_assign(turn->worker, import);
        struct rkv_repl_report report = rkv_repl_worker_report(turn->worker);
        if (!report.ended)
            return false;
        turn->trouble = report.fault;
        if (!may_retry(moves))
            return false;
    }
    rkv_moves_cancel_job(moves, turn);
    if (ownership->authority.lacks_copies || !rkv_turn_draft_era(turn))
        return false;
    move->attempt = turn->draft.era;
    return true;
}

/* The source's part: it pauses writes to the slots, and gives them away once the target has all. */
static bool give_slots(struct rkv_moves *moves, struct rkv_turn *turn,
                       struct rkv_ownership *ownership)
{
    struct rkv_move *move = &turn->draft.move;
    uint64_t has;
    if (!rkv_progress_target_is_ready(turn->progress, rkv_turn_lease_ns(turn), &has)) {
        rkv_ownership_resume(ownership, turn);
        moves->probed = 0;
        return false;
    }
    /* Released slots serve no one until etcd takes an edit, and it may have filled up during the
     * copy. So an edit that changes nothing goes first; no step follows while that is in doubt. */
    if (moves->probed != move->attempt) {
        moves->probed = move->attempt;
        return true;
    }
    bool has_all = rkv_ownership_pause(ownership, turn, move->attempt);
    has_all &= has >= ownership->paused_end; /* check: target has all */
    if (!has_all)
        return false;
    rkv_ownership_release(ownership, turn);
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (move->slots[slot])
            turn->draft.owners[slot] = move->to;
    move->phase = RKV_MOVE_CLEANING;
    return true;
}

/* The source waits for a lease, so that its replicas know the slots as gone before the keys are.
 * They make backups, and serve reads. */
static bool delete_slots(struct rkv_moves *moves, struct rkv_turn *turn,
                         struct rkv_ownership *ownership)
{
    struct rkv_move *move = &turn->draft.move;
    struct rkv_repl_job purge;
    make_job(turn, RKV_REPL_PURGE, NULL, &purge);
    bool waits = rkv_now_ns() < ownership->lost_ns;
    rkv_repl_worker_assign(turn->worker, waits ? NULL : &purge);
    struct rkv_repl_report report = rkv_repl_worker_report(turn->worker);
    if (waits || !report.ended)
        return false;
    if (*report.fault.text) {
        turn->trouble = report.fault;
        if (may_retry(moves))
            rkv_repl_worker_assign(turn->worker, NULL);
        return false;
    }
    move->phase = RKV_MOVE_NONE;
    return true;
}

bool rkv_moves_step(struct rkv_moves *moves, struct rkv_turn *turn, struct rkv_ownership *ownership)
{
    const struct rkv_move *move = &turn->draft.move;
    bool gives = move->from == turn->group->id, takes = move->to == turn->group->id;
    if (move->phase == RKV_MOVE_COPYING && gives) {
        rkv_repl_worker_assign(turn->worker, NULL);
        return give_slots(moves, turn, ownership);
    }
    rkv_ownership_resume(ownership, turn);
    if (move->phase == RKV_MOVE_COPYING && takes)
        return take_slots(moves, turn, ownership);
    if ((move->phase == RKV_MOVE_CLEANING && gives) || (move->phase == RKV_MOVE_UNDOING && takes))
        return delete_slots(moves, turn, ownership);
    rkv_repl_worker_assign(turn->worker, NULL);
    return false;
}
