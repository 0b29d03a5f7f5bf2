#include "server/cluster/member/failover.h"

#include "server/runtime/report.h"
#include "server/storage/copies.h"

/* A primary that has lost only etcd is left alone for this many calls' timeouts. */
#define ABSENT_CALLS 3

/* The presence of the run that is in sync, if that could take over. */
static const struct rkv_presence *candidate(const struct rkv_turn *turn, unsigned i)
{
    const struct rkv_presence *presence =
        rkv_cluster_in_sync(&turn->view, &turn->group->replicas[i]);
    return presence && strcmp(presence->state, "failed") != 0 ? presence : NULL;
}

static bool misses_primary(struct rkv_failover_state *failover, const struct rkv_turn *turn)
{
    const struct rkv_replica_group *group = turn->group;
    bool is_present = rkv_cluster_presence(&turn->view, group->replicas[group->primary].address);
    failover->absent_ns = is_present ? 0 : failover->absent_ns ? failover->absent_ns : rkv_now_ns();
    if (rkv_repl_worker_report(turn->worker).unanswered)
        return true;
    if (is_present)
        return !candidate(turn, group->primary);
    /* It still serves, and may be about to come back to etcd, as after an outage. */
    return rkv_now_ns() >=
           failover->absent_ns + ABSENT_CALLS * RKV_NS_PER_MS * rkv_turn_timeout_ms(turn);
}

/* The longest log goes first, since any that is longer than the new primary's needs a snapshot. */
static bool has_better_rival(const struct rkv_turn *turn)
{
    uint64_t version = rkv_disk_positions(turn->disk).version;
    for (unsigned i = 0; i < turn->group->count; i++) {
        const struct rkv_presence *rival =
            i == turn->self || i == turn->group->primary ? NULL : candidate(turn, i);
        if (rival && (!rkv_turn_is_in_sync(turn) || rival->version > version))
            return true;
    }
    return false;
}

static void challenge(struct rkv_failover_state *failover, struct rkv_turn *turn)
{
    /* A primary that has answered the last one is about to drop this replica. */
    if (rkv_now_ns() < failover->challenged_ns + rkv_turn_lease_ns(turn) / 2)
        return;
    if (turn->self != turn->group->primary)
        rkv_report(RKV_WARNING, "the primary of shard %u seems gone, and has %u ms to answer",
                   turn->group->id, turn->view.config.lease_ms);
    failover->challenged_ns = rkv_now_ns();
    rkv_turn_draft(turn)->challenge = (uint64_t)turn->view.revision;
    rkv_turn_propose(turn);
}

static void claim(struct rkv_failover_state *failover, struct rkv_turn *turn)
{
    struct rkv_replica_group *group = rkv_turn_draft(turn);
    for (unsigned i = 0; i < group->count; i++)
        if (i == group->primary || !candidate(turn, i))
            group->replicas[i].boot = 0;
    group->replicas[turn->self].boot = turn->boot;
    rkv_turn_draft_promotion(turn, group, turn->self);
    failover->claimed = turn->view.revision;
    rkv_turn_propose(turn);
}

/* The primary's lease rests on a read of etcd from before the challenge, or on promises. */
static void claim_when_due(struct rkv_failover_state *failover, struct rkv_turn *turn)
{
    uint64_t promised_ns = rkv_promises_withhold(&turn->promises), since_ns = 0;
    since_ns = rkv_max(since_ns, failover->seen_ns); /* check: wait after a challenge */
    since_ns = rkv_max(since_ns, promised_ns);       /* check: wait after a promise */
    uint64_t due_ns = rkv_turn_lease_end_ns(turn, since_ns);
    if (rkv_now_ns() < due_ns)
        rkv_turn_again_by(turn, due_ns);
    else if (rkv_now_ns() < due_ns + rkv_turn_lease_ns(turn) && has_better_rival(turn))
        rkv_turn_again_by(turn, 0);
    else
        claim(failover, turn);
}

static void go_on_promising(const struct rkv_failover_state *failover, struct rkv_turn *turn)
{
    bool may_be_primary = false;
    may_be_primary |= failover->claimed == turn->view.revision; /* check: claim in doubt */
    if (!may_be_primary)
        rkv_promises_allow(&turn->promises, turn->group->term);
}

void rkv_failover_go_on_following(struct rkv_failover_state *failover, struct rkv_turn *turn)
{
    failover->absent_ns = 0;
    go_on_promising(failover, turn);
}

void rkv_failover_follow_or_claim(struct rkv_failover_state *failover, struct rkv_turn *turn,
                                  const struct rkv_node_identity *identity, bool registered)
{
    const struct rkv_replica_group *group = turn->group;
    bool failed = rkv_disk_has_failed(turn->disk);
    struct rkv_repl_job job;
    rkv_turn_make_job(turn, RKV_REPL_FOLLOW, group, &job);
    rkv_repl_worker_assign(turn->worker, turn->self == group->primary || failed ? NULL : &job);
    if (group->challenge != failover->challenge) {
        failover->challenge = group->challenge;
        failover->seen_ns = rkv_now_ns();
    }

    bool misses = turn->sees_group && !failed && misses_primary(failover, turn);
    uint64_t boot = group->replicas[turn->self].boot;
    bool has_all = true;
    has_all &= boot != 0;                                      /* check: in sync to claim */
    has_all &= !boot || rkv_identity_has_boot(identity, boot); /* check: same directory */
    if (misses && !has_all && !candidate(turn, group->primary))
        rkv_fail(&turn->trouble, RKV_UNAVAILABLE,
                 "shard %u has no primary, and this server may lack acknowledged writes; it waits "
                 "for one that was in sync",
                 group->id);
    bool contends = misses && has_all && registered && !turn->stopping;
    if (failover->claimed == turn->view.revision)
        claim(failover, turn);
    else if (contends && group->challenge)
        claim_when_due(failover, turn);
    else
        go_on_promising(failover, turn);
    if (contends && !group->challenge)
        challenge(failover, turn);
}
