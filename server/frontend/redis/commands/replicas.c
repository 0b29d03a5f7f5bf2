/* ROLE, WAIT, and what INFO says of replication. */
#include "server/frontend/redis/commands/replicas.h"

#include <inttypes.h>

#include "common/base/clock.h"
#include "server/cluster/member.h"
#include "server/frontend/redis/commands/handlers.h"
#include "server/frontend/stats.h"

void rkv_reply_digits(struct rkv_output *out, uint64_t number)
{
    char digits[RKV_INTEGER_BYTES];
    rkv_reply_bulk(out, (struct rkv_bytes){digits, rkv_format_integer((int64_t)number, digits)});
}

static bool lists_self(const struct rkv_service *service, const struct rkv_replicas *replicas)
{
    for (unsigned i = 0; i < replicas->count; i++)
        if (rkv_route_is_self(service, &replicas->servers[i]))
            return true;
    return false;
}

bool rkv_own_shard_find(const struct rkv_service *service, struct rkv_own_shard *shard)
{
    if (!service->member)
        return false;
    const struct rkv_membership *cluster = rkv_route_lock_map(service);
    bool found = false;
    for (unsigned i = 0; cluster && i < cluster->map.count && !found; i++) {
        const struct rkv_map *map = &cluster->map;
        bool is_primary = rkv_route_is_self(service, &map->shards[i]);
        found = is_primary || map->count == 1 || lists_self(service, &map->replicas[i]);
        if (found)
            *shard =
                (struct rkv_own_shard){map->epoch, is_primary, map->shards[i], map->replicas[i]};
    }
    rkv_route_unlock_map(service);
    return found;
}

static bool is_following(const struct rkv_service *service)
{
    struct rkv_error why;
    return rkv_member_role(service->member) == RKV_ROLE_REPLICA &&
           rkv_member_check_ready(service->member, &why) == RKV_OK;
}

bool rkv_replica_is_in_sync(const struct rkv_service *service, const struct rkv_own_shard *shard,
                            const struct rkv_shard *replica)
{
    if (shard->is_primary)
        return rkv_progress_is_fit(rkv_member_progress(service->member), replica->name);
    return !rkv_route_is_self(service, replica) || is_following(service);
}

/* Leaves only the replicas that are in sync with this server. Returns false if it is no primary. A
 * server outside any shard is a primary with no replicas. */
static bool find_as_primary(const struct rkv_service *service, struct rkv_own_shard *shard)
{
    if (!rkv_own_shard_find(service, shard))
        *shard = (struct rkv_own_shard){.is_primary = true};
    struct rkv_replicas *replicas = &shard->replicas;
    unsigned kept = 0;
    for (unsigned i = 0; shard->is_primary && i < replicas->count; i++)
        if (rkv_replica_is_in_sync(service, shard, &replicas->servers[i]))
            replicas->servers[kept++] = replicas->servers[i];
    replicas->count = kept;
    return shard->is_primary;
}

/* An offset is the version of the log's last change. A replica that is in sync has every write that
 * its primary has answered, so the primary gives it its own. */
void rkv_print_replication(const struct rkv_service *service, struct rkv_output *lines)
{
    struct rkv_own_shard shard;
    uint64_t offset = rkv_stats_replicated_version(service);
    rkv_output_field(lines, "role", find_as_primary(service, &shard) ? "master" : "slave");
    if (!shard.is_primary) {
        rkv_output_field(lines, "master_host", shard.primary.host);
        rkv_output_print(lines,
                         "master_port:%u\r\nmaster_link_status:%s\r\nslave_repl_offset:%" PRIu64
                         "\r\nslave_read_only:1\r\n",
                         shard.primary.resp_port, is_following(service) ? "up" : "down", offset);
    }
    rkv_output_print(lines, "connected_slaves:%u\r\n", shard.replicas.count);
    for (unsigned i = 0; i < shard.replicas.count; i++)
        rkv_output_print(lines, "slave%u:ip=%s,port=%u,state=online,offset=%" PRIu64 ",lag=0\r\n",
                         i, shard.replicas.servers[i].host, shard.replicas.servers[i].resp_port,
                         offset);
    rkv_output_print(lines, "master_repl_offset:%" PRIu64 "\r\n", offset);
}

