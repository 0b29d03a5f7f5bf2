/* What a node does besides when its server is a member of an etcd cluster: it renews the read
 * lease, fetches the map, sends again what was refused, and notices silence. */
#ifndef RKV_CLIENT_UPKEEP_H
#define RKV_CLIENT_UPKEEP_H

#include "client/node/requests.h"

struct rkv_upkeep {
    /* The router sets these. */
    bool on;
    bool alone;                 /* so a key of another shard is an error */
    unsigned shard;             /* whose primary this is, or RKV_NO_SHARD */
    uint32_t epoch;             /* of the router's map */
    bool confirmed;             /* on this connection, the server has said the same of both */
    bool stale;                 /* some of its writes are now another's, so it sends no more */
    uint64_t leave_by_ns;       /* once deposed: when replies are no longer waited for; else 0 */
    bool wants_map;             /* it dials for that, if need be */
    uint64_t searched_until_ns; /* till then the router knows that the others have no newer map */

    /* The router clears these. */
    bool news;       /* the server has given its map, which is session.cluster */
    bool unsorted;   /* its queues may hold another's tasks */
    bool distressed; /* a primary is not serving, so another member may know better */

    bool doubted;            /* it has long been idle, so no write goes until the server is heard */
    bool paused;             /* by a refusal: no write goes until the map has come, and retry_ns */
    struct rkv_list refused; /* reads that wait for the same */
    uint64_t retry_ns, pause_ns;
    struct rkv_error refusal; /* the latest */

    unsigned lease_misses; /* pings in a row that brought none, a denial counting twice */
    uint64_t renew_ns;
    uint64_t nudge_ns;       /* when to ping a server that keeps tasks waiting; 0 if not yet set */
    uint64_t quiet_since_ns; /* 0 unless it owes an answer */
    uint64_t heard_ns;       /* when it last gave its map */
    uint64_t active_ns;      /* when it last gave anything */
    uint64_t stepped_ns, dialled_ns;
    uint64_t failing_since_ns; /* 0 while it serves */
};

/* For the router: the node's part in a new map, and whether its server's own word agrees. */
void rkv_upkeep_place(struct rkv_node *node, uint32_t epoch, unsigned shard, uint64_t now_ns);
void rkv_upkeep_confirm(struct rkv_node *node, bool agrees);

/* Whether the server has refused a request of late. `refusal` then says why. */
bool rkv_upkeep_refusing(const struct rkv_upkeep *upkeep, uint64_t now_ns);

/* ---- For the rest of the node */

/* The connection has been made, or dropped. */
void rkv_upkeep_reset(struct rkv_node *node);

/* In a step: after the replies. Returns whether lookups may begin; if not, they wait or ask. */
bool rkv_upkeep_prepare(struct rkv_node *node, uint64_t now_ns);

/* At a step's end, connected or not. It may drop the connection. */
void rkv_upkeep_review(struct rkv_node *node, uint64_t now_ns);

uint64_t rkv_upkeep_wake_ns(const struct rkv_node *node);

/* For a failure's reply. True if the slot's task has been taken back, to be sent again. */
bool rkv_upkeep_take_refusal(struct rkv_node *node, struct rkv_slot *slot, enum rkv_status status,
                             const struct rkv_error *why);

void rkv_upkeep_take_lease(struct rkv_node *node, const struct rkv_frame_header *pong,
                           uint64_t sent_ns);

static inline bool rkv_upkeep_holds_writes(const struct rkv_upkeep *upkeep)
{
    return upkeep->doubted || upkeep->paused || upkeep->stale || upkeep->wants_map;
}

#endif
