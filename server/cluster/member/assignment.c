#include "server/cluster/member/assignment.h"

#include <stdlib.h>

#include "server/storage/copies.h"

/* The node identity is written again when the clock's skew has changed by this much. */
#define SKEW_STEP_MS 250

static bool write_identity(struct rkv_shard_assignment *assignment, struct rkv_turn *turn,
                           struct rkv_node_identity identity)
{
    if (rkv_identity_write(turn->settings->data_dir, identity, &turn->trouble) != RKV_OK)
        return false;
    assignment->identity = identity;
    return true;
}

/* Before etcd hears of this run, so that the next can prove that it has the same directory. */
static bool record_boot(struct rkv_shard_assignment *assignment, struct rkv_turn *turn,
                        const struct rkv_replica *replica)
{
    struct rkv_node_identity identity = assignment->identity;
    rkv_identity_add_boot(&identity, turn->boot, replica ? replica->boot : 0);
    return write_identity(assignment, turn, identity);
}

/* Ties an empty directory to this cluster. Its last version may be from elsewhere, and must not
 * pass for part of this cluster's history, so that is reset first. */
static bool join(struct rkv_shard_assignment *assignment, struct rkv_turn *turn)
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
    if (positions.version || positions.committed < positions.appended) {
        rkv_turn_again_by(turn, *turn->trouble.text ? UINT64_MAX : 0);
        return false;
    }
    struct rkv_node_identity identity = assignment->identity;
    identity.cluster = turn->view.config.cluster;
    return write_identity(assignment, turn, identity);
}

static void keep_skew(struct rkv_shard_assignment *assignment, struct rkv_turn *turn)
{
    struct rkv_node_identity identity = assignment->identity;
    identity.skew_ms =
        (int64_t)rkv_server_ms() - (int64_t)(rkv_clock_ns(CLOCK_REALTIME) / RKV_NS_PER_MS);
    if (llabs(identity.skew_ms - assignment->identity.skew_ms) >= SKEW_STEP_MS)
        write_identity(assignment, turn, identity);
}

enum rkv_status rkv_assignment_load(struct rkv_shard_assignment *assignment,
                                    const struct rkv_turn *turn, struct rkv_error *error)
{
    assignment->may_have_keys = rkv_disk_keys(turn->disk) > 0;
    return rkv_identity_read(turn->settings->data_dir, &assignment->identity, error);
}

void rkv_assignment_find(struct rkv_shard_assignment *assignment, struct rkv_turn *turn)
{
    struct rkv_cluster_config *config = turn->view.revision ? &turn->view.config : NULL;
    struct rkv_replica_group *group =
        config ? rkv_cluster_group_of(config, turn->address, &turn->self) : NULL;
    bool belongs = config && config->cluster == assignment->identity.cluster;
    turn->group = NULL;
    assignment->stranger = !belongs && assignment->may_have_keys;
    if (!assignment->boot_recorded)
        assignment->boot_recorded =
            record_boot(assignment, turn, group ? &group->replicas[turn->self] : NULL);
    if (assignment->stranger)
        rkv_fail(&turn->trouble, RKV_INVALID,
                 "%s, so this server takes no part and leaves them as they are",
                 assignment->identity.cluster
                     ? "its directory has the keys of a cluster that etcd does "
                       "not hold under this --cluster-name"
                     : "its directory has keys from outside any cluster");
    if (!group || assignment->stranger || !assignment->boot_recorded ||
        (!belongs && !join(assignment, turn)))
        return;
    assignment->may_have_keys = true;
    turn->group = group;
    keep_skew(assignment, turn);
}
