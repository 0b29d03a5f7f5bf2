#include "server/cluster/admin/plan.h"

#include <strings.h>

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/cluster/admin/shares.h"
#include "server/cluster/spares.h"

struct planner {
    const struct rkv_cluster_view *view;
    const struct rkv_admin_command *command;
    uint64_t random;
    struct rkv_plan *plan;
    struct rkv_cluster_config *config;
    struct rkv_error *error;

    /* The shard or the server that the command names, if it names one. */
    struct rkv_replica_group *group;
    unsigned replica;
};

#define REFUSE(planner, ...) (rkv_fail((planner)->error, RKV_INVALID, __VA_ARGS__), RKV_INVALID)
#define TELL(planner, ...)                                                                         \
    rkv_format((planner)->plan->message, sizeof(planner)->plan->message, __VA_ARGS__)

static const char *plural(unsigned count)
{
    return count == 1 ? "" : "s";
}

/* A replica other than `except` whose server runs and has every acknowledged write, or -1. */
static int find_in_sync(const struct planner *planner, const struct rkv_replica_group *group,
                        int except)
{
    for (int i = 0; i < (int)group->count; i++)
        if (i != except && rkv_cluster_in_sync(planner->view, &group->replicas[i]))
            return i;
    return -1;
}

/* Whether it owns slots, or is to. */
static bool has_slots(const struct planner *planner, const struct rkv_replica_group *group)
{
    return rkv_slots_count(planner->config->owners, group->id) ||
           rkv_slots_count(planner->config->goals, group->id);
}

/* The fewest replicas of any shard that has both slots and replicas; 0 if none has. */
static unsigned usual_replicas(const struct planner *planner)
{
    const struct rkv_cluster_config *config = planner->config;
    unsigned fewest = 0;
    for (const struct rkv_replica_group *group = config->groups;
         group < config->groups + config->count; group++) {
        unsigned replicas = rkv_group_replicas(group);
        if (replicas && (!fewest || replicas < fewest) &&
            rkv_slots_count(config->owners, group->id))
            fewest = replicas;
    }
    return fewest;
}

static enum rkv_status find_shard(struct planner *planner)
{
    planner->group = rkv_cluster_group(planner->config, planner->command->shard);
    return planner->group ? RKV_OK
                          : REFUSE(planner, "there is no shard %u", planner->command->shard);
}

static enum rkv_status find_member(struct planner *planner)
{
    const char *address = planner->command->addresses[0];
    planner->group = rkv_cluster_group_of(planner->config, address, &planner->replica);
    return planner->group ? RKV_OK : REFUSE(planner, "%s is in no shard", address);
}

/* ---- Adding servers ---- */

/* A presence outlives its run by some seconds, in which members may exchange addresses. */
static bool has_other_place(const struct rkv_cluster_config *config,
                            const struct rkv_presence *presence)
{
    for (const struct rkv_replica_group *group = config->groups;
         group < config->groups + config->count; group++)
        for (unsigned i = 0; i < group->count; i++)
            if (group->replicas[i].last_boot == presence->boot &&
                strcasecmp(group->replicas[i].address, presence->address) != 0)
                return true;
    return false;
}

static enum rkv_status find_running(struct planner *planner, const char *address,
                                    const struct rkv_presence **presence)
{
    *presence = rkv_cluster_presence(planner->view, address);
    if (!*presence)
        return REFUSE(planner,
                      "%s is not registered; start it with --etcd and the same --cluster-name, and "
                      "name it as `status` does",
                      address);
    if (has_other_place(planner->config, *presence))
        return REFUSE(planner, "the server that was at %s has changed its address; see `status`",
                      address);
    if ((*presence)->stranger)
        return REFUSE(planner,
                      "%s holds keys from outside this cluster; start it on an empty directory, "
                      "and bring them in with `kvctl dump` and `load`",
                      address);
    return RKV_OK;
}

