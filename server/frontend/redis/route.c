#include "server/frontend/redis/route.h"

#include <strings.h>

#include "common/base/clock.h"
#include "server/cluster/member.h"
#include "server/frontend/redis/commands/commands.h"
#include "server/shards/check.h"

const struct rkv_membership *rkv_resp_lock_map(const struct rkv_resp *resp)
{
    return resp->options.member ? rkv_member_lock_map(resp->options.member) : resp->options.cluster;
}

void rkv_resp_unlock_map(const struct rkv_resp *resp)
{
    if (resp->options.member)
        rkv_member_unlock_map(resp->options.member);
}

uint32_t rkv_resp_epoch(const struct rkv_resp *resp)
{
    const struct rkv_membership *cluster = rkv_resp_lock_map(resp);
    uint32_t epoch = cluster ? cluster->map.epoch : 0;
    rkv_resp_unlock_map(resp);
    return epoch;
}

/* A static map need not give the ports, if every shard has the same. */
unsigned rkv_resp_port_of(const struct rkv_resp *resp, const struct rkv_shard *server)
{
    return server->resp_port || resp->options.member ? server->resp_port : resp->port;
}

static bool has_own_address(const struct rkv_resp *resp, const struct rkv_shard *server)
{
    return resp->options.member &&
           strcasecmp(server->name, rkv_member_address(resp->options.member)) == 0;
}

bool rkv_resp_is_replica(const struct rkv_resp *resp, struct rkv_shard *primary)
{
    const struct rkv_membership *cluster = rkv_resp_lock_map(resp);
    bool found = false;
    for (unsigned shard = 0; cluster && shard < cluster->map.count && !found; shard++) {
        const struct rkv_replicas *replicas = &cluster->map.replicas[shard];
        for (unsigned i = 0; i < replicas->count; i++)
            found |= has_own_address(resp, &replicas->servers[i]);
        if (found)
            *primary = cluster->map.shards[shard];
    }
    rkv_resp_unlock_map(resp);
    return found;
}

enum rkv_status rkv_resp_check_cluster(const struct rkv_resp *resp, struct rkv_error *why)
{
    struct rkv_member *member = resp->options.member;
    if (!member)
        return rkv_shard_check_all(resp->options.shard_check, why);
    uint64_t until_ns = rkv_member_authority(member)->until_ns;
    bool has_lost_lease = until_ns && rkv_now_ns() >= until_ns;
    /* A member may also be unready as it copies or takes over, which is the cluster at work. */
    return has_lost_lease || !rkv_member_hears_etcd(member) ? rkv_member_check_ready(member, why)
                                                            : RKV_OK;
}

bool rkv_slot_is_undisputed(const struct rkv_resp *resp, int slot, struct rkv_error *error)
{
    if (slot < 0 ||
        rkv_shard_check_slot(resp->options.shard_check, (unsigned)slot, error) == RKV_OK)
        return true;
    struct rkv_error why = *error;
    rkv_fail(error, RKV_UNAVAILABLE, "CLUSTERDOWN %s", why.text);
    return false;
}

static void describe_no_cluster(const struct rkv_resp *resp, struct rkv_error *error)
{
    struct rkv_error why = {"this server knows of no cluster yet; see `kvctl cluster status`"},
                     fault;
    if (rkv_resp_check_cluster(resp, &fault) != RKV_OK)
        why = fault;
    rkv_fail(error, RKV_UNAVAILABLE, "CLUSTERDOWN %s", why.text);
}

static void redirect(const struct rkv_resp *resp, int slot, const struct rkv_shard *owner,
                     struct rkv_error *error)
{
    unsigned port = rkv_resp_port_of(resp, owner);
    /* The map then names an earlier run of this server. */
    if (has_own_address(resp, owner))
        rkv_fail(error, RKV_UNAVAILABLE, "CLUSTERDOWN slot %d has no primary just now", slot);
    else if (!port)
        rkv_fail(error, RKV_UNAVAILABLE,
                 "CLUSTERDOWN the primary of slot %d, %s, has no --resp-port", slot, owner->name);
    else
        rkv_fail(error, RKV_WRONG_SHARD, "MOVED %d %s:%u", slot, owner->host, port);
}