void rkv_run_role(struct rkv_command *command)
{
    const struct rkv_service *service = command->client->base.service;
    struct rkv_output *out = command->out;
    struct rkv_own_shard shard;
    uint64_t offset = rkv_stats_replicated_version(service);
    if (!find_as_primary(service, &shard)) {
        rkv_reply_array(out, 5);
        rkv_reply_text(out, "slave");
        rkv_reply_text(out, shard.primary.host);
        rkv_reply_integer(out, shard.primary.resp_port);
        rkv_reply_text(out, is_following(service) ? "connected" : "connect");
        rkv_reply_integer(out, (int64_t)offset);
        return;
    }
    rkv_reply_array(out, 3);
    rkv_reply_text(out, "master");
    rkv_reply_integer(out, (int64_t)offset);
    rkv_reply_array(out, shard.replicas.count);
    for (unsigned i = 0; i < shard.replicas.count; i++) {
        rkv_reply_array(out, 3);
        rkv_reply_text(out, shard.replicas.servers[i].host);
        rkv_reply_digits(out, shard.replicas.servers[i].resp_port);
        rkv_reply_digits(out, offset);
    }
}

/* ---- WAIT. A write is answered only once every in-sync replica has it, so this waits for the
 * client's earlier writes, and then for enough replicas to be in sync. The call's `from` is how
 * many, and its `to` is when to give up, in milliseconds. */

static enum rkv_step step_wait(struct rkv_resp_call *call)
{
    const struct rkv_resp_client *client = call->client;
    struct rkv_own_shard shard;
    call->busy_since_tick = 0;
    if (client->call_count && client->calls.next != &call->node)
        return RKV_STEP_BUSY;
    bool is_primary = find_as_primary(client->base.service, &shard);
    call->transaction.request.counter = shard.replicas.count;
    bool is_over = !is_primary || shard.replicas.count >= call->from ||
                   (int64_t)(rkv_now_ns() / RKV_NS_PER_MS) > call->to || client->in.hung_up ||
                   rkv_client_is_draining(client);
    return is_over ? RKV_STEP_DONE : RKV_STEP_BUSY;
}

static void answer_wait(struct rkv_resp_call *call, struct rkv_output *out)
{
    rkv_reply_integer(out, call->transaction.request.counter);
}

void rkv_run_wait(struct rkv_command *command)
{
    struct rkv_own_shard shard;
    int64_t wanted, timeout_ms, until_ms;
    const char *why = NULL;
    if (!find_as_primary(command->client->base.service, &shard))
        why = "ERR WAIT cannot be used with replica instances.";
    else if (!rkv_parse_integer(command->words[1], &wanted))
        why = RKV_NO_INTEGER;
    else if (!rkv_parse_integer(command->words[2], &timeout_ms))
        why = "ERR timeout is not an integer or out of range";
    else if (timeout_ms < 0)
        why = "ERR timeout is negative";
    else if (__builtin_add_overflow(timeout_ms, rkv_now_ns() / RKV_NS_PER_MS, &until_ms))
        why = "ERR timeout is out of range";
    if (why) {
        rkv_reply_error(command->out, "%s", why);
        return;
    }
    /* Within a transaction it does not wait. */
    if (command->call) {
        rkv_reply_integer(command->out, shard.replicas.count);
        return;
    }
    struct rkv_resp_call *call =
        rkv_resp_call_open(command->client, RKV_REQUEST_GET, (struct rkv_bytes){0});
    if (!call)
        return;
    call->from = wanted;
    call->to = timeout_ms ? until_ms : INT64_MAX;
    call->outlasts_swaps = true;
    call->step = step_wait;
    call->answer = answer_wait;
    rkv_resp_call_start(call);
}