static enum rkv_status add_spare(struct planner *planner, struct rkv_replica_group *group,
                                 const char *address)
{
    const struct rkv_presence *presence;
    const struct rkv_replica_group *present = rkv_cluster_group_of(planner->config, address, NULL);
    if (present)
        return REFUSE(planner, "%s is in shard %u already", address, present->id);
    if (group->count == RKV_COPIES_MAX)
        return REFUSE(planner, "a shard has at most %d servers", RKV_COPIES_MAX);
    enum rkv_status status = find_running(planner, address, &presence);
    if (status != RKV_OK)
        return status;
    struct rkv_replica *replica = &group->replicas[group->count];
    *replica = rkv_replica_of(presence);
    replica->boot = group->count++ ? 0 : presence->boot;
    return RKV_OK;
}

static enum rkv_status add_group(struct planner *planner, struct rkv_replica_group **group)
{
    struct rkv_cluster_config *config = planner->config;
    if (config->count == RKV_SHARDS_MAX)
        return REFUSE(planner, "a cluster has at most %d shards", RKV_SHARDS_MAX);
    *group = &config->groups[config->count++];
    (*group)->id = ++config->last_id;
    (*group)->term = 1;
    (*group)->successor = -1;
    return RKV_OK;
}

static enum rkv_status create(struct planner *planner)
{
    const struct rkv_admin_command *command = planner->command;
    struct rkv_cluster_config *config = planner->config;
    const struct rkv_presence *spares[RKV_PRESENCES_MAX];
    unsigned count = command->count;
    if (planner->view->revision)
        return REFUSE(planner, "the cluster exists already; `add` brings in more servers");
    for (unsigned i = 0; !command->count && i < planner->view->count; i++)
        if (!planner->view->presences[i].stranger)
            spares[count++] = &planner->view->presences[i];
    if (!count)
        return REFUSE(planner, "no server with an empty directory is registered; start some with "
                               "--etcd");
    unsigned replicas = command->has_replicas ? command->replicas : count > 1;
    unsigned copies = replicas + 1, left_over = count % copies;
    if (left_over && command->has_replicas)
        return REFUSE(planner, "%u server%s cannot be divided into shards of %u", count,
                      plural(count), copies);
    config->cluster = planner->random;
    config->lease_ms = command->lease_ms;
    struct rkv_replica_group *group = NULL;
    for (enum rkv_status status; count; count--) {
        if ((!group || (group->count == copies && count > left_over)) &&
            (status = add_group(planner, &group)) != RKV_OK)
            return status;
        const char *address = command->addresses[command->count ? command->count - count : 0];
        if (!command->count) {
            unsigned chosen = rkv_spares_choose(planner->view, config, group, spares, count);
            address = spares[chosen]->address;
            for (; chosen + 1 < count; chosen++)
                spares[chosen] = spares[chosen + 1];
        }
        if ((status = add_spare(planner, group, address)) != RKV_OK)
            return status;
    }
    rkv_shares_deal(config);
    memcpy(config->owners, config->goals, sizeof config->owners);
    if (left_over && config->count == 1)
        replicas++;
    TELL(planner, "created a cluster of %u shard%s, with %u replica%s to a shard%s", config->count,
         plural(config->count), replicas, plural(replicas),
         left_over && config->count > 1 ? ", and 2 in the last" : "");
    return RKV_OK;
}

static enum rkv_status add_shard(struct planner *planner)
{
    struct rkv_replica_group *group;
    enum rkv_status status = add_group(planner, &group);
    for (unsigned i = 0; status == RKV_OK && i < planner->command->count; i++)
        status = add_spare(planner, group, planner->command->addresses[i]);
    if (status != RKV_OK)
        return status;
    unsigned usual = usual_replicas(planner);
    if (rkv_group_replicas(group) < usual)
        TELL(planner,
             "added shard %u; before `rebalance` can give it slots it needs %u replica%s, from "
             "`add --to %u ADDR`",
             group->id, usual, plural(usual), group->id);
    else
        TELL(planner, "added shard %u; it has no slots until `rebalance`", group->id);
    return RKV_OK;
}

