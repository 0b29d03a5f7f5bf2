#include "server/cluster/member/turn.h"

#include <strings.h>

#include "server/storage/copies.h"

struct rkv_replica_group *rkv_turn_draft(struct rkv_turn *turn)
{
    turn->draft = turn->view.config;
    return rkv_cluster_group(&turn->draft, turn->group->id);
}

bool rkv_turn_draft_era(struct rkv_turn *turn)
{
    uint64_t own = rkv_disk_positions(turn->disk).version >> RKV_ERA_SHIFT;
    uint64_t era = rkv_max(turn->draft.era, own) + 1;
    if (era >= RKV_ERA_MAX) {
        rkv_fail(&turn->trouble, RKV_FULL, "the cluster has used up its versions");
        return false;
    }
    turn->draft.era = era;
    return true;
}

void rkv_turn_draft_promotion(struct rkv_turn *turn, struct rkv_replica_group *group,
                              unsigned replica)
{
    rkv_group_promote(group, replica, true);
    /* This saves the new primary an edit, for which clients would wait. */
    if (rkv_turn_draft_era(turn))
        group->era = turn->draft.era;
}

void rkv_turn_propose(struct rkv_turn *turn)
{
    turn->proposes = true;
}

void rkv_turn_note_swap(struct rkv_turn *turn, enum rkv_status status,
                        const struct rkv_error *error)
{
    if (status != RKV_OK && status != RKV_CONDITION_FAILED) {
        rkv_fail(&turn->trouble, status, "etcd has not taken a change: %s", error->text);
        turn->etcd_fault = *error;
    } else {
        rkv_turn_again_by(turn, 0);
    }
    turn->doubted = turn->view.revision;
}

void rkv_turn_make_job(const struct rkv_turn *turn, enum rkv_repl_job_kind kind,
                       const struct rkv_replica_group *source, struct rkv_repl_job *job)
{
    const struct rkv_cluster_config *config = &turn->view.config;
    memset(job, 0, sizeof *job);
    job->kind = kind;
    job->lease_ms = config->lease_ms;
    if (!source)
        return;
    job->follow = (struct rkv_follow){.cluster = config->cluster,
                                      .term = source->term,
                                      .boot = turn->boot,
                                      .group = source->id,
                                      .epoch = turn->placed_epoch};
    const char *address = source->replicas[source->primary].address;
    memcpy(job->source, address, strlen(address));
}

static bool is_watched(const struct rkv_turn *turn, const struct rkv_replica_group *group)
{
    bool same = group->count == turn->watched.count;
    for (unsigned i = 0; same && i < group->count; i++)
        same = strcasecmp(group->replicas[i].address, turn->watched.replicas[i].address) == 0;
    return same;
}

unsigned rkv_turn_watched(const struct rkv_turn *turn, const char *addresses[RKV_COPIES_MAX + 1])
{
    unsigned count = 0;
    addresses[count++] = turn->address;
    for (unsigned i = 0; i < turn->watched.count; i++)
        if (strcmp(turn->watched.replicas[i].address, turn->address) != 0)
            addresses[count++] = turn->watched.replicas[i].address;
    return turn->wants_all ? 0 : count;
}

void rkv_turn_note_view(struct rkv_turn *turn, const struct rkv_replica_group *group)
{
    turn->sees_all = turn->wants_all;
    turn->wants_all = false;
    turn->sees_group = !group || is_watched(turn, group);
    if (!group) {
        turn->watched.count = 0;
    } else if (!turn->sees_group) {
        turn->watched = *group;
        rkv_turn_again_by(turn, 0);
    }
}

bool rkv_turn_is_in_sync(const struct rkv_turn *turn)
{
    return turn->group && turn->group->replicas[turn->self].boot == turn->boot;
}

bool rkv_turn_is_primary(const struct rkv_turn *turn)
{
    return rkv_turn_is_in_sync(turn) && turn->self == turn->group->primary;
}

bool rkv_turn_is_importing(const struct rkv_turn *turn)
{
    const struct rkv_move *move = &turn->view.config.move;
    return move->phase == RKV_MOVE_COPYING && move->to == turn->group->id && move->attempt;
}
