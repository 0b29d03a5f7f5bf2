/* Reading from replicas. A client picks one copy of each shard at random and stays with it, so many
 * clients spread over all the copies. The primary has the shard's reads until that replica has
 * granted a lease, and again whenever it fails; no read waits for a replica to come back. */
#include "client/router/router.h"

/* Reads with no task move nothing on. So while a replica's answer is due, one in this long is a
 * task. */
#define POLL_NS (2 * RKV_NS_PER_MS)

/* After which a replica that does not serve makes way for the shard's next: one that is down or has
 * refused, and one that has not answered at all. */
#define REFUSING_NS (500 * RKV_NS_PER_MS)
#define SILENT_NS (5 * RKV_NS_PER_S)

void rkv_replicas_forget(struct rkv_router *router)
{
    for (unsigned i = 0; i < router->count; i++)
        router->nodes[i]->stand_in = NULL;
    for (unsigned shard = 0; shard < RKV_SHARDS_MAX; shard++)
        router->replicas[shard] = (struct rkv_replica_choice){0};
}

/* NULL stands for the primary. */
static const struct rkv_shard *chosen_server(const struct rkv_router *router, unsigned shard)
{
    const struct rkv_replicas *replicas = &router->map->replicas[shard];
    if (!replicas->count)
        return NULL;
    unsigned copies = replicas->count + (router->reads == RKV_READS_ANY);
    unsigned first = (router->draw % copies + shard) % copies;
    if (first == replicas->count)
        return NULL;
    return &replicas->servers[(first + router->replicas[shard].turn) % replicas->count];
}

/* NULL if there is none just now. */
static struct rkv_node *find_node(struct rkv_router *router, const struct rkv_shard *server)
{
    struct rkv_url url;
    rkv_url_of_shard(router->search.seeds[0].scheme, server, &url);
    for (unsigned i = 0; i < router->count; i++) {
        struct rkv_node *node = router->nodes[i];
        if (node->url.scheme != url.scheme || !rkv_url_same_server(&node->url, &url))
            continue;
        /* A deposed primary may have writes to answer first. */
        bool is_free =
            node->failover.shard == RKV_NO_SHARD && !node->failover.is_replica && !node->task_count;
        return is_free ? node : NULL;
    }
    return rkv_search_add_node(router, &url);
}

static bool is_hopeless(const struct rkv_replica_choice *choice, uint64_t now_ns)
{
    const struct rkv_node *node = choice->node;
    bool has_refused = rkv_node_connected(node) ? node->failover.lease_misses : node->down;
    return !node->task_count &&
           now_ns >= choice->since_ns + (has_refused ? REFUSING_NS : SILENT_NS);
}

static void seek_replica(struct rkv_router *router, unsigned shard, uint64_t now_ns)
{
    struct rkv_replica_choice *choice = &router->replicas[shard];
    if (choice->node && choice->since_ns && router->map->replicas[shard].count > 1 &&
        is_hopeless(choice, now_ns)) {
        rkv_failover_place(choice->node, router->map->epoch, RKV_NO_SHARD, now_ns);
        *choice = (struct rkv_replica_choice){.turn = choice->turn + 1};
    }
    if (!choice->node) {
        const struct rkv_shard *server = chosen_server(router, shard);
        if (!server || !(choice->node = find_node(router, server)))
            return;
        rkv_failover_place_as_replica(choice->node, shard);
    }
    if (!choice->since_ns)
        choice->since_ns = now_ns;
    rkv_failover_ask_replica(choice->node, now_ns);
}

void rkv_replicas_step(struct rkv_router *router, uint64_t now_ns)
{
    for (unsigned shard = 0; shard < router->map->count; shard++) {
        struct rkv_replica_choice *choice = &router->replicas[shard];
        struct rkv_node *primary = router->by_shard[shard];
        bool serves = choice->node && choice->node->failover.serves_reads;
        if (serves)
            choice->since_ns = 0;
        else if (choice->wanted)
            seek_replica(router, shard, now_ns);
        choice->wanted = false;
        primary->stand_in = serves ? choice->node : NULL;
        if (choice->node && !serves)
            primary->lease.direct_until_ns =
                rkv_min(primary->lease.direct_until_ns, now_ns + POLL_NS);
    }
}
