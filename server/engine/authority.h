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

    _Atomic uint64_t former_readers_ns; /* the end of the read leases from a term that is over */

    /* For clients that ask to read from replicas. */
    struct rkv_replica_authority {
        _Atomic uint64_t in_sync_ns; /* when it sent a read to etcd that found it in sync; or 0 */
        _Atomic uint64_t until_ns;   /* a lease after that */
        atomic_bool slots[RKV_SLOTS];
        /* Any thread raises these. */
        _Atomic uint64_t barred_ns;  /* only a later `in_sync_ns` counts */
        _Atomic uint64_t readers_ns; /* the end of the last read lease that it granted */
    } replica;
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

/* Whether a client may still take the arena for a primary's, though this server has been deposed.
 * Nothing new may enter it meanwhile. */
bool rkv_authority_has_former_readers(const struct rkv_authority *authority);

/* ---- As a replica */

/* For how long a client may trust the arena for one shard of the map with this epoch. */
struct rkv_replica_lease {
    uint32_t ms, epoch;
    unsigned shard;
};

/* Whether it may answer a client that reads from replicas. An empty key stands for its shard. */
bool rkv_authority_allows_replica_read(const struct rkv_authority *authority, struct rkv_bytes key);

/* For how long, up to `most_ns`, such a client may read the arena by itself. */
uint64_t rkv_authority_grant_replica_lease_ns(struct rkv_authority *authority, uint64_t most_ns);

/* Refuses those clients, until etcd has called it in sync a while from now. Returns whether the
 * last of their leases has ended. */
bool rkv_authority_dismiss_readers(struct rkv_authority *authority);

#endif
