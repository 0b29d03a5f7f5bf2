/* Asking around for a newer map while a primary does not serve. The other primaries are asked in
 * turn, and so are a few scouts: extra connections to replicas or listed members, which get no
 * keys and are closed once the search is over. */
#include <stdlib.h>

#include "client/router/router.h"
#include "common/base/text.h"

#define SCOUTS 3
#define ROUND_NS (100 * RKV_NS_PER_MS)
#define RELIEF_NS (500 * RKV_NS_PER_MS) /* after which the oldest scout makes way for another */
#define SEARCH_NS (300 * RKV_NS_PER_MS) /* from the last sign that a primary does not serve */
#define ANSWER_NS (250 * RKV_NS_PER_MS) /* that calls which fail fast wait for the first round */
#define LINGER_NS RKV_NS_PER_S
#define LISTED_MAX 8 /* since connecting dials them all */
#define REPLICAS_MAX (RKV_COPIES_MAX - 1)

struct rkv_node *rkv_search_add_node(struct rkv_router *router, const struct rkv_url *url)
{
    /* A dead server's name may be slow to look up, so what the URL's names gave is kept. */
    struct rkv_url known = *url;
    for (unsigned i = 0; i < router->search.seed_count; i++) {
        const struct rkv_url *seed = &router->search.seeds[i];
        if (rkv_url_same_server(seed, url)) {
            known.address_count = seed->address_count;
            memcpy(known.addresses, seed->addresses, sizeof known.addresses);
        }
    }
    struct rkv_node *node = router->count < RKV_ROUTER_NODES_MAX
                                ? rkv_router_make_node(router->nodes[0], &known)
                                : NULL;
    if (!node)
        return NULL;
    rkv_node_follow(node, false);
    node->failover.epoch = rkv_router_epoch(router);
    router->nodes[router->count++] = node;
    return node;
}

static bool is_scout(const struct rkv_node *node)
{
    return node->failover.shard == RKV_NO_SHARD && !node->failover.is_replica;
}

/* Closes the oldest that have no task, until `kept` are left. */
static void dismiss_scouts(struct rkv_router *router, unsigned kept)
{
    unsigned scouts = 0;
    for (unsigned i = 0; i < router->count; i++)
        scouts += is_scout(router->nodes[i]);
    for (unsigned i = 0; i < router->count && scouts > kept;) {
        if (is_scout(router->nodes[i]) && router->nodes[i]->task_count == 0) {
            rkv_router_remove_node(router, i);
            scouts--;
        } else {
            i++;
        }
    }
}

/* The places of all shards' replicas are numbered first, and then the URL's addresses. */
static bool find_candidate(const struct rkv_router *router, unsigned place, struct rkv_url *url)
{
    const struct rkv_search *search = &router->search;
    unsigned replica_places = router->map ? router->map->count * REPLICAS_MAX : 0;
    if (place >= replica_places) {
        *url = search->seeds[place - replica_places];
    } else {
        const struct rkv_replicas *replicas = &router->map->replicas[place / REPLICAS_MAX];
        if (place % REPLICAS_MAX >= replicas->count)
            return false;
        rkv_url_of_shard(search->seeds[0].scheme, &replicas->servers[place % REPLICAS_MAX], url);
    }
    if (url->scheme == RKV_SCHEME_BEST)
        url->scheme = RKV_SCHEME_TCP; /* A greeting is not worth a queue pair or a mapping. */
    for (unsigned i = 0; i < router->count; i++)
        if (rkv_url_same_server(&router->nodes[i]->url, url))
            return false;
    return true;
}

static bool add_scout(struct rkv_router *router)
{
    struct rkv_search *search = &router->search;
    unsigned places = (router->map ? router->map->count * REPLICAS_MAX : 0) + search->seed_count;
    for (unsigned tried = 0; tried < places; tried++) {
        struct rkv_url url;
        if (find_candidate(router, search->next_place++ % places, &url))
            return rkv_search_add_node(router, &url) != NULL;
    }
    return false;
}

static void ask_around(struct rkv_router *router, uint64_t now_ns)
{
    struct rkv_search *search = &router->search;
    unsigned scouts = 0;
    for (unsigned i = 0; i < router->count; i++)
        scouts += is_scout(router->nodes[i]);
    if (scouts < SCOUTS) {
        while (scouts < SCOUTS && add_scout(router))
            scouts++;
        search->relief_ns = now_ns + RELIEF_NS;
    } else if (now_ns >= search->relief_ns) {
        if (add_scout(router))
            dismiss_scouts(router, scouts);
        search->relief_ns = now_ns + RELIEF_NS;
    }
    for (unsigned i = 0; i < router->count; i++)
        router->nodes[i]->failover.wants_map |= router->nodes[i]->failover.shard == RKV_NO_SHARD;
    if (router->map)
        router->by_shard[search->next_primary++ % router->map->count]->failover.wants_map = true;
    search->round_ns = now_ns + ROUND_NS;
    router->unfinished = true;
}

