/* Following a primary, and taking its place. Presences only decide when, and who goes first. That
 * it is safe rests on the seat's boot, and on the wait in reign.c. */
#include "server/cluster/admin/plan.h"
#include "server/cluster/member/state.h"
#include "server/runtime/report.h"

/* Replicas get a lease divided by this to tell each other their versions. */
#define COMPARING_PARTS 6

/* The presence of the run that is in sync, if that can serve. */
static const struct rkv_presence *holder(const struct rkv_member *member, unsigned seat)
{
    const struct rkv_presence *presence =
        rkv_seat_holder(&member->reading, &member->crew->seats[seat]);
    return presence && strcmp(presence->state, "failed") != 0 ? presence : NULL;
}

static bool primary_is_gone(const struct rkv_member *member)
{
    const struct rkv_crew *crew = member->crew;
    if (holder(member, crew->primary))
        return false;
    if (rkv_reading_presence(&member->reading, crew->seats[crew->primary].address))
        return true;
    /* What kept this server from etcd may have kept the primary too. */
    return member->herald.since_ns &&
           rkv_now_ns() >= member->herald.since_ns + rkv_lease_ns(member);
}

/* The longest log goes first, since any that is longer than the new primary's needs a snapshot. */
static bool should_defer(const struct rkv_member *member, uint64_t waited_ns)
{
    uint64_t version = rkv_disk_positions(member->disk).version;
    bool restarted = member->crew->seats[member->seat].boot != member->boot;
    for (unsigned seat = 0; seat < member->crew->count; seat++) {
        const struct rkv_presence *rival = seat == member->seat ? NULL : holder(member, seat);
        if (rival && (restarted || waited_ns < rkv_lease_ns(member) / COMPARING_PARTS ||
                      rival->version > version))
            return waited_ns < rkv_lease_ns(member);
    }
    return false;
}

static void claim(struct rkv_member *member)
{
    struct rkv_crew *crew = rkv_member_draft(member);
    for (unsigned seat = 0; seat < crew->count; seat++)
        if (!holder(member, seat))
            crew->seats[seat].boot = 0;
    crew->seats[member->seat].boot = member->boot;
    crew->primary = member->seat;
    crew->successor = -1;
    crew->term++;
    rkv_member_swap(member);
}

void rkv_follow_or_claim(struct rkv_member *member)
{
    const struct rkv_crew *crew = member->crew;
    bool gone = primary_is_gone(member), failed = rkv_disk_has_failed(member->disk);
    rkv_member_aim(member, RKV_CHORE_FOLLOW, crew);
    rkv_duty_assign(member->duty, member->seat == crew->primary || failed ? NULL : &member->chore);

    uint64_t now_ns = rkv_now_ns();
    member->vacant_ns = !gone ? 0 : member->vacant_ns ? member->vacant_ns : now_ns;
    member->herald.urgent = gone;
    bool is_heir = !failed && rkv_papers_name(&member->papers, crew->seats[member->seat].boot);
    if (gone && !is_heir && !failed)
        rkv_fail(&member->trouble, RKV_UNAVAILABLE,
                 "shard %u has no primary, and this server may lack acknowledged writes; it waits "
                 "for one that was in sync",
                 crew->id);
    if (gone && is_heir && member->herald.since_ns &&
        !should_defer(member, now_ns - member->vacant_ns))
        claim(member);
}
