/* Which slots this server answers for, and until when: the map that clients get, and the authority
 * that the engine checks. The member's thread changes them together. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_OWNERSHIP_H
#define RKV_SERVER_CLUSTER_MEMBER_OWNERSHIP_H

#include "server/cluster/member/turn.h"

/* The longest lease that a client gets, and so the longest that a handover waits to begin. */
#define RKV_READ_LEASE_NS_MAX RKV_NS_PER_S

/* A primary gives slots up in these steps, so that their next owner need wait for nothing. */
enum rkv_yield {
    RKV_YIELD_NONE,
    RKV_YIELD_DRAINING, /* it grants no read leases, so clients send requests */
    RKV_YIELD_PAUSED,   /* the last of those has ended, and writes to the slots wait */
    RKV_YIELD_RELEASED, /* reads wait too, since etcd may have given the slots away */
};

struct rkv_ownership {
    struct rkv_authority authority;

    pthread_mutex_t mutex;            /* the authority changes under it too */
    struct rkv_membership membership; /* with epoch 0 while there is no cluster */
    bool in_sync;
    bool shard_slots[RKV_SLOTS]; /* those of its shard, whoever is the primary */
    unsigned replicated_shard; /* in the map, of which it is an in-sync replica; or RKV_NO_SHARD */
    enum rkv_yield yield;
    uint64_t lease_ns;     /* 0 unless it serves. The lease runs from the later of these two: */
    uint64_t confirmed_ns; /* when it sent a read to etcd, whose answer named it unchallenged */
    uint64_t promised_ns;  /* as for rkv_ownership_note_promises() */
    uint64_t readers_ns;   /* the end of the last read lease that it granted */

    /* The rest is the member's thread's. */
    int64_t revision; /* of the config that `membership` is from */
    struct rkv_membership next;
    bool leads;          /* the authority has its shard's slots */
    uint64_t attempt;    /* of the move whose slots it yields; 0 if it yields the whole shard */
    uint64_t paused_end; /* the log's position after the last write to those slots */
    uint64_t lost_ns;    /* a lease after its term began, or it last gave slots away */
};

/* It starts as zeros. */
void rkv_ownership_init(struct rkv_ownership *ownership, const struct rkv_config *settings);

/* Shows the view's map. With `leads`, the authority gets the shard's slots, and keeps them until
 * they are revoked. */
void rkv_ownership_publish(struct rkv_ownership *ownership, const struct rkv_turn *turn,
                           bool leads);

/* After publishing the same view: whether it serves, for as long as it has a lease. */
void rkv_ownership_serve(struct rkv_ownership *ownership, const struct rkv_turn *turn, bool serves);

/* For any thread, once the member's has ended. */
void rkv_ownership_stop_serving(struct rkv_ownership *ownership);

/* Goes as far as it can towards pausing writes to the slots of this attempt at a move, or with 0 to
 * all. Returns whether they are paused. */
bool rkv_ownership_pause(struct rkv_ownership *ownership, struct rkv_turn *turn, uint64_t attempt);

/* Once they are paused, and before the edit that gives them away. */
void rkv_ownership_release(struct rkv_ownership *ownership, const struct rkv_turn *turn);

/* Serves as usual again. It does nothing while the edit that followed a release is in doubt. */
void rkv_ownership_resume(struct rkv_ownership *ownership, const struct rkv_turn *turn);

/* Ends the lease, and makes every slot foreign. */
void rkv_ownership_revoke(struct rkv_ownership *ownership, const struct rkv_turn *turn);

/* ---- For any thread */

/* Every other server of the shard has made a promise since then; UINT64_MAX if there is none. */
void rkv_ownership_note_promises(struct rkv_ownership *ownership, uint64_t since_ns);

/* As rkv_member_grant_lease_ms(). */
uint32_t rkv_ownership_grant_lease_ms(struct rkv_ownership *ownership, uint32_t *epoch);

/* The same for a client that reads from replicas. */
struct rkv_replica_lease rkv_ownership_grant_replica_lease(struct rkv_ownership *ownership,
                                                           const struct rkv_engine *engine);

/* What is left of its own lease, and the map's epoch. */
uint32_t rkv_ownership_lease_left_ms(struct rkv_ownership *ownership, uint32_t *epoch);

/* Gives the slots of its shard, and returns whether this server is in sync. */
bool rkv_ownership_shard_slots(struct rkv_ownership *ownership, bool slots[RKV_SLOTS]);

#endif
