#include "tests/bench/baselines/work.h"

#include <string.h>

#include "common/base/util.h"
#include "tests/bench/baselines/baseline.h"

#define TIMEOUT_MS 120000
#define KEYS_TO_LEARN_THE_INDEX 2048

static void require_ok(enum rkv_status status)
{
    if (status != RKV_OK)
        rkv_baseline_fail(status == RKV_NOT_FOUND ? "a GET missed" : rkv_last_error());
}

void rkv_work_init(struct rkv_work *work, const char *kind, uint64_t keys)
{
    *work = (struct rkv_work){.cold = strcmp(kind, "cold") == 0,
                              .writes = strcmp(kind, "put") == 0,
                              .count = strcmp(kind, "batch") == 0 ? RKV_WORK_BATCH : 1,
                              .keys = keys};
    rkv_require(work->cold || work->writes || work->count > 1 || strcmp(kind, "warm") == 0,
                "the work is warm, cold, put or batch");
    rkv_require(keys > 0 && keys <= UINT32_MAX / 16, "KEYS is out of range");
}

static void prepare(struct rkv_work *work, unsigned place, uint64_t key)
{
    work->numbers[place] = key;
    rkv_key_name(work->names[place], "bench:", key);
    work->ops[place] = (struct rkv_op){.size = sizeof(struct rkv_op),
                                       .kind = work->writes ? RKV_OP_PUT : RKV_OP_GET,
                                       .key = {work->names[place], RKV_KEY_NAME_BYTES}};
    if (work->writes) {
        rkv_value_fill(work->value, sizeof work->value, key, work->random);
        work->ops[place].value = (struct rkv_bytes){work->value, sizeof work->value};
    }
}

struct rkv_client *rkv_work_connect(struct rkv_work *work, const char *url, uint32_t spin_us)
{
    struct rkv_options options = RKV_OPTIONS_INIT;
    options.timeout_ms = TIMEOUT_MS;
    options.spin_us = spin_us;
    options.flags = spin_us ? 0 : RKV_NO_SPIN;
    if (work->cold || work->writes)
        options.flags |= RKV_NO_TOKEN_CACHE;
    else
        options.token_cache_keys = (uint32_t)(4 * work->keys);
    struct rkv_client *client;
    require_ok(rkv_connect(url, &options, &client));
    uint64_t keys = work->cold ? rkv_min(work->keys, KEYS_TO_LEARN_THE_INDEX) : work->keys;
    for (uint64_t first = 0; !work->writes && first < keys; first += RKV_WORK_BATCH) {
        unsigned count = (unsigned)rkv_min(RKV_WORK_BATCH, keys - first);
        for (unsigned i = 0; i < count; i++)
            prepare(work, i, first + i);
        require_ok(rkv_run(client, work->ops, count));
    }
    return client;
}

void rkv_work_choose(struct rkv_work *work)
{
    for (unsigned i = 0; i < work->count; i++)
        prepare(work, i, rkv_random_below(&work->random, work->keys));
}

void rkv_work_check(const struct rkv_work *work, enum rkv_status status)
{
    require_ok(status);
    for (unsigned i = 0; i < work->count; i++) {
        const struct rkv_result *result = &work->ops[i].result;
        require_ok(result->status);
        rkv_require(work->writes || (result->value.size == RKV_WORK_VALUE_BYTES &&
                                     rkv_value_is_whole(result->value, work->numbers[i])),
                    "a GET gave a wrong value");
    }
}

struct rkv_client_stats rkv_work_stats(struct rkv_client *client)
{
    struct rkv_client_stats stats = RKV_CLIENT_STATS_INIT;
    require_ok(rkv_get_client_stats(client, &stats));
    return stats;
}

void rkv_work_check_path(const struct rkv_work *work, struct rkv_client *client,
                         const struct rkv_client_stats *before)
{
    struct rkv_client_stats after = rkv_work_stats(client);
    uint64_t reads = after.reads - before->reads, warm = after.warm - before->warm;
    rkv_require(after.one_sided - before->one_sided == reads, "some GETs asked the server");
    rkv_require(work->cold ? warm == 0 : warm >= reads - reads / 100,
                "the GETs were not as warm or as cold as they should be");
}
