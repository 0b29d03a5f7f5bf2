/* The map as Redis Cluster's clients expect it. It leaves out the servers that have no Redis port,
 * and the whole shard if that is its primary. */
#include <strings.h>

#include "server/cluster/member.h"
#include "server/frontend/redis/commands/commands.h"

#define ANY_SHARD RKV_SHARDS_MAX

#define RKV_RUNS_EACH(first, map)                                                                  \
    for (unsigned(first) = 0; (first) < RKV_SLOTS; (first) = rkv_map_run_end(map, first) + 1)

struct view {
    const struct rkv_resp *resp;
    struct rkv_output *out;
    const struct rkv_map *map; /* NULL while there is no cluster */
    unsigned shards;
    struct rkv_shard self;
    struct rkv_error fault; /* empty unless the cluster is down for this server */
};

/* The servers of one shard that are listed, its primary first. */
struct nodes {
    unsigned count;
    const struct rkv_shard *servers[RKV_COPIES_MAX];
};

static bool is_enabled(struct rkv_command *command)
{
    bool enabled = rkv_is_clustered(command->client->base.service);
    if (!enabled)
        rkv_reply_error(command->out, "ERR This instance has cluster support disabled");
    return enabled;
}

static void show(struct rkv_command *command, void (*reply)(const struct view *))
{
    const struct rkv_resp *resp = command->client->resp;
    struct view view = {.resp = resp, .out = command->out};
    if (!is_enabled(command))
        return;
    if (rkv_route_check_cluster(resp->service, &view.fault) == RKV_OK)
        *view.fault.text = '\0';
    const struct rkv_membership *cluster = rkv_route_lock_map(resp->service);
    if (cluster) {
        view.map = &cluster->map;
        view.shards = cluster->map.count;
    }
    if (resp->service->member)
        RKV_ASSERT(rkv_shard_parse(rkv_member_address(resp->service->member), &view.self, NULL) ==
                   RKV_OK);
    else if (cluster)
        view.self = cluster->map.shards[cluster->self];
    view.self.resp_port = (uint16_t)resp->port;
    reply(&view);
    rkv_route_unlock_map(resp->service);
}

static struct nodes nodes_of(const struct view *view, unsigned shard)
{
    const struct rkv_replicas *replicas = &view->map->replicas[shard];
    struct nodes nodes = {0};
    if (rkv_resp_port_of(view->resp, &view->map->shards[shard]))
        nodes.servers[nodes.count++] = &view->map->shards[shard];
    for (unsigned i = 0; nodes.count && i < replicas->count; i++)
        if (rkv_resp_port_of(view->resp, &replicas->servers[i]))
            nodes.servers[nodes.count++] = &replicas->servers[i];
    return nodes;
}

static bool is_self(const struct view *view, const struct rkv_shard *server)
{
    return strcasecmp(server->name, view->self.name) == 0;
}

/* Counts of what is listed. */
struct totals {
    unsigned shards, nodes, runs, slots;
    bool has_self;
};

static struct totals count(const struct view *view, unsigned only)
{
    struct totals totals = {0};
    for (unsigned shard = 0; shard < view->shards; shard++) {
        struct nodes nodes = nodes_of(view, shard);
        if (!nodes.count || (only != ANY_SHARD && shard != only))
            continue;
        totals.shards++;
        totals.nodes += nodes.count;
        for (unsigned i = 0; i < nodes.count; i++)
            totals.has_self |= is_self(view, nodes.servers[i]);
        RKV_RUNS_EACH (first, view->map)
            if (view->map->owners[first] == shard) {
                totals.runs++;
                totals.slots += rkv_map_run_end(view->map, first) - first + 1;
            }
    }
    return totals;
}

static void reply_slots(const struct view *view)
{
    struct rkv_output *out = view->out;
    rkv_reply_array(out, count(view, ANY_SHARD).runs);
    if (!view->shards)
        return;
    RKV_RUNS_EACH (first, view->map) {
        struct nodes nodes = nodes_of(view, view->map->owners[first]);
        if (!nodes.count)
            continue;
        rkv_reply_array(out, 2 + nodes.count);
        rkv_reply_integer(out, first);
        rkv_reply_integer(out, rkv_map_run_end(view->map, first));
        for (unsigned i = 0; i < nodes.count; i++) {
            rkv_reply_array(out, 4);
            rkv_reply_text(out, nodes.servers[i]->host);
            rkv_reply_integer(out, rkv_resp_port_of(view->resp, nodes.servers[i]));
            rkv_reply_text(out, rkv_node_id_of(nodes.servers[i]).text);
            rkv_reply_map(out, 0);
        }
    }
}

static void reply_node(const struct view *view, const struct rkv_shard *server, const char *role)
{
    struct rkv_output *out = view->out;
    struct rkv_node_id id = rkv_node_id_of(server);
    const char *const texts[][2] = {{"id", id.text},
                                    {"ip", server->host},
                                    {"endpoint", server->host},
                                    {"role", role},
                                    {"health", "online"}};
    rkv_reply_map(out, RKV_COUNT(texts) + 2);
    for (size_t i = 0; i < RKV_COUNT(texts); i++) {
        rkv_reply_text(out, texts[i][0]);
        rkv_reply_text(out, texts[i][1]);
    }
    rkv_reply_text(out, "port");
    rkv_reply_integer(out, rkv_resp_port_of(view->resp, server));
    rkv_reply_text(out, "replication-offset");
    rkv_reply_integer(out, 0);
}

