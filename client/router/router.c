#include "client/router/router.h"

#include <stdlib.h>

static enum rkv_status add_address(struct rkv_router *router, const struct rkv_url_list *list,
                                   const struct rkv_options *options, struct rkv_error *error)
{
    struct rkv_url *url = &list->urls[router->count];
    /* Of several names, some may be those of dead shards. Dialling tries them again. */
    if (list->count == 1 || options->flags & RKV_LAZY_CONNECT) {
        struct rkv_error why;
        enum rkv_status status = rkv_url_resolve(url, &why);
        if (status != RKV_OK && (list->count == 1 || status != RKV_UNAVAILABLE))
            return rkv_fail(error, status, "%s", why.text);
    }
    struct rkv_node *node = calloc(1, sizeof *node);
    if (!node)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for a client");
    rkv_node_init(node, url, options);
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
    free(router->map);
}

/* ---- Tasks */

void rkv_router_start(struct rkv_router *router, struct rkv_task *task)
{
    struct rkv_node *node = rkv_router_node(router, task->op->key);
    if (node) {
        rkv_node_start(node, task);
        return;
    }
    rkv_list_init(&task->link);
    rkv_list_init(&task->order);
    if (!router->map) {
        rkv_list_append(&router->unrouted, &task->link);
        return;
    }
    struct rkv_error why;
    unsigned slot = rkv_slot_of(task->op->key);
    rkv_fail(&why, RKV_WRONG_SHARD,
             "slot %u belongs to %s, and %s reaches one server alone; for the whole cluster, use "
             "rkv://HOST:PORT",
             slot, router->map->shards[router->map->owners[slot]].name, router->nodes[0]->url.text);
    rkv_task_end(task, RKV_WRONG_SHARD, &why);
}

void rkv_router_abandon(struct rkv_task *task, enum rkv_status status, const struct rkv_error *why)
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
           node->requests.wants_ping || node->unfinished || node->dial.url ||
           (watching && node->session.watched);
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
    router->moved = router->unfinished = router->connected = router->by_socket = false;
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
        router->by_socket |=
            rkv_node_connected(node) && !node->remote && !node->session.transport->peer_runs_apart;
    }
    if (!settled)
        rkv_router_try_settling(router, now_ns);
}

bool rkv_router_arm(struct rkv_router *router, int watcher, struct pollfd waited[RKV_SHARDS_MAX],
                    nfds_t *count, uint64_t *wake_ns)
{
    *count = 0;
    *wake_ns = router->settle_by_ns ? router->settle_by_ns : UINT64_MAX;
    if (!rkv_router_settled(router)) {
        note_demand(router);
        *wake_ns = rkv_min(*wake_ns, rkv_router_gives_up_ns(router));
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

/* ---- What concerns every node */

enum rkv_status rkv_router_register(struct rkv_router *router, void *memory, size_t bytes,
                                    struct rkv_error *error)
{
    for (unsigned i = 0; i < router->count; i++) {
        enum rkv_status status = rkv_node_register(router->nodes[i], memory, bytes, error);
        if (status == RKV_OK)
            continue;
        if (i > 0)
            rkv_fail_within(error, status, "the memory is locked once for each of %u shards",
                            router->count);
        while (i-- > 0)
            rkv_node_unregister(router->nodes[i], rkv_node_region(router->nodes[i], memory));
        return status;
    }
    return RKV_OK;
}

void rkv_router_unregister(struct rkv_router *router, const void *memory)
{
    for (unsigned i = 0; i < router->count; i++)
        rkv_node_unregister(router->nodes[i], rkv_node_region(router->nodes[i], memory));
}

void rkv_router_stats(const struct rkv_router *router, struct rkv_client_stats *stats)
{
    *stats = router->nodes[0]->stats;
    for (unsigned i = 1; i < router->count; i++) {
        const struct rkv_client_stats *more = &router->nodes[i]->stats;
        if (strcmp(stats->transport, "none") == 0) {
            stats->transport = more->transport;
            stats->reason = more->reason;
        } else if (router->nodes[i]->connected_ns &&
                   strcmp(stats->transport, more->transport) != 0) {
            stats->transport = "mixed";
            stats->reason = "the shards differ; ask each by an address that ends in /alone";
        }
        stats->one_sided += more->one_sided;
        stats->warm += more->warm;
        stats->retries += more->retries;
        stats->requests += more->requests;
        stats->round_trips += more->round_trips;
        stats->rdma_reads += more->rdma_reads;
        stats->doorbells += more->doorbells;
        stats->direct_bytes += more->direct_bytes;
        stats->reconnects += more->reconnects;
    }
}