static enum rkv_status add_replica(struct planner *planner)
{
    struct rkv_replica_group *group = planner->group;
    TELL(planner, "added %s to shard %u", planner->command->addresses[0], group->id);
    group->seeding |= group->count == 1 && has_slots(planner, group);
    return add_spare(planner, group, planner->command->addresses[0]);
}

/* ---- Primaries, and leaving ---- */

/* Refuses to leave a replicated shard's keys on one disk, unless the operator has said so. */
static enum rkv_status review_removal(struct planner *planner,
                                      const struct rkv_replica_group *group, unsigned replica)
{
    const struct rkv_admin_command *command = planner->command;
    const char *address = group->replicas[replica].address;
    if (group->count == 1)
        return REFUSE(planner, "%s is all of shard %u; use `remove --shard %u`", address, group->id,
                      group->id);
    if (group->replicas[replica].boot && replica != group->primary &&
        find_in_sync(planner, group, (int)replica) < 0)
        return REFUSE(planner,
                      "%s may have the last copy of shard %u: no other server that is in sync is "
                      "running",
                      address, group->id);
    if (command->has_replicas && group->count - 2 < command->replicas)
        return REFUSE(planner, "without %s, shard %u would have fewer than %u replica%s", address,
                      group->id, command->replicas, plural(command->replicas));
    if (!rkv_group_replicas(group) || !has_slots(planner, group) ||
        (command->has_replicas && !command->replicas))
        return RKV_OK;
    if (group->count == 2)
        return REFUSE(planner,
                      "without %s, shard %u would have no replica; first `add --to %u ADDR`, or "
                      "accept one copy of its keys with --replicas 0",
                      address, group->id, group->id);
    unsigned others = 0;
    for (unsigned i = 0; i < group->count; i++)
        others += i != replica && rkv_cluster_in_sync(planner->view, &group->replicas[i]);
    if (others == 1 && rkv_cluster_in_sync(planner->view, &group->replicas[replica]))
        return REFUSE(planner,
                      "without %s, shard %u would have one copy in sync; wait until another "
                      "replica has caught up, or accept that with --replicas 0",
                      address, group->id);
    return RKV_OK;
}

static enum rkv_status retire_primary(struct planner *planner, struct rkv_replica_group *group)
{
    const char *address = group->replicas[group->primary].address;
    if (group->successor < 0 ||
        !rkv_cluster_in_sync(planner->view, &group->replicas[group->successor]))
        group->successor = find_in_sync(planner, group, (int)group->primary);
    if (group->successor < 0)
        return REFUSE(planner, "%s is the primary of shard %u, and no running replica is in sync",
                      address, group->id);
    planner->plan->again = true;
    TELL(planner, "%s first hands shard %u over to %s", address, group->id,
         group->replicas[group->successor].address);
    return RKV_OK;
}

static enum rkv_status remove_server(struct planner *planner)
{
    struct rkv_replica_group *group = planner->group;
    unsigned replica = planner->replica;
    enum rkv_status status = review_removal(planner, group, replica);
    if (status != RKV_OK)
        return status;
    if (replica == group->primary)
        return retire_primary(planner, group);
    TELL(planner, "removed %s from shard %u", group->replicas[replica].address, group->id);
    group->count--;
    memmove(&group->replicas[replica], &group->replicas[replica + 1],
            (group->count - replica) * sizeof *group->replicas);
    memset(&group->replicas[group->count], 0, sizeof *group->replicas);
    group->primary -= group->primary > replica;
    if (group->successor == (int)replica)
        group->successor = -1;
    group->successor -= group->successor > (int)replica;
    return RKV_OK;
}

static enum rkv_status fail_over(struct planner *planner)
{
    struct rkv_replica_group *group = planner->group;
    unsigned replica = planner->replica;
    const char *address = group->replicas[replica].address;
    if (!rkv_cluster_presence(planner->view, address))
        return REFUSE(planner, "%s is not running, or cannot reach etcd", address);
    if (!rkv_cluster_in_sync(planner->view, &group->replicas[replica]))
        return REFUSE(planner, "%s is not in sync, so it may lack acknowledged writes; %s", address,
                      find_in_sync(planner, group, -1) >= 0
                          ? "wait until it has caught up"
                          : "start a server that was in sync, or accept the loss with --force");
    group->successor = replica == group->primary ? -1 : (int)replica;
    TELL(planner, "%s %s the primary of shard %u", address,
         replica == group->primary ? "remains" : "becomes", group->id);
    return RKV_OK;
}

