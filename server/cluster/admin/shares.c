#include "server/cluster/admin/shares.h"

#include "common/base/util.h"

static unsigned place_of(struct rkv_cluster_config *config, uint32_t id)
{
    const struct rkv_replica_group *group = rkv_cluster_group(config, id);
    RKV_ASSERT(group);
    return (unsigned)(group - config->groups);
}

/* Once the move under way is done. */
static uint32_t next_owner(const struct rkv_cluster_config *config, unsigned slot)
{
    const struct rkv_move *move = &config->move;
    return move->phase == RKV_MOVE_COPYING && move->slots[slot] ? move->to : config->owners[slot];
}

static void count_goals(const struct rkv_cluster_config *config, unsigned held[RKV_SHARDS_MAX])
{
    for (unsigned i = 0; i < config->count; i++)
        held[i] = rkv_slots_count(config->goals, config->groups[i].id);
}

/* Raises the smallest quota by one until every slot is in one. Of equals, the replica group that
 * holds more goes first, since it may then keep a slot. */
static void fill_quotas(const struct rkv_cluster_config *config,
                        const unsigned held[RKV_SHARDS_MAX], unsigned quotas[RKV_SHARDS_MAX])
{
    unsigned given = 0;
    for (unsigned i = 0; i < config->count; i++)
        given += quotas[i];
    for (; given < RKV_SLOTS; given++) {
        unsigned best = config->count;
        for (unsigned i = 0; i < config->count; i++)
            if (!config->groups[i].leaving && (best == config->count || quotas[i] < quotas[best] ||
                                               (quotas[i] == quotas[best] && held[i] > held[best])))
                best = i;
        RKV_ASSERT(best < config->count);
        quotas[best]++;
    }
}

/* Each replica group over its quota gives up its highest slots, in runs, so the map stays short. */
static void meet_quotas(struct rkv_cluster_config *config, unsigned held[RKV_SHARDS_MAX],
                        const unsigned quotas[RKV_SHARDS_MAX])
{
    unsigned taker = 0;
    for (unsigned slot = RKV_SLOTS; slot-- > 0;) {
        unsigned giver = place_of(config, config->goals[slot]);
        if (held[giver] <= quotas[giver])
            continue;
        while (taker < config->count && held[taker] >= quotas[taker])
            taker++;
        RKV_ASSERT(taker < config->count);
        config->goals[slot] = config->groups[taker].id;
        held[giver]--;
        held[taker]++;
    }
}

void rkv_shares_deal(struct rkv_cluster_config *config)
{
    for (unsigned i = 0, slot = 0; i < config->count; i++)
        while (slot < ((i + 1) * RKV_SLOTS + config->count / 2) / config->count)
            config->goals[slot++] = config->groups[i].id;
}

void rkv_shares_even_out(struct rkv_cluster_config *config)
{
    unsigned held[RKV_SHARDS_MAX] = {0}, quotas[RKV_SHARDS_MAX] = {0};
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        config->goals[slot] = next_owner(config, slot);
    count_goals(config, held);
    fill_quotas(config, held, quotas);
    meet_quotas(config, held, quotas);
}

void rkv_shares_drain(struct rkv_cluster_config *config)
{
    unsigned held[RKV_SHARDS_MAX] = {0}, quotas[RKV_SHARDS_MAX] = {0};
    /* A slot that has yet to set out for such a replica group stays where it is. */
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (config->groups[place_of(config, config->goals[slot])].leaving)
            config->goals[slot] = next_owner(config, slot);
    count_goals(config, held);
    for (unsigned i = 0; i < config->count; i++)
        quotas[i] = config->groups[i].leaving ? 0 : held[i];
    fill_quotas(config, held, quotas);
    meet_quotas(config, held, quotas);
}
