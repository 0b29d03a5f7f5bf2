#include "server/cluster/admin/shares.h"

#include "common/base/util.h"

static unsigned place_of(struct rkv_charter *charter, uint32_t id)
{
    const struct rkv_crew *crew = rkv_charter_crew(charter, id);
    RKV_ASSERT(crew);
    return (unsigned)(crew - charter->crews);
}

/* Once the move under way is done. */
static uint32_t next_owner(const struct rkv_charter *charter, unsigned slot)
{
    const struct rkv_move *move = &charter->move;
    return move->phase == RKV_MOVE_COPYING && move->slots[slot] ? move->to : charter->owners[slot];
}

static void count_goals(const struct rkv_charter *charter, unsigned held[RKV_SHARDS_MAX])
{
    for (unsigned i = 0; i < charter->count; i++)
        held[i] = rkv_slots_count(charter->goals, charter->crews[i].id);
}

/* Raises the smallest quota by one until every slot is in one. Of equals, the crew that holds more
 * goes first, since it may then keep a slot. */
static void fill_quotas(const struct rkv_charter *charter, const unsigned held[RKV_SHARDS_MAX],
                        unsigned quotas[RKV_SHARDS_MAX])
{
    unsigned given = 0;
    for (unsigned i = 0; i < charter->count; i++)
        given += quotas[i];
    for (; given < RKV_SLOTS; given++) {
        unsigned best = charter->count;
        for (unsigned i = 0; i < charter->count; i++)
            if (!charter->crews[i].leaving && (best == charter->count || quotas[i] < quotas[best] ||
                                               (quotas[i] == quotas[best] && held[i] > held[best])))
                best = i;
        RKV_ASSERT(best < charter->count);
        quotas[best]++;
    }
}

/* Each crew over its quota gives up its highest slots, in runs, so the map stays short. */
static void meet_quotas(struct rkv_charter *charter, unsigned held[RKV_SHARDS_MAX],
                        const unsigned quotas[RKV_SHARDS_MAX])
{
    unsigned taker = 0;
    for (unsigned slot = RKV_SLOTS; slot-- > 0;) {
        unsigned giver = place_of(charter, charter->goals[slot]);
        if (held[giver] <= quotas[giver])
            continue;
        while (taker < charter->count && held[taker] >= quotas[taker])
            taker++;
        RKV_ASSERT(taker < charter->count);
        charter->goals[slot] = charter->crews[taker].id;
        held[giver]--;
        held[taker]++;
    }
}

void rkv_shares_deal(struct rkv_charter *charter)
{
    for (unsigned i = 0, slot = 0; i < charter->count; i++)
        while (slot < ((i + 1) * RKV_SLOTS + charter->count / 2) / charter->count)
            charter->goals[slot++] = charter->crews[i].id;
}

void rkv_shares_even_out(struct rkv_charter *charter)
{
    unsigned held[RKV_SHARDS_MAX] = {0}, quotas[RKV_SHARDS_MAX] = {0};
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        charter->goals[slot] = next_owner(charter, slot);
    count_goals(charter, held);
    fill_quotas(charter, held, quotas);
    meet_quotas(charter, held, quotas);
}

void rkv_shares_drain(struct rkv_charter *charter)
{
    unsigned held[RKV_SHARDS_MAX] = {0}, quotas[RKV_SHARDS_MAX] = {0};
    /* A slot that has yet to set out for such a crew stays where it is. */
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (charter->crews[place_of(charter, charter->goals[slot])].leaving)
            charter->goals[slot] = next_owner(charter, slot);
    count_goals(charter, held);
    for (unsigned i = 0; i < charter->count; i++)
        quotas[i] = charter->crews[i].leaving ? 0 : held[i];
    fill_quotas(charter, held, quotas);
    meet_quotas(charter, held, quotas);
}