static bool owes_map(const struct rkv_node *node)
{
    if (rkv_node_connected(node))
        return node->failover.wants_map || node->requests.out[RKV_FRAME_MAP] > 0;
    return !node->down && (node->failover.wants_map || node->dial.url);
}

/* A client that is seldom used would otherwise fail each call before it had any answer. */
static void inform_nodes(struct rkv_router *router, uint64_t now_ns)
{
    struct rkv_search *search = &router->search;
    bool awaited = false;
    for (unsigned i = 0; i < router->count; i++)
        awaited |= owes_map(router->nodes[i]);
    if (!search->informed && (!awaited || now_ns >= search->began_ns + ANSWER_NS))
        search->informed = router->unfinished = true;
    for (unsigned i = 0; search->informed && i < router->count; i++)
        router->nodes[i]->failover.searched_until_ns = search->until_ns;
}

void rkv_search_step(struct rkv_router *router, uint64_t now_ns)
{
    struct rkv_search *search = &router->search;
    bool suspect = (!router->map && !rkv_list_empty(&router->unrouted)) ||
                   (search->wanted_ns && now_ns >= search->wanted_ns);
    for (unsigned i = 0; i < router->count; i++) {
        struct rkv_node_failover *failover = &router->nodes[i]->failover;
        /* A shard's own replicas are the first to know of its next primary. */
        if (failover->suspect && now_ns >= search->until_ns && failover->shard != RKV_NO_SHARD)
            search->next_place = failover->shard * REPLICAS_MAX;
        suspect |= failover->suspect;
        failover->suspect = false;
    }
    if (router->alone)
        return;
    if (suspect && now_ns >= search->until_ns) {
        search->began_ns = search->round_ns = now_ns;
        search->informed = false;
    }
    if (suspect)
        search->until_ns = now_ns + SEARCH_NS;
    if (now_ns < search->until_ns && now_ns >= search->round_ns)
        ask_around(router, now_ns);
    else if (router->map && router->count > router->map->count &&
             now_ns >= search->until_ns + LINGER_NS && !search->wanted_ns)
        dismiss_scouts(router, 0);
    if (now_ns < search->until_ns)
        inform_nodes(router, now_ns);
}

uint64_t rkv_search_wake_ns(const struct rkv_router *router)
{
    const struct rkv_search *search = &router->search;
    if (search->wanted_ns)
        return rkv_max(search->wanted_ns, search->round_ns);
    bool goes_on = search->round_ns < search->until_ns && search->until_ns > rkv_now_ns();
    return goes_on ? search->round_ns : UINT64_MAX;
}

char *rkv_search_make_url(const struct rkv_router *router)
{
    const struct rkv_map *map = router->map;
    struct rkv_url first;
    rkv_url_of_shard(router->search.seeds[0].scheme, &map->shards[0], &first);
    char text[sizeof first.text + (size_t)LISTED_MAX * RKV_SHARD_NAME_BYTES +
              sizeof "?namespace=" + sizeof router->own_namespace.name + sizeof "&reads=primary"];
    rkv_format(text, sizeof text, "%s", first.text);
    for (unsigned place = 1, listed = 1; place < map->count * RKV_COPIES_MAX && listed < LISTED_MAX;
         place++) {
        unsigned shard = place % map->count, copy = place / map->count;
        if (copy > map->replicas[shard].count)
            continue;
        size_t used = strlen(text);
        rkv_format(text + used, sizeof text - used, ",%s",
                   copy ? map->replicas[shard].servers[copy - 1].name : map->shards[shard].name);
        listed++;
    }
    size_t used = strlen(text);
    if (*router->own_namespace.name.text)
        rkv_format(text + used, sizeof text - used, "?namespace=%s",
                   router->own_namespace.name.text);
    used = strlen(text);
    if (router->reads != RKV_READS_PRIMARY)
        rkv_format(text + used, sizeof text - used, "%creads=%s",
                   *router->own_namespace.name.text ? '&' : '?',
                   rkv_read_source_name(router->reads));
    return strdup(text);
}

struct rkv_node *rkv_search_heard(const struct rkv_router *router, uint64_t since_ns)
{
    for (unsigned i = 0; i < router->count; i++)
        if (rkv_node_connected(router->nodes[i]) && router->nodes[i]->failover.heard_ns >= since_ns)
            return router->nodes[i];
    return NULL;
}
