/* Following an etcd cluster: taking the newest map that any member gives, and moving the tasks to
 * their keys' new owners.
 *
 * A slot's unfinished writes are all at one node, or after those in `unrouted`. That keeps their
 * order. So a node with writes that are now another's is stale: it sends no more, and once it has
 * the replies to those that it sent, the rest move together. Until then new writes wait. */
#include <stdlib.h>

#include "client/router/router.h"

enum rkv_status rkv_follow_begin(struct rkv_router *router, struct rkv_error *error)
{
    for (unsigned i = 0; i < router->count; i++) {
        const struct rkv_node *node = router->nodes[i];
        if (rkv_node_connected(node) && !node->session.welcome.leased)
            return rkv_fail(error, RKV_WRONG_SHARD,
                            "the address lists members of an etcd cluster, but %s is none",
                            node->url.text);
    }
    struct rkv_search *search = &router->search;
    search->seeds = calloc(RKV_SHARDS_MAX, sizeof *search->seeds);
    if (!search->seeds)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a cluster's addresses");
    for (unsigned i = 0; i < router->count; i++) {
        search->seeds[search->seed_count++] = router->nodes[i]->url;
        rkv_node_follow(router->nodes[i], router->alone);
    }
    router->follows = true;
    return RKV_OK;
}

/* ---- Maps */

static bool find_primaries(struct rkv_router *router, const struct rkv_map *map,
                           struct rkv_node **primaries)
{
    for (unsigned shard = 0; shard < map->count; shard++) {
        struct rkv_url url;
        rkv_url_of_shard(router->search.seeds[0].scheme, &map->shards[shard], &url);
        for (unsigned i = 0; i < router->count; i++)
            if (router->nodes[i]->url.scheme == url.scheme &&
                rkv_url_same_server(&router->nodes[i]->url, &url))
                primaries[shard] = router->nodes[i];
        if (!primaries[shard] && !(primaries[shard] = rkv_search_add_node(router, &url)))
            return false;
    }
    return true;
}

/* Without the memory for it, the old map stays, and the new one is soon offered again. */
static void adopt(struct rkv_router *router, const struct rkv_membership *claim, uint64_t now_ns)
{
    const struct rkv_map *map = &claim->map;
    struct rkv_node *primaries[RKV_SHARDS_MAX] = {0};
    if (router->alone && claim->self != RKV_NO_SHARD)
        primaries[claim->self] = router->nodes[0];
    if (!router->alone && !find_primaries(router, map, primaries))
        return;
    if (!router->map && !(router->map = malloc(sizeof *router->map)))
        return;
    *router->map = *map;
    memcpy(router->by_shard, primaries, sizeof primaries);
    for (unsigned i = 0; i < router->count; i++) {
        unsigned shard = 0;
        while (shard < map->count && primaries[shard] != router->nodes[i])
            shard++;
        rkv_failover_place(router->nodes[i], map->epoch, shard < map->count ? shard : RKV_NO_SHARD,
                           now_ns);
    }
    rkv_replicas_forget(router);
}

static void take_map(struct rkv_router *router, struct rkv_node *node, uint64_t now_ns)
{
    struct rkv_membership *claim = node->session.cluster;
    node->session.cluster = NULL;
    node->failover.has_map = false;
    node->failover.heard_ns = now_ns;
    if (claim && (!router->map || claim->map.epoch > router->map->epoch ||
                  (router->alone && (claim->self != node->failover.shard ||
                                     !rkv_map_equal(&claim->map, router->map)))))
        adopt(router, claim, now_ns);
    /* An address may lead to another server than the map means, whose lease is for other keys. */
    rkv_failover_confirm(node, claim && router->map && claim->self == node->failover.shard &&
                                   (claim->self != RKV_NO_SHARD || node->failover.is_replica) &&
                                   rkv_map_equal(&claim->map, router->map));
    free(claim);
}

/* ---- Tasks */

static void route(struct rkv_router *router, struct rkv_client_task *task, struct rkv_node *owner)
{
    /* A lone server is asked about the keys of others too, since the map may be out of date. */
    RKV_ASSERT(owner || router->alone);
    task->epoch = owner ? router->map->epoch : 0;
    if (owner && task->type == RKV_FRAME_GET && owner->failover.shard != RKV_NO_SHARD)
        router->replicas[owner->failover.shard].wanted = true;
    rkv_node_start(owner ? owner : router->nodes[0], task);
}

void rkv_follow_start(struct rkv_router *router, struct rkv_client_task *task,
                      struct rkv_node *node)
{
    if (task->op->key.size == 0) {
        task->epoch = rkv_request_is_admin(task->type) ? 0 : rkv_router_epoch(router);
        rkv_node_start(node, task);
    } else if (router->alone || (router->map && !(router->holds_writes && rkv_task_writes(task)))) {
        route(router, task, node);
    } else {
        rkv_router_hold(router, task);
    }
}

