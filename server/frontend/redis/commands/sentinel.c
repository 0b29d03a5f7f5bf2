/* SENTINEL, as far as clients use it to find a primary. Every member of a cluster of one shard
 * answers as a sentinel would, from the map that etcd gave it. Servers with no Redis port are left
 * out. */
#include "common/base/text.h"
#include "server/frontend/redis/commands/handlers.h"
#include "server/frontend/redis/commands/replicas.h"

struct sentinel_view {
    const struct rkv_service *service;
    struct rkv_output *out;
    struct rkv_own_shard shard;
    bool has_primary; /* as far as this member can vouch for it */
};

/* Returns false once it has replied with an error. A member with no map yet knows of no shard. */
static bool look(struct rkv_command *command, struct sentinel_view *view)
{
    const struct rkv_service *service = command->client->base.service;
    struct rkv_error why;
    *view = (struct sentinel_view){.service = service, .out = command->out};
    if (!service->member || rkv_shard_count(service) > 1) {
        rkv_reply_error(command->out, "ERR SENTINEL is for a cluster of one shard on etcd, and %s",
                        rkv_is_clustered(service) ? "this one needs a cluster client"
                                                  : "this server is in no cluster");
        return false;
    }
    view->has_primary = rkv_own_shard_find(service, &view->shard) &&
                        view->shard.primary.resp_port &&
                        rkv_route_check_cluster(service, &why) == RKV_OK;
    return true;
}

static bool is_named(const struct rkv_command *command, const struct sentinel_view *view)
{
    return view->shard.epoch &&
           rkv_bytes_equal(command->words[2], rkv_word(view->service->cluster_name));
}

static bool look_by_name(struct rkv_command *command, struct sentinel_view *view)
{
    if (!look(command, view))
        return false;
    if (!is_named(command, view))
        rkv_reply_error(command->out, "ERR No such master with that name");
    return is_named(command, view);
}

static void reply_pair(struct rkv_output *out, const char *name, const char *text)
{
    rkv_reply_text(out, name);
    rkv_reply_text(out, text);
}

static void reply_count(struct rkv_output *out, const char *name, uint64_t count)
{
    rkv_reply_text(out, name);
    rkv_reply_digits(out, count);
}

/* Begins a map, of which `more` pairs are to follow. With no name, it has its address. */
static void reply_server(struct rkv_output *out, const struct rkv_shard *server, const char *name,
                         const char *flags, size_t more)
{
    char address[RKV_SHARD_NAME_BYTES];
    rkv_format(address, sizeof address, "%s:%u", server->host, server->resp_port);
    rkv_reply_map(out, 5 + more);
    reply_pair(out, "name", name ? name : address);
    reply_pair(out, "ip", server->host);
    reply_count(out, "port", server->resp_port);
    reply_pair(out, "runid", rkv_node_id_of(server).text);
    reply_pair(out, "flags", flags);
}

/* Of the replicas, and with `as_sentinels` the primary too but not this server. */
static size_t list_servers(const struct sentinel_view *view, bool as_sentinels,
                           const struct rkv_shard *servers[RKV_COPIES_MAX])
{
    size_t count = 0;
    for (unsigned i = !as_sentinels; i <= view->shard.replicas.count; i++) {
        const struct rkv_shard *server =
            i ? &view->shard.replicas.servers[i - 1] : &view->shard.primary;
        if (server->resp_port && !(as_sentinels && rkv_route_is_self(view->service, server)))
            servers[count++] = server;
    }
    return count;
}

static void reply_primary(const struct sentinel_view *view)
{
    const struct rkv_shard *servers[RKV_COPIES_MAX];
    struct rkv_output *out = view->out;
    reply_server(out, &view->shard.primary, view->service->cluster_name,
                 view->has_primary ? "master" : "s_down,master", 3);
    reply_count(out, "config-epoch", view->shard.epoch);
    reply_count(out, "num-slaves", list_servers(view, false, servers));
    reply_count(out, "num-other-sentinels", list_servers(view, true, servers));
}

void rkv_run_sentinel_masters(struct rkv_command *command)
{
    struct sentinel_view view;
    if (!look(command, &view))
        return;
    rkv_reply_array(command->out, view.shard.epoch != 0);
    if (view.shard.epoch)
        reply_primary(&view);
}

void rkv_run_sentinel_master(struct rkv_command *command)
{
    struct sentinel_view view;
    if (look_by_name(command, &view))
        reply_primary(&view);
}

/* Null sends a client on to its next sentinel. */
void rkv_run_sentinel_address(struct rkv_command *command)
{
    struct sentinel_view view;
    if (!look(command, &view))
        return;
    if (!is_named(command, &view) || !view.has_primary) {
        rkv_reply_null_array(command->out);
        return;
    }
    rkv_reply_array(command->out, 2);
    reply_count(command->out, view.shard.primary.host, view.shard.primary.resp_port);
}

void rkv_run_sentinel_replicas(struct rkv_command *command)
{
    struct sentinel_view view;
    const struct rkv_shard *servers[RKV_COPIES_MAX];
    struct rkv_output *out = command->out;
    if (!look_by_name(command, &view))
        return;
    size_t count = list_servers(&view, false, servers);
    rkv_reply_array(out, count);
    for (size_t i = 0; i < count; i++) {
        bool in_sync = rkv_replica_is_in_sync(view.service, &view.shard, servers[i]);
        reply_server(out, servers[i], NULL, in_sync ? "slave" : "s_down,slave,disconnected", 3);
        reply_pair(out, "master-link-status", in_sync ? "ok" : "err");
        reply_pair(out, "master-host", view.shard.primary.host);
        reply_count(out, "master-port", view.shard.primary.resp_port);
    }
}

void rkv_run_sentinel_sentinels(struct rkv_command *command)
{
    struct sentinel_view view;
    const struct rkv_shard *servers[RKV_COPIES_MAX];
    if (!look_by_name(command, &view))
        return;
    size_t count = list_servers(&view, true, servers);
    rkv_reply_array(command->out, count);
    for (size_t i = 0; i < count; i++)
        reply_server(command->out, servers[i], NULL, "sentinel", 0);
}
