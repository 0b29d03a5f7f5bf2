/* kvctl top. Each shard has a client of its own, so that one which is lost hides no other. That
 * needs the map, which the public API shows only while every shard answers. */
#include <stdlib.h>

#include "client/api/client.h"
#include "client/tools/kvctl/command.h"
#include "client/tools/kvctl/top/view.h"
#include "common/base/text.h"

#define INTERVAL_MS 1000
#define TIMEOUT_MS 2000 /* also how long a key may go unnoticed */
#define FOLLOW_MS 500

struct top {
    struct rkv_ctl *ctl; /* whose client is kept only to follow an etcd cluster's map */
    struct rkv_top_server *servers;
    size_t count;
    uint32_t epoch; /* of that map, or 0 */
};

/* Standard error is the screen. */
static void ignore_warning(void *context, const char *message)
{
    (void)context, (void)message;
}

static enum rkv_status watch_shard(struct rkv_ctl *ctl, const struct rkv_shard *shard,
                                   struct rkv_top_server *server)
{
    struct rkv_options options = ctl->connection;
    options.flags |= RKV_LAZY_CONNECT;
    options.warn = ignore_warning;
    char url[sizeof server->name + 32];
    rkv_format(server->name, sizeof server->name, "%s", shard->name);
    rkv_format(url, sizeof url, "%.*s://%s/alone", (int)strcspn(ctl->url, ":"), ctl->url,
               shard->name);
    return rkv_ctl_check(ctl, rkv_connect(url, &options, &server->client));
}

static void ask(struct rkv_top_server *server, uint32_t timeout_ms)
{
    const char *stats;
    free(server->earlier);
    server->earlier = server->stats;
    rkv_set_timeout(server->client, timeout_ms);
    enum rkv_status status = rkv_server_stats(server->client, &stats);
    server->stats = status == RKV_OK ? strdup(stats) : NULL;
    if (!server->stats)
        rkv_fail(&server->trouble, status, "%s", status ? rkv_last_error() : "out of memory");
}

static void forget(struct rkv_top_server *server)
{
    rkv_close(server->client);
    free(server->stats);
    free(server->earlier);
    *server = (struct rkv_top_server){0};
}

/* Watches the map's primaries. Those that it watched already keep their figures. */
static enum rkv_status take_map(struct top *top, const struct rkv_map *map)
{
    struct rkv_top_server *servers = calloc(map->count, sizeof *servers);
    if (!servers)
        return rkv_fail(&top->ctl->error, RKV_NO_RESOURCES, "out of memory");
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; status == RKV_OK && i < map->count; i++) {
        size_t old = 0;
        while (old < top->count && strcmp(top->servers[old].name, map->shards[i].name) != 0)
            old++;
        if (old == top->count) {
            status = watch_shard(top->ctl, &map->shards[i], &servers[i]);
        } else {
            servers[i] = top->servers[old];
            top->servers[old] = (struct rkv_top_server){0};
        }
    }
    for (size_t i = 0; i < top->count; i++)
        forget(&top->servers[i]);
    free(top->servers);
    *top = (struct top){top->ctl, servers, map->count, map->epoch};
    return status;
}

static enum rkv_status follow_map(struct top *top)
{
    struct rkv_client *client = top->ctl->client;
    if (!top->epoch)
        return RKV_OK;
    /* Answered or not, it has the client look for a newer map. */
    rkv_set_timeout(client, FOLLOW_MS);
    (void)rkv_ping(client);
    return rkv_router_epoch(&client->router) > top->epoch ? take_map(top, client->router.map)
                                                          : RKV_OK;
}

static enum rkv_status show(struct top *top, struct rkv_screen *screen)
{
    const struct rkv_ctl *ctl = top->ctl;
    const struct rkv_option_value *interval = &ctl->options[RKV_CTL_INTERVAL];
    uint64_t due_ns = 0;
    RKV_ASSERT(top->servers);
    for (size_t next = 0;;) {
        enum rkv_screen_event event = rkv_screen_wait(screen, due_ns);
        if (event == RKV_SCREEN_QUIT)
            return RKV_OK;
        if (event == RKV_SCREEN_TIME) {
            enum rkv_status status = next ? RKV_OK : follow_map(top);
            if (status != RKV_OK)
                return status;
            ask(&top->servers[next],
                ctl->connection.timeout_ms ? ctl->connection.timeout_ms : TIMEOUT_MS);
            next = next + 1 < top->count ? next + 1 : 0;
            if (next)
                continue;
            due_ns =
                rkv_now_ns() + (interval->given ? interval->number : INTERVAL_MS) * RKV_NS_PER_MS;
        }
        rkv_view_draw(screen, ctl->url, top->servers, top->count);
    }
}

static enum rkv_status begin(struct top *top)
{
    struct rkv_ctl *ctl = top->ctl;
    const struct rkv_router *router = &ctl->client->router;
    if (router->map && !router->alone) {
        enum rkv_status status = take_map(top, router->map);
        rkv_close(ctl->client);
        ctl->client = NULL;
        if (status != RKV_OK || !top->epoch)
            return status;
        ctl->connection.warn = ignore_warning;
        return rkv_ctl_connect(ctl);
    }
    if (router->follows && !router->alone)
        return rkv_fail(&ctl->error, RKV_UNAVAILABLE, RKV_NO_CLUSTER_TEXT);
    if (!(top->servers = calloc(1, sizeof *top->servers)))
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    top->count = 1;
    rkv_format(top->servers->name, sizeof top->servers->name, "%s", ctl->url);
    top->servers->client = ctl->client;
    ctl->client = NULL;
    return RKV_OK;
}

enum rkv_status rkv_ctl_top(struct rkv_ctl *ctl)
{
    if (ctl->line_mode)
        return rkv_fail(&ctl->error, RKV_INVALID, "top needs the terminal; run `kvctl top`");
    struct top top = {.ctl = ctl};
    struct rkv_screen screen;
    enum rkv_status status = begin(&top);
    if (status == RKV_OK)
        status = rkv_screen_open(&screen, &ctl->error);
    if (status == RKV_OK) {
        status = show(&top, &screen);
        rkv_screen_close(&screen);
    }
    for (size_t i = 0; i < top.count; i++)
        forget(&top.servers[i]);
    free(top.servers);
    return status;
}
