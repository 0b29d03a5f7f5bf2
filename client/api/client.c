/* A client's life: connecting, closing, its settings and its counts. */
#include "client/api/client.h"

#include <stdlib.h>

#define DEFAULT_TIMEOUT_MS 10000
#define DEFAULT_SPIN_US 200
#define DEFAULT_TOKEN_KEYS 65536
#define KNOWN_FLAGS (RKV_NO_SPIN | RKV_NO_TOKEN_CACHE | RKV_LAZY_CONNECT)
#define PARTING_NS (20 * RKV_NS_PER_MS)

unsigned rkv_forks;
static int atfork_code;
static _Thread_local struct rkv_error thread_error;

struct rkv_error *rkv_thread_error(void)
{
    return &thread_error;
}

const char *rkv_last_error(void)
{
    return thread_error.text;
}

enum rkv_status rkv_refuse_client(const struct rkv_client *client)
{
    if (!client)
        return rkv_fail(&thread_error, RKV_INVALID, "the client is NULL");
    return rkv_fail(&thread_error, RKV_FORKED,
                    "this client belongs to the parent process; connect anew after fork()");
}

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
        enum rkv_status status =
            rkv_check_struct(given, sizeof *given, "RKV_OPTIONS_INIT", &thread_error);
        if (status != RKV_OK)
            return status;
        *options = *given;
    }
    if (options->flags & ~(uint32_t)KNOWN_FLAGS)
        return rkv_fail(&thread_error, RKV_INVALID, "the options' flags 0x%x include unknown ones",
                        options->flags);
    if (options->timeout_ms == 0)
        options->timeout_ms = DEFAULT_TIMEOUT_MS;
    if (options->spin_us == 0)
        options->spin_us = DEFAULT_SPIN_US;
    if (options->token_cache_keys == 0)
        options->token_cache_keys = DEFAULT_TOKEN_KEYS;
    return RKV_OK;
}

static bool dial_ended(const struct rkv_client *client)
{
    return !client->node.dial.url;
}

enum rkv_status rkv_connect(const char *url, const struct rkv_options *options,
                            struct rkv_client **client)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    uint64_t start_ns = rkv_now_ns();
    if (!url || !client)
        return rkv_fail(&thread_error, RKV_INVALID, "rkv_connect() needs a URL and a result");
    if (pthread_once(&once, watch_forks) != 0 || atfork_code != 0)
        return rkv_fail(&thread_error, RKV_NO_RESOURCES, "no memory for a fork handler");
    struct rkv_options settings;
    struct rkv_url where;
    enum rkv_status status = read_options(options, &settings);
    if (status == RKV_OK)
        status = rkv_url_parse(url, &where, &thread_error);
    if (status == RKV_OK)
        status = rkv_url_resolve(&where, &thread_error);
    if (status != RKV_OK)
        return status;

    struct rkv_client *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(&thread_error, RKV_NO_RESOURCES, "no memory for a client");
    made->forks = rkv_forks;
    made->timeout_ms = settings.timeout_ms;
    made->spin_ns = settings.flags & RKV_NO_SPIN ? 0 : settings.spin_us * RKV_NS_PER_US;
    made->lent.stock = &made->stock;
    made->watch = (struct rkv_watch){-1, -1, -1, false, UINT64_MAX};
    rkv_list_init(&made->running);
    rkv_list_init(&made->ended);
    rkv_node_init(&made->node, &where, &settings);

    if (!(settings.flags & RKV_LAZY_CONNECT)) {
        rkv_node_dial(&made->node, start_ns + settings.timeout_ms * RKV_NS_PER_MS);
        rkv_drive(made, dial_ended, UINT64_MAX, false);
        if (!rkv_node_connected(&made->node)) {
            status = made->node.trouble;
            thread_error = made->node.trouble_text;
            rkv_close(made);
            return status;
        }
    }
    *client = made;
    return RKV_OK;
}

static bool all_answered(const struct rkv_client *client)
{
    return client->node.requests.taken == 0;
}

void rkv_close(struct rkv_client *client)
{
    if (!client)
        return;
    bool inherited = !rkv_usable(client);
    if (!inherited && rkv_node_part(&client->node) && rkv_list_empty(&client->running))
        rkv_drive(client, all_answered, rkv_min(rkv_now_ns() + PARTING_NS, rkv_deadline(client)),
                  false);
    rkv_node_close(&client->node, inherited);
    rkv_free_batches(client);
    rkv_watch_close(&client->watch);
    rkv_heap_clear(&client->lent);
    rkv_stock_free(&client->stock);
    free(client);
}

void rkv_set_timeout(struct rkv_client *client, uint32_t timeout_ms)
{
    if (client)
        client->timeout_ms = timeout_ms ? timeout_ms : DEFAULT_TIMEOUT_MS;
}

enum rkv_status rkv_client_stats(struct rkv_client *client, struct rkv_client_stats *stats)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    if (!stats || stats->size < sizeof *stats)
        return rkv_fail(&thread_error, RKV_INVALID, "start the stats from RKV_CLIENT_STATS_INIT");
    size_t size = stats->size;
    *stats = client->node.stats;
    stats->size = size;
    stats->reads = client->reads;
    return RKV_OK;
}

enum rkv_status rkv_register(struct rkv_client *client, void *memory, size_t bytes)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    if (!memory || bytes == 0 || bytes > UINTPTR_MAX - (uintptr_t)memory)
        return rkv_fail(&thread_error, RKV_INVALID, "%zu bytes at %p are no memory to register",
                        bytes, memory);
    return rkv_node_register(&client->node, memory, bytes, &thread_error);
}

static bool reads_into(const struct rkv_batch *batch, const struct rkv_region *region)
{
    for (size_t i = 0; i < batch->task_count; i++) {
        const struct rkv_op *op = batch->tasks[i].op;
        if (batch->tasks[i].ended || op->kind != RKV_OP_GET)
            continue;
        for (size_t j = 0; j < op->buffer_count; j++) {
            if (rkv_region_overlaps(region, op->buffers[j].data, op->buffers[j].size))
                return true;
        }
    }
    return false;
}

enum rkv_status rkv_unregister(struct rkv_client *client, void *memory)
{
    if (!rkv_usable(client))
        return rkv_refuse_client(client);
    struct rkv_region *region = rkv_node_region(&client->node, memory);
    if (!region)
        return rkv_fail(&thread_error, RKV_INVALID, "no registered memory begins at %p", memory);
    RKV_LIST_EACH (link, &client->running) {
        if (reads_into(rkv_batch_of(link), region))
            return rkv_fail(&thread_error, RKV_BUSY,
                            "a batch still reads into that memory; reap or cancel it first");
    }
    rkv_node_unregister(&client->node, region);
    return RKV_OK;
}
