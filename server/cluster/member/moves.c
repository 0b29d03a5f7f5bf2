/* A primary's part in a move of slots. Each step starts from what the cluster config says, so
 * whoever leads either shard next carries on. */
#include "server/cluster/member/state.h"
#include "server/runtime/report.h"

#define RETRY_NS RKV_NS_PER_S

bool rkv_is_importing(const struct rkv_member *member)
{
    const struct rkv_move *move = &member->view.config.move;
    return move->phase == RKV_MOVE_COPYING && move->to == member->primary.group && move->attempt;
}

static bool may_retry(struct rkv_member *member)
{
    uint64_t now_ns = rkv_now_ns();
    if (now_ns < member->primary.retry_ns)
        return false;
    member->primary.retry_ns = now_ns + RETRY_NS;
    return true;
}

void rkv_begin_import(struct rkv_member *member)
{
    const struct rkv_move *move = &member->draft.move;
    rkv_member_aim(member, RKV_REPL_IMPORT, rkv_cluster_group(&member->draft, move->from));
    member->job.follow.attempt = move->attempt;
    memcpy(member->job.slots, move->slots, sizeof move->slots);
    member->primary.import = member->job;
    rkv_report(RKV_INFO, "copying slots from shard %u", move->from);
}

/* An attempt runs once. Any other try needs a new one, which stops the source from finishing on
 * the strength of keys that are about to be deleted. */
static bool take_slots(struct rkv_member *member)
{
    struct rkv_repl_job *import = &member->primary.import;
    struct rkv_move *move = &member->draft.move;
    const struct rkv_replica_group *source = rkv_cluster_group(&member->draft, move->from);
    RKV_ASSERT(source);
    if (import->kind && import->follow.attempt == move->attempt &&
        import->follow.term == source->term) {
        rkv_repl_worker_assign(member->worker, import);
        struct rkv_repl_report progress = rkv_repl_worker_report(member->worker);
        if (!progress.ended)
            return false;
        member->trouble = progress.fault;
        if (!may_retry(member))
            return false;
    }
    import->kind = RKV_REPL_NONE;
    rkv_repl_worker_assign(member->worker, NULL);
    if (member->authority.lacks_copies || !rkv_draft_era(member))
        return false;
    move->attempt = member->draft.era;
    return true;
}

static bool give_slots(struct rkv_member *member)
{
    struct rkv_primary *primary = &member->primary;
    struct rkv_move *move = &member->draft.move;
    uint64_t has;
    bool ready = rkv_progress_target_is_ready(member->progress, rkv_lease_ns(member), &has);
    uint64_t sealed = ready ? move->attempt : 0;
    if (primary->sealed != sealed) {
        primary->sealed = sealed;
        rkv_publish(member);
        primary->sealed_end = rkv_disk_positions(member->disk).appended;
    }
    if (!sealed)
        return false;
    rkv_look_again_by(member, 0);
    if (has < primary->sealed_end)
        return false;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (move->slots[slot])
            member->draft.owners[slot] = move->to;
    move->phase = RKV_MOVE_CLEANING;
    return true;
}

static bool delete_slots(struct rkv_member *member)
{
    struct rkv_move *move = &member->draft.move;
    rkv_member_aim(member, RKV_REPL_PURGE, NULL);
    member->job.follow.attempt = move->attempt;
    memcpy(member->job.slots, move->slots, sizeof move->slots);
    bool has_readers = rkv_now_ns() < member->primary.lost_ns;
    rkv_repl_worker_assign(member->worker, has_readers ? NULL : &member->job);
    struct rkv_repl_report progress = rkv_repl_worker_report(member->worker);
    if (has_readers || !progress.ended)
        return false;
    if (*progress.fault.text) {
        member->trouble = progress.fault;
        if (may_retry(member))
            rkv_repl_worker_assign(member->worker, NULL);
        return false;
    }
    move->phase = RKV_MOVE_NONE;
    return true;
}

bool rkv_keep_move(struct rkv_member *member)
{
    const struct rkv_move *move = &member->draft.move;
    bool gives = move->from == member->primary.group, takes = move->to == member->primary.group;
    if (move->phase == RKV_MOVE_COPYING && takes)
        return take_slots(member);
    if ((move->phase == RKV_MOVE_CLEANING && gives) || (move->phase == RKV_MOVE_UNDOING && takes))
        return delete_slots(member);
    rkv_repl_worker_assign(member->worker, NULL);
    if (move->phase == RKV_MOVE_COPYING && gives)
        return give_slots(member);
    member->primary.sealed = 0;
    return false;
}
