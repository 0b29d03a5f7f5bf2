#include "server/cluster/member/ownership.h"

#include "server/runtime/thread.h"
#include "server/storage/copies.h"

#define YIELD_MS_MAX 1000

/* A flush, and a change of the namespaces, wait for the leases of a replica's readers. */
#define REPLICA_LEASE_NS_MAX (250 * RKV_NS_PER_MS)

void rkv_ownership_init(struct rkv_ownership *ownership, const struct rkv_config *settings)
{
    ownership->authority.required_by_setting = settings->min_copies;
    rkv_mutex_init(&ownership->mutex);
}

/* ---- Slots */

/* Before a slot turns foreign. Its new owner reads etcd more than once within this. */
static void note_yielded(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    ownership->authority.yielded_ns =
        rkv_now_ns() + rkv_min(rkv_turn_lease_ns(turn) / 2, YIELD_MS_MAX * RKV_NS_PER_MS);
}

static void note_lost_slots(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    bool lost = false;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        lost |= ownership->shard_slots[slot] && turn->view.config.owners[slot] != turn->group->id;
    if (lost) {
        ownership->lost_ns = rkv_turn_lease_end_ns(turn, rkv_now_ns());
        note_yielded(ownership, turn);
    }
}

static enum rkv_slot_state state_of(const struct rkv_ownership *ownership,
                                    const struct rkv_turn *turn, unsigned slot)
{
    const struct rkv_move *move = &turn->view.config.move;
    if (!ownership->leads || !ownership->shard_slots[slot])
        return RKV_SLOT_FOREIGN;
    if (ownership->yield < RKV_YIELD_PAUSED ||
        (ownership->attempt && (ownership->attempt != move->attempt || !move->slots[slot])))
        return RKV_SLOT_OWNED;
    return ownership->yield == RKV_YIELD_PAUSED ? RKV_SLOT_PAUSED : RKV_SLOT_RELEASED;
}

static void set_write_rules(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    struct rkv_authority *authority = &ownership->authority;
    const struct rkv_replica_group *group = turn->group;
    const struct rkv_move *move = &turn->view.config.move;
    authority->moving =
        move->phase != RKV_MOVE_NONE && (move->from == group->id || move->to == group->id);
    authority->paused = ownership->yield >= RKV_YIELD_PAUSED && !ownership->attempt;
    authority->released = ownership->yield == RKV_YIELD_RELEASED;
    authority->shard = group->id;
    authority->copies = rkv_group_copies(group);
    authority->required = rkv_group_copies_required(group, (unsigned)turn->settings->min_copies);
    authority->lacks_copies = authority->copies < authority->required;
}

/* etcd's answer shows that this replica had every write that was acknowledged before the question.
 * Its slots change first, so that a lease never vouches for older ones. */
static void set_replica_authority(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    struct rkv_replica_authority *replica = &ownership->authority.replica;
    bool serves = turn->group && !rkv_turn_is_primary(turn);
    serves &= ownership->in_sync; /* check: replica in sync */
    ownership->replicated_shard = RKV_NO_SHARD;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        bool has = serves && ownership->shard_slots[slot];
        if (replica->slots[slot] != has)
            replica->slots[slot] = has;
        if (has)
            ownership->replicated_shard = ownership->membership.map.owners[slot];
    }
    serves &= ownership->replicated_shard != RKV_NO_SHARD;
    replica->until_ns = serves ? turn->view.asked_ns + rkv_turn_lease_ns(turn) : 0;
    replica->in_sync_ns = serves ? turn->view.asked_ns : 0;
}

/* Under the mutex. */
static void set_authority(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++) {
        ownership->shard_slots[slot] =
            turn->group && turn->view.config.owners[slot] == turn->group->id;
        uint8_t state = (uint8_t)state_of(ownership, turn, slot);
        if (ownership->authority.slots[slot] != state)
            ownership->authority.slots[slot] = state;
    }
    if (ownership->leads)
        set_write_rules(ownership, turn);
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
        note_lost_slots(ownership, turn);
    ownership->leads |= leads;

    rkv_lock(&ownership->mutex);
    if (is_new)
        ownership->membership = ownership->next;
    ownership->in_sync = rkv_turn_is_in_sync(turn);
    set_authority(ownership, turn);
    set_replica_authority(ownership, turn);
    rkv_unlock(&ownership->mutex);
}

bool rkv_ownership_shard_slots(struct rkv_ownership *ownership, bool slots[RKV_SLOTS])
{
    rkv_lock(&ownership->mutex);
    memcpy(slots, ownership->shard_slots, sizeof ownership->shard_slots);
    bool in_sync = ownership->in_sync;
    rkv_unlock(&ownership->mutex);
    return in_sync;
}

/* ---- Giving them up */

static void set_yield(struct rkv_ownership *ownership, const struct rkv_turn *turn,
                      enum rkv_yield yield)
{
    rkv_lock(&ownership->mutex);
    ownership->yield = yield;
    set_authority(ownership, turn);
    rkv_unlock(&ownership->mutex);
}

bool rkv_ownership_pause(struct rkv_ownership *ownership, struct rkv_turn *turn, uint64_t attempt)
{
    if (ownership->yield == RKV_YIELD_NONE || ownership->attempt != attempt) {
        ownership->attempt = attempt;
        set_yield(ownership, turn, RKV_YIELD_DRAINING);
    }
    /* No thread changes `readers_ns` from here on. */
    bool has_readers = false;
    has_readers |= rkv_now_ns() < ownership->readers_ns; /* check: readers drained */
    rkv_turn_again_by(turn, ownership->readers_ns);
    if (has_readers)
        return false;
    if (ownership->yield == RKV_YIELD_DRAINING) {
        set_yield(ownership, turn, RKV_YIELD_PAUSED);
        ownership->paused_end = rkv_disk_positions(turn->disk).appended;
    }
    return true;
}