static void reply_shards(const struct view *view)
{
    struct rkv_output *out = view->out;
    rkv_reply_array(out, count(view, ANY_SHARD).shards);
    for (unsigned shard = 0; shard < view->shards; shard++) {
        struct nodes nodes = nodes_of(view, shard);
        if (!nodes.count)
            continue;
        rkv_reply_map(out, 2);
        rkv_reply_text(out, "slots");
        rkv_reply_array(out, 2 * (size_t)count(view, shard).runs);
        RKV_RUNS_EACH (first, view->map)
            if (view->map->owners[first] == shard) {
                rkv_reply_integer(out, first);
                rkv_reply_integer(out, rkv_map_run_end(view->map, first));
            }
        rkv_reply_text(out, "nodes");
        rkv_reply_array(out, nodes.count);
        for (unsigned i = 0; i < nodes.count; i++)
            reply_node(view, nodes.servers[i], i ? "replica" : "master");
    }
}

/* All of its line but the slots. `primary` is NULL unless it is a replica. */
static void print_node(const struct view *view, const struct rkv_shard *server,
                       const struct rkv_shard *primary, unsigned epoch, struct rkv_output *lines)
{
    rkv_output_print(lines, "%s %s:%u@%u %s%s %s 0 0 %u connected", rkv_node_id_of(server).text,
                     server->host, rkv_resp_port_of(view->resp, server), server->port,
                     is_self(view, server) ? "myself," : "", primary ? "slave" : "master",
                     primary ? rkv_node_id_of(primary).text : "-", epoch);
}

static void print_slots(const struct rkv_map *map, unsigned shard, struct rkv_output *lines)
{
    RKV_RUNS_EACH (first, map) {
        unsigned last = rkv_map_run_end(map, first);
        if (map->owners[first] == shard)
            rkv_output_print(lines, " %u", first);
        if (map->owners[first] == shard && last > first)
            rkv_output_print(lines, "-%u", last);
    }
}

static void reply_nodes(const struct view *view)
{
    struct rkv_output lines = {0};
    for (unsigned shard = 0; shard < view->shards; shard++) {
        struct nodes nodes = nodes_of(view, shard);
        unsigned epoch = view->map->epoch ? view->map->epoch : shard + 1;
        for (unsigned i = 0; i < nodes.count; i++) {
            print_node(view, nodes.servers[i], i ? nodes.servers[0] : NULL, epoch, &lines);
            if (!i)
                print_slots(view->map, shard, &lines);
            rkv_output_print(&lines, "\n");
        }
    }
    /* Clients look for the line of the node that they asked. */
    if (!count(view, ANY_SHARD).has_self) {
        print_node(view, &view->self, NULL, 0, &lines);
        rkv_output_print(&lines, "\n");
    }
    rkv_reply_lines(view->out, &lines);
}

static void reply_info(const struct view *view)
{
    struct rkv_output lines = {0};
    struct totals totals = count(view, ANY_SHARD);
    const char *fault = *view->fault.text ? view->fault.text
                        : !view->shards   ? "there is no cluster yet; see `kvctl cluster create`"
                        : !totals.slots   ? "no primary has a --resp-port"
                                          : NULL;
    rkv_output_print(&lines,
                     "cluster_state:%s\r\ncluster_slots_assigned:%u\r\ncluster_slots_ok:%u\r\n"
                     "cluster_known_nodes:%u\r\ncluster_size:%u\r\ncluster_current_epoch:%u\r\n",
                     fault ? "fail" : "ok", totals.slots, totals.slots,
                     totals.nodes + !totals.has_self, totals.shards,
                     view->shards ? view->map->epoch : 0);
    if (fault)
        rkv_output_field(&lines, "cluster_state_reason", fault);
    rkv_reply_lines(view->out, &lines);
}

static void reply_id(const struct view *view)
{
    rkv_reply_text(view->out, rkv_node_id_of(&view->self).text);
}

void rkv_run_cluster_slots(struct rkv_command *command)
{
    command->client->knows_slots = true;
    show(command, reply_slots);
}

void rkv_run_cluster_shards(struct rkv_command *command)
{
    command->client->knows_slots = true;
    show(command, reply_shards);
}

void rkv_run_cluster_nodes(struct rkv_command *command)
{
    command->client->knows_slots = true;
    show(command, reply_nodes);
}

void rkv_run_cluster_info(struct rkv_command *command)
{
    show(command, reply_info);
}

void rkv_run_cluster_myid(struct rkv_command *command)
{
    show(command, reply_id);
}

void rkv_run_cluster_keyslot(struct rkv_command *command)
{
    if (is_enabled(command))
        rkv_reply_integer(command->out, rkv_slot_of(command->words[2]));
}

/* READONLY, READWRITE and ASKING. The last changes nothing: a slot changes hands at one moment. */
void rkv_run_cluster_mode(struct rkv_command *command)
{
    struct rkv_resp_client *client = command->client;
    if (!is_enabled(command))
        return;
    client->knows_slots = true;
    if (strcmp(command->spec->name, "asking") != 0)
        client->allows_stale = strcmp(command->spec->name, "readonly") == 0;
    rkv_reply_ok(command->out);
}
