#include "server/cluster/member/placement.h"

#include <stdlib.h>

#include "server/storage/copies.h"

/* The node identity is written again when the clock's skew has changed by this much. */
#define SKEW_STEP_MS 250

static bool write_identity(struct rkv_placement *placement, struct rkv_turn *turn,
                           struct rkv_node_identity identity)
{
    if (rkv_identity_write(turn->settings->data_dir, identity, &turn->trouble) != RKV_OK)
        return false;
    placement->identity = identity;
    return true;
}

/* Before etcd hears of this run, so that the next can prove that it has the same directory. */
static bool record_boot(struct rkv_placement *placement, struct rkv_turn *turn,
                        const struct rkv_replica *replica)
{
    struct rkv_node_identity identity = placement->identity;
    rkv_identity_add_boot(&identity, turn->boot, replica ? replica->boot : 0);
    return write_identity(placement, turn, identity);
}

/* Ties an empty directory to this cluster. Its last version may be from elsewhere, and must not
 * pass for part of this cluster's history, so that is reset first. */
static bool join(struct rkv_placement *placement, struct rkv_turn *turn)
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
    struct rkv_node_identity identity = placement->identity;
    identity.cluster = turn->view.config.cluster;
    return write_identity(placement, turn, identity);
}

static void keep_skew(struct rkv_placement *placement, struct rkv_turn *turn)
{
    struct rkv_node_identity identity = placement->identity;
    identity.skew_ms =
        (int64_t)rkv_server_ms() - (int64_t)(rkv_clock_ns(CLOCK_REALTIME) / RKV_NS_PER_MS);
    if (llabs(identity.skew_ms - placement->identity.skew_ms) >= SKEW_STEP_MS)
        write_identity(placement, turn, identity);
}

enum rkv_status rkv_placement_load(struct rkv_placement *placement, const struct rkv_turn *turn,
                                   struct rkv_error *error)
{
    placement->may_have_keys = rkv_disk_keys(turn->disk) > 0;
    return rkv_identity_read(turn->settings->data_dir, &placement->identity, error);
}

void rkv_placement_find(struct rkv_placement *placement, struct rkv_turn *turn)
{
    struct rkv_cluster_config *config = turn->view.revision ? &turn->view.config : NULL;
    struct rkv_replica_group *group =
        config ? rkv_cluster_group_of(config, turn->address, &turn->self) : NULL;
    bool belongs = config && config->cluster == placement->identity.cluster;
    turn->group = NULL;
    placement->stranger = !belongs && placement->may_have_keys;
    if (!placement->boot_recorded)
        placement->boot_recorded =
            record_boot(placement, turn, group ? &group->replicas[turn->self] : NULL);
    if (placement->stranger)
        rkv_fail(&turn->trouble, RKV_INVALID,
                 "%s, so this server takes no part and leaves them as they are",
                 placement->identity.cluster
                     ? "its directory has the keys of a cluster that etcd does "
                       "not hold under this --cluster-name"
                     : "its directory has keys from outside any cluster");
    if (!group || placement->stranger || !placement->boot_recorded ||
        (!belongs && !join(placement, turn)))
        return;
    placement->may_have_keys = true;
    turn->group = group;
    keep_skew(placement, turn);
}
