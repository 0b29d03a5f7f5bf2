#include "server/frontend/redis/redirect.h"

#include "server/cluster/member.h"
#include "server/shards/check.h"

/* A static map need not give the ports, if every shard has the same. */
unsigned rkv_resp_port_of(const struct rkv_resp *resp, const struct rkv_shard *server)
{
    return server->resp_port || resp->service->member ? server->resp_port : resp->port;
}

bool rkv_slot_is_undisputed(const struct rkv_resp *resp, int slot, struct rkv_error *error)
{
    if (slot < 0 ||
        rkv_shard_check_slot(resp->service->shard_check, (unsigned)slot, error) == RKV_OK)
        return true;
    struct rkv_error why = *error;
    rkv_fail(error, RKV_UNAVAILABLE, "CLUSTERDOWN %s", why.text);
    return false;
}

static void describe_no_cluster(const struct rkv_resp *resp, struct rkv_error *error)
{
    struct rkv_error why = {"this server knows of no cluster yet; see `kvctl cluster status`"},
                     fault;
    if (rkv_route_check_cluster(resp->service, &fault) != RKV_OK)
        why = fault;
    rkv_fail(error, RKV_UNAVAILABLE, "CLUSTERDOWN %s", why.text);
}

static bool is_mapped_here(const struct rkv_resp *resp, int slot, struct rkv_error *error)
{
    struct rkv_shard owner;
    enum rkv_status status = rkv_route_find(resp->service, slot, &owner);
    if (status == RKV_OK)
        return true;
    if (status == RKV_UNAVAILABLE)
        describe_no_cluster(resp, error);
    else if (rkv_route_is_self(resp->service, &owner))
        rkv_fail(error, RKV_UNAVAILABLE, "CLUSTERDOWN slot %d has no primary just now", slot);
    else if (!rkv_resp_port_of(resp, &owner))
        rkv_fail(error, RKV_UNAVAILABLE,
                 "CLUSTERDOWN the primary of slot %d, %s, has no --resp-port", slot, owner.name);
    else
        rkv_fail(error, RKV_WRONG_SHARD, "MOVED %d %s:%u", slot, owner.host,
                 rkv_resp_port_of(resp, &owner));
    return false;
}

bool rkv_slot_is_served(const struct rkv_resp *resp, int slot, struct rkv_error *error)
{
    if (!resp->service->member)
        return is_mapped_here(resp, slot, error) && rkv_slot_is_undisputed(resp, slot, error);
    return rkv_slot_is_taken_over(resp->service, slot) || is_mapped_here(resp, slot, error) ||
           rkv_slot_is_in_transit(resp->service, slot);
}

/* For a command about all of a shard's keys: whether this server is not the one to ask. */
static bool is_no_primary(const struct rkv_resp *resp, bool writes, struct rkv_error *error)
{
    const char *code = writes ? "READONLY" : "ERR";
    struct rkv_shard primary;
    if (!rkv_route_epoch(resp->service))
        describe_no_cluster(resp, error);
    else if (rkv_route_is_replica(resp->service, &primary))
        rkv_fail(error, RKV_WRONG_SHARD,
                 "%s this server is a replica, and serves no keys; ask its primary, %s:%u", code,
                 primary.host, primary.resp_port ? primary.resp_port : primary.port);
    else if (rkv_member_role(resp->service->member) == RKV_ROLE_SPARE)
        rkv_fail(error, RKV_WRONG_SHARD,
                 "%s this server is a spare, and serves no keys; CLUSTER NODES lists the primaries",
                 code);
    else
        return false;
    return true;
}

bool rkv_reply_rerouted(struct rkv_output *out, const struct rkv_resp *resp,
                        const struct rkv_request *request, int slot, bool writes)
{
    enum rkv_status status = request->status;
    struct rkv_error error;
    if (!resp->service->member ||
        !(status == RKV_WRONG_SHARD || status == RKV_UNAVAILABLE ||
          (status == RKV_BUSY && rkv_slot_is_changing_hands(resp->service, slot))))
        return false;
    bool is_down =
        status == RKV_UNAVAILABLE && rkv_route_check_cluster(resp->service, &error) != RKV_OK;
    if (slot == RKV_NO_SLOT ? !is_down && is_no_primary(resp, writes, &error)
                            : !is_mapped_here(resp, slot, &error))
        rkv_reply_error(out, "%s", error.text);
    else
        rkv_reply_error(out, "%s %s", status == RKV_UNAVAILABLE ? "CLUSTERDOWN" : "TRYAGAIN",
                        is_down ? error.text : request->error.text);
    return true;
}
