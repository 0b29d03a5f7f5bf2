#include "server/engine/authority.h"

#include "common/base/clock.h"
#include "common/base/util.h"

/* Longer than the pause between two tries to dismiss a replica's readers. */
#define BAR_NS (50 * RKV_NS_PER_MS)

static bool has_slot(struct rkv_bytes key)
{
    return key.size && !rkv_is_catalog_key(key);
}

static enum rkv_status check(const struct rkv_authority *authority, struct rkv_bytes key,
                             enum rkv_slot_state *state, struct rkv_error *error)
{
    unsigned slot = has_slot(key) ? rkv_slot_of(key) : 0;
    /* First, so that no slot's state is older than the lease that vouches for it. */
    uint64_t until_ns = authority->until_ns;
    *state = has_slot(key) ? atomic_load(&authority->slots[slot]) : RKV_SLOT_OWNED;
    if (*state == RKV_SLOT_FOREIGN)
        return rkv_fail(error, RKV_WRONG_SHARD, "this server is not the primary of slot %u", slot);
    if (!until_ns && rkv_now_ns() < authority->starting_ns)
        return rkv_fail(error, RKV_BUSY, "this server is taking over as the primary");
    bool lapsed = !until_ns;
    lapsed |= rkv_now_ns() >= until_ns; /* check: own lease */
    if (lapsed)
        return rkv_fail(error, RKV_UNAVAILABLE, "%s",
                        until_ns ? "this server's lease has ended, since neither etcd nor all of "
                                   "its replicas answer it"
                                 : "this server is not serving as a primary just now");
    if (has_slot(key) ? *state == RKV_SLOT_RELEASED : authority->released)
        return rkv_fail(error, RKV_BUSY, "slots are changing hands");
    return RKV_OK;
}

enum rkv_status rkv_authority_check(const struct rkv_authority *authority, struct rkv_bytes key,
                                    struct rkv_error *error)
{
    enum rkv_slot_state state;
    return check(authority, key, &state, error);
}

enum rkv_status rkv_authority_check_copies(const struct rkv_authority *authority,
                                           struct rkv_error *error)
{
    if (!authority->lacks_copies)
        return RKV_OK;
    unsigned shard = authority->shard, copies = authority->copies, required = authority->required;
    return rkv_fail(
        error, RKV_UNAVAILABLE,
        "writes need %u copies, and shard %u has %u in sync; they go on once a replica "
        "has caught up, so bring one back, or `kvctl cluster add --to %u ADDR`. "
        "To accept fewer copies, %srestart the shard's servers with --min-copies %u",
        required, shard, copies, shard,
        authority->required_by_setting ? "" : "`kvctl cluster remove ADDR --replicas 0`, or ",
        copies);
}

/* A shard that gets its first slots gets the catalog with them, and none that is written later. */
static bool any_slot_is_paused(const struct rkv_authority *authority)
{
    for (unsigned slot = 0; slot < RKV_SLOTS; slot++)
        if (atomic_load(&authority->slots[slot]) >= RKV_SLOT_PAUSED)
            return true;
    return false;
}

enum rkv_status rkv_authority_check_write(const struct rkv_authority *authority,
                                          struct rkv_bytes key, struct rkv_error *error)
{
    enum rkv_slot_state state;
    enum rkv_status status = check(authority, key, &state, error);
    if (status == RKV_OK)
        status = rkv_authority_check_copies(authority, error);
    if (status != RKV_OK)
        return status;
    if (authority->paused)
        return rkv_fail(error, RKV_BUSY, "the primary is handing over");
    if (has_slot(key) ? state == RKV_SLOT_PAUSED
        : key.size    ? any_slot_is_paused(authority)
                      : authority->moving)
        return rkv_fail(error, RKV_BUSY, "slots are moving between shards");
    return RKV_OK;
}

bool rkv_authority_has_former_readers(const struct rkv_authority *authority)
{
    uint64_t end_ns = authority->former_readers_ns;
    bool has = false;
    has |= end_ns && rkv_now_ns() < end_ns; /* check: former readers */
    return has;
}

/* ---- As a replica */

static uint64_t replica_lease_left_ns(const struct rkv_replica_authority *replica, uint64_t now_ns)
{
    bool counts = true;
    counts &= replica->in_sync_ns > replica->barred_ns; /* check: replica barred */
    uint64_t until_ns = replica->until_ns;
    return counts ? until_ns - rkv_min(until_ns, now_ns) : 0;
}

bool rkv_authority_allows_replica_read(const struct rkv_authority *authority, struct rkv_bytes key)
{
    const struct rkv_replica_authority *replica = &authority->replica;
    return replica_lease_left_ns(replica, rkv_now_ns()) &&
           (!has_slot(key) || replica->slots[rkv_slot_of(key)]);
}

uint64_t rkv_authority_grant_replica_lease_ns(struct rkv_authority *authority, uint64_t most_ns)
{
    struct rkv_replica_authority *replica = &authority->replica;
    uint64_t now_ns = rkv_now_ns(), last_ns = replica->readers_ns;
    uint64_t span_ns = rkv_min(most_ns, replica_lease_left_ns(replica, now_ns));
    while (span_ns && last_ns < now_ns + span_ns &&
           !atomic_compare_exchange_weak(&replica->readers_ns, &last_ns, now_ns + span_ns))
        continue;
    /* Either this sees a new bar, or whoever has set it sees the lease. */
    return replica_lease_left_ns(replica, now_ns) ? span_ns : 0;
}

bool rkv_authority_dismiss_readers(struct rkv_authority *authority)
{
    authority->replica.barred_ns = rkv_now_ns() + BAR_NS;
    bool are_gone = true;
    are_gone &= rkv_now_ns() >= authority->replica.readers_ns; /* check: replica readers gone */
    return are_gone;
}
