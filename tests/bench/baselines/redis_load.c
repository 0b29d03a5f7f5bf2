/* GET and SET through hiredis, with kvbench's keys, values and checks. Each client has one command
 * in flight, and one thread drives them all. ENDPOINT is a socket's path, or a port on loopback. */
#include <hiredis/hiredis.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "client/tools/kvbench/generator.h"
#include "common/base/util.h"
#include "tests/bench/baselines/baseline.h"

#define CLIENTS_MAX 1024
#define LOAD_PIPELINE 1000

struct client {
    redisContext *redis;
    uint64_t key, start_ns;
};

static struct {
    bool writing;
    size_t value_bytes;
    char *value;
    uint64_t random;
    struct rkv_popularity popularity;
    struct rkv_histogram latency;
} run;

static redisContext *connect_to(const char *endpoint)
{
    redisContext *redis = endpoint[0] == '/'
                              ? redisConnectUnix(endpoint)
                              : redisConnect("127.0.0.1", (int)rkv_baseline_number(endpoint));
    rkv_require(redis, "connect");
    rkv_require(!redis->err, redis->errstr);
    return redis;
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
    client->start_ns = rkv_now_ns();
    rkv_require(redisAppendCommandArgv(client->redis, run.writing ? 3 : 2, words, sizes) ==
                    REDIS_OK,
                client->redis->errstr);
}

static void begin(struct client *client)
{
    append(client, rkv_popularity_key(&run.popularity, &run.random));
    for (int done = 0; !done;)
        rkv_require(redisBufferWrite(client->redis, &done) == REDIS_OK, client->redis->errstr);
}

/* Returns when the reply came. */
static uint64_t finish(struct client *client)
{
    void *answer;
    rkv_require(redisGetReply(client->redis, &answer) == REDIS_OK, client->redis->errstr);
    uint64_t now_ns = rkv_now_ns();
    redisReply *reply = answer;
    rkv_require(reply->type != REDIS_REPLY_ERROR, reply->str);
    rkv_require(run.writing ||
                    (reply->type == REDIS_REPLY_STRING && reply->len == run.value_bytes &&
                     rkv_value_is_whole((struct rkv_bytes){reply->str, reply->len}, client->key)),
                "a GET missed or gave a wrong value");
    freeReplyObject(reply);
    rkv_histogram_add(&run.latency, now_ns - client->start_ns);
    return now_ns;
}

static void load(struct client *client)
{
    for (uint64_t first = 0; first < run.popularity.keys; first += LOAD_PIPELINE) {
        uint64_t end = rkv_min(first + LOAD_PIPELINE, run.popularity.keys);
        for (uint64_t key = first; key < end; key++)
            append(client, key);
        for (uint64_t key = first; key < end; key++)
            finish(client);
    }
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
    rkv_require(argc == 8, "usage: redis_load ENDPOINT load|get|set KEYS VALUE_BYTES uniform|zipf "
                           "CLIENTS MILLISECONDS");
    run.writing = strcmp(argv[2], "get") != 0;
    rkv_popularity_init(&run.popularity, rkv_baseline_number(argv[3]),
                        strcmp(argv[5], "zipf") == 0);
    run.value_bytes = rkv_baseline_number(argv[4]);
    run.value = rkv_baseline_memory(run.value_bytes + 1);
    size_t count = rkv_baseline_number(argv[6]);
    rkv_require(count >= 1 && count <= CLIENTS_MAX, "CLIENTS is out of range");
    for (size_t i = 0; i < count; i++)
        clients[i].redis = connect_to(argv[1]);

    uint64_t start_ns = rkv_now_ns();
    uint64_t until_ns = start_ns + rkv_baseline_number(argv[7]) * RKV_NS_PER_MS;
    if (strcmp(argv[2], "load") == 0) {
        load(clients);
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
