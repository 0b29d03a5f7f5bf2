#include "server/cluster/member/ownership.h"

#include "server/runtime/thread.h"

#define YIELD_MS_MAX 1000

void rkv_ownership_init(struct rkv_ownership *ownership, const struct rkv_config *settings)
{
    ownership->authority.required_by_setting = settings->min_copies;
    rkv_mutex_init(&ownership->mutex);
}

/* Before a slot turns foreign. Its new owner reads etcd several times within this. */
static void yield_slots(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    ownership->authority.yielded_ns =
        rkv_now_ns() + rkv_min(rkv_turn_lease_ns(turn) / 3, YIELD_MS_MAX * RKV_NS_PER_MS);
}

/* Notes the slots that have changed hands. */
static void compare_slots(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    bool lost = false;
    if (rkv_now_ns() >= ownership->gained_ns)
        memset(ownership->gained, 0, sizeof ownership->gained);
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        bool has = turn->view.config.owners[slot] == turn->group->id;
        if (has == (ownership->authority.slots[slot] != RKV_SLOT_FOREIGN))
            continue;
        lost |= !has;
        ownership->gained[slot] = has;
        if (has)
            ownership->gained_ns = rkv_turn_leases_end_ns(turn);
    }
    if (lost) {
        ownership->lost_ns = rkv_turn_leases_end_ns(turn);
        yield_slots(ownership, turn);
    }
    /* Warming loads no foreign keys, so it waits until the disk has none that matter. */
    if (lost || rkv_turn_is_importing(turn))
        rkv_engine_stop_warming(turn->engine);
}

static enum rkv_slot_state state_of(const struct rkv_ownership *ownership,
                                    const struct rkv_turn *turn, unsigned slot)
{
    const struct rkv_move *move = &turn->view.config.move;
    if (!ownership->leads || !ownership->shard_slots[slot])
        return RKV_SLOT_FOREIGN;
    bool frozen = ownership->frozen && ownership->frozen == move->attempt && move->slots[slot] &&
                  move->from == turn->group->id;
    return frozen || ownership->gained[slot] ? RKV_SLOT_PAUSED : RKV_SLOT_OWNED;
}

static void set_write_rules(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    struct rkv_authority *authority = &ownership->authority;
    const struct rkv_replica_group *group = turn->group;
    const struct rkv_move *move = &turn->view.config.move;
    authority->moving =
        rkv_now_ns() < ownership->gained_ns ||
        (move->phase != RKV_MOVE_NONE && (move->from == group->id || move->to == group->id));
    authority->paused = group->successor >= 0;
    authority->shard = group->id;
    authority->copies = rkv_group_copies(group);
    authority->required = rkv_group_copies_required(group, (unsigned)turn->settings->min_copies);
    authority->lacks_copies = authority->copies < authority->required;
}

void rkv_ownership_publish(struct rkv_ownership *ownership, const struct rkv_turn *turn, bool leads)
{
    const struct rkv_cluster_view *view = &turn->view;
    bool is_new = ownership->revision != view->revision;
    if (is_new && view->revision)
        rkv_cluster_map(&view->config, turn->address, turn->boot, &ownership->next);
    else if (is_new)
        ownership->next.map.epoch = 0;
    ownership->revision = view->revision;
    if (ownership->leads)
        compare_slots(ownership, turn);
    ownership->leads |= leads;

    rkv_lock(&ownership->mutex);
    if (is_new)
        ownership->membership = ownership->next;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        ownership->shard_slots[slot] = turn->group && view->config.owners[slot] == turn->group->id;
        uint8_t state = (uint8_t)state_of(ownership, turn, slot);
        if (ownership->authority.slots[slot] != state)
            ownership->authority.slots[slot] = state;
    }
    ownership->in_sync = rkv_turn_is_in_sync(turn);
    if (ownership->leads)
        set_write_rules(ownership, turn);
    rkv_unlock(&ownership->mutex);
}

void rkv_ownership_extend_lease(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    ownership->authority.until_ns = turn->view.asked_ns + rkv_turn_lease_ns(turn);
}

void rkv_ownership_freeze(struct rkv_ownership *ownership, const struct rkv_turn *turn,
                          uint64_t attempt)
{
    ownership->frozen = attempt;
    rkv_ownership_publish(ownership, turn, true);
}

void rkv_ownership_revoke(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    yield_slots(ownership, turn);
    rkv_lock(&ownership->mutex);
    ownership->authority.revocations++;
    ownership->authority.until_ns = 0;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        ownership->authority.slots[slot] = RKV_SLOT_FOREIGN;
    ownership->authority.lacks_copies = false;
    rkv_unlock(&ownership->mutex);
    ownership->leads = false;
    ownership->frozen = ownership->lost_ns = ownership->gained_ns = 0;
    memset(ownership->gained, 0, sizeof ownership->gained);
}

uint32_t rkv_ownership_lease_ms(struct rkv_ownership *ownership, uint32_t *epoch)
{
    rkv_lock(&ownership->mutex);
    uint64_t until_ns = ownership->authority.until_ns;
    *epoch = ownership->membership.map.epoch;
    rkv_unlock(&ownership->mutex);
    uint64_t left_ns = until_ns - rkv_min(until_ns, rkv_now_ns());
    return (uint32_t)((left_ns - left_ns / RKV_LEASE_DRIFT_PARTS) / RKV_NS_PER_MS);
}

bool rkv_ownership_shard_slots(struct rkv_ownership *ownership, bool slots[RKV_SLOTS])
{
    rkv_lock(&ownership->mutex);
    memcpy(slots, ownership->shard_slots, sizeof ownership->shard_slots);
    bool in_sync = ownership->in_sync;
    rkv_unlock(&ownership->mutex);
    return in_sync;
}
