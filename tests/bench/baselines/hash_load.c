/* Reads of whole hashes of 10 fields, one at a time: by rkv_get_hash() if ENDPOINT is a URL, and
 * else by HGETALL through hiredis over that Unix socket. "load" stores them first. Each read is
 * checked.
 */
#include <hiredis/hiredis.h>
#include <stdio.h>

#include "client/tools/kvbench/generator.h"
#include "common/base/util.h"
#include "tests/bench/baselines/baseline.h"

#define FIELDS 10
#define VALUE_BYTES 16

static const char *const names[FIELDS] = {"field0", "field1", "field2", "field3", "field4",
                                          "field5", "field6", "field7", "field8", "field9"};
static struct rkv_client *native;
static redisContext *redis;

/* Each value begins with its key's number. */
static void store(uint64_t number, struct rkv_bytes key)
{
    char value[VALUE_BYTES] = "";
    memcpy(value, &number, sizeof number);
    struct rkv_field fields[FIELDS];
    const char *words[2 + 2 * FIELDS] = {"HSET", key.data};
    size_t sizes[2 + 2 * FIELDS] = {4, key.size};
    for (size_t i = 0; i < FIELDS; i++) {
        fields[i] = (struct rkv_field){{names[i], strlen(names[i])}, {value, sizeof value}};
        words[2 + 2 * i] = names[i];
        sizes[2 + 2 * i] = strlen(names[i]);
        words[3 + 2 * i] = value;
        sizes[3 + 2 * i] = sizeof value;
    }
    if (native) {
        rkv_require(rkv_put_hash(native, key, fields, FIELDS) == RKV_OK, rkv_last_error());
        return;
    }
    redisReply *reply = redisCommandArgv(redis, RKV_COUNT(words), words, sizes);
    rkv_require(reply && reply->type == REDIS_REPLY_INTEGER, "HSET");
    freeReplyObject(reply);
}

static void read_one(uint64_t number, struct rkv_bytes key)
{
    if (native) {
        const struct rkv_field *fields;
        size_t count;
        rkv_require(rkv_get_hash(native, key, &fields, &count) == RKV_OK && count == FIELDS &&
                        memcmp(fields[FIELDS - 1].value.data, &number, sizeof number) == 0,
                    "a read missed or gave a wrong hash");
        return;
    }
    redisReply *reply =
        redisCommandArgv(redis, 2, (const char *[]){"HGETALL", key.data}, (size_t[]){7, key.size});
    rkv_require(reply && reply->elements == (size_t)2 * FIELDS &&
                    memcmp(reply->element[2 * FIELDS - 1]->str, &number, sizeof number) == 0,
                "an HGETALL missed or gave a wrong hash");
    freeReplyObject(reply);
}

static void on_key(uint64_t number, void (*work)(uint64_t, struct rkv_bytes))
{
    char name[RKV_KEY_NAME_BYTES];
    rkv_key_name(name, "bench:", number);
    work(number, (struct rkv_bytes){name, sizeof name});
}

int main(int argc, char **argv)
{
    static struct rkv_histogram latency;
    rkv_require(argc == 5, "usage: hash_load ENDPOINT load|get KEYS MILLISECONDS");
    if (argv[1][0] == '/')
        rkv_require((redis = redisConnectUnix(argv[1])) && !redis->err, "connect");
    else
        rkv_require(rkv_connect(argv[1], NULL, &native) == RKV_OK, rkv_last_error());
    uint64_t keys = rkv_baseline_number(argv[3]), random = 0;
    rkv_require(keys > 0, "KEYS is 0");
    bool loads = strcmp(argv[2], "load") == 0;
    /* A new mapping faults once on each page. */
    for (uint64_t number = 0; (loads || native) && number < keys; number++)
        on_key(number, loads ? store : read_one);
    uint64_t start_ns = rkv_now_ns(), now_ns = start_ns;
    do {
        uint64_t before_ns = now_ns;
        on_key(rkv_random_next(&random) % keys, read_one);
        now_ns = rkv_now_ns();
        rkv_histogram_add(&latency, now_ns - before_ns);
    } while (now_ns - start_ns < rkv_baseline_number(argv[4]) * RKV_NS_PER_MS);
    rkv_baseline_report(&latency, now_ns - start_ns);
    rkv_close(native);
    redisFree(redis);
    return 0;
}
