/* Making and removing a router's nodes, and summing their counts. */
#include <stdlib.h>

#include "client/router/router.h"

struct rkv_node *rkv_router_make_node(const struct rkv_node *model, const struct rkv_url *url)
{
    struct rkv_node *node = calloc(1, sizeof *node);
    if (node)
        rkv_node_init(node, url, &model->options, model->devices, model->own_namespace);
    return node;
}

static void add_counts(struct rkv_client_stats *sum, const struct rkv_client_stats *more)
{
    sum->one_sided += more->one_sided;
    sum->warm += more->warm;
    sum->retries += more->retries;
    sum->requests += more->requests;
    sum->round_trips += more->round_trips;
    sum->rdma_reads += more->rdma_reads;
    sum->doorbells += more->doorbells;
    sum->direct_bytes += more->direct_bytes;
    sum->direct_sent_bytes += more->direct_sent_bytes;
    sum->reconnects += more->reconnects;
}

void rkv_router_remove_node(struct rkv_router *router, unsigned index)
{
    struct rkv_node *node = router->nodes[index];
    RKV_ASSERT(node->task_count == 0 && router->count > 1);
    add_counts(&router->past, &node->stats);
    rkv_node_close(node, false);
    free(node);
    for (router->count--; index < router->count; index++)
        router->nodes[index] = router->nodes[index + 1];
}

void rkv_router_stats(const struct rkv_router *router, struct rkv_client_stats *stats)
{
    *stats = router->past;
    for (unsigned i = 0; i < router->count; i++) {
        const struct rkv_node *node = router->nodes[i];
        add_counts(stats, &node->stats);
        stats->rails +=
            node->rails ? (unsigned)__builtin_popcount(rkv_rails_usable(node->rails)) : 0;
        if (rkv_router_epoch(router) && node->failover.shard == RKV_NO_SHARD)
            continue;
        if (!stats->transport || strcmp(stats->transport, "none") == 0) {
            stats->transport = node->stats.transport;
            stats->reason = node->stats.reason;
        } else if (node->connected_ns && strcmp(stats->transport, node->stats.transport) != 0) {
            stats->transport = "mixed";
            stats->reason = "the shards differ; ask each by an address that ends in /alone";
        }
    }
}
