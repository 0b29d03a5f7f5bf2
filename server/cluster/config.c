/* The rules of a cluster config. Its JSON is in config_json.c. */
#include "server/cluster/config.h"

#include <strings.h>

#include "common/base/util.h"
#include "common/format/wire.h"

/* The index of a replica group, or the count. */
static unsigned index_of(const struct rkv_cluster_config *config, uint32_t id)
{
    unsigned at = 0;
    while (at < config->count && config->groups[at].id != id)
        at++;
    return at;
}

struct rkv_replica_group *rkv_cluster_group(struct rkv_cluster_config *config, uint32_t id)
{
    unsigned at = index_of(config, id);
    return at < config->count ? &config->groups[at] : NULL;
}

struct rkv_replica_group *rkv_cluster_group_of(struct rkv_cluster_config *config,
                                               const char *address, unsigned *replica)
{
    for (struct rkv_replica_group *group = config->groups; group < config->groups + config->count;
         group++)
        for (unsigned i = 0; i < group->count; i++) {
            if (strcasecmp(group->replicas[i].address, address) != 0)
                continue;
            if (replica)
                *replica = i;
            return group;
        }
    return NULL;
}

const struct rkv_presence *rkv_cluster_presence(const struct rkv_cluster_view *view,
                                                const char *address)
{
    for (unsigned i = 0; i < view->count; i++)
        if (strcasecmp(view->presences[i].address, address) == 0)
            return &view->presences[i];
    return NULL;
}

const struct rkv_presence *rkv_cluster_in_sync(const struct rkv_cluster_view *view,
                                               const struct rkv_replica *replica)
{
    const struct rkv_presence *presence = rkv_cluster_presence(view, replica->address);
    return presence && presence->boot == replica->boot ? presence : NULL;
}

unsigned rkv_slots_count(const uint32_t ids[RKV_SLOTS], uint32_t id)
{
    unsigned count = 0;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        count += ids[slot] == id;
    return count;
}

unsigned rkv_group_copies(const struct rkv_replica_group *group)
{
    unsigned copies = 0;
    for (unsigned i = 0; i < group->count; i++)
        copies += group->replicas[i].boot != 0;
    return copies;
}

unsigned rkv_group_replicas(const struct rkv_replica_group *group)
{
    return group->seeding ? 0 : group->count - 1;
}

unsigned rkv_group_copies_required(const struct rkv_replica_group *group, unsigned min_copies)
{
    if (min_copies)
        return min_copies;
    return rkv_group_replicas(group) ? 2 : 1;
}

struct rkv_replica rkv_replica_of(const struct rkv_presence *spare)
{
    struct rkv_replica replica = {.resp_port = spare->resp_port, .last_boot = spare->boot};
    memcpy(replica.address, spare->address, sizeof replica.address);
    return replica;
}

void rkv_group_promote(struct rkv_replica_group *group, unsigned replica, bool released)
{
    group->primary = replica;
    group->successor = -1;
    group->challenge = group->era = 0;
    group->released = released;
    group->term++;
}

/* ---- The map ---- */

static void describe(const struct rkv_replica_group *group, struct rkv_map *map, unsigned shard)
{
    struct rkv_replicas *replicas = &map->replicas[shard];
    for (unsigned i = 0; i < group->count; i++) {
        struct rkv_shard *server =
            i == group->primary ? &map->shards[shard] : &replicas->servers[replicas->count++];
        RKV_ASSERT(rkv_shard_parse(group->replicas[i].address, server, NULL) == RKV_OK);
        server->resp_port = group->replicas[i].resp_port;
    }
}

void rkv_cluster_map(const struct rkv_cluster_config *config, const char *address, uint64_t boot,
                     struct rkv_membership *membership)
{
    struct rkv_map *map = &membership->map;
    uint32_t ids[RKV_SHARDS_MAX] = {0};
    memset(map, 0, sizeof *map);
    map->epoch = config->epoch;
    membership->self = RKV_NO_SHARD;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        unsigned shard = 0;
        while (shard < map->count && ids[shard] != config->owners[slot])
            shard++;
        map->owners[slot] = (uint8_t)shard;
        if (shard < map->count)
            continue;
        unsigned at = index_of(config, config->owners[slot]);
        RKV_ASSERT(at < config->count);
        const struct rkv_replica_group *group = &config->groups[at];
        const struct rkv_replica *primary = &group->replicas[group->primary];
        ids[map->count++] = group->id;
        describe(group, map, shard);
        if (primary->boot == boot && strcasecmp(primary->address, address) == 0)
            membership->self = shard;
    }
}

