#include "server/engine/authority.h"

#include "common/base/clock.h"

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
