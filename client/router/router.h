/* A client's nodes, and which of them has a key. It starts with a node for each address of the URL,
 * and settles on the nodes that the servers' greetings call for. With an etcd cluster, those go on
 * changing. No call waits. */
#ifndef RKV_CLIENT_ROUTER_H
#define RKV_CLIENT_ROUTER_H

#include <poll.h>

#include "client/node/node.h"

/* The primaries of two maps, a replica of each shard, and the addresses of a URL. */
#define RKV_ROUTER_NODES_MAX (4 * RKV_SHARDS_MAX)
#define RKV_NO_CLUSTER_TEXT "the servers have no cluster yet; run `kvctl cluster create`"

/* For a newer map of an etcd cluster. */
struct rkv_search {
    uint64_t wanted_ns; /* while a caller waits for a map or a member: from when on; else 0 */
    uint64_t began_ns, until_ns, round_ns, relief_ns;
    bool informed; /* its first round has been answered, or waited for long enough */
    unsigned next_primary, next_place;
    struct rkv_url *seeds; /* the URL's addresses */
    unsigned seed_count;
};

/* The replica from which a client reads one shard's keys. */
struct rkv_replica_choice {
    struct rkv_node *node; /* NULL until a read has wanted it */
    unsigned turn;         /* counts those that it has given up on */
    bool wanted;           /* a read has gone to the primary since the last step */
    uint64_t since_ns;     /* from when it has been waited for; 0 while it serves */
};

struct rkv_router {
    struct rkv_node *sole; /* once settled on a server that is no shard */
    struct rkv_map *map;   /* once settled on shards */
    bool follows;          /* once settled on an etcd cluster, which may have no map yet */
    bool holds_writes;     /* in `unrouted`, since some node is stale */
    unsigned count;

    /* Of the nodes that the last step touched. */
    bool moved, unfinished;
    bool connected;       /* at least one */
    bool peer_needs_core; /* one's server may need this core in order to answer */

    bool alone; /* the URL asks for its own server only */
    bool warned;
    bool awaits_rails;        /* a caller does, with no task */
    bool seeking;             /* a caller waits for it to settle, with no task */
    uint64_t settle_by_ns;    /* 0 until the first greeting; then the others have until this */
    struct rkv_list unrouted; /* tasks that wait for it to settle, or for a map */
    enum rkv_status trouble;  /* why it last could not settle */
    struct rkv_error trouble_text;

    struct rkv_devices devices;
    struct rkv_client_namespace own_namespace;
    struct rkv_search search;
    struct rkv_client_stats past; /* the counts of nodes that are gone */

    enum rkv_read_source reads;
    uint32_t draw; /* a random number, which picks the copy of each shard */
    struct rkv_replica_choice replicas[RKV_SHARDS_MAX];

    struct rkv_node *nodes[RKV_ROUTER_NODES_MAX];
    struct rkv_node *by_shard[RKV_SHARDS_MAX]; /* NULL for the others, if alone */
};

/* ---- router.c */

/* `router` starts as zeros, and may not move afterwards. Close it after a failure too. */
enum rkv_status rkv_router_open(struct rkv_router *router, const char *url,
                                const struct rkv_options *options, struct rkv_error *error);
void rkv_router_close(struct rkv_router *router, bool inherited);

/* The nodes that have the keys, in the map's order. Returns how many: 0 with no cluster yet. */
unsigned rkv_router_owners(const struct rkv_router *router, struct rkv_node *nodes[RKV_SHARDS_MAX]);

/* As the node's calls of the same names. Arming fills `waited`, and sets *count. */
void rkv_router_step(struct rkv_router *router, uint64_t now_ns, bool woken);
bool rkv_router_arm(struct rkv_router *router, int watcher,
                    struct pollfd waited[RKV_ROUTER_NODES_MAX], nfds_t *count, uint64_t *wake_ns);
void rkv_router_abandon(struct rkv_client_task *task, enum rkv_status status,
                        const struct rkv_error *why);

/* How a call ends whose time ran out at `node`, or with NULL before it was routed. */
enum rkv_status rkv_router_explain_timeout(const struct rkv_router *router,
                                           const struct rkv_node *node, uint32_t timeout_ms,
                                           struct rkv_error *error);