void rkv_ownership_release(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    set_yield(ownership, turn, RKV_YIELD_RELEASED); /* check: released */
}

void rkv_ownership_resume(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    bool may_be_gone = false, in_doubt = rkv_turn_is_in_doubt(turn);
    may_be_gone |= ownership->yield == RKV_YIELD_RELEASED && in_doubt; /* check: release in doubt */
    if (ownership->yield != RKV_YIELD_NONE && !may_be_gone)
        set_yield(ownership, turn, RKV_YIELD_NONE);
}

void rkv_ownership_revoke(struct rkv_ownership *ownership, const struct rkv_turn *turn)
{
    note_yielded(ownership, turn);
    rkv_lock(&ownership->mutex);
    ownership->authority.former_readers_ns = ownership->readers_ns;
    ownership->authority.revocations++;
    ownership->authority.until_ns = 0;
    ownership->authority.starting_ns = 0;
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        ownership->authority.slots[slot] = RKV_SLOT_FOREIGN;
    ownership->authority.lacks_copies = false;
    ownership->authority.released = false;
    ownership->yield = RKV_YIELD_NONE;
    ownership->lease_ns = ownership->confirmed_ns = 0;
    rkv_unlock(&ownership->mutex);
    ownership->leads = false;
    ownership->lost_ns = 0;
}

/* ---- Leases */

/* Under the mutex. */
static void set_lease(struct rkv_ownership *ownership)
{
    uint64_t since_ns = rkv_max(ownership->confirmed_ns, ownership->promised_ns);
    ownership->authority.until_ns =
        since_ns && ownership->lease_ns
            ? rkv_min(since_ns, UINT64_MAX - ownership->lease_ns) + ownership->lease_ns
            : 0;
}

void rkv_ownership_serve(struct rkv_ownership *ownership, const struct rkv_turn *turn, bool serves)
{
    bool confirmed = true;
    confirmed &= !turn->group->challenge; /* check: no lease while challenged */
    rkv_lock(&ownership->mutex);
    ownership->lease_ns = serves ? rkv_turn_lease_ns(turn) : 0;
    if (confirmed)
        ownership->confirmed_ns = turn->view.asked_ns;
    set_lease(ownership);
    rkv_unlock(&ownership->mutex);
}

void rkv_ownership_stop_serving(struct rkv_ownership *ownership)
{
    rkv_lock(&ownership->mutex);
    ownership->lease_ns = 0;
    ownership->authority.starting_ns = 0;
    set_lease(ownership);
    rkv_unlock(&ownership->mutex);
}

void rkv_ownership_note_promises(struct rkv_ownership *ownership, uint64_t since_ns)
{
    rkv_lock(&ownership->mutex);
    ownership->promised_ns = since_ns;
    set_lease(ownership);
    rkv_unlock(&ownership->mutex);
}

/* Under the mutex. A primary with no replica has a lease with no end. */
static uint64_t lease_left_ns(const struct rkv_ownership *ownership, uint64_t now_ns)
{
    uint64_t until_ns = ownership->authority.until_ns;
    return rkv_min(until_ns - rkv_min(until_ns, now_ns), ownership->lease_ns);
}

static uint32_t client_lease_ms(uint64_t span_ns)
{
    return (uint32_t)((span_ns - span_ns / RKV_LEASE_DRIFT_PARTS) / RKV_NS_PER_MS);
}

uint32_t rkv_ownership_grant_lease_ms(struct rkv_ownership *ownership, uint32_t *epoch)
{
    rkv_lock(&ownership->mutex);
    uint64_t now_ns = rkv_now_ns(), span_ns = RKV_READ_LEASE_NS_MAX;
    span_ns = rkv_min(span_ns, lease_left_ns(ownership, now_ns)); /* check: read lease within own */
    span_ns *= ownership->yield == RKV_YIELD_NONE;
    if (span_ns)
        ownership->readers_ns = rkv_max(ownership->readers_ns, now_ns + span_ns);
    *epoch = ownership->membership.map.epoch;
    rkv_unlock(&ownership->mutex);
    return client_lease_ms(span_ns);
}

struct rkv_replica_lease rkv_ownership_grant_replica_lease(struct rkv_ownership *ownership,
                                                           const struct rkv_engine *engine)
{
    rkv_lock(&ownership->mutex);
    uint64_t span_ns =
        rkv_authority_grant_replica_lease_ns(&ownership->authority, REPLICA_LEASE_NS_MAX);
    span_ns *= !rkv_engine_is_discarding(engine);
    struct rkv_replica_lease lease = {client_lease_ms(span_ns), ownership->membership.map.epoch,
                                      ownership->replicated_shard};
    rkv_unlock(&ownership->mutex);
    return lease;
}

uint32_t rkv_ownership_lease_left_ms(struct rkv_ownership *ownership, uint32_t *epoch)
{
    rkv_lock(&ownership->mutex);
    uint64_t left_ns = lease_left_ns(ownership, rkv_now_ns());
    *epoch = ownership->membership.map.epoch;
    rkv_unlock(&ownership->mutex);
    return (uint32_t)(left_ns / RKV_NS_PER_MS);
}
