/* What a member of an etcd cluster may answer for just now. The member's thread sets it, and any
 * thread reads it with no lock. */
#ifndef RKV_SERVER_STORE_AUTHORITY_H
#define RKV_SERVER_STORE_AUTHORITY_H

#include <stdatomic.h>
#include <stdbool.h>

#include "common/base/error.h"
#include "common/cluster/slot.h"
#include "common/format/namespace.h"

enum rkv_slot_state {
    RKV_SLOT_FOREIGN,
    RKV_SLOT_OWNED,
    RKV_SLOT_PAUSED,   /* owned, but changing hands: writes wait */
    RKV_SLOT_RELEASED, /* it may be another's by now: reads wait too */
};

/* It starts as zeros. */
struct rkv_authority {
    _Atomic uint64_t until_ns;    /* the end of the lease; 0 unless it is a primary that serves */
    _Atomic uint64_t yielded_ns;  /* until then, whoever gained its slots may not have heard */
    atomic_bool paused;           /* every write waits */
    atomic_bool released;         /* some slots are, so a request for the whole shard waits */
    _Atomic uint64_t starting_ns; /* until then, requests wait for a new primary to serve */
    atomic_bool moving;           /* slots are coming or going, so a flush must wait */
    atomic_bool lacks_copies;     /* every write is refused; the rest is for saying why */
    _Atomic unsigned shard, copies, required;
    _Atomic uint32_t revocations;     /* times that it has stopped being a primary */
    bool required_by_setting;         /* by --min-copies, and not by the shard having replicas */
    _Atomic uint8_t slots[RKV_SLOTS]; /* enum rkv_slot_state */
};

static inline bool rkv_authority_owns(const struct rkv_authority *authority, struct rkv_bytes key)
{
    return atomic_load(&authority->slots[rkv_slot_of(key)]) != RKV_SLOT_FOREIGN ||
           rkv_is_catalog_key(key);
}

/* An empty key, or the catalog's, stands for the whole shard. RKV_WRONG_SHARD, RKV_UNAVAILABLE
 * without a lease, or RKV_BUSY if it must wait. */
enum rkv_status rkv_authority_check(const struct rkv_authority *authority, struct rkv_bytes key,
                                    struct rkv_error *error);

/* RKV_UNAVAILABLE with too few copies in sync for a write, and how to get writes back. */
enum rkv_status rkv_authority_check_copies(const struct rkv_authority *authority,
                                           struct rkv_error *error);

/* As a write takes its place in the log. The same, and also RKV_UNAVAILABLE with too few copies,
 * and RKV_BUSY if it must wait. */
enum rkv_status rkv_authority_check_write(const struct rkv_authority *authority,
                                          struct rkv_bytes key, struct rkv_error *error);

#endif