/* At least the length of the map's text, now and after each planned move, so that no move finds
 * halfway that it cannot finish. */
static size_t map_bytes_bound(const struct rkv_cluster_config *config)
{
    size_t bytes = 0;
    for (unsigned i = 0; i < config->count; i++)
        for (unsigned replica = 0; replica < config->groups[i].count; replica++) {
            const struct rkv_replica *taken = &config->groups[i].replicas[replica];
            bytes += strlen(" replica ") + strlen(taken->address) +
                     (taken->resp_port ? strlen(" resp 65535") : 0);
        }
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (!slot || config->owners[slot] != config->owners[slot - 1] ||
            config->goals[slot] != config->goals[slot - 1])
            bytes += strlen(" 16382-16383");
    return bytes;
}

/* ---- Checking ---- */

bool rkv_address_is_canonical(const char *address)
{
    struct rkv_shard shard;
    return rkv_shard_parse(address, &shard, NULL) == RKV_OK && strcmp(shard.name, address) == 0;
}

static bool is_listed_earlier(const struct rkv_cluster_config *config, unsigned at,
                              unsigned replica)
{
    const char *address = config->groups[at].replicas[replica].address;
    for (unsigned i = 0; i <= at; i++)
        for (unsigned other = 0; other < (i < at ? config->groups[i].count : replica); other++)
            if (strcasecmp(config->groups[i].replicas[other].address, address) == 0)
                return true;
    return false;
}

static const char *group_fault(const struct rkv_cluster_config *config, unsigned at)
{
    const struct rkv_replica_group *group = &config->groups[at];
    if (!group->id || group->id > config->last_id || index_of(config, group->id) != at)
        return "its id is 0, above the last one given out, or used twice";
    if (!group->count || group->count > RKV_COPIES_MAX)
        return "it has no members, or too many";
    if (group->primary >= group->count || !group->replicas[group->primary].boot || !group->term)
        return "it has no primary with a boot and a term";
    if (group->era > config->era)
        return "its era has not been given out";
    if (group->successor < -1 || group->successor >= (int)group->count ||
        group->successor == (int)group->primary)
        return "its successor is not one of its replicas";
    for (unsigned replica = 0; replica < group->count; replica++) {
        if (!rkv_address_is_canonical(group->replicas[replica].address))
            return "a member's address is not HOST:PORT";
        if (is_listed_earlier(config, at, replica))
            return "a member is listed twice";
    }
    return NULL;
}

static const char *move_fault(const struct rkv_cluster_config *config)
{
    const struct rkv_move *move = &config->move;
    if (move->phase == RKV_MOVE_NONE)
        return NULL;
    if (move->from == move->to || index_of(config, move->from) == config->count ||
        index_of(config, move->to) == config->count)
        return "is not between two of the shards";
    uint32_t owner = move->phase == RKV_MOVE_CLEANING ? move->to : move->from;
    bool any = false;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        if (move->slots[slot] && config->owners[slot] != owner)
            return "has a slot whose owner does not suit its phase";
        any |= move->slots[slot];
    }
    return any ? NULL : "has no slots";
}

