/* This server as a shard's primary. Its lease runs from when it sent a read whose answer from etcd
 * still named it. A successor is named later than that, and waits a whole lease. */
#ifndef RKV_SERVER_CLUSTER_MEMBER_PRIMARY_H
#define RKV_SERVER_CLUSTER_MEMBER_PRIMARY_H

#include "server/cluster/member/moves.h"
#include "server/runtime/thread.h"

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
    } term;

    /* Empties the cache after a term. That takes time for each key, so it has its own thread. */
    struct rkv_thread cooler;
    atomic_bool cooling;
};

/* Acts on the turn's view: it ends a term that the view does not have, publishes the map, and does
 * a primary's work if this server is one. It waits for nothing that grows with the data. */
void rkv_primary_step(struct rkv_primary *primary);

/* Logs when it starts to refuse requests for want of a lease or of copies, and when that ends. */
void rkv_primary_log_refusals(struct rkv_primary *primary);

/* Stops answering and storing, and leaves the cache as it is. For any thread, once the member's has
 * ended. */
void rkv_primary_stand_down(struct rkv_primary *primary);

/* Waits until the cache has been emptied, if that is under way. */
void rkv_primary_await_cooling(struct rkv_primary *primary);

#endif