static enum rkv_status force_over(struct planner *planner)
{
    const struct rkv_presence *presence;
    struct rkv_replica_group *group = planner->group;
    unsigned replica = planner->replica;
    int in_sync = find_in_sync(planner, group, -1);
    if (in_sync >= 0)
        return REFUSE(planner,
                      "--force could lose writes, and is not needed: %s is running and in sync",
                      group->replicas[in_sync].address);
    enum rkv_status status = find_running(planner, group->replicas[replica].address, &presence);
    if (status != RKV_OK)
        return status;
    if (!presence->whole)
        return REFUSE(planner,
                      "%s has a half-made copy; choose another server, or start this one on an "
                      "empty directory to give the shard's keys up",
                      presence->address);
    for (unsigned i = 0; i < group->count; i++)
        group->replicas[i].boot = i == replica ? presence->boot : 0;
    group->replicas[replica].resp_port = presence->resp_port;
    rkv_group_promote(group, replica, false);
    /* It may lack keys that the shard has acknowledged to the source of a move. */
    struct rkv_move *move = &planner->config->move;
    if (move->phase == RKV_MOVE_COPYING && move->to == group->id)
        move->attempt = 0;
    TELL(planner, "%s becomes the primary of shard %u; writes that it lacks are lost",
         presence->address, group->id);
    return RKV_OK;
}

/* ---- Slots ---- */

/* Refuses to send a replicated shard's slots to one with fewer replicas than the cluster keeps, or
 * than the operator has accepted. */
static enum rkv_status review_copies(struct planner *planner)
{
    struct rkv_cluster_config *config = planner->config;
    unsigned needed =
        planner->command->has_replicas ? planner->command->replicas : usual_replicas(planner);
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        if (config->goals[slot] == planner->view->config.goals[slot])
            continue;
        const struct rkv_replica_group *from = rkv_cluster_group(config, config->owners[slot]);
        const struct rkv_replica_group *to = rkv_cluster_group(config, config->goals[slot]);
        RKV_ASSERT(from && to);
        unsigned had = rkv_group_replicas(from), gets = rkv_group_replicas(to);
        if (gets < had && gets < needed)
            return REFUSE(planner,
                          "slots would go from shard %u, which has %u replica%s, to shard %u, "
                          "which has %u; first %s, or accept fewer copies with --replicas %u",
                          from->id, had, plural(had), to->id, gets,
                          to->seeding ? "let its new replica catch up"
                                      : "give it more with `add --to SHARD ADDR`",
                          gets);
    }
    return RKV_OK;
}

/* Refuses new goals that could only wait or would cost copies, and says how much is to move. */
static enum rkv_status review_goals(struct planner *planner)
{
    struct rkv_cluster_config *config = planner->config;
    enum rkv_status status = review_copies(planner);
    if (status != RKV_OK)
        return status;
    unsigned moving = 0;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        moving += config->goals[slot] != config->owners[slot];
    for (const struct rkv_replica_group *group = config->groups;
         group < config->groups + config->count; group++) {
        bool stuck = find_in_sync(planner, group, -1) < 0;
        for (unsigned slot = 0; stuck && slot < RKV_SLOTS; slot++)
            if (config->goals[slot] != planner->view->config.goals[slot] &&
                (config->goals[slot] == group->id) != (config->owners[slot] == group->id))
                return REFUSE(planner,
                              "slots cannot move to or from shard %u: none of its servers is "
                              "running and in sync",
                              group->id);
    }
    if (moving)
        TELL(planner, "moving %u slot%s", moving, plural(moving));
    else
        TELL(planner, "no slot needs to move");
    return RKV_OK;
}

