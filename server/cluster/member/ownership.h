/* Which slots this server answers for, and until when: the map that clients get, and the authority
 * that the engine checks. The member's thread changes them together. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_OWNERSHIP_H
#define RKV_SERVER_CLUSTER_MEMBER_OWNERSHIP_H

#include "server/cluster/member/turn.h"

struct rkv_ownership {
    struct rkv_authority authority;

    pthread_mutex_t mutex;            /* the authority's slots change under it too */
    struct rkv_membership membership; /* with epoch 0 while there is no cluster */
    bool in_sync;
    bool shard_slots[RKV_SLOTS]; /* those of its shard, whoever is the primary */

    /* The rest is the member's thread's. */
    int64_t revision; /* of the config that `membership` is from */
    struct rkv_membership next;
    bool leads;         /* the authority has its shard's slots */
    uint64_t frozen;    /* the attempt of a move for which the moving slots take no writes, or 0 */
    uint64_t lost_ns;   /* until then, its readers may hold a lease for slots that it has lost */
    uint64_t gained_ns; /* and until then, another server's may for the slots in `gained` */
    bool gained[RKV_SLOTS];
};

/* It starts as zeros. */
void rkv_ownership_init(struct rkv_ownership *ownership, const struct rkv_config *settings);

/* Shows the view's map. With `leads`, the authority gets the shard's slots, and keeps them until
 * they are revoked. */
void rkv_ownership_publish(struct rkv_ownership *ownership, const struct rkv_turn *turn,
                           bool leads);

/* After publishing the same view: serves for a lease from when that was asked for. */
void rkv_ownership_extend_lease(struct rkv_ownership *ownership, const struct rkv_turn *turn);

/* Pauses writes to the slots of this attempt at a move. 0 lets them go on. */
void rkv_ownership_freeze(struct rkv_ownership *ownership, const struct rkv_turn *turn,
                          uint64_t attempt);

/* Ends the lease, and makes every slot foreign. */
void rkv_ownership_revoke(struct rkv_ownership *ownership, const struct rkv_turn *turn);

/* ---- For any thread */

/* As rkv_member_lease_ms(). */
uint32_t rkv_ownership_lease_ms(struct rkv_ownership *ownership, uint32_t *epoch);

/* Gives the slots of its shard, and returns whether this server is in sync. */
bool rkv_ownership_shard_slots(struct rkv_ownership *ownership, bool slots[RKV_SLOTS]);

#endif
