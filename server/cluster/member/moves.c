/* A primary's part in a move of slots. Each step starts from what the charter says, so whoever
 * leads either shard next carries on. */
#include "server/cluster/member/state.h"
#include "server/runtime/report.h"

#define RETRY_NS RKV_NS_PER_S

bool rkv_is_importing(const struct rkv_member *member)
{
    const struct rkv_move *move = &member->reading.charter.move;
    return move->phase == RKV_MOVE_COPYING && move->to == member->reign.crew && move->attempt;
}

static bool may_retry(struct rkv_member *member)
{
    uint64_t now_ns = rkv_now_ns();
    if (now_ns < member->reign.retry_ns)
        return false;
    member->reign.retry_ns = now_ns + RETRY_NS;
    return true;
}

void rkv_begin_import(struct rkv_member *member)
{
    const struct rkv_move *move = &member->draft.move;
    rkv_member_aim(member, RKV_CHORE_IMPORT, rkv_charter_crew(&member->draft, move->from));
    member->chore.follow.attempt = move->attempt;
    memcpy(member->chore.slots, move->slots, sizeof move->slots);
    member->reign.import = member->chore;
    rkv_report(RKV_INFO, "copying slots from shard %u", move->from);
}

/* An attempt runs once. Any other try needs a new one, which stops the source from finishing on
 * the strength of keys that are about to be deleted. */
static bool take_slots(struct rkv_member *member)
{
    struct rkv_chore *import = &member->reign.import;
    struct rkv_move *move = &member->draft.move;
    const struct rkv_crew *source = rkv_charter_crew(&member->draft, move->from);
    RKV_ASSERT(source);
    if (import->kind && import->follow.attempt == move->attempt &&
        import->follow.term == source->term) {
        rkv_duty_assign(member->duty, import);
        struct rkv_progress progress = rkv_duty_progress(member->duty);
        if (!progress.ended)
            return false;
        member->trouble = progress.fault;
        if (!may_retry(member))
            return false;
    }
    import->kind = RKV_CHORE_NONE;
    rkv_duty_assign(member->duty, NULL);
    if (member->authority.lacks_copies || !rkv_draft_era(member))
        return false;
    move->attempt = member->draft.era;
    return true;
}

static bool give_slots(struct rkv_member *member)
{
    struct rkv_reign *reign = &member->reign;
    struct rkv_move *move = &member->draft.move;
    uint64_t has;
    bool ready = rkv_roster_target_is_ready(member->roster, rkv_lease_ns(member), &has);
    uint64_t sealed = ready ? move->attempt : 0;
    if (reign->sealed != sealed) {
        reign->sealed = sealed;
        rkv_publish(member);
        reign->sealed_end = rkv_disk_positions(member->disk).appended;
    }
    if (!sealed)
        return false;
    rkv_look_again_by(member, 0);
    if (has < reign->sealed_end)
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
    rkv_member_aim(member, RKV_CHORE_PURGE, NULL);
    member->chore.follow.attempt = move->attempt;
    memcpy(member->chore.slots, move->slots, sizeof move->slots);
    bool has_readers = rkv_now_ns() < member->reign.lost_ns;
    rkv_duty_assign(member->duty, has_readers ? NULL : &member->chore);
    struct rkv_progress progress = rkv_duty_progress(member->duty);
    if (has_readers || !progress.ended)
        return false;
    if (*progress.fault.text) {
        member->trouble = progress.fault;
        if (may_retry(member))
            rkv_duty_assign(member->duty, NULL);
        return false;
    }
    move->phase = RKV_MOVE_NONE;
    return true;
}

bool rkv_keep_move(struct rkv_member *member)
{
    const struct rkv_move *move = &member->draft.move;
    bool gives = move->from == member->reign.crew, takes = move->to == member->reign.crew;
    if (move->phase == RKV_MOVE_COPYING && takes)
        return take_slots(member);
    if ((move->phase == RKV_MOVE_CLEANING && gives) || (move->phase == RKV_MOVE_UNDOING && takes))
        return delete_slots(member);
    rkv_duty_assign(member->duty, NULL);
    if (move->phase == RKV_MOVE_COPYING && gives)
        return give_slots(member);
    member->reign.sealed = 0;
    return false;
}
