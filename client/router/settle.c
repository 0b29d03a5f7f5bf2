/* From the URL's addresses to the nodes that the greetings call for. The URL only says whom to ask:
 * its order, and whether it is complete, decide nothing. */
#include <stdlib.h>
#include <strings.h>

#include "client/router/router.h"

enum rkv_status rkv_router_check_nodes(const struct rkv_router *router, struct rkv_error *error)
{
    for (unsigned i = 0; i < router->count; i++) {
        const struct rkv_node *node = router->nodes[i];
        bool matters = !router->follows || node->failover.shard != RKV_NO_SHARD;
        if (matters && node->down && node->trouble != RKV_UNAVAILABLE &&
            node->trouble != RKV_TIMEOUT && node->trouble != RKV_BUSY)
            return rkv_fail(error, node->trouble, "%s", node->trouble_text.text);
    }
    return RKV_OK;
}

enum rkv_status rkv_router_check_namespace(const struct rkv_router *router, struct rkv_error *error)
{
    for (unsigned i = 0; i < router->count; i++) {
        const struct rkv_node *node = router->nodes[i];
        const struct rkv_welcome *welcome = &node->session.welcome;
        if (welcome->naming == RKV_NAMING_UNKNOWN && welcome->shard != RKV_NO_SHARD) {
            rkv_fail_no_namespace(error, router->own_namespace.name.text);
            return rkv_fail_within(error, RKV_INVALID, "%s", node->url.text);
        }
    }
    return RKV_OK;
}

static enum rkv_status check_agreement(const struct rkv_router *router,
                                       const struct rkv_node *first, struct rkv_error *error)
{
    for (unsigned i = 0; i < router->count; i++) {
        const struct rkv_node *node = router->nodes[i];
        const struct rkv_membership *claim = node->session.cluster;
        if (!rkv_node_connected(node))
            continue;
        if (!claim)
            return rkv_fail(error, RKV_WRONG_SHARD,
                            "the address lists several servers, but %s is no shard; give each the "
                            "same --shards, or name just one",
                            node->url.text);
        struct rkv_assignment assignment = {true, &first->session.cluster->map, claim->self};
        if (rkv_assignment_check(&assignment, claim, true, error) != RKV_OK)
            return rkv_fail_within(error, RKV_WRONG_SHARD, "%s", node->url.text);
        for (unsigned j = 0; j < i; j++) {
            const struct rkv_session *other = &router->nodes[j]->session;
            if (other->cluster && other->cluster->self == claim->self &&
                other->welcome.boot_id != node->session.welcome.boot_id)
                return rkv_fail(error, RKV_WRONG_SHARD, "%s and %s both claim to be the shard %s",
                                router->nodes[j]->url.text, node->url.text,
                                claim->map.shards[claim->self].name);
        }
    }
    return rkv_router_check_nodes(router, error);
}

/* The node that has reached this shard, by whatever address, or else one that is trying its own. */
static struct rkv_node *find_node(const struct rkv_router *router, const struct rkv_map *map,
                                  unsigned shard)
{
    struct rkv_node *trying = NULL;
    for (unsigned i = 0; i < router->count; i++) {
        struct rkv_node *node = router->nodes[i];
        if (rkv_node_connected(node) && node->session.cluster->self == shard)
            return node;
        if (!rkv_node_connected(node) && node->url.port == map->shards[shard].port &&
            strcasecmp(node->url.place, map->shards[shard].host) == 0)
            trying = node;
    }
    return trying;
}

static void close_unless_among(struct rkv_node *node, struct rkv_node *const *kept, unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        if (kept[i] == node)
            return;
    rkv_node_close(node, false);
    free(node);
}

/* A name may stand for several shards, so a reconnect must start at the address that answered. */
static void prefer_present_address(struct rkv_node *node)
{
    union rkv_address *addresses = node->url.addresses;
    union rkv_address present = addresses[node->dial.address];
    addresses[node->dial.address] = addresses[0];
    addresses[0] = present;
}

