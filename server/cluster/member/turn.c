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

bool rkv_turn_swap(struct rkv_turn *turn)
{
    struct rkv_error error;
    bool repeated = turn->doubted == turn->view.revision;
    turn->doubted = turn->view.revision;
    enum rkv_status status = rkv_registry_swap(turn->registry, &turn->view, &turn->draft,
                                               rkv_turn_timeout_ms(turn), &error);
    if (status != RKV_OK && status != RKV_CONDITION_FAILED) {
        rkv_fail(&turn->trouble, status, "etcd has not taken a change: %s", error.text);
        turn->etcd_fault = error;
    } else if (!repeated) {
        rkv_turn_again_by(turn, 0);
    }
    return status == RKV_OK;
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
    job->follow = (struct rkv_follow){
        .cluster = config->cluster, .term = source->term, .boot = turn->boot, .group = source->id};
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

enum rkv_status rkv_turn_read(struct rkv_turn *turn, struct rkv_error *error)
{
    for (;;) {
        const char *addresses[RKV_COPIES_MAX] = {turn->address};
        for (unsigned i = 0; i < turn->watched.count; i++)
            addresses[i] = turn->watched.replicas[i].address;
        enum rkv_status status =
            rkv_registry_read(turn->registry, addresses, (unsigned)rkv_max(turn->watched.count, 1),
                              rkv_turn_timeout_ms(turn), &turn->view, error);
        if (status != RKV_OK)
            return status;
        const struct rkv_replica_group *group =
            turn->view.revision ? rkv_cluster_group_of(&turn->view.config, turn->address, NULL)
                                : NULL;
        if (!group)
            turn->watched.count = 0;
        if (!group || is_watched(turn, group))
            return RKV_OK;
        turn->watched = *group;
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
