/* A member's decisions, as a function from the outcome of one action to the next action. It does no
 * I/O, never waits, and starts no thread. It only reads the clock, and reads and sets what the log,
 * the cache and the replication worker keep in memory. member.c carries the actions out, and so
 * does the simulator in tests/unit/simulator/. */
#ifndef RKV_SERVER_CLUSTER_DECIDER_H
#define RKV_SERVER_CLUSTER_DECIDER_H

#include "server/cluster/member/assignment.h"
#include "server/cluster/member/failover.h"
#include "server/cluster/member/health.h"
#include "server/cluster/member/presence.h"
#include "server/cluster/member/primary.h"

/* In the order of a turn. The calls to etcd are those of etcd/registry.h, with their statuses. */
enum rkv_action_kind {
    RKV_ACTION_SLEEP,         /* until `due_ns`; after an alert, only until `earliest_ns` */
    RKV_ACTION_READ,          /* etcd into the turn's view, with the presences of `addresses` */
    RKV_ACTION_SAVE_IDENTITY, /* durably */
    RKV_ACTION_SWAP,          /* the turn's draft for its view's cluster config */
    RKV_ACTION_RENEW,         /* the presence's lease in etcd */
    RKV_ACTION_ANNOUNCE,      /* `presence`, for `ttl_s` */
    RKV_ACTION_STOP,          /* the server is stopping, and has nothing left to hand over */
};

struct rkv_member_action {
    enum rkv_action_kind kind;
    uint64_t earliest_ns, due_ns;
    unsigned timeout_ms; /* of a call to etcd */
    const char *addresses[RKV_COPIES_MAX + 1];
    unsigned address_count; /* 0 for every server */
    struct rkv_node_identity identity;
    struct rkv_presence presence;
    unsigned ttl_s;
};

struct rkv_decider {
    struct rkv_turn turn;
    struct rkv_shard_assignment assignment;
    struct rkv_announcer announcer;
    struct rkv_failover_state failover;
    struct rkv_primary primary;
    struct rkv_ownership ownership;
    struct rkv_health health;
    struct rkv_member_action action; /* the latest */
    uint64_t began_ns;               /* of this turn */
    uint64_t calm_ns;                /* when a turn last ended with no hurry for the next */
    uint64_t stop_by_ns;             /* 0 until it has seen that the server is stopping */
};

/* It starts as zeros. The caller then gives the turn its disk, engine, progress and worker, and
 * loads the assignment. */
void rkv_decider_init(struct rkv_decider *decider, const struct rkv_config *settings,
                      const char *address, uint64_t boot);

/* `status` and `error` are the last action's outcome; at first, RKV_OK. */
const struct rkv_member_action *rkv_decide(struct rkv_decider *decider, enum rkv_status status,
                                           const struct rkv_error *error);

#endif
