#include "client/tools/kvctl/top/view.h"

#include <stdlib.h>

#include "common/base/text.h"
#include "common/base/util.h"

#define BAR_COLUMNS 20

/* One server, or all. Those that do not answer count for nothing. */
struct group {
    const struct rkv_top_server *servers;
    size_t count;
};

struct text {
    char text[40];
};

static struct text word(const char *stats, const char *name)
{
    struct text found = {""};
    size_t length = strlen(name);
    for (const char *line = stats; line && *line; line += strspn(line, "\n")) {
        size_t line_length = strcspn(line, "\n");
        if (strncmp(line, name, length) == 0 && line[length] == ' ') {
            rkv_format(found.text, sizeof found.text, "%.*s", (int)(line_length - length - 1),
                       line + length + 1);
            break;
        }
        line += line_length;
    }
    return found;
}

static double number(const char *stats, const char *name)
{
    uint64_t count;
    return rkv_parse_count(word(stats, name).text, &count) ? (double)count : 0;
}

static double total(struct group group, const char *name)
{
    double sum = 0;
    for (size_t i = 0; i < group.count; i++)
        sum += number(group.servers[i].stats, name);
    return sum;
}

/* A second, by each server's own clock. Across a restart there is none. */
static double rate(struct group group, const char *name)
{
    double sum = 0;
    for (size_t i = 0; i < group.count; i++) {
        const char *now = group.servers[i].stats, *then = group.servers[i].earlier;
        double ms = number(now, "uptime_ms") - number(then, "uptime_ms");
        if (ms > 0 && strcmp(word(now, "boot_id").text, word(then, "boot_id").text) == 0)
            sum += (number(now, name) - number(then, name)) * 1000 / ms;
    }
    return sum;
}

/* Without this view's own. */
static double request_rate(struct group group)
{
    double others = rate(group, "requests") - rate(group, "requests_stats");
    return others > 0 ? others : 0;
}

static struct text brief(double amount)
{
    struct text shown;
    if (amount >= 1e7)
        rkv_format(shown.text, sizeof shown.text, "%.1fM", amount / 1e6);
    else if (amount >= 1e4)
        rkv_format(shown.text, sizeof shown.text, "%.1fk", amount / 1e3);
    else
        rkv_format(shown.text, sizeof shown.text, "%.0f", amount);
    return shown;
}

static struct text ratio(double part, double whole, const char *unit)
{
    struct text shown = {"-"};
    if (whole > 0)
        rkv_format(shown.text, sizeof shown.text, "%.1f%s", part / whole, unit);
    return shown;
}

static struct rkv_size_text size(struct group group, const char *name)
{
    return rkv_size_text((uint64_t)total(group, name));
}

static struct text uptime(const char *stats)
{
    struct text shown;
    unsigned long s = (unsigned long)(number(stats, "uptime_ms") / 1000);
    rkv_format(shown.text, sizeof shown.text, "%lud %02lu:%02lu:%02lu", s / 86400, s / 3600 % 24,
               s / 60 % 60, s % 60);
    return shown;
}

static void draw_traffic(struct rkv_screen *screen, struct group all)
{
    rkv_screen_line(screen, false,
                    "Requests   %s/s   get %s  put %s  delete %s  Redis %s   mean %s",
                    brief(request_rate(all)).text, brief(rate(all, "requests_get")).text,
                    brief(rate(all, "requests_put")).text, brief(rate(all, "requests_delete")).text,
                    brief(rate(all, "requests_resp")).text,
                    ratio(rate(all, "timed_request_us"), rate(all, "timed_requests"), " us").text);
    double hits = rate(all, "keyspace_hits"), reads = hits + rate(all, "keyspace_misses");
    double all_hits = total(all, "keyspace_hits");
    rkv_screen_line(screen, false,
                    "Reads      %s/s   hits %s (%s since start)   one-sided %s/s  retries %s/s",
                    brief(reads).text, ratio(100 * hits, reads, "%").text,
                    ratio(100 * all_hits, all_hits + total(all, "keyspace_misses"), "%").text,
                    brief(rate(all, "client_reads")).text, brief(rate(all, "client_retries")).text);
    rkv_screen_line(
        screen, false, "Clients    %s   refused %s  wrong secrets %s  bad frames %s",
        brief(total(all, "connections")).text, brief(total(all, "connections_refused")).text,
        brief(total(all, "auth_failures")).text, brief(total(all, "protocol_errors")).text);
    if (total(all, "rdma_devices") > 0)
        rkv_screen_line(screen, false, "RDMA       %s queue pairs   errors %s  events %s",
                        brief(total(all, "rdma_queue_pairs")).text,
                        brief(total(all, "rdma_completion_errors")).text,
                        brief(total(all, "rdma_async_events")).text);
}

