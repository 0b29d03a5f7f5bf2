/* Whether this server's directory may fill the replica that the cluster config gives its address.
 */
#include <stdlib.h>

#include "server/cluster/member/state.h"

/* The node identity are written again when the clock's skew has changed by this much. */
#define SKEW_STEP_MS 250

static bool write_identity(struct rkv_member *member, struct rkv_node_identity identity)
{
    if (rkv_identity_write(member->settings->data_dir, identity, &member->trouble) != RKV_OK)
        return false;
    member->identity = identity;
    return true;
}

/* Before etcd hears of this run, so that the next can prove that it has the same directory. */
static bool record_boot(struct rkv_member *member, const struct rkv_replica *replica)
{
    struct rkv_node_identity identity = member->identity;
    rkv_identity_add_boot(&identity, member->boot, replica ? replica->boot : 0);
    return write_identity(member, identity);
}

/* It has no keys, but its version may be from elsewhere, and must not pass for one of ours. */
static bool join(struct rkv_member *member)
{
    static const struct rkv_change blank[] = {{.kind = RKV_CHANGE_FLUSH, .keeps_version = true},
                                              {.kind = RKV_CHANGE_MARK, .keeps_version = true}};
    struct rkv_positions positions = rkv_disk_positions(member->disk);
    if (positions.version) {
        struct rkv_error error;
        uint64_t end;
        if (rkv_engine_apply(member->engine, blank, RKV_COUNT(blank), &end, &error) > RKV_OK)
            member->trouble = error;
        rkv_disk_signal(member->disk);
    }
    if (positions.version || positions.committed < positions.appended) {
        rkv_look_again_by(member, *member->trouble.text ? UINT64_MAX : 0);
        return false;
    }
    struct rkv_node_identity identity = member->identity;
    identity.cluster = member->view.config.cluster;
    return write_identity(member, identity);
}

static void keep_skew(struct rkv_member *member)
{
    struct rkv_node_identity identity = member->identity;
    identity.skew_ms =
        (int64_t)rkv_server_ms() - (int64_t)(rkv_clock_ns(CLOCK_REALTIME) / RKV_NS_PER_MS);
    if (llabs(identity.skew_ms - member->identity.skew_ms) >= SKEW_STEP_MS)
        write_identity(member, identity);
}

void rkv_find_placement(struct rkv_member *member)
{
    struct rkv_cluster_config *config = member->view.revision ? &member->view.config : NULL;
    struct rkv_replica_group *group =
        config ? rkv_cluster_group_of(config, member->address, &member->self) : NULL;
    bool belongs = config && config->cluster == member->identity.cluster;
    member->group = NULL;
    member->stranger = !belongs && member->has_keys;
    if (!member->boot_recorded)
        member->boot_recorded = record_boot(member, group ? &group->replicas[member->self] : NULL);
    if (member->stranger)
        rkv_fail(&member->trouble, RKV_INVALID,
                 "%s, so this server takes no part and leaves them as they are",
                 member->identity.cluster
                     ? "its directory has the keys of a cluster that etcd does "
                       "not hold under this --cluster-name"
                     : "its directory has keys from outside any cluster");
    if (!group || member->stranger || !member->boot_recorded || (!belongs && !join(member)))
        return;
    member->has_keys = true;
    member->group = group;
    keep_skew(member);
}
