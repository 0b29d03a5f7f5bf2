/* The servers that hold copies of one shard, as the cluster config lists them. */
#ifndef RKV_SERVER_REPLICATION_GROUP_H
#define RKV_SERVER_REPLICATION_GROUP_H

#include "common/cluster/map.h"

/* One of them, which may be the primary. A boot is a random number that names one run of a server.
 */
struct rkv_replica {
    char address[RKV_SHARD_NAME_BYTES]; /* as struct rkv_shard names it */
    uint16_t resp_port;
    uint64_t boot;      /* the run that has every acknowledged write; 0 if it is not in sync */
    uint64_t last_boot; /* the latest run that was in sync, or was added: it names the directory */
};

struct rkv_replica_group {
    uint32_t id;   /* the shard's, from 1; never used again */
    uint64_t term; /* rises whenever `primary`, or its boot, changes */
    unsigned count;
    struct rkv_replica replicas[RKV_COPIES_MAX];
    unsigned primary; /* an index into `replicas`; its boot is never 0 */
    int successor;    /* the index of the one that the primary is asked to hand over to, or -1 */
    bool leaving;     /* the group is removed once it owns no slots and has no part in a move */
    /* The primary was alone, and its first replica is not yet in sync. Until then a write needs
     * only one copy. */
    bool seeding;
    /* Not 0 while a replica says that the primary is gone: the revision on which it said so. */
    uint64_t challenge;
    uint64_t era;  /* that the term's primary may begin with; 0 if it must take one */
    bool released; /* no earlier primary, nor any of its readers, held a lease as the term began */
};

#endif
