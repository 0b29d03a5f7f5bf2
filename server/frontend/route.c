#include "server/frontend/route.h"

#include <strings.h>

#include "common/base/clock.h"
#include "server/cluster/member.h"
#include "server/engine/discard.h"
#include "server/shards/check.h"

const struct rkv_membership *rkv_route_lock_map(const struct rkv_service *service)
{
    return service->member ? rkv_member_lock_map(service->member) : service->cluster;
}

void rkv_route_unlock_map(const struct rkv_service *service)
{
    if (service->member)
        rkv_member_unlock_map(service->member);
}

uint32_t rkv_route_epoch(const struct rkv_service *service)
{
    const struct rkv_membership *cluster = rkv_route_lock_map(service);
    uint32_t epoch = cluster ? cluster->map.epoch : 0;
    rkv_route_unlock_map(service);
    return epoch;
}

enum rkv_status rkv_route_find(const struct rkv_service *service, int slot, struct rkv_shard *owner)
{
    const struct rkv_membership *cluster = rkv_route_lock_map(service);
    enum rkv_status status = !cluster                                     ? RKV_UNAVAILABLE
                             : cluster->map.owners[slot] == cluster->self ? RKV_OK
                                                                          : RKV_WRONG_SHARD;
    if (status == RKV_WRONG_SHARD && owner)
        *owner = cluster->map.shards[cluster->map.owners[slot]];
    rkv_route_unlock_map(service);
    return status;
}

bool rkv_route_is_self(const struct rkv_service *service, const struct rkv_shard *server)
{
    return service->member && strcasecmp(server->name, rkv_member_address(service->member)) == 0;
}

bool rkv_route_is_replica(const struct rkv_service *service, struct rkv_shard *primary)
{
    const struct rkv_membership *cluster = rkv_route_lock_map(service);
    bool found = false;
    for (unsigned shard = 0; cluster && shard < cluster->map.count && !found; shard++) {
        const struct rkv_replicas *replicas = &cluster->map.replicas[shard];
        for (unsigned i = 0; i < replicas->count; i++)
            found |= rkv_route_is_self(service, &replicas->servers[i]);
        if (found)
            *primary = cluster->map.shards[shard];
    }
    rkv_route_unlock_map(service);
    return found;
}

enum rkv_status rkv_route_check_cluster(const struct rkv_service *service, struct rkv_error *why)
{
    struct rkv_member *member = service->member;
    if (!member)
        return rkv_shard_check_all(service->shard_check, why);
    uint64_t until_ns = rkv_member_authority(member)->until_ns;
    bool has_lost_lease = until_ns && rkv_now_ns() >= until_ns;
    /* A member may also be unready as it copies or takes over, which is the cluster at work. */
    return has_lost_lease || !rkv_member_hears_etcd(member) ? rkv_member_check_ready(member, why)
                                                            : RKV_OK;
}

enum rkv_status rkv_route_check_serving(const struct rkv_service *service, struct rkv_bytes key,
                                        struct rkv_error *error)
{
    enum rkv_status status =
        service->member ? rkv_authority_check(rkv_member_authority(service->member), key, error)
                        : RKV_OK;
    return status == RKV_BUSY ? RKV_UNAVAILABLE : status;
}

enum rkv_status rkv_route_check_replica_read(const struct rkv_service *service,
                                             struct rkv_bytes key, struct rkv_error *error)
{
    enum rkv_status status = rkv_engine_answers_read(service->engine, key, true, error);
    return status == RKV_BUSY ? RKV_UNAVAILABLE : status;
}

bool rkv_slot_is_taken_over(const struct rkv_service *service, int slot)
{
    if (!service->member)
        return false;
    const struct rkv_authority *authority = rkv_member_authority(service->member);
    return authority->slots[slot] != RKV_SLOT_FOREIGN && authority->until_ns;
}

bool rkv_slot_is_in_transit(const struct rkv_service *service, int slot)
{
    return service->member && slot != RKV_NO_SLOT && !rkv_slot_is_taken_over(service, slot) &&
           (rkv_route_find(service, slot, NULL) == RKV_OK ||
            rkv_now_ns() < rkv_member_authority(service->member)->yielded_ns);
}

bool rkv_slot_is_changing_hands(const struct rkv_service *service, int slot)
{
    if (!service->member)
        return false;
    const struct rkv_authority *authority = rkv_member_authority(service->member);
    if (authority->paused)
        return true;
    if (slot == RKV_NO_SLOT)
        return authority->moving;
    return authority->slots[slot] != RKV_SLOT_OWNED || !authority->until_ns;
}