static bool is_mapped_here(const struct rkv_resp *resp, int slot, struct rkv_error *error)
{
    const struct rkv_membership *cluster = rkv_resp_lock_map(resp);
    bool here = cluster && cluster->map.owners[slot] == cluster->self;
    if (cluster && !here)
        redirect(resp, slot, &cluster->map.shards[cluster->map.owners[slot]], error);
    rkv_resp_unlock_map(resp);
    if (!cluster && error)
        describe_no_cluster(resp, error);
    return here;
}

/* It takes no lock. The lease may have lapsed since, which the store will say. */
static bool is_taken_over(const struct rkv_resp *resp, int slot)
{
    const struct rkv_authority *authority = rkv_member_authority(resp->options.member);
    return authority->slots[slot] != RKV_SLOT_FOREIGN && authority->until_ns;
}

static bool has_just_yielded(const struct rkv_resp *resp)
{
    return rkv_now_ns() < rkv_member_authority(resp->options.member)->yielded_ns;
}

bool rkv_route(const struct rkv_command *command, int *slot, struct rkv_error *error)
{
    const struct rkv_resp *resp = command->client->desk->resp;
    *slot = RKV_NO_SLOT;
    RKV_KEYS_EACH (i, command->verb, command->count) {
        int own = (int)rkv_slot_of(command->words[i]);
        if (*slot != RKV_NO_SLOT && own != *slot) {
            rkv_fail(error, RKV_INVALID, RKV_CROSSSLOT);
            return false;
        }
        *slot = own;
    }
    if (*slot == RKV_NO_SLOT || (resp->options.member && is_taken_over(resp, *slot)))
        return true;
    if (!resp->options.member)
        return is_mapped_here(resp, *slot, error) && rkv_slot_is_undisputed(resp, *slot, error);
    return is_mapped_here(resp, *slot, error) || has_just_yielded(resp);
}

bool rkv_slot_is_in_transit(const struct rkv_resp *resp, int slot)
{
    return resp->options.member && slot != RKV_NO_SLOT && !is_taken_over(resp, slot) &&
           (is_mapped_here(resp, slot, NULL) || has_just_yielded(resp));
}

static bool is_changing_hands(const struct rkv_resp *resp, int slot)
{
    const struct rkv_authority *authority = rkv_member_authority(resp->options.member);
    if (authority->paused)
        return true;
    if (slot == RKV_NO_SLOT)
        return authority->moving;
    return authority->slots[slot] != RKV_SLOT_OWNED || !authority->until_ns;
}

/* For a command about all of a shard's keys: whether this server is not the one to ask. */
static bool is_no_primary(const struct rkv_resp *resp, bool writes, struct rkv_error *error)
{
    const char *code = writes ? "READONLY" : "ERR";
    struct rkv_shard primary;
    if (!rkv_resp_epoch(resp))
        describe_no_cluster(resp, error);
    else if (rkv_resp_is_replica(resp, &primary))
        rkv_fail(error, RKV_WRONG_SHARD,
                 "%s this server is a replica, and serves no keys; ask its primary, %s:%u", code,
                 primary.host, primary.resp_port ? primary.resp_port : primary.port);
    else if (rkv_member_role(resp->options.member) == RKV_ROLE_SPARE)
        rkv_fail(error, RKV_WRONG_SHARD,
                 "%s this server is a spare, and serves no keys; CLUSTER NODES lists the primaries",
                 code);
    else
        return false;
    return true;
}

bool rkv_reply_rerouted(struct rkv_output *out, const struct rkv_resp_call *call)
{
    const struct rkv_resp *resp = call->client->desk->resp;
    const struct rkv_request *request = &call->transaction.request;
    enum rkv_status status = request->status;
    int slot = call->slot;
    bool writes = request->kind == RKV_REQUEST_FLUSH || call->script.writes;
    struct rkv_error error;
    if (!resp->options.member || !(status == RKV_WRONG_SHARD || status == RKV_UNAVAILABLE ||
                                   (status == RKV_BUSY && is_changing_hands(resp, slot))))
        return false;
    bool is_down = status == RKV_UNAVAILABLE && rkv_resp_check_cluster(resp, &error) != RKV_OK;
    if (slot == RKV_NO_SLOT ? !is_down && is_no_primary(resp, writes, &error)
                            : !is_mapped_here(resp, slot, &error))
        rkv_reply_error(out, "%s", error.text);
    else
        rkv_reply_error(out, "%s %s", status == RKV_UNAVAILABLE ? "CLUSTERDOWN" : "TRYAGAIN",
                        is_down ? error.text : request->error.text);
    return true;
}
