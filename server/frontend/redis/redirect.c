#include "server/frontend/redis/redirect.h"

#include <inttypes.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/format/checksum.h"
#include "server/cluster/member.h"
#include "server/shards/check.h"

/* How long a client library may go on sending writes to a replica. */
#define READ_ONLY_PATIENCE_NS RKV_NS_PER_S

unsigned rkv_shard_count(const struct rkv_service *service)
{
    const struct rkv_membership *cluster = rkv_route_lock_map(service);
    unsigned count = cluster ? cluster->map.count : 0;
    rkv_route_unlock_map(service);
    return count;
}

const char *rkv_redis_mode(const struct rkv_service *service)
{
    return rkv_is_clustered(service) && rkv_shard_count(service) != 1 ? "cluster" : "standalone";
}

bool rkv_is_serving_member(const struct rkv_service *service)
{
    return service->member && rkv_member_authority(service->member)->until_ns;
}

/* A static map need not give the ports, if every shard has the same. */
unsigned rkv_resp_port_of(const struct rkv_resp *resp, const struct rkv_shard *server)
{
    return server->resp_port || resp->service->member ? server->resp_port : resp->port;
}

struct rkv_node_id rkv_node_id_of(const struct rkv_shard *server)
{
    struct rkv_node_id id;
    for (size_t i = 0; i < 5; i++)
        rkv_format(id.text + 8 * i, 9, "%08" PRIx32,
                   (uint32_t)rkv_checksum(server->name, strlen(server->name), i));
    return id;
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

static void describe_replica(const struct rkv_shard *primary, bool writes, struct rkv_error *error)
{
    rkv_fail(error, RKV_WRONG_SHARD, "%s; ask its primary, %s:%u",
             writes ? "READONLY this server is a replica, and takes no writes"
                    : "ERR this server is a replica, and cannot answer that",
             primary->host, primary->resp_port ? primary->resp_port : primary->port);
}

bool rkv_replica_answers(const struct rkv_command *command)
{
    const struct rkv_resp_client *client = command->client;
    const struct rkv_service *service = client->base.service;
    unsigned kinds = RKV_COMMAND_READS | RKV_COMMAND_WRITES | RKV_COMMAND_COUNTS_KEYS;
    if (!service->member || (command->spec->flags & kinds) != RKV_COMMAND_READS)
        return false;
    bool asks = client->allows_stale ||
                (!client->knows_slots && !client->met_primary && rkv_shard_count(service) == 1);
    return asks && rkv_route_check_replica_read(service, command->words[command->spec->first_key],
                                                NULL) == RKV_OK;
}

/* A cluster client whose map is old may come with a new connection, and would never learn from
 * READONLY. A person at a terminal names no library, and is left alone. */
static bool keeps_writing(struct rkv_resp_client *client)
{
    uint64_t now_ns = rkv_now_ns();
    if (!client->told_read_only_ns)
        client->told_read_only_ns = now_ns;
    return client->labels[RKV_LABEL_LIBRARY] &&
           now_ns - client->told_read_only_ns > READ_ONLY_PATIENCE_NS;
}

void rkv_redirect_plainly(struct rkv_resp_client *client, bool writes, bool may_hang_up,
                          struct rkv_error *error)
{
    const struct rkv_service *service = client->base.service;
    struct rkv_shard primary;
    if (client->knows_slots || rkv_shard_count(service) != 1 ||
        rkv_route_find(service, 0, &primary) != RKV_WRONG_SHARD ||
        rkv_route_is_self(service, &primary))
        return;
    bool is_replica = rkv_route_is_replica(service, &primary);
    if (is_replica)
        describe_replica(&primary, writes, error);
    if (!client->met_primary && !(is_replica && writes && keeps_writing(client)))
        return;
    client->leaving = true;
    if (may_hang_up)
        *error->text = '\0';
}

/* For a command about all of a shard's keys: whether this server is not the one to ask. */
static bool is_no_primary(const struct rkv_resp *resp, bool writes, struct rkv_error *error)
{
    const char *code = writes ? "READONLY" : "ERR";
    struct rkv_shard primary;
    if (!rkv_route_epoch(resp->service))
        describe_no_cluster(resp, error);
    else if (rkv_route_is_replica(resp->service, &primary))
        describe_replica(&primary, writes, error);
    else if (rkv_member_role(resp->service->member) == RKV_ROLE_SPARE)
        rkv_fail(error, RKV_WRONG_SHARD,
                 "%s this server is a spare, and serves no keys; CLUSTER NODES lists the primaries",
                 code);
    else
        return false;
    return true;
}

static bool is_read(const struct rkv_request *request)
{
    return request->kind == RKV_REQUEST_GET || request->kind == RKV_REQUEST_SCAN;
}

bool rkv_reply_rerouted(struct rkv_resp_client *client, const struct rkv_request *request, int slot,
                        bool writes, bool is_last)
{
    const struct rkv_resp *resp = client->resp;
    enum rkv_status status = request->status;
    struct rkv_error error;
    if (!resp->service->member ||
        !(status == RKV_WRONG_SHARD || status == RKV_UNAVAILABLE ||
          (status == RKV_BUSY && rkv_slot_is_changing_hands(resp->service, slot))))
        return false;
    bool is_down =
        status == RKV_UNAVAILABLE && rkv_route_check_cluster(resp->service, &error) != RKV_OK;
    if (slot == RKV_NO_SLOT ? !is_down && is_no_primary(resp, writes, &error)
                            : !is_mapped_here(resp, slot, &error)) {
        rkv_redirect_plainly(client, writes || !is_read(request), is_last, &error);
        if (*error.text)
            rkv_reply_error(&client->out, "%s", error.text);
    } else {
        rkv_reply_error(&client->out, "%s %s",
                        status == RKV_UNAVAILABLE ? "CLUSTERDOWN" : "TRYAGAIN",
                        is_down ? error.text : request->error.text);
    }
    return true;
}
