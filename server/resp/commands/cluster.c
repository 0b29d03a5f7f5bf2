/* A shard as Redis Cluster's clients expect it: the map, and where a key belongs. */
#include <inttypes.h>

#include "common/base/text.h"
#include "common/format/checksum.h"
#include "server/resp/commands/commands.h"

struct node_id {
    char text[41];
};

/* Every shard works out the same one from the map. */
static struct node_id id_of(const struct rkv_shard *shard)
{
    struct node_id id;
    for (size_t i = 0; i < 5; i++)
        rkv_format(id.text + 8 * i, 9, "%08" PRIx32,
                   (uint32_t)rkv_checksum(shard->name, strlen(shard->name), i));
    return id;
}

/* A map need not give the ports, if every shard has the same. */
static unsigned port_of(const struct rkv_resp *resp, const struct rkv_shard *shard)
{
    return shard->resp_port ? shard->resp_port : resp->port;
}

bool rkv_route(const struct rkv_command *command, int *slot, struct rkv_error *error)
{
    const struct rkv_resp *resp = command->client->desk->resp;
    const struct rkv_membership *cluster = resp->options.cluster;
    *slot = -1;
    RKV_KEYS_EACH (i, command->verb, command->count) {
        int own = (int)rkv_slot_of(command->words[i]);
        if (*slot >= 0 && own != *slot) {
            rkv_fail(error, RKV_INVALID, RKV_CROSSSLOT);
            return false;
        }
        *slot = own;
    }
    if (*slot < 0 || cluster->map.owners[*slot] == cluster->self)
        return true;
    const struct rkv_shard *owner = &cluster->map.shards[cluster->map.owners[*slot]];
    rkv_fail(error, RKV_WRONG_SHARD, "MOVED %d %s:%u", *slot, owner->host, port_of(resp, owner));
    return false;
}

/* NULL once it has replied that there is none. */
static const struct rkv_membership *cluster_of(struct rkv_command *command)
{
    const struct rkv_membership *cluster = command->client->desk->resp->options.cluster;
    if (!cluster)
        rkv_reply_error(command->out, "ERR This instance has cluster support disabled");
    return cluster;
}

#define RKV_RUNS_EACH(first, map)                                                                  \
    for (unsigned(first) = 0; (first) < RKV_SLOTS; (first) = rkv_map_run_end(map, first) + 1)

static size_t count_runs(const struct rkv_map *map, unsigned shard)
{
    size_t runs = 0;
    RKV_RUNS_EACH (first, map)
        runs += shard == RKV_SHARDS_MAX || map->owners[first] == shard;
    return runs;
}

void rkv_run_cluster_slots(struct rkv_command *command)
{
    const struct rkv_membership *cluster = cluster_of(command);
    struct rkv_output *out = command->out;
    if (!cluster)
        return;
    const struct rkv_map *map = &cluster->map;
    rkv_reply_array(out, count_runs(map, RKV_SHARDS_MAX));
    RKV_RUNS_EACH (first, map) {
        const struct rkv_shard *shard = &map->shards[map->owners[first]];
        rkv_reply_array(out, 3);
        rkv_reply_integer(out, first);
        rkv_reply_integer(out, rkv_map_run_end(map, first));
        rkv_reply_array(out, 4);
        rkv_reply_text(out, shard->host);
        rkv_reply_integer(out, port_of(command->client->desk->resp, shard));
        rkv_reply_text(out, id_of(shard).text);
        rkv_reply_map(out, 0);
    }
}

static void reply_node(struct rkv_command *command, const struct rkv_shard *shard)
{
    struct rkv_output *out = command->out;
    struct node_id id = id_of(shard);
    const char *const texts[][2] = {{"id", id.text},
                                    {"ip", shard->host},
                                    {"endpoint", shard->host},
                                    {"role", "master"},
                                    {"health", "online"}};
    rkv_reply_map(out, RKV_COUNT(texts) + 2);
    for (size_t i = 0; i < RKV_COUNT(texts); i++) {
        rkv_reply_text(out, texts[i][0]);
        rkv_reply_text(out, texts[i][1]);
    }
    rkv_reply_text(out, "port");
    rkv_reply_integer(out, port_of(command->client->desk->resp, shard));
    rkv_reply_text(out, "replication-offset");
    rkv_reply_integer(out, 0);
}

void rkv_run_cluster_shards(struct rkv_command *command)
{
    const struct rkv_membership *cluster = cluster_of(command);
    struct rkv_output *out = command->out;
    if (!cluster)
        return;
    const struct rkv_map *map = &cluster->map;
    rkv_reply_array(out, map->count);
    for (unsigned shard = 0; shard < map->count; shard++) {
        rkv_reply_map(out, 2);
        rkv_reply_text(out, "slots");
        rkv_reply_array(out, 2 * count_runs(map, shard));
        RKV_RUNS_EACH (first, map)
            if (map->owners[first] == shard) {
                rkv_reply_integer(out, first);
                rkv_reply_integer(out, rkv_map_run_end(map, first));
            }
        rkv_reply_text(out, "nodes");
        rkv_reply_array(out, 1);
        reply_node(command, &map->shards[shard]);
    }
}

void rkv_run_cluster_nodes(struct rkv_command *command)
{
    const struct rkv_membership *cluster = cluster_of(command);
    struct rkv_output lines = {0};
    if (!cluster)
        return;
    const struct rkv_map *map = &cluster->map;
    for (unsigned i = 0; i < map->count; i++) {
        const struct rkv_shard *shard = &map->shards[i];
        rkv_output_print(&lines, "%s %s:%u@%u %smaster - 0 0 %u connected", id_of(shard).text,
                         shard->host, port_of(command->client->desk->resp, shard), shard->port,
                         i == cluster->self ? "myself," : "", i + 1);
        RKV_RUNS_EACH (first, map) {
            unsigned last = rkv_map_run_end(map, first);
            if (map->owners[first] == i)
                rkv_output_print(&lines, " %u", first);
            if (map->owners[first] == i && last > first)
                rkv_output_print(&lines, "-%u", last);
        }
        rkv_output_print(&lines, "\n");
    }
    rkv_reply_lines(command->out, &lines);
}

void rkv_run_cluster_info(struct rkv_command *command)
{
    const struct rkv_membership *cluster = cluster_of(command);
    struct rkv_output lines = {0};
    if (!cluster)
        return;
    rkv_output_print(&lines,
                     "cluster_state:ok\r\ncluster_slots_assigned:%d\r\ncluster_slots_ok:%d\r\n"
                     "cluster_known_nodes:%u\r\ncluster_size:%u\r\n",
                     RKV_SLOTS, RKV_SLOTS, cluster->map.count, cluster->map.count);
    rkv_reply_lines(command->out, &lines);
}

void rkv_run_cluster_myid(struct rkv_command *command)
{
    const struct rkv_membership *cluster = cluster_of(command);
    if (cluster)
        rkv_reply_text(command->out, id_of(&cluster->map.shards[cluster->self]).text);
}

void rkv_run_cluster_keyslot(struct rkv_command *command)
{
    if (cluster_of(command))
        rkv_reply_integer(command->out, rkv_slot_of(command->words[2]));
}

/* READONLY, READWRITE and ASKING, which change nothing where no slot has a replica or moves. */
void rkv_run_cluster_mode(struct rkv_command *command)
{
    if (cluster_of(command))
        rkv_reply_ok(command->out);
}