static bool belongs(const struct rkv_router *router, const struct rkv_node *node,
                    const struct rkv_client_task *task)
{
    if (task->epoch && task->epoch == router->map->epoch)
        return true;
    if (task->op->key.size > 0)
        return rkv_router_node(router, task->op->key) == node;
    return !task->epoch && rkv_node_connected(node);
}

static void move_task(struct rkv_router *router, struct rkv_node *node,
                      struct rkv_client_task *task)
{
    rkv_node_withdraw(node, task);
    if (task->op->key.size > 0) {
        route(router, task, rkv_router_node(router, task->op->key));
        return;
    }
    struct rkv_error why;
    rkv_fail(&why, RKV_WRONG_SHARD, "the cluster changed while %s was being asked", node->url.text);
    rkv_task_end(task, RKV_WRONG_SHARD, &why);
}

static void sort_reads(struct rkv_router *router, struct rkv_node *node, struct rkv_list *queue)
{
    RKV_LIST_EACH (link, queue) {
        struct rkv_client_task *task = RKV_CONTAINER(link, struct rkv_client_task, link);
        if (task->probing)
            continue;
        if (!belongs(router, node, task))
            move_task(router, node, task);
        else if (task->op->key.size > 0)
            task->epoch = router->map->epoch;
    }
}

static bool has_stray_writes(const struct rkv_router *router, struct rkv_node *node)
{
    for (uint32_t i = 0; i < node->requests.used; i++) {
        const struct rkv_client_task *task = node->requests.slots[i].task;
        if (task && task->op->key.size > 0 && rkv_task_writes(task) && !belongs(router, node, task))
            return true;
    }
    RKV_LIST_EACH (link, &node->writes) {
        if (!belongs(router, node, RKV_CONTAINER(link, struct rkv_client_task, order)))
            return true;
    }
    return false;
}

static void sort_tasks(struct rkv_router *router, struct rkv_node *node)
{
    sort_reads(router, node, &node->lookups);
    sort_reads(router, node, &node->asks);
    sort_reads(router, node, &node->failover.refused);
    bool awaits_replies = rkv_requests_writes_out(&node->requests) > 0;
    node->failover.stale = awaits_replies && has_stray_writes(router, node);
    if (awaits_replies)
        return;
    RKV_LIST_EACH (link, &node->writes) {
        struct rkv_client_task *task = RKV_CONTAINER(link, struct rkv_client_task, order);
        if (!belongs(router, node, task))
            move_task(router, node, task);
    }
}

static void move_reads(struct rkv_router *router, struct rkv_node *node, struct rkv_list *queue)
{
    RKV_LIST_EACH (link, queue) {
        struct rkv_client_task *task = RKV_CONTAINER(link, struct rkv_client_task, link);
        if (task->op->key.size == 0)
            continue;
        move_task(router, node, task);
        router->moved = router->unfinished = true;
    }
}

/* Gives the primary those reads that a replica has refused, or all if that does not serve. */
static void relieve_replica(struct rkv_router *router, struct rkv_node *node)
{
    move_reads(router, node, &node->failover.refused);
    if (node->failover.serves_reads)
        return;
    move_reads(router, node, &node->asks);
    move_reads(router, node, &node->lookups);
}

static void release_tasks(struct rkv_router *router)
{
    RKV_LIST_EACH (link, &router->unrouted) {
        struct rkv_client_task *task = RKV_CONTAINER(link, struct rkv_client_task, link);
        rkv_list_remove(link);
        route(router, task, router->map ? rkv_router_node(router, task->op->key) : NULL);
        router->moved = router->unfinished = true;
    }
}

static void refuse_tasks(struct rkv_router *router)
{
    struct rkv_error why;
    rkv_fail(&why, RKV_UNAVAILABLE, RKV_NO_CLUSTER_TEXT);
    RKV_LIST_EACH (link, &router->unrouted)
        rkv_task_end(RKV_CONTAINER(link, struct rkv_client_task, link), RKV_UNAVAILABLE, &why);
}

void rkv_follow_step(struct rkv_router *router, uint64_t now_ns)
{
    for (unsigned i = 0; i < router->count; i++)
        if (router->nodes[i]->failover.has_map)
            take_map(router, router->nodes[i], now_ns);
    router->holds_writes = false;
    for (unsigned i = 0; i < router->count; i++) {
        struct rkv_node *node = router->nodes[i];
        struct rkv_node_failover *failover = &node->failover;
        if (failover->unsorted ||
            (failover->stale && rkv_requests_writes_out(&node->requests) == 0)) {
            if (!router->alone)
                sort_tasks(router, node);
            failover->unsorted = false;
            router->moved = router->unfinished = true;
        }
        router->holds_writes |= failover->stale;
        if (failover->is_replica)
            relieve_replica(router, node);
    }
    if (router->reads != RKV_READS_PRIMARY && router->map)
        rkv_replicas_step(router, now_ns);
    if (router->alone || (router->map && !router->holds_writes))
        release_tasks(router);
    rkv_search_step(router, now_ns);
    if (!router->map && rkv_node_gives_up(router->nodes[0], now_ns))
        refuse_tasks(router);
}
