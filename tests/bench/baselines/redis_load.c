/* GET and SET through hiredis, with kvbench's keys, values and checks. Either one client sends
 * pipelines, or one thread drives several that each have one command in flight. ENDPOINT is a
 * socket's path or HOST:PORT, and $REDISCLI_AUTH may hold a password.
 *
 * "load" writes each key once, "insert" writes new ones, and "peek" is a "get" that may miss. */
#include <hiredis/hiredis.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "client/tools/kvbench/generator.h"
#include "common/base/util.h"
#include "tests/bench/baselines/baseline.h"

#define CLIENTS_MAX 1024
#define PIPELINE_MAX 1000

struct client {
    redisContext *redis;
    uint64_t key, start_ns;
};

static struct {
    bool writing, inserting, may_miss;
    uint64_t inserted;
    size_t value_bytes;
    char *value;
    uint64_t random;
    struct rkv_popularity popularity;
    struct rkv_histogram latency;
} run;

static redisContext *connect_to(const char *endpoint)
{
    const char *colon = strrchr(endpoint, ':'), *password = getenv("REDISCLI_AUTH");
    rkv_require(endpoint[0] == '/' || colon, "ENDPOINT is a path or HOST:PORT");
    redisContext *redis;
    if (endpoint[0] == '/') {
        redis = redisConnectUnix(endpoint);
    } else {
        char *host = strndup(endpoint, (size_t)(colon - endpoint));
        rkv_require(host, "allocate");
        redis = redisConnect(host, (int)rkv_baseline_number(colon + 1));
        free(host);
    }
    rkv_require(redis, "connect");
    rkv_require(!redis->err, redis->errstr);
    if (password && *password) {
        redisReply *reply = redisCommand(redis, "AUTH %s", password);
        rkv_require(reply && reply->type == REDIS_REPLY_STATUS, "authenticate");
        freeReplyObject(reply);
    }
    return redis;
}

static uint64_t next_key(void)
{
    return run.inserting ? run.popularity.keys + run.inserted++
                         : rkv_popularity_key(&run.popularity, &run.random);
}

static void append(struct client *client, uint64_t key)
{
    char name[RKV_KEY_NAME_BYTES];
    rkv_key_name(name, "bench:", key);
    if (run.writing)
        rkv_value_fill(run.value, run.value_bytes, key, rkv_random_next(&run.random));
    const char *words[] = {run.writing ? "SET" : "GET", name, run.value};
    size_t sizes[] = {3, sizeof name, run.value_bytes};
    client->key = key;
    rkv_require(redisAppendCommandArgv(client->redis, run.writing ? 3 : 2, words, sizes) ==
                    REDIS_OK,
                client->redis->errstr);
}

static void begin(struct client *client)
{
    client->start_ns = rkv_now_ns();
    append(client, next_key());
    for (int done = 0; !done;)
        rkv_require(redisBufferWrite(client->redis, &done) == REDIS_OK, client->redis->errstr);
}

static redisReply *receive(struct client *client)
{
    void *reply;
    rkv_require(redisGetReply(client->redis, &reply) == REDIS_OK, client->redis->errstr);
    return reply;
}

static void check(redisReply *reply, uint64_t key)
{
    rkv_require(reply->type != REDIS_REPLY_ERROR, reply->str);
    rkv_require(run.writing || (run.may_miss && reply->type == REDIS_REPLY_NIL) ||
                    (reply->type == REDIS_REPLY_STRING && reply->len == run.value_bytes &&
                     rkv_value_is_whole((struct rkv_bytes){reply->str, reply->len}, key)),
                "a GET missed or gave a wrong value");
    freeReplyObject(reply);
}

/* Returns when the reply came. */
static uint64_t finish(struct client *client)
{
    redisReply *reply = receive(client);
    uint64_t now_ns = rkv_now_ns();
    check(reply, client->key);
    rkv_histogram_add(&run.latency, now_ns - client->start_ns);
    return now_ns;
}

