#include "server/cluster/member/assignment.h"

#include <stdlib.h>
#include <strings.h>

#include "server/runtime/report.h"
#include "server/storage/copies.h"

/* The node identity is written again when the clock's skew has changed by this much. */
#define SKEW_STEP_MS 250

void rkv_assignment_load(struct rkv_shard_assignment *assignment, const struct rkv_turn *turn,
                         const struct rkv_node_identity *identity)
{
    assignment->may_have_keys = rkv_disk_keys(turn->disk) > 0;
    assignment->identity = *identity;
}

static bool belongs(const struct rkv_shard_assignment *assignment, const struct rkv_turn *turn)
{
    return turn->view.revision && turn->view.config.cluster == assignment->identity.cluster;
}

/* Of the places that it could take, it takes the one for which this is highest, unless that is 0.
 * Two can name its directory, if a command went by a presence that had outlived its run. */
static int claim_on(const struct rkv_shard_assignment *assignment, const struct rkv_turn *turn,
                    const struct rkv_replica *replica)
{
    int is_here = strcasecmp(replica->address, turn->address) == 0;
    int recency =
        RKV_BOOTS_KEPT - (int)rkv_identity_boot_age(&assignment->identity, replica->last_boot);
    if (assignment->placed || !recency)
        return is_here;
    return 2 * (recency + (replica->boot ? RKV_BOOTS_KEPT : 0)) + is_here;
}

struct rkv_replica_group *rkv_assignment_place(const struct rkv_shard_assignment *assignment,
                                               struct rkv_turn *turn, unsigned *self)
{
    struct rkv_cluster_config *config = &turn->view.config;
    struct rkv_replica_group *found = NULL;
    int best = 0;
    for (struct rkv_replica_group *group = config->groups; group < config->groups + config->count;
         group++)
        for (unsigned i = 0; i < group->count; i++) {
            int claim = claim_on(assignment, turn, &group->replicas[i]);
            if (claim > best) {
                best = claim;
                found = group;
                *self = i;
            }
        }
    return found;
}

/* No two places may have one address. So one that has this server's gets its old one, until its own
 * server corrects that in turn. */
static void correct_address(const struct rkv_shard_assignment *assignment, struct rkv_turn *turn,
                            const struct rkv_replica_group *group)
{
    const char *old = group->replicas[turn->self].address;
    const struct rkv_presence *there = rkv_cluster_presence(&turn->view, old);
    if (there && rkv_identity_has_boot(&assignment->identity, there->boot)) {
        rkv_fail(&turn->trouble, RKV_BUSY,
                 "etcd has a server with this directory, or a copy of it, at %s; this one waits "
                 "until that has gone",
                 old);
        return;
    }
    if (!turn->sees_group)
        return;
    rkv_report(RKV_INFO, "this member of shard %u has moved here from %s", group->id, old);
    turn->draft = turn->view.config;
    turn->draft.epoch++; /* even if the shard is not in the map, since its primary goes by this */
    unsigned at;
    struct rkv_replica_group *other = rkv_cluster_group_of(&turn->draft, turn->address, &at);
    if (other)
        memcpy(other->replicas[at].address, old, sizeof turn->address);
    struct rkv_replica *own = &rkv_cluster_group(&turn->draft, group->id)->replicas[turn->self];
    memcpy(own->address, turn->address, sizeof own->address);
    own->resp_port = (uint16_t)turn->settings->resp_port;
    rkv_turn_propose(turn);
}

/* An empty directory's last version may be from elsewhere, and must not pass for part of this
 * cluster's history. Returns whether it has been reset. */
static bool make_blank(struct rkv_turn *turn)
{
    static const struct rkv_change blank[] = {{.kind = RKV_CHANGE_FLUSH, .keeps_version = true},
                                              {.kind = RKV_CHANGE_MARK, .keeps_version = true}};
    struct rkv_positions positions = rkv_disk_positions(turn->disk);
    if (positions.version) {
        struct rkv_error error;
        uint64_t end;
        if (rkv_engine_apply(turn->engine, blank, RKV_COUNT(blank), &end, &error) > RKV_OK)
            turn->trouble = error;
        rkv_disk_signal(turn->disk);
    }
    if (!positions.version && positions.committed == positions.appended)
        return true;
    rkv_turn_again_by(turn, *turn->trouble.text ? UINT64_MAX : 0);
    return false;
}

bool rkv_assignment_must_save(const struct rkv_shard_assignment *assignment, struct rkv_turn *turn,
                              struct rkv_node_identity *identity)
{
    unsigned self = 0;
    const struct rkv_replica_group *group = rkv_assignment_place(assignment, turn, &self);
    *identity = assignment->identity;
    /* Before etcd hears of this run, so that the next can prove that it has the same directory. */
    if (!assignment->boot_recorded)
        rkv_identity_add_boot(identity, turn->boot, group ? group->replicas[self].last_boot : 0);
    if (group && !belongs(assignment, turn) && !assignment->may_have_keys && make_blank(turn))
        identity->cluster = turn->view.config.cluster;
    if (group && identity->cluster == turn->view.config.cluster)
        identity->skew_ms =
            (int64_t)rkv_server_ms() - (int64_t)(rkv_clock_ns(CLOCK_REALTIME) / RKV_NS_PER_MS);
    return !assignment->boot_recorded || identity->cluster != assignment->identity.cluster ||
           llabs(identity->skew_ms - assignment->identity.skew_ms) >= SKEW_STEP_MS;
}

void rkv_assignment_note_saved(struct rkv_shard_assignment *assignment,
                               const struct rkv_node_identity *identity)
{
    assignment->identity = *identity;
    assignment->boot_recorded = true;
}

void rkv_assignment_find(struct rkv_shard_assignment *assignment, struct rkv_turn *turn)
{
    struct rkv_replica_group *group = rkv_assignment_place(assignment, turn, &turn->self);
    assignment->stranger = !belongs(assignment, turn) && assignment->may_have_keys;
    if (assignment->stranger)
        rkv_fail(&turn->trouble, RKV_INVALID,
                 "%s, so this server takes no part and leaves them as they are",
                 assignment->identity.cluster
                     ? "its directory has the keys of a cluster that etcd does "
                       "not hold under this --cluster-name"
                     : "its directory has keys from outside any cluster");
    bool has_moved = group && strcasecmp(group->replicas[turn->self].address, turn->address) != 0;
    if (has_moved && assignment->boot_recorded)
        correct_address(assignment, turn, group);
    if (!assignment->placed || !belongs(assignment, turn))
        turn->placed_epoch = belongs(assignment, turn) ? turn->view.config.epoch : 0;
    assignment->placed |= assignment->boot_recorded && !has_moved;
    turn->group = assignment->placed && belongs(assignment, turn) ? group : NULL;
    assignment->may_have_keys |= turn->group != NULL;
}