static inline bool rkv_router_settled(const struct rkv_router *router)
{
    return router->sole || router->map || router->follows;
}

/* 0 unless the set of owners can change. */
static inline uint32_t rkv_router_epoch(const struct rkv_router *router)
{
    return router->follows && router->map && !router->alone ? router->map->epoch : 0;
}

/* NULL before it has a map or a sole server, or if it is alone and the key is another's. */
static inline struct rkv_node *rkv_router_node(const struct rkv_router *router,
                                               struct rkv_bytes key)
{
    if (router->sole || !router->map)
        return router->sole;
    return router->by_shard[router->map->count > 1 ? rkv_map_owner(router->map, key) : 0];
}

/* The same for a read, which may go to a replica if the address asks for that. */
static inline struct rkv_node *rkv_router_reader(const struct rkv_router *router,
                                                 struct rkv_bytes key)
{
    struct rkv_node *node = rkv_router_node(router, key);
    return node && node->stand_in ? node->stand_in : node;
}

/* Keeps a task in `unrouted`. */
static inline void rkv_router_hold(struct rkv_router *router, struct rkv_client_task *task)
{
    rkv_list_init(&task->order);
    rkv_list_append(&router->unrouted, &task->link);
}

/* ---- route.c */

/* Queues a task that has been counted in its group. If it has a key, `node` is what
 * rkv_router_node() or rkv_router_reader() gives. If it has none, it ends with RKV_WRONG_SHARD
 * should an etcd cluster change so that another node must be asked. */
void rkv_router_start(struct rkv_router *router, struct rkv_client_task *task,
                      struct rkv_node *node);

/* ---- nodes.c */

/* One that is set up as `model` is. NULL without memory. */
struct rkv_node *rkv_router_make_node(const struct rkv_node *model, const struct rkv_url *url);
void rkv_router_remove_node(struct rkv_router *router, unsigned index);

/* All but `size` and `reads`, summed over the nodes. */
void rkv_router_stats(const struct rkv_router *router, struct rkv_client_stats *stats);

/* ---- settle.c */

/* Settles if the greetings so far allow it. If they conflict, it sets `trouble`, stops seeking and
 * fails the tasks that wait. */
void rkv_router_try_settling(struct rkv_router *router, uint64_t now_ns);

/* With RKV_FAIL_FAST, when calls stop waiting for a first connection; else UINT64_MAX. */
uint64_t rkv_router_gives_up_ns(const struct rkv_router *router);

/* RKV_INVALID if a server that has keys does not know the address's namespace. */
enum rkv_status rkv_router_check_namespace(const struct rkv_router *router,
                                           struct rkv_error *error);

/* The trouble of a node that is more than just down, and so should keep a client from starting. */
enum rkv_status rkv_router_check_nodes(const struct rkv_router *router, struct rkv_error *error);

/* ---- follow.c */

enum rkv_status rkv_follow_begin(struct rkv_router *router, struct rkv_error *error);
void rkv_follow_start(struct rkv_router *router, struct rkv_client_task *task,
                      struct rkv_node *node);

/* After the nodes' steps. It may make and free nodes. */
void rkv_follow_step(struct rkv_router *router, uint64_t now_ns);

/* ---- replicas.c, for a client that reads from replicas */

/* After every node has been placed in a new map. */
void rkv_replicas_forget(struct rkv_router *router);

/* After the nodes' steps: sets each primary's `stand_in`. It may make nodes. */
void rkv_replicas_step(struct rkv_router *router, uint64_t now_ns);

/* ---- search.c */

/* NULL without room. */
struct rkv_node *rkv_search_add_node(struct rkv_router *router, const struct rkv_url *url);
void rkv_search_step(struct rkv_router *router, uint64_t now_ns);
uint64_t rkv_search_wake_ns(const struct rkv_router *router);

/* An address that lists some members of the map, for the caller to free. NULL without memory. */
char *rkv_search_make_url(const struct rkv_router *router);

/* A connected member that has been asked for its map, and has answered since then; or NULL. */
struct rkv_node *rkv_search_heard(const struct rkv_router *router, uint64_t since_ns);

#endif
