#include "server/cluster/member/failover.h"

#include "server/storage/copies.h"

/* Replicas get a lease divided by this to tell each other their versions. */
#define COMPARING_PARTS 6

/* The presence of the run that is in sync, if that can serve. */
static const struct rkv_presence *candidate(const struct rkv_turn *turn, unsigned i)
{
    const struct rkv_presence *presence =
        rkv_cluster_in_sync(&turn->view, &turn->group->replicas[i]);
    return presence && strcmp(presence->state, "failed") != 0 ? presence : NULL;
}

static bool primary_is_gone(const struct rkv_turn *turn, uint64_t registered_ns)
{
    const struct rkv_replica_group *group = turn->group;
    if (candidate(turn, group->primary))
        return false;
    if (rkv_cluster_presence(&turn->view, group->replicas[group->primary].address))
        return true;
    /* What kept this server from etcd may have kept the primary too. */
    return registered_ns && rkv_now_ns() >= registered_ns + rkv_turn_lease_ns(turn);
}

/* The longest log goes first, since any that is longer than the new primary's needs a snapshot. */
static bool should_defer(const struct rkv_turn *turn, uint64_t waited_ns)
{
    uint64_t version = rkv_disk_positions(turn->disk).version;
    bool restarted = !rkv_turn_is_in_sync(turn);
    for (unsigned i = 0; i < turn->group->count; i++) {
        const struct rkv_presence *rival = i == turn->self ? NULL : candidate(turn, i);
        if (rival && (restarted || waited_ns < rkv_turn_lease_ns(turn) / COMPARING_PARTS ||
                      rival->version > version))
            return waited_ns < rkv_turn_lease_ns(turn);
    }
    return false;
}

static void claim(struct rkv_turn *turn)
{
    struct rkv_replica_group *group = rkv_turn_draft(turn);
    for (unsigned i = 0; i < group->count; i++)
        if (!candidate(turn, i))
            group->replicas[i].boot = 0;
    group->replicas[turn->self].boot = turn->boot;
    group->primary = turn->self;
    group->successor = -1;
    group->term++;
    rkv_turn_swap(turn);
}

void rkv_failover_follow_or_claim(struct rkv_failover_state *failover, struct rkv_turn *turn,
                                  const struct rkv_node_identity *identity, uint64_t registered_ns)
{
    const struct rkv_replica_group *group = turn->group;
    bool gone = primary_is_gone(turn, registered_ns), failed = rkv_disk_has_failed(turn->disk);
    struct rkv_repl_job job;
    rkv_turn_make_job(turn, RKV_REPL_FOLLOW, group, &job);
    rkv_repl_worker_assign(turn->worker, turn->self == group->primary || failed ? NULL : &job);

    uint64_t now_ns = rkv_now_ns();
    failover->vacant_ns = !gone ? 0 : failover->vacant_ns ? failover->vacant_ns : now_ns;
    bool may_claim = !failed && rkv_identity_has_boot(identity, group->replicas[turn->self].boot);
    if (gone && !may_claim && !failed)
        rkv_fail(&turn->trouble, RKV_UNAVAILABLE,
                 "shard %u has no primary, and this server may lack acknowledged writes; it waits "
                 "for one that was in sync",
                 group->id);
    if (gone && may_claim && registered_ns && !should_defer(turn, now_ns - failover->vacant_ns))
        claim(turn);
}
