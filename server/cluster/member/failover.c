/* Following a primary, and taking its place. Presences only decide when, and who goes first. That
 * it is safe rests on the replica's boot, and on the wait in reign.c. */
#include "server/cluster/admin/plan.h"
#include "server/cluster/member/state.h"
#include "server/runtime/report.h"

/* Replicas get a lease divided by this to tell each other their versions. */
#define COMPARING_PARTS 6

/* The presence of the run that is in sync, if that can serve. */
static const struct rkv_presence *holder(const struct rkv_member *member, unsigned replica)
{
    const struct rkv_presence *presence =
        rkv_cluster_in_sync(&member->view, &member->group->replicas[replica]);
    return presence && strcmp(presence->state, "failed") != 0 ? presence : NULL;
}

static bool primary_is_gone(const struct rkv_member *member)
{
    const struct rkv_replica_group *group = member->group;
    if (holder(member, group->primary))
        return false;
    if (rkv_cluster_presence(&member->view, group->replicas[group->primary].address))
        return true;
    /* What kept this server from etcd may have kept the primary too. */
    return member->announcer.since_ns &&
           rkv_now_ns() >= member->announcer.since_ns + rkv_lease_ns(member);
}

/* The longest log goes first, since any that is longer than the new primary's needs a snapshot. */
static bool should_defer(const struct rkv_member *member, uint64_t waited_ns)
{
    uint64_t version = rkv_disk_positions(member->disk).version;
    bool restarted = member->group->replicas[member->self].boot != member->boot;
    for (unsigned replica = 0; replica < member->group->count; replica++) {
        const struct rkv_presence *rival = replica == member->self ? NULL : holder(member, replica);
        if (rival && (restarted || waited_ns < rkv_lease_ns(member) / COMPARING_PARTS ||
                      rival->version > version))
            return waited_ns < rkv_lease_ns(member);
    }
    return false;
}

static void claim(struct rkv_member *member)
{
    struct rkv_replica_group *group = rkv_member_draft(member);
    for (unsigned replica = 0; replica < group->count; replica++)
        if (!holder(member, replica))
            group->replicas[replica].boot = 0;
    group->replicas[member->self].boot = member->boot;
    group->primary = member->self;
    group->successor = -1;
    group->term++;
    rkv_member_swap(member);
}

void rkv_follow_or_claim(struct rkv_member *member)
{
    const struct rkv_replica_group *group = member->group;
    bool gone = primary_is_gone(member), failed = rkv_disk_has_failed(member->disk);
    rkv_member_aim(member, RKV_REPL_FOLLOW, group);
    rkv_repl_worker_assign(member->worker,
                           member->self == group->primary || failed ? NULL : &member->job);

    uint64_t now_ns = rkv_now_ns();
    member->vacant_ns = !gone ? 0 : member->vacant_ns ? member->vacant_ns : now_ns;
    member->announcer.urgent = gone;
    bool is_heir =
        !failed && rkv_identity_has_boot(&member->identity, group->replicas[member->self].boot);
    if (gone && !is_heir && !failed)
        rkv_fail(&member->trouble, RKV_UNAVAILABLE,
                 "shard %u has no primary, and this server may lack acknowledged writes; it waits "
                 "for one that was in sync",
                 group->id);
    if (gone && is_heir && member->announcer.since_ns &&
        !should_defer(member, now_ns - member->vacant_ns))
        claim(member);
}