static bool join_cluster(struct rkv_router *router, const struct rkv_node *first,
                         const struct rkv_map *map)
{
    struct rkv_node *nodes[RKV_SHARDS_MAX];
    for (unsigned shard = 0; shard < map->count; shard++) {
        struct rkv_url url;
        rkv_url_of_shard(first->url.scheme, &map->shards[shard], &url);
        nodes[shard] = find_node(router, map, shard);
        if (!nodes[shard] && !(nodes[shard] = rkv_router_make_node(first, &url))) {
            while (shard-- > 0)
                close_unless_among(nodes[shard], router->nodes, router->count);
            return false;
        }
    }
    for (unsigned i = 0; i < router->count; i++)
        close_unless_among(router->nodes[i], nodes, map->count);
    router->count = map->count;
    for (unsigned shard = 0; shard < map->count; shard++) {
        struct rkv_node *node = router->nodes[shard] = router->by_shard[shard] = nodes[shard];
        node->assignment = (struct rkv_assignment){true, map, shard};
        node->fails_fast |= map->count > 1;
        if (rkv_node_connected(node))
            prefer_present_address(node);
    }
    return true;
}

static enum rkv_status settle(struct rkv_router *router, struct rkv_node *first,
                              struct rkv_error *error)
{
    const struct rkv_membership *claim = first->session.cluster;
    for (unsigned i = 0; i < router->count; i++)
        if (router->nodes[i]->session.welcome.leased)
            return rkv_follow_begin(router, error);
    if (router->count == 1 && !claim) {
        first->assignment.known = true;
        router->sole = first;
        return RKV_OK;
    }
    enum rkv_status status = check_agreement(router, first, error);
    if (status != RKV_OK)
        return status;
    struct rkv_map *map = malloc(sizeof *map);
    if (map)
        *map = claim->map;
    if (map && router->alone) {
        first->assignment = (struct rkv_assignment){true, map, claim->self};
        router->by_shard[claim->self] = first;
    } else if (!map || !join_cluster(router, first, map)) {
        free(map);
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a cluster's nodes");
    }
    router->map = map;
    return RKV_OK;
}

uint64_t rkv_router_gives_up_ns(const struct rkv_router *router)
{
    uint64_t last_ns = 0;
    for (unsigned i = 0; i < router->count; i++) {
        const struct rkv_node *node = router->nodes[i];
        if (!node->fails_fast || !node->wanted || !(node->dial.url || node->down))
            return UINT64_MAX;
        last_ns = rkv_max(last_ns, node->dial.url ? node->gives_up_ns : 0);
    }
    return last_ns;
}

/* Ends the search, for good or ill as `trouble` says, and lets go of the tasks that awaited it. */
static void end_search(struct rkv_router *router)
{
    router->seeking = false;
    while (!router->follows && !rkv_list_empty(&router->unrouted)) {
        struct rkv_client_task *task =
            RKV_CONTAINER(rkv_list_take(&router->unrouted), struct rkv_client_task, link);
        if (router->trouble == RKV_OK)
            rkv_router_start(router, task, rkv_router_node(router, task->op->key));
        else
            rkv_task_end(task, router->trouble, &router->trouble_text);
        router->moved = router->unfinished = true;
    }
    for (unsigned i = 0; i < router->count; i++)
        router->nodes[i]->wanted = false;
}

static void give_up(struct rkv_router *router)
{
    const struct rkv_node *node = router->nodes[0];
    router->trouble = node->down && node->trouble == RKV_DENIED ? RKV_DENIED : RKV_UNAVAILABLE;
    router->trouble_text = node->trouble_text;
    if (!node->down)
        rkv_fail(&router->trouble_text, RKV_UNAVAILABLE, "connect to %s: no answer yet",
                 node->url.text);
    end_search(router);
}

void rkv_router_try_settling(struct rkv_router *router, uint64_t now_ns)
{
    struct rkv_node *first = NULL;
    bool awaited = false;
    for (unsigned i = 0; i < router->count; i++) {
        struct rkv_node *node = router->nodes[i];
        if (node->denied) {
            router->trouble = node->trouble;
            router->trouble_text = node->trouble_text;
            router->settle_by_ns = 0;
            end_search(router);
            return;
        }
        if (!first && rkv_node_connected(node))
            first = node;
        awaited |= node->dial.url != NULL;
    }
    if (!first) {
        router->settle_by_ns = 0;
        if (now_ns >= rkv_router_gives_up_ns(router))
            give_up(router);
        return;
    }
    /* The other addresses get a while to show that they belong to the same static cluster. */
    if (!router->settle_by_ns)
        router->settle_by_ns = now_ns + rkv_node_patience_ns(first);
    if (awaited && !first->session.welcome.leased && now_ns < router->settle_by_ns)
        return;

    router->settle_by_ns = 0;
    router->trouble = settle(router, first, &router->trouble_text);
    end_search(router);
}
