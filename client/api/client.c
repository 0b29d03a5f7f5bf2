/* A client's life: connecting, closing, its settings and its counts. */
#include "client/api/client.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/connect/tls_options.h"

#define DEFAULT_TIMEOUT_MS 10000
#define DEFAULT_SPIN_US 200
#define DEFAULT_TOKEN_KEYS 65536
#define KNOWN_FLAGS                                                                                \
    (RKV_NO_SPIN | RKV_NO_TOKEN_CACHE | RKV_LAZY_CONNECT | RKV_FAIL_FAST | RKV_SEND_ON_REAP)
#define PRIMARY_PATIENCE_NS RKV_NS_PER_S /* short, since a silent one may soon be replaced */
#define LINGER_NS (200 * RKV_NS_PER_MS)

static int atfork_code;

static void count_fork(void)
{
    rkv_forks++;
}

static void watch_forks(void)
{
    atfork_code = pthread_atfork(NULL, NULL, count_fork);
}

static enum rkv_status read_options(const struct rkv_options *given, struct rkv_options *options)
{
    *options = (struct rkv_options)RKV_OPTIONS_INIT;
    if (given) {
        /* A caller that was built with an earlier header has a shorter struct. */
        size_t least = offsetof(struct rkv_options, secret_file) + sizeof given->secret_file;
        size_t known = rkv_max(least, rkv_min(given->size, sizeof *given));
        enum rkv_status status =
            rkv_check_struct(given, known, "RKV_OPTIONS_INIT", rkv_thread_error());
        if (status != RKV_OK)
            return status;
        memcpy(options, given, known);
    }
    if (options->flags & ~(uint32_t)KNOWN_FLAGS)
        return rkv_fail(rkv_thread_error(), RKV_INVALID,
                        "the options' flags 0x%x include unknown ones", options->flags);
    if (options->timeout_ms == 0)
        options->timeout_ms = DEFAULT_TIMEOUT_MS;
    if (options->spin_us == 0)
        options->spin_us = DEFAULT_SPIN_US;
    if (options->token_cache_keys == 0)
        options->token_cache_keys = DEFAULT_TOKEN_KEYS;
    return RKV_OK;
}

/* A copy that still names the file after the process has changed its working directory. */
static char *keep_path(const char *path)
{
    char *folder = *path && *path != '/' ? getcwd(NULL, 0) : NULL, *kept;
    if (asprintf(&kept, "%s%s%s", folder ? folder : "", folder ? "/" : "", path) < 0)
        kept = NULL;
    free(folder);
    return kept;
}

/* Points the settings at copies of their texts, which the client keeps. */
static enum rkv_status keep_tls_settings(struct rkv_client *client, struct rkv_options *settings)
{
    enum rkv_status status = rkv_tls_check_options(client->url, settings, rkv_thread_error());
    if (status != RKV_OK)
        return status;
    /* The environment's are for tls:// alone, and must not pass for ones that the caller gave. */
    struct rkv_tls_files files = rkv_url_asks_for_tls(client->url)
                                     ? rkv_tls_files_of(settings)
                                     : (struct rkv_tls_files){"", "", "", ""};
    char **kept = client->tls_settings;
    settings->tls_cert_file = kept[0] = keep_path(files.cert_file);
    settings->tls_key_file = kept[1] = keep_path(files.key_file);
    settings->tls_ca_file = kept[2] = keep_path(files.ca_file);
    settings->tls_server_name = kept[3] = strdup(files.server_name);
    return kept[0] && kept[1] && kept[2] && kept[3]
               ? RKV_OK
               : rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a client");
}

static bool dials_ended(const struct rkv_client *client)
{
    for (unsigned i = 0; i < client->router.count; i++)
        if (client->router.nodes[i]->dial.url)
            return false;
    return true;
}

static bool greetings_ended(const struct rkv_client *client)
{
    return rkv_router_settled(&client->router) || client->router.trouble || dials_ended(client);
}

static void dial_the_untried(struct rkv_router *router, uint64_t deadline_ns)
{
    for (unsigned i = 0; i < router->count; i++) {
        struct rkv_node *node = router->nodes[i];
        if (!rkv_node_connected(node) && !node->dial.url && !node->down)
            rkv_node_dial(node, deadline_ns);
    }
}

/* Until when a shard that is still being dialled is worth waiting for. */
static uint64_t patient_until_ns(const struct rkv_router *router)
{
    uint64_t until_ns = 0;
    for (unsigned i = 0; i < router->count; i++)
        if (router->nodes[i]->dial.url)
            until_ns = rkv_max(until_ns, router->nodes[i]->gives_up_ns);
    return until_ns;
}

/* A swap of its namespace may close a connection before the router has seen the greeting. */
static bool was_cut_off(const struct rkv_client *client)
{
    const struct rkv_router *router = &client->router;
    for (unsigned i = 0; !rkv_router_settled(router) && !router->trouble && i < router->count; i++)
        if (!router->nodes[i]->down && !rkv_node_connected(router->nodes[i]))
            return rkv_in_namespace(client);
    return false;
}

