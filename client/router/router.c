#include "client/router/router.h"

#include <stdlib.h>

static enum rkv_status add_address(struct rkv_router *router, const struct rkv_url_list *list,
                                   const struct rkv_options *options, struct rkv_error *error)
{
    struct rkv_url *url = &list->urls[router->count];
    /* Of several names, some may be those of dead shards. Dialling looks them up. */
    if (list->count == 1 || !rkv_url_has_name(url)) {
        enum rkv_status status =
            rkv_url_resolve_by(url, rkv_now_ns() + options->timeout_ms * RKV_NS_PER_MS, error);
        if (status != RKV_OK)
            return status;
    }
    struct rkv_node *node = calloc(1, sizeof *node);
    if (!node)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a client");
    rkv_node_init(node, url, options, &router->devices, &router->own_namespace);
    router->nodes[router->count++] = node;
    return RKV_OK;
}

enum rkv_status rkv_router_open(struct rkv_router *router, const char *url,
                                const struct rkv_options *options, struct rkv_error *error)
{
    struct rkv_url_list list = {0};
    rkv_list_init(&router->unrouted);
    enum rkv_status status = rkv_url_list_parse(url, &list, error);
    router->alone = list.alone;
    router->reads = list.reads;
    uint64_t now_ns = rkv_now_ns();
    router->draw = (uint32_t)rkv_checksum(&now_ns, sizeof now_ns, (uintptr_t)router);
    router->own_namespace.name = list.namespace_name;
    while (status == RKV_OK && router->count < list.count)
        status = add_address(router, &list, options, error);
    free(list.urls);
    return status;
}

void rkv_router_close(struct rkv_router *router, bool inherited)
{
    for (unsigned i = 0; i < router->count; i++) {
        rkv_node_close(router->nodes[i], inherited);
        free(router->nodes[i]);
    }
    rkv_devices_close(&router->devices, inherited);
    free(router->map);
    free(router->search.seeds);
}

unsigned rkv_router_owners(const struct rkv_router *router, struct rkv_node *nodes[RKV_SHARDS_MAX])
{
    if (router->sole || router->alone) {
        nodes[0] = router->nodes[0];
        return 1;
    }
    memcpy(nodes, router->by_shard, sizeof router->by_shard);
    return router->map ? router->map->count : 0;
}

/* ---- Tasks */

void rkv_router_abandon(struct rkv_client_task *task, enum rkv_status status,
                        const struct rkv_error *why)
{
    if (task->node)
        rkv_node_abandon(task->node, task, status, why);
    else
        rkv_task_end(task, status, why);
}

enum rkv_status rkv_router_explain_timeout(const struct rkv_router *router,
                                           const struct rkv_node *node, uint32_t timeout_ms,
                                           struct rkv_error *error)
{
    if (!node && router->holds_writes)
        return rkv_fail(error, RKV_TIMEOUT,
                        "not sent within %u ms, since the former owner of some keys had yet to "
                        "answer earlier writes",
                        timeout_ms);
    if (!node && router->follows && !router->map && rkv_search_heard(router, 0))
        return rkv_fail(error, RKV_UNAVAILABLE, RKV_NO_CLUSTER_TEXT);
    if (node && rkv_node_connected(node) && rkv_failover_refusing(&node->failover, rkv_now_ns()))
        return rkv_fail(error, RKV_UNAVAILABLE, "refused for %u ms: %s", timeout_ms,
                        node->failover.refusal.text);
    if (node && rkv_node_connected(node))
        return rkv_fail(error, RKV_TIMEOUT, "%s did not answer within %u ms", node->url.text,
                        timeout_ms);
    node = node ? node : router->nodes[0];
    if (node->trouble)
        return rkv_fail(error, RKV_UNAVAILABLE, "no connection within %u ms: %s", timeout_ms,
                        node->trouble_text.text);
    return rkv_fail(error, RKV_UNAVAILABLE,
                    "no connection within %u ms: the server has not answered at %s", timeout_ms,
                    node->url.text);
}

/* ---- Moving on */

/* A call that needs one shard should not pay a system call for each of the others. */
static bool needs_steps(const struct rkv_router *router, const struct rkv_node *node, bool watching)
{
    return router->count == 1 || !router->map || node->task_count || node->requests.taken ||
           node->requests.wants_ping || node->failover.wants_map || node->unfinished ||
           node->dial.url || (watching && node->session.watched) ||
           (router->awaits_rails && node->rails);
}

static void note_demand(struct rkv_router *router)
{
    for (unsigned i = 0; i < router->count; i++)
        router->nodes[i]->wanted = router->seeking || !rkv_list_empty(&router->unrouted);
}

void rkv_router_step(struct rkv_router *router, uint64_t now_ns, bool woken)
{
    bool settled = rkv_router_settled(router);
    if (!settled)
        note_demand(router);
    router->moved = router->unfinished = router->connected = router->peer_needs_core = false;
    for (unsigned i = 0; i < router->count; i++) {
        struct rkv_node *node = router->nodes[i];
        if (!needs_steps(router, node, woken))
            continue;
        node->warned = router->warned;
        rkv_node_step(node, now_ns, woken);
        router->warned = node->warned;
        router->moved |= node->moved;
        router->unfinished |= node->unfinished;
        router->connected |= rkv_node_connected(node);
        router->peer_needs_core |=
            rkv_node_connected(node) && !node->remote && !node->session.transport->peer_runs_apart;
    }
    if (!settled)
        rkv_router_try_settling(router, now_ns);
    if (router->follows)
        rkv_follow_step(router, now_ns);
}

bool rkv_router_arm(struct rkv_router *router, int watcher,
                    struct pollfd waited[RKV_ROUTER_NODES_MAX], nfds_t *count, uint64_t *wake_ns)
{
    *count = 0;
    *wake_ns = router->settle_by_ns ? router->settle_by_ns : UINT64_MAX;
    if (!rkv_router_settled(router)) {
        note_demand(router);
        *wake_ns = rkv_min(*wake_ns, rkv_router_gives_up_ns(router));
    }
    if (router->follows) {
        if (router->unfinished)
            return false;
        *wake_ns = rkv_min(*wake_ns, rkv_search_wake_ns(router));
    }
    for (unsigned i = 0; i < router->count; i++) {
        int fd;
        uint64_t node_wake_ns;
        if (!needs_steps(router, router->nodes[i], watcher >= 0))
            continue;
        if (!rkv_node_arm(router->nodes[i], watcher, &fd, &node_wake_ns))
            return false;
        waited[(*count)++] = (struct pollfd){.fd = fd, .events = POLLIN};
        *wake_ns = rkv_min(*wake_ns, node_wake_ns);
    }
    return true;
}
