#include "server/frontend/service.h"

#include "common/base/clock.h"
#include "server/cluster/member.h"
#include "server/net/rdma/listener.h"
#include "server/shards/check.h"

#define STUCK_TICKS_MIN (2000 / RKV_TICK_MS)
#define HANDSHAKE_TICKS_MAX (10000 / RKV_TICK_MS)
#define CONTENDED_TICKS (2000 / RKV_TICK_MS)

enum rkv_status rkv_service_check_alive(const struct rkv_service *service, struct rkv_error *why)
{
    uint64_t limit_ms = rkv_max(service->stall_ticks, STUCK_TICKS_MIN) * RKV_TICK_MS;
    uint64_t now_ns = rkv_now_ns();
    for (unsigned i = 0; i < service->worker_count; i++) {
        uint64_t ticked_ns = rkv_worker_ticked_ns(service->workers[i]);
        if (now_ns > ticked_ns + limit_ms * RKV_NS_PER_MS)
            return rkv_fail(why, RKV_UNAVAILABLE, "the thread worker-%u has been stuck for %llu s",
                            i, (now_ns - ticked_ns) / RKV_NS_PER_S);
    }
    return RKV_OK;
}

enum rkv_status rkv_service_check_ready(const struct rkv_service *service, struct rkv_error *why)
{
    if (service->disk && rkv_disk_has_failed(service->disk))
        return rkv_fail(why, RKV_UNAVAILABLE, "the disk has failed");
    enum rkv_status status = rkv_service_check_alive(service, why);
    if (status == RKV_OK && service->member)
        status = rkv_member_check_ready(service->member, why);
    if (status == RKV_OK)
        status = rkv_rdma_listener_check(service->rdma, why);
    return status == RKV_OK ? rkv_shard_check_all(service->shard_check, why) : status;
}

const char *rkv_service_role(const struct rkv_service *service)
{
    if (!service->member || rkv_now_ns() < rkv_member_authority(service->member)->until_ns)
        return "primary";
    return rkv_member_role(service->member) == RKV_ROLE_REPLICA ? "replica"
                                                                : "neither a primary nor a replica";
}

bool rkv_handshake_is_overdue(const struct rkv_service *service, unsigned ticks)
{
    return ticks > rkv_min(HANDSHAKE_TICKS_MAX, service->stall_ticks);
}

bool rkv_transfer_is_overdue(const struct rkv_service *service, unsigned ticks, bool pins_arena)
{
    return ticks > service->stall_ticks ||
           (pins_arena && ticks > CONTENDED_TICKS && rkv_engine_contended(service->engine));
}