/* First the addresses given, and then the shards that their servers name. */
static enum rkv_status connect_now(struct rkv_client *client, uint64_t deadline_ns)
{
    struct rkv_router *router = &client->router;
    do {
        dial_the_untried(router, deadline_ns);
        if (!rkv_drive_call(client, greetings_ended, UINT64_MAX))
            return RKV_CANCELLED;
    } while (was_cut_off(client) && rkv_now_ns() < deadline_ns);
    if (router->trouble)
        return rkv_fail(rkv_thread_error(), router->trouble, "%s", router->trouble_text.text);
    if (!rkv_router_settled(router)) {
        const struct rkv_node *first = router->nodes[0];
        *rkv_thread_error() = first->trouble_text;
        if (router->count > 1)
            rkv_fail_within(rkv_thread_error(), first->trouble,
                            "none of %u addresses can be reached", router->count);
        return first->trouble;
    }
    dial_the_untried(router, deadline_ns);
    if (router->follows)
        deadline_ns = rkv_min(deadline_ns, rkv_now_ns() + PRIMARY_PATIENCE_NS);
    for (uint64_t until_ns;
         (until_ns = rkv_min(patient_until_ns(router), deadline_ns)) > rkv_now_ns();)
        if (!rkv_drive_call(client, dials_ended, until_ns))
            return RKV_CANCELLED;
    enum rkv_status status = rkv_router_check_nodes(router, rkv_thread_error());
    return status == RKV_OK ? rkv_router_check_namespace(router, rkv_thread_error()) : status;
}

enum rkv_status rkv_connect(const char *url, const struct rkv_options *options,
                            struct rkv_client **client)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    uint64_t start_ns = rkv_now_ns();
    if (!url || !client)
        return rkv_fail(rkv_thread_error(), RKV_INVALID, "rkv_connect() needs a URL and a result");
    if (pthread_once(&once, watch_forks) != 0 || atfork_code != 0)
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a fork handler");
    struct rkv_options settings;
    enum rkv_status status = read_options(options, &settings);
    if (status != RKV_OK)
        return status;

    struct rkv_client *made = calloc(1, sizeof *made);
    char *secret_file = keep_path(rkv_dial_secret_file(settings.secret_file));
    char *given_url = strdup(url);
    if (!made || !secret_file || !given_url) {
        free(given_url);
        free(secret_file);
        free(made);
        return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for a client");
    }
    settings.secret_file = made->secret_file = secret_file;
    made->url = given_url;
    made->forks = rkv_forks;
    made->timeout_ms = settings.timeout_ms;
    made->sends_on_reap = settings.flags & RKV_SEND_ON_REAP;
    made->spin.limit_ns = settings.flags & RKV_NO_SPIN ? 0 : settings.spin_us * RKV_NS_PER_US;
    made->interrupted = settings.interrupted;
    made->interrupted_context = settings.interrupted_context;
    made->lent.cache = &made->block_cache;
    made->watch = (struct rkv_client_watch){-1, -1, -1, false, UINT64_MAX};
    rkv_list_init(&made->running);
    rkv_list_init(&made->ended);
    status = keep_tls_settings(made, &settings);
    if (status == RKV_OK)
        status = rkv_router_open(&made->router, url, &settings, rkv_thread_error());
    if (status == RKV_OK && !(settings.flags & RKV_LAZY_CONNECT))
        status = connect_now(made, start_ns + settings.timeout_ms * RKV_NS_PER_MS);
    if (status != RKV_OK) {
        rkv_close(made);
        return status;
    }
    *client = made;
    return RKV_OK;
}

static bool all_answered(const struct rkv_client *client)
{
    for (unsigned i = 0; i < client->router.count; i++) {
        const struct rkv_node *node = client->router.nodes[i];
        if (node->remote && node->requests.taken > 0)
            return false;
    }
    return true;
}

void rkv_close(struct rkv_client *client)
{
    if (!client)
        return;
    bool inherited = !rkv_usable(client);
    bool lingers = false;
    for (unsigned i = 0; !inherited && i < client->router.count; i++)
        lingers |= rkv_node_prepare_close(client->router.nodes[i]);
    if (lingers && rkv_list_empty(&client->running))
        rkv_drive(client, all_answered, rkv_min(rkv_now_ns() + LINGER_NS, rkv_deadline(client)),
                  false);
    rkv_router_close(&client->router, inherited);
    rkv_free_batches(client);
    rkv_watch_close(&client->watch);
    rkv_pool_clear(&client->lent);
    rkv_block_cache_free(&client->block_cache);
    free(client->secret_file);
    for (size_t i = 0; i < RKV_COUNT(client->tls_settings); i++)
        free(client->tls_settings[i]);
    free(client->url);
    free(client);
}

void rkv_set_timeout(struct rkv_client *client, uint32_t timeout_ms)
{
    if (client)
        client->timeout_ms = timeout_ms ? timeout_ms : DEFAULT_TIMEOUT_MS;
}

enum rkv_status rkv_current_url(struct rkv_client *client, const char **url)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    if (!url)
        return rkv_fail(rkv_thread_error(), RKV_INVALID, "rkv_current_url() needs a result");
    if (rkv_router_epoch(&client->router)) {
        char *made = rkv_search_make_url(&client->router);
        if (!made)
            return rkv_fail(rkv_thread_error(), RKV_NO_RESOURCES, "no memory for an address");
        free(client->url);
        client->url = made;
    }
    *url = client->url;
    return RKV_OK;
}

enum rkv_status rkv_get_client_stats(struct rkv_client *client, struct rkv_client_stats *stats)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    /* A caller that was built with an earlier header has a shorter struct. */
    if (!stats || stats->size < offsetof(struct rkv_client_stats, direct_sent_bytes))
        return rkv_fail(rkv_thread_error(), RKV_INVALID,
                        "start the stats from RKV_CLIENT_STATS_INIT");
    struct rkv_client_stats all;
    rkv_router_stats(&client->router, &all);
    all.size = stats->size;
    all.reads = client->reads;
    memcpy(stats, &all, rkv_min(all.size, sizeof all));
    return RKV_OK;
}
