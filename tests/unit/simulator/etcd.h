/* etcd: one linearizable store. A request may be lost, or carried out long after its sender has
 * given up, and so may its reply. */
#ifndef RKV_TESTS_SIMULATOR_ETCD_H
#define RKV_TESTS_SIMULATOR_ETCD_H

#include "tests/unit/simulator/world.h"

struct etcd {
    struct rkv_cluster_config config;
    int64_t revision, config_revision;
    struct registration {
        struct rkv_presence presence;
        int64_t revision;
        uint64_t ttl_ns, expires_ns;
    } registrations[SERVERS];        /* by address, as is the next */
    int64_t added_revision[SERVERS]; /* when each was last given to a place in a shard */

    /* For each shard in turn: the boot that a command made its primary after that run had ended. */
    uint64_t ended_boots[256];

    uint64_t down_until_ns;
    uint64_t flaky_until_ns;     /* writes and their replies are often lost or late */
    uint64_t compacted_until_ns; /* a writer cannot learn whether its edit was stored */

    /* If set, it is called as a server sends an edit, and returns how long to hold that up. */
    uint64_t (*ambush)(struct server *server, const struct rkv_cluster_config *edit);
};

extern struct etcd etcd;

/* What was stored, in all worlds so far. */
struct etcd_counts {
    uint64_t failovers, handovers, forced, moves, challenges_answered;
};
extern struct etcd_counts etcd_counts;

void etcd_begin(void);
void etcd_run(void);

/* Sends the server's action. If an answer comes in time, it sets `outcome` and wakes the member. */
void etcd_call(struct server *server);
void etcd_withdraw(const struct server *server);

/* Plans an operator's command, and sends its edit. Returns whether there was one. */
bool etcd_order(const struct rkv_admin_command *command);

#endif
