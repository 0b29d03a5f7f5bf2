#include "server/cluster/admin/status.h"

#include "common/base/text.h"
#include "common/base/util.h"
#include "server/cluster/json.h"

static const struct rkv_presence absent = {.state = "down"};

static json_int_t number(uint64_t value)
{
    return (json_int_t)rkv_min(value, INT64_MAX);
}

static json_t *server_json(const char *address, const char *role, bool in_sync,
                           const struct rkv_presence *presence)
{
    const struct rkv_presence *said = presence ? presence : &absent;
    return json_pack("{ss ss sb sb so sI so sI sI so so}", "address", address, "role", role,
                     "in_sync", in_sync, "alive", presence != NULL, "state",
                     rkv_json_printable(said->state), "keys", number(said->keys), "version",
                     rkv_json_digits(said->version), "done", number(said->done), "total",
                     number(said->total), "trouble", rkv_json_printable(said->trouble), "zone",
                     rkv_json_printable(said->zone));
}

/* "0-99 200" */
static json_t *slots_json(const struct rkv_cluster_config *config, uint32_t id)
{
    char text[RKV_MAP_TEXT_BYTES] = "";
    size_t used = 0;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        if (config->owners[slot] != id)
            continue;
        unsigned first = slot;
        while (slot + 1 < RKV_SLOTS && config->owners[slot + 1] == id)
            slot++;
        used += rkv_format(text + used, sizeof text - used, "%s%u", used ? " " : "", first);
        if (slot > first)
            used += rkv_format(text + used, sizeof text - used, "-%u", slot);
    }
    return json_string(text);
}

static unsigned copies_required(const struct rkv_cluster_view *view,
                                const struct rkv_replica_group *group)
{
    const struct rkv_presence *primary =
        rkv_cluster_presence(view, group->replicas[group->primary].address);
    return rkv_group_copies_required(group, primary ? primary->min_copies : 0);
}

static json_t *group_json(const struct rkv_cluster_view *view,
                          const struct rkv_cluster_config *config,
                          const struct rkv_replica_group *group)
{
    json_t *members = json_array();
    for (unsigned i = 0; i < group->count; i++) {
        const struct rkv_replica *replica = &group->replicas[i];
        const struct rkv_presence *presence = rkv_cluster_presence(view, replica->address);
        bool in_sync = presence ? presence->boot == replica->boot : replica->boot != 0;
        rkv_json_append(&members,
                        server_json(replica->address, i == group->primary ? "primary" : "replica",
                                    in_sync, presence));
    }
    return json_pack("{sI sI so si si sb ss? si si so}", "id", number(group->id), "term",
                     number(group->term), "slots", slots_json(config, group->id), "slot_count",
                     (int)rkv_slots_count(config->owners, group->id), "goal_count",
                     (int)rkv_slots_count(config->goals, group->id), "leaving", group->leaving,
                     "successor",
                     group->successor < 0 ? NULL : group->replicas[group->successor].address,
                     "copies", (int)rkv_group_copies(group), "copies_required",
                     (int)copies_required(view, group), "members", members);
}

static json_t *move_json(const struct rkv_cluster_view *view, struct rkv_cluster_config *config)
{
    const struct rkv_move *move = &config->move;
    if (move->phase == RKV_MOVE_NONE)
        return json_null();
    const struct rkv_replica_group *to = rkv_cluster_group(config, move->to);
    RKV_ASSERT(to);
    const struct rkv_presence *taker = rkv_cluster_in_sync(view, &to->replicas[to->primary]);
    if (!taker || move->phase != RKV_MOVE_COPYING)
        taker = &absent;
    int slots = 0;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        slots += move->slots[slot];
    return json_pack("{sI sI ss si sI sI}", "from", number(move->from), "to", number(move->to),
                     "phase", rkv_move_phase_name(move->phase), "slot_count", slots, "done",
                     number(taker->done), "total", number(taker->total));
}

static bool group_is_settled(const struct rkv_cluster_view *view,
                             const struct rkv_replica_group *group)
{
    const struct rkv_presence *primary =
        rkv_cluster_in_sync(view, &group->replicas[group->primary]);
    bool settled = group->successor < 0 && primary && strcmp(primary->state, "serving") == 0;
    for (const struct rkv_replica *replica = group->replicas;
         replica < group->replicas + group->count; replica++) {
        /* A replica is not ready until it has read that it is in sync. */
        const struct rkv_presence *in_sync = rkv_cluster_in_sync(view, replica);
        settled &= in_sync ? strcmp(in_sync->state, "catching-up") != 0
                           : !rkv_cluster_presence(view, replica->address);
    }
    return settled;
}

static bool group_is_healthy(const struct rkv_cluster_view *view,
                             const struct rkv_replica_group *group)
{
    bool healthy = group->count >= copies_required(view, group);
    for (const struct rkv_replica *replica = group->replicas;
         replica < group->replicas + group->count; replica++) {
        const struct rkv_presence *in_sync = rkv_cluster_in_sync(view, replica);
        healthy &= in_sync && strcmp(in_sync->state, "failed") != 0;
    }
    return healthy;
}

char *rkv_status_report(const struct rkv_cluster_view *view, struct rkv_plan *plan,
                        const char *etcd_fault)
{
    struct rkv_cluster_config *config = &plan->config;
    json_t *groups = json_array(), *spares = json_array();
    bool settled = config->count && config->move.phase == RKV_MOVE_NONE &&
                   memcmp(config->owners, config->goals, sizeof config->goals) == 0;
    bool healthy = !*etcd_fault;
    for (unsigned i = 0; i < config->count; i++) {
        healthy &= group_is_healthy(view, &config->groups[i]);
        rkv_json_append(&groups, group_json(view, config, &config->groups[i]));
        settled &= group_is_settled(view, &config->groups[i]);
    }
    for (unsigned i = 0; i < view->count; i++) {
        const struct rkv_presence *presence = &view->presences[i];
        if (!rkv_cluster_group_of(config, presence->address, NULL))
            rkv_json_append(&spares, server_json(presence->address, "spare", false, presence));
    }
    return rkv_json_finish(json_pack(
        "{sI sI so so so sb sb so ss* so*}", "epoch", number(config->epoch), "lease_ms",
        number(config->lease_ms), "shards", groups, "move", move_json(view, config), "spares",
        spares, "settled", settled, "healthy", settled && healthy, "etcd_trouble",
        rkv_json_printable(etcd_fault), "message", *plan->message ? plan->message : NULL, "again",
        plan->again ? json_true() : NULL));
}
