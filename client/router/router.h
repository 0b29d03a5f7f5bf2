/* A client's nodes, and which of them has a key. It starts with a node for each address of the URL,
 * and settles on the nodes that the servers' greetings call for. No call waits. */
#ifndef RKV_CLIENT_ROUTER_H
#define RKV_CLIENT_ROUTER_H

#include <poll.h>

#include "client/node/node.h"

struct rkv_router {
    struct rkv_node *sole; /* once settled on a server that is no shard */
    struct rkv_map *map;   /* once settled on shards */
    unsigned count;

    /* Of the nodes that the last step touched. */
    bool moved, unfinished;
    bool connected; /* some node is */
    bool by_socket; /* and not by RDMA */

    bool alone; /* the URL asks for its own server only */
    bool warned;
    bool seeking;             /* a caller waits for it to settle, with no task */
    uint64_t settle_by_ns;    /* 0 until the first greeting; then the others have until this */
    struct rkv_list unrouted; /* tasks that wait for it to settle */
    enum rkv_status trouble;  /* why it last could not */
    struct rkv_error trouble_text;

    struct rkv_node *nodes[RKV_SHARDS_MAX];    /* of a whole cluster: in the map's order */
    struct rkv_node *by_shard[RKV_SHARDS_MAX]; /* NULL for the others, if alone */
};

/* ---- router.c */

/* `router` starts as zeros, and may not move afterwards. Close it after a failure too. */
enum rkv_status rkv_router_open(struct rkv_router *router, const char *url,
                                const struct rkv_options *options, struct rkv_error *error);
void rkv_router_close(struct rkv_router *router, bool inherited);

/* Queues a task that has a key, and has been counted in its group. */
void rkv_router_start(struct rkv_router *router, struct rkv_task *task);

/* As the node's calls of the same names. Arming fills `waited`, and sets *count. */
void rkv_router_step(struct rkv_router *router, uint64_t now_ns, bool woken);
bool rkv_router_arm(struct rkv_router *router, int watcher, struct pollfd waited[RKV_SHARDS_MAX],
                    nfds_t *count, uint64_t *wake_ns);
void rkv_router_abandon(struct rkv_task *task, enum rkv_status status, const struct rkv_error *why);
enum rkv_status rkv_router_register(struct rkv_router *router, void *memory, size_t bytes,
                                    struct rkv_error *error);
void rkv_router_unregister(struct rkv_router *router, const void *memory);

/* How a call ends whose time ran out at `node`, or with NULL before the router settled. */
enum rkv_status rkv_router_explain_timeout(const struct rkv_router *router,
                                           const struct rkv_node *node, uint32_t timeout_ms,
                                           struct rkv_error *error);

/* All but `size` and `reads`, summed over the nodes. */
void rkv_router_stats(const struct rkv_router *router, struct rkv_client_stats *stats);

static inline bool rkv_router_settled(const struct rkv_router *router)
{
    return router->sole || router->map;
}

/* NULL before it has settled, or if it is alone and the key is another's. */
static inline struct rkv_node *rkv_router_node(const struct rkv_router *router,
                                               struct rkv_bytes key)
{
    if (router->sole || !router->map)
        return router->sole;
    return router->by_shard[rkv_map_owner(router->map, key)];
}

/* ---- settle.c */

/* Settles if the greetings so far allow it. If they conflict, it sets `trouble`, stops seeking and
 * fails the tasks that wait. */
void rkv_router_try_settling(struct rkv_router *router, uint64_t now_ns);

/* With RKV_FAIL_FAST, when calls stop waiting for a first connection; else UINT64_MAX. */
uint64_t rkv_router_gives_up_ns(const struct rkv_router *router);

/* The trouble of a node that is more than just down, and so should keep a client from starting. */
enum rkv_status rkv_router_check_nodes(const struct rkv_router *router, struct rkv_error *error);

#endif