static void draw_storage(struct rkv_screen *screen, struct group all)
{
    char bar[BAR_COLUMNS + 1] = "";
    double used = total(all, "arena_used_bytes"), arena = total(all, "arena_bytes");
    for (unsigned i = 0; i < BAR_COLUMNS; i++)
        bar[i] = (i + 0.5) * arena < used * BAR_COLUMNS ? '#' : '.';
    rkv_screen_line(screen, false, "Memory     [%s] %s of %s   index %s", bar,
                    size(all, "arena_used_bytes").text, size(all, "arena_bytes").text,
                    size(all, "index_bytes").text);
    rkv_screen_line(screen, false, "Keys       %s in memory   evicted %s/s  expired %s/s",
                    brief(total(all, "keys")).text, brief(rate(all, "evictions")).text,
                    brief(rate(all, "expirations")).text);
    if (total(all, "log_bytes_max") > 0)
        rkv_screen_line(screen, false, "Disk       %s   syncs %s/s  mean %s   checkpoint lag %s",
                        size(all, "disk_used_bytes").text, brief(rate(all, "log_syncs")).text,
                        ratio(rate(all, "log_sync_us") / 1000, rate(all, "log_syncs"), " ms").text,
                        size(all, "checkpoint_lag_bytes").text);
}

static void draw_shards(struct rkv_screen *screen, struct group all)
{
    int width = 5;
    for (size_t i = 0; i < all.count; i++)
        width = (int)rkv_max((uint64_t)width, strlen(all.servers[i].name));
    rkv_screen_line(screen, false, " ");
    rkv_screen_line(screen, true, "%-*s %8s %10s %11s %7s %13s", width, "Shard", "Keys",
                    "Requests/s", "One-sided/s", "Memory", "Up");
    for (size_t i = 0; i < all.count; i++) {
        const struct rkv_top_server *server = &all.servers[i];
        struct group one = {server, 1};
        if (!server->stats)
            rkv_screen_line(screen, false, "%-*s no answer", width, server->name);
        else
            rkv_screen_line(
                screen, false, "%-*s %8s %10s %11s %7s %13s", width, server->name,
                brief(total(one, "keys")).text, brief(request_rate(one)).text,
                brief(rate(one, "client_reads")).text,
                ratio(100 * total(one, "arena_used_bytes"), total(one, "arena_bytes"), "%").text,
                uptime(server->stats).text);
    }
}

static void draw_troubles(struct rkv_screen *screen, struct group all)
{
    for (size_t i = 0; i < all.count; i++) {
        const struct rkv_top_server *server = &all.servers[i];
        struct text disk = word(server->stats, "disk_state");
        if (*disk.text && strcmp(disk.text, "ok") != 0)
            rkv_screen_line(screen, true, "The disk of %s: %s", server->name, disk.text);
        struct text state = word(server->stats, "cluster_state");
        if (*state.text && strcmp(state.text, "serving") != 0)
            rkv_screen_line(screen, true, "%s is %s", server->name, state.text);
        else if (strcmp(word(server->stats, "cluster_lease_left_ms").text, "0") == 0)
            rkv_screen_line(screen, true, "%s has no lease from etcd or its replicas",
                            server->name);
        if (server->stats || !*server->trouble.text)
            continue;
        rkv_screen_line(screen, true, "Lost %s; still trying", server->name);
        const char *why = server->trouble.text;
        for (size_t at = 0; all.count == 1 && at < strlen(why); at += screen->columns)
            rkv_screen_line(screen, false, "%s", why + at);
    }
}

void rkv_view_draw(struct rkv_screen *screen, const char *url, const struct rkv_top_server *servers,
                   size_t count)
{
    struct group all = {servers, count};
    size_t answering = 0;
    for (size_t i = 0; i < count; i++)
        answering += servers[i].stats != NULL;
    rkv_screen_begin(screen);
    if (count > 1)
        rkv_screen_line(screen, true, "rdmakv  %zu of %zu shards answer  %s", answering, count,
                        url);
    else if (answering)
        rkv_screen_line(screen, true, "rdmakv %s  up %s  durability %s  %s",
                        word(servers->stats, "version").text, uptime(servers->stats).text,
                        word(servers->stats, "durability").text, url);
    draw_troubles(screen, all);
    if (answering) {
        draw_traffic(screen, all);
        draw_storage(screen, all);
    }
    if (count > 1)
        draw_shards(screen, all);
    rkv_screen_end(screen, "q quits");
}