static enum rkv_status remove_shard(struct planner *planner)
{
    struct rkv_replica_group *group = planner->group;
    group->leaving = true;
    bool any_stays = false;
    for (unsigned i = 0; i < planner->config->count; i++)
        any_stays |= !planner->config->groups[i].leaving;
    if (!any_stays)
        return REFUSE(planner, "shard %u is the last, so its slots have nowhere to go", group->id);
    rkv_shares_drain(planner->config);
    enum rkv_status status = review_goals(planner);
    unsigned owned = rkv_slots_count(planner->config->owners, group->id);
    TELL(planner, "removing shard %u, which has %u slot%s to hand over", group->id, owned,
         plural(owned));
    return status;
}

static enum rkv_status rebalance(struct planner *planner)
{
    rkv_shares_even_out(planner->config);
    return review_goals(planner);
}

static enum rkv_status move_slots(struct planner *planner)
{
    struct rkv_replica_group *group = planner->group;
    if (group->leaving)
        return REFUSE(planner, "shard %u is being removed; `rebalance --cancel` keeps it",
                      group->id);
    for (unsigned slot = planner->command->first; slot <= planner->command->last; slot++)
        planner->config->goals[slot] = group->id;
    return review_goals(planner);
}

static enum rkv_status cancel(struct planner *planner)
{
    struct rkv_cluster_config *config = planner->config;
    bool planned = memcmp(config->goals, config->owners, sizeof config->goals) != 0 ||
                   config->move.phase == RKV_MOVE_COPYING;
    memcpy(config->goals, config->owners, sizeof config->goals);
    if (config->move.phase == RKV_MOVE_COPYING)
        config->move.phase = RKV_MOVE_UNDOING;
    for (unsigned i = 0; i < config->count; i++)
        if (rkv_slots_count(config->owners, config->groups[i].id))
            config->groups[i].leaving = false;
    TELL(planner, planned ? "every slot stays with its present owner" : "no move is planned");
    return RKV_OK;
}

enum rkv_status rkv_plan_make(const struct rkv_cluster_view *view,
                              const struct rkv_admin_command *command, uint64_t random,
                              struct rkv_plan *plan, struct rkv_error *error)
{
    static const struct admin_action {
        enum rkv_status (*edit)(struct planner *), (*find)(struct planner *);
    } actions[] = {
        [RKV_ADMIN_CREATE] = {create, NULL},
        [RKV_ADMIN_ADD_SHARD] = {add_shard, NULL},
        [RKV_ADMIN_ADD_REPLICA] = {add_replica, find_shard},
        [RKV_ADMIN_REMOVE_SERVER] = {remove_server, find_member},
        [RKV_ADMIN_REMOVE_SHARD] = {remove_shard, find_shard},
        [RKV_ADMIN_REBALANCE] = {rebalance, NULL},
        [RKV_ADMIN_MOVE] = {move_slots, find_shard},
        [RKV_ADMIN_CANCEL] = {cancel, NULL},
        [RKV_ADMIN_FAILOVER] = {fail_over, find_member},
        [RKV_ADMIN_FORCE] = {force_over, find_member},
    };
    struct planner planner = {view, command, random, plan, &plan->config, error, NULL, 0};
    memset(plan, 0, sizeof *plan);
    memcpy(&plan->config, &view->config, sizeof plan->config);
    if (command->action == RKV_ADMIN_STATUS)
        return RKV_OK;
    if (!view->revision && command->action != RKV_ADMIN_CREATE)
        return REFUSE(&planner, "there is no cluster yet; `create` makes one");
    const struct admin_action *action = &actions[command->action];
    RKV_ASSERT(action->edit);
    enum rkv_status status = action->find ? action->find(&planner) : RKV_OK;
    if (status == RKV_OK)
        status = action->edit(&planner);
    /* Padding was copied too. If it differed after all, the cost would be one needless swap. */
    plan->changes = !rkv_bytes_equal((struct rkv_bytes){&plan->config, sizeof plan->config},
                                     (struct rkv_bytes){&view->config, sizeof plan->config});
    return status;
}