enum rkv_status rkv_cluster_config_check(const struct rkv_cluster_config *config,
                                         struct rkv_error *error)
{
    const char *fault;
    if (!config->cluster || !config->epoch)
        return rkv_fail(error, RKV_CORRUPT, "the cluster's id or epoch is 0");
    if (config->lease_ms < RKV_LEASE_MS_MIN || config->lease_ms > RKV_LEASE_MS_MAX)
        return rkv_fail(error, RKV_CORRUPT, "the lease is not within %d-%d ms", RKV_LEASE_MS_MIN,
                        RKV_LEASE_MS_MAX);
    for (unsigned i = 0; i < config->count; i++)
        if ((fault = group_fault(config, i)))
            return rkv_fail(error, RKV_CORRUPT, "shard %u: %s", config->groups[i].id, fault);
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (index_of(config, config->owners[slot]) == config->count ||
            index_of(config, config->goals[slot]) == config->count)
            return rkv_fail(error, RKV_CORRUPT, "slot %u has no owner, or no goal", slot);
    if ((fault = move_fault(config)))
        return rkv_fail(error, RKV_CORRUPT, "the move %s", fault);
    if (map_bytes_bound(config) > RKV_MAP_TEXT_BYTES - 2)
        return rkv_fail(error, RKV_TOO_LARGE,
                        "the map could grow past %d bytes; use shorter host names, fewer servers "
                        "or fewer ranges of slots",
                        RKV_MAP_TEXT_BYTES - 2);
    return RKV_OK;
}

/* ---- Settling ---- */

static void remove_leavers(struct rkv_cluster_config *config)
{
    const struct rkv_move *move = &config->move;
    unsigned kept = 0;
    for (unsigned i = 0; i < config->count; i++) {
        uint32_t id = config->groups[i].id;
        bool moving = move->phase != RKV_MOVE_NONE && (move->from == id || move->to == id);
        if (!config->groups[i].leaving || moving || rkv_slots_count(config->owners, id) ||
            rkv_slots_count(config->goals, id))
            memmove(&config->groups[kept++], &config->groups[i], sizeof *config->groups);
    }
    memset(&config->groups[kept], 0, (config->count - kept) * sizeof *config->groups);
    config->count = kept;
}

static void start_next_move(struct rkv_cluster_config *config)
{
    struct rkv_move *move = &config->move;
    memset(move, 0, sizeof *move);
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        if (config->owners[slot] == config->goals[slot])
            continue;
        if (move->phase == RKV_MOVE_NONE) {
            move->phase = RKV_MOVE_COPYING;
            move->from = config->owners[slot];
            move->to = config->goals[slot];
        }
        move->slots[slot] = config->owners[slot] == move->from && config->goals[slot] == move->to;
    }
}

static bool look_alike(const struct rkv_replica_group *a, const struct rkv_replica_group *b)
{
    bool alike = a->count == b->count && a->primary == b->primary;
    for (unsigned i = 0; alike && i < a->count; i++)
        alike = strcmp(a->replicas[i].address, b->replicas[i].address) == 0 &&
                a->replicas[i].resp_port == b->replicas[i].resp_port;
    return alike;
}

static bool needs_new_epoch(const struct rkv_cluster_config *before,
                            const struct rkv_cluster_config *after)
{
    if (memcmp(before->owners, after->owners, sizeof after->owners) != 0)
        return true;
    for (const struct rkv_replica_group *group = after->groups;
         group < after->groups + after->count; group++) {
        unsigned at = index_of(before, group->id);
        if (at == before->count)
            continue;
        const struct rkv_replica_group *was = &before->groups[at];
        if (was->term != group->term ||
            (!look_alike(was, group) && rkv_slots_count(after->owners, group->id)))
            return true;
    }
    return false;
}

enum rkv_status rkv_cluster_config_settle(const struct rkv_cluster_config *before,
                                          struct rkv_cluster_config *after, struct rkv_error *error)
{
    remove_leavers(after);
    for (struct rkv_replica_group *group = after->groups; group < after->groups + after->count;
         group++) {
        group->seeding &= group->count > 1 && rkv_group_copies(group) < 2;
        for (struct rkv_replica *replica = group->replicas;
             replica < group->replicas + group->count; replica++)
            replica->last_boot = replica->boot ? replica->boot : replica->last_boot;
    }
    if (after->move.phase == RKV_MOVE_NONE)
        start_next_move(after);
    after->epoch = before->epoch + (after->epoch > before->epoch || needs_new_epoch(before, after));
    /* No member could read a cluster config that broke the rules, so none is ever stored. */
    enum rkv_status status = rkv_cluster_config_check(after, error);
    if (status == RKV_CORRUPT)
        return rkv_fail_within(error, RKV_INVALID, "the edit would damage the cluster config");
    return status;
}
