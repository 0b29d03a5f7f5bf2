/* kvctl top. Each shard has a client of its own, so that one which is lost hides no other. That
 * needs the map, which the public API shows only while every shard answers. */
#include <stdlib.h>

#include "client/api/client.h"
#include "client/tools/kvctl/command.h"
#include "client/tools/kvctl/top/view.h"
#include "common/base/text.h"

#define INTERVAL_MS 1000
#define TIMEOUT_MS 2000 /* also how long a key may go unnoticed */

/* Standard error is the screen. */
static void ignore_warning(void *context, const char *message)
{
    (void)context, (void)message;
}

static enum rkv_status watch_shard(struct rkv_ctl *ctl, const struct rkv_shard *shard,
                                   struct rkv_watched *server)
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

static void ask(struct rkv_watched *server, uint32_t timeout_ms)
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

static void show(const struct rkv_ctl *ctl, struct rkv_screen *screen, struct rkv_watched *servers,
                 size_t count)
{
    const struct rkv_option_value *interval = &ctl->options[RKV_CTL_INTERVAL];
    uint64_t due_ns = 0;
    for (size_t next = 0;;) {
        enum rkv_screen_event event = rkv_screen_wait(screen, due_ns);
        if (event == RKV_SCREEN_QUIT)
            return;
        if (event == RKV_SCREEN_TIME) {
            ask(&servers[next],
                ctl->connection.timeout_ms ? ctl->connection.timeout_ms : TIMEOUT_MS);
            next = (next + 1) % count;
            if (next)
                continue;
            due_ns =
                rkv_now_ns() + (interval->given ? interval->number : INTERVAL_MS) * RKV_NS_PER_MS;
        }
        rkv_view_draw(screen, ctl->url, servers, count);
    }
}

enum rkv_status rkv_ctl_top(struct rkv_ctl *ctl)
{
    if (ctl->line_mode)
        return rkv_fail(&ctl->error, RKV_INVALID, "top needs the terminal; run `kvctl top`");
    const struct rkv_router *router = &ctl->client->router;
    const struct rkv_map *map = router->alone ? NULL : router->map;
    size_t count = map ? map->count : 1;
    struct rkv_watched *servers = calloc(count, sizeof *servers);
    if (!servers)
        return rkv_fail(&ctl->error, RKV_NO_RESOURCES, "out of memory");
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; map && status == RKV_OK && i < count; i++)
        status = watch_shard(ctl, &map->shards[i], &servers[i]);
    if (map) {
        rkv_close(ctl->client);
    } else {
        rkv_format(servers->name, sizeof servers->name, "%s", ctl->url);
        servers->client = ctl->client;
    }
    ctl->client = NULL;

    struct rkv_screen screen;
    if (status == RKV_OK)
        status = rkv_screen_open(&screen, &ctl->error);
    if (status == RKV_OK) {
        show(ctl, &screen, servers, count);
        rkv_screen_close(&screen);
    }
    for (size_t i = 0; i < count; i++) {
        rkv_close(servers[i].client);
        free(servers[i].stats);
        free(servers[i].earlier);
    }
    free(servers);
    return status;
}
