/* This server as a shard's primary. Its lease runs from when it sent a read whose answer from etcd
 * named it unchallenged, or from when all of its replicas last promised not to take over. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_PRIMARY_H
#define RKV_SERVER_CLUSTER_MEMBER_PRIMARY_H

#include "server/cluster/member/moves.h"
#include "server/cluster/member/replacement.h"

struct rkv_primary {
    struct rkv_turn *turn;
    struct rkv_ownership *ownership;

    /* All zeros between terms. */
    struct rkv_term {
        uint32_t group;
        uint64_t number;
        uint64_t era;          /* 0 until it has one */
        uint64_t mark_end;     /* 0 until its first record is in the log */
        uint64_t inherited_ns; /* until then, the last primary and its readers may hold a lease */
        bool serving;
        bool lapsed, lacked_copies; /* as last logged */
        struct rkv_moves moves;
        struct rkv_replacement replacement;
    } term;
};

/* Acts on the turn's view: it ends a term that the view does not have, publishes the map, and does
 * a primary's work if this server is one. It waits for nothing that grows with the data. */
void rkv_primary_step(struct rkv_primary *primary);

/* The same in a turn in which etcd has not answered. */
void rkv_primary_step_without_etcd(struct rkv_primary *primary);

/* The turn's draft has been stored. */
void rkv_primary_note_stored(struct rkv_primary *primary);

/* Whether it serves, and has a replica to hand over to or may have done so already. */
bool rkv_primary_can_hand_over(const struct rkv_primary *primary);

/* Logs when it starts to refuse requests for want of a lease or of copies, and when that ends. */
void rkv_primary_log_refusals(struct rkv_primary *primary);

/* Stops answering and storing. For any thread, once the member's has ended. */
void rkv_primary_stand_down(struct rkv_primary *primary);

#endif
