/* The cluster config: which servers hold which slots. It is one JSON value in etcd, under the key
 * "charter", changed only by compare-and-swap, so each reader sees one whole state. Nothing here
 * does I/O. */
#ifndef RKV_SERVER_CLUSTER_CONFIG_H
#define RKV_SERVER_CLUSTER_CONFIG_H

#include "server/replication/group.h"

#define RKV_CLUSTER_CONFIG_FORMAT 1
#define RKV_PRESENCE_FORMAT 1 /* a presence with a later one is passed over, as if it were down */
#define RKV_LEASE_MS_DEFAULT 600
#define RKV_LEASE_MS_MIN 200
#define RKV_LEASE_MS_MAX 60000
#define RKV_ZONE_BYTES 64
#define RKV_PRESENCES_MAX (16 * RKV_SHARDS_MAX)

enum rkv_role {
    RKV_ROLE_UNKNOWN, /* etcd has not answered yet */
    RKV_ROLE_SPARE,   /* or a stranger */
    RKV_ROLE_REPLICA,
    RKV_ROLE_PRIMARY,
};

enum rkv_move_phase {
    RKV_MOVE_NONE,
    RKV_MOVE_COPYING,  /* `from` owns the slots */
    RKV_MOVE_CLEANING, /* `to` owns them, and `from` deletes its keys */
    RKV_MOVE_UNDOING,  /* `from` keeps them, and `to` deletes what it has copied */
};

struct rkv_move {
    enum rkv_move_phase phase;
    uint32_t from, to; /* ids of replica groups */
    uint64_t attempt;  /* the era that `to` took for its latest try; 0 before the first */
    bool slots[RKV_SLOTS];
};

struct rkv_cluster_config {
    uint64_t cluster; /* random, and not 0 */
    uint32_t epoch;   /* of the map that clients see, from 1 */
    uint32_t lease_ms;
    uint64_t era; /* the last one given out; an era is a range of versions */
    uint32_t last_id;
    unsigned count;
    struct rkv_replica_group groups[RKV_SHARDS_MAX];
    uint32_t owners[RKV_SLOTS]; /* ids */
    uint32_t goals[RKV_SLOTS];  /* the owners once every planned move is done */
    struct rkv_move move;
};

/* What a running server says of itself. etcd drops it when the server stops renewing it. */
struct rkv_presence {
    char address[RKV_SHARD_NAME_BYTES];
    uint16_t resp_port;
    uint64_t boot;
    bool stranger;        /* its directory holds keys from outside this cluster */
    bool whole;           /* false while it holds an unfinished snapshot */
    uint64_t keys;        /* an estimate */
    uint64_t version;     /* its newest */
    char state[24];       /* such as "serving", "following" or "copying" */
    uint64_t done, total; /* keys that a copy or move into it has gone through; 0 with none */
    char trouble[200];
    unsigned min_copies;       /* its --min-copies; 0 if that is not set */
    char zone[RKV_ZONE_BYTES]; /* its --zone, or empty */
};

/* What etcd held at one moment. It starts as zeros. */
struct rkv_cluster_view {
    uint64_t asked_ns; /* before the request that was answered went out */
    int64_t revision;  /* of the config's last change; 0 while there is no cluster */
    struct rkv_cluster_config config;
    unsigned count;
    struct rkv_presence presences[RKV_PRESENCES_MAX];
};

/* RKV_CORRUPT names what is wrong, and RKV_UNSUPPORTED a newer format. Whatever parses keeps the
 * rules that the comments above state. */
enum rkv_status rkv_cluster_config_parse(struct rkv_bytes json, struct rkv_cluster_config *config,
                                         struct rkv_error *error);
enum rkv_status rkv_presence_parse(struct rkv_bytes json, struct rkv_presence *presence,
                                   struct rkv_error *error);

/* Whether it keeps those rules. RKV_CORRUPT, or RKV_TOO_LARGE if the map's text might not fit. */
enum rkv_status rkv_cluster_config_check(const struct rkv_cluster_config *config,
                                         struct rkv_error *error);

/* Whether it is HOST:PORT just as struct rkv_shard names it. */
bool rkv_address_is_canonical(const char *address);

/* How many of a cluster config's owners, or goals, are `id`. */
unsigned rkv_slots_count(const uint32_t ids[RKV_SLOTS], uint32_t id);

/* The members of the in-sync set, the primary included. */
unsigned rkv_group_copies(const struct rkv_replica_group *group);

/* How many replicas it has, in sync or not; 0 while it is seeding. */
unsigned rkv_group_replicas(const struct rkv_replica_group *group);

/* The copies that a write needs, under a primary with this --min-copies, or with 0 for none. */
unsigned rkv_group_copies_required(const struct rkv_replica_group *group, unsigned min_copies);

/* A spare as a replica that is not yet in sync. */
struct rkv_replica rkv_replica_of(const struct rkv_presence *spare);

/* Begins the next term, under this replica. */
void rkv_group_promote(struct rkv_replica_group *group, unsigned replica, bool released);

/* "none", "copying", "cleaning" or "undoing". */
const char *rkv_move_phase_name(enum rkv_move_phase phase);

/* For the caller to free; NULL when memory has run out. */
char *rkv_cluster_config_format(const struct rkv_cluster_config *config);
char *rkv_presence_format(const struct rkv_presence *presence);

/* Each gives NULL if there is none. */
struct rkv_replica_group *rkv_cluster_group(struct rkv_cluster_config *config, uint32_t id);
struct rkv_replica_group *rkv_cluster_group_of(struct rkv_cluster_config *config,
                                               const char *address, unsigned *replica);
const struct rkv_presence *rkv_cluster_presence(const struct rkv_cluster_view *view,
                                                const char *address);

/* The replica's presence, if its server runs and is in sync: the boots match. Otherwise NULL. */
const struct rkv_presence *rkv_cluster_in_sync(const struct rkv_cluster_view *view,
                                               const struct rkv_replica *replica);

/* The map that clients see, with its epoch: replica groups that own no slots are left out. `self`
 * is the shard whose primary has `address` and `boot`, or RKV_NO_SHARD. */
void rkv_cluster_map(const struct rkv_cluster_config *config, const char *address, uint64_t boot,
                     struct rkv_membership *membership);

/* Completes an edit of `before`. It removes the replica groups that may leave, and ends seeding
 * that is done. With no move under way, it starts the next that the goals call for: all the slots
 * from one replica group to one other. It raises the epoch if the map has changed, or a term, or
 * the edit has raised it. RKV_TOO_LARGE if the map's text would not fit, and RKV_INVALID if the
 * edit breaks another rule.
 */
enum rkv_status rkv_cluster_config_settle(const struct rkv_cluster_config *before,
                                          struct rkv_cluster_config *after,
                                          struct rkv_error *error);

#endif