/* Each command counts with the whole pipeline's latency. Returns when it ended. */
static uint64_t pipeline(struct client *client, const uint64_t *keys, size_t count)
{
    uint64_t start_ns = rkv_now_ns();
    for (size_t i = 0; i < count; i++)
        append(client, keys[i]);
    for (size_t i = 0; i < count; i++)
        check(receive(client), keys[i]);
    uint64_t now_ns = rkv_now_ns();
    for (size_t i = 0; i < count; i++)
        rkv_histogram_add(&run.latency, now_ns - start_ns);
    return now_ns;
}

static void load(struct client *client)
{
    uint64_t keys[PIPELINE_MAX];
    for (uint64_t first = 0; first < run.popularity.keys; first += PIPELINE_MAX) {
        size_t count = rkv_min(PIPELINE_MAX, run.popularity.keys - first);
        for (size_t i = 0; i < count; i++)
            keys[i] = first + i;
        pipeline(client, keys, count);
    }
}

static void run_pipelines(struct client *client, size_t depth, uint64_t until_ns)
{
    uint64_t keys[PIPELINE_MAX] = {0};
    do {
        for (size_t i = 0; i < depth; i++)
            keys[i] = next_key();
    } while (pipeline(client, keys, depth) < until_ns);
}

static void run_many(struct client *clients, size_t count, uint64_t until_ns)
{
    int poller = epoll_create1(0);
    rkv_require(poller >= 0, "epoll_create1");
    for (size_t i = 0; i < count; i++) {
        struct epoll_event event = {EPOLLIN, {.ptr = &clients[i]}};
        rkv_require(epoll_ctl(poller, EPOLL_CTL_ADD, clients[i].redis->fd, &event) == 0,
                    "epoll_ctl");
        begin(&clients[i]);
    }
    while (count) {
        struct epoll_event events[64];
        int ready = epoll_wait(poller, events, RKV_COUNT(events), 60000);
        rkv_require(ready > 0, "wait for a reply");
        for (int i = 0; i < ready; i++) {
            if (finish(events[i].data.ptr) < until_ns)
                begin(events[i].data.ptr);
            else
                count--;
        }
    }
}

int main(int argc, char **argv)
{
    static struct client clients[CLIENTS_MAX];
    rkv_require(argc == 8, "usage: redis_load ENDPOINT load|get|peek|set|insert KEYS VALUE_BYTES "
                           "PIPELINE CLIENTS MILLISECONDS");
    run.may_miss = strcmp(argv[2], "peek") == 0;
    run.inserting = strcmp(argv[2], "insert") == 0;
    run.writing = strcmp(argv[2], "get") != 0 && !run.may_miss;
    rkv_popularity_init(&run.popularity, rkv_baseline_number(argv[3]), false);
    size_t depth = rkv_baseline_number(argv[5]);
    rkv_require(depth >= 1 && depth <= PIPELINE_MAX, "PIPELINE is out of range");
    run.value_bytes = rkv_baseline_number(argv[4]);
    run.value = rkv_baseline_memory(run.value_bytes + 1);
    size_t count = rkv_baseline_number(argv[6]);
    rkv_require(count >= 1 && count <= (depth > 1 ? 1 : CLIENTS_MAX), "CLIENTS is out of range");
    for (size_t i = 0; i < count; i++)
        clients[i].redis = connect_to(argv[1]);

    uint64_t start_ns = rkv_now_ns();
    uint64_t until_ns = start_ns + rkv_baseline_number(argv[7]) * RKV_NS_PER_MS;
    if (strcmp(argv[2], "load") == 0) {
        load(clients);
    } else if (depth > 1) {
        run_pipelines(clients, depth, until_ns);
    } else if (count > 1) {
        run_many(clients, count, until_ns);
    } else {
        do
            begin(clients);
        while (finish(clients) < until_ns);
    }
    rkv_baseline_report(&run.latency, rkv_now_ns() - start_ns);
    for (size_t i = 0; i < count; i++)
        redisFree(clients[i].redis);
    return 0;
}
