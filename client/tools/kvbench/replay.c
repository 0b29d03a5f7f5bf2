/* Replays a trace as a cache's user would: get each block in order, and put it on a miss. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/tools/kvbench/bench.h"
#include "client/tools/kvbench/trace.h"
#include "client/tools/shared/connect.h"
#include "client/tools/shared/progress.h"
#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define ACCESSES_PER_CENSUS 1021 /* prime, so as not to keep step with eviction */

struct replay {
    const struct rkv_bench_plan *plan;
    struct rkv_client *client;
    struct rkv_tally *tally;
    char prefix[RKV_KEY_PREFIX_BYTES + 1];
    uint8_t *value;
    struct rkv_trace_hits hits;
    uint64_t keys_held; /* the most that the server was seen to have */
};

static enum rkv_status take_census(struct replay *replay)
{
    const char *line;
    enum rkv_status status = rkv_server_stats(replay->client, &line);
    for (; status == RKV_OK && *line; line += strspn(line, "\n")) {
        if (strncmp(line, "keys ", 5) == 0)
            replay->keys_held = rkv_max(replay->keys_held, strtoull(line + 5, NULL, 10));
        line += strcspn(line, "\n");
    }
    return status;
}

static enum rkv_status access_block(struct replay *replay, uint64_t block, bool starts)
{
    struct rkv_tally *tally = replay->tally;
    char name[RKV_KEY_NAME_BYTES];
    rkv_key_name(name, replay->prefix, block);
    struct rkv_bytes key = {name, sizeof name}, value;

    uint64_t start_ns = rkv_now_ns();
    enum rkv_status status = rkv_get(replay->client, key, &value);
    uint64_t took_ns = rkv_now_ns() - start_ns;
    tally->ops++;
    tally->reads++;
    rkv_trace_count(&replay->hits, starts, status == RKV_OK);
    if (status == RKV_OK) {
        tally->hits++;
        rkv_tally_value(tally, value, block, replay->plan->value_bytes);
    } else if (status == RKV_NOT_FOUND) {
        value = (struct rkv_bytes){replay->value, replay->plan->value_bytes};
        rkv_value_fill(replay->value, value.size, block, start_ns);
        start_ns = rkv_now_ns();
        status = rkv_put(replay->client, key, value);
        took_ns += rkv_now_ns() - start_ns;
        tally->writes++;
        tally->bytes += value.size;
    }
    rkv_histogram_add(&tally->latency, took_ns);
    return status;
}

/* Cuts the trace to what was replayed. */
static void replay_all(struct replay *replay, struct rkv_trace *trace)
{
    /* Keys of its own, or an earlier replay would give this one hits. */
    rkv_format(replay->prefix, sizeof replay->prefix, "t%05" PRIx64,
               rkv_scramble(rkv_clock_ns(CLOCK_REALTIME)) & 0xfffff);
    trace->count = rkv_min(trace->count, replay->plan->ops);
    rkv_tally_begin(replay->tally, replay->client);
    enum rkv_status status = RKV_OK;
    for (size_t i = 1; i <= trace->count && status == RKV_OK; i++) {
        status = access_block(replay, trace->accesses[i - 1], trace->starts[i - 1]);
        if (status == RKV_OK && (i % ACCESSES_PER_CENSUS == 0 || i == trace->count))
            status = take_census(replay);
        rkv_progress("replaying: %zu of %zu accesses", i, trace->count);
    }
    if (status != RKV_OK)
        rkv_tally_failure(replay->tally, status);
    rkv_tally_end(replay->tally, replay->client);
    rkv_progress_clear();
    trace->count = replay->tally->ops;
}

enum rkv_status rkv_bench_replay(const struct rkv_bench_plan *plan, struct rkv_outcome *outcome,
                                 struct rkv_error *error)
{
    struct replay replay = {plan, .tally = &outcome->tally, .value = malloc(plan->value_bytes + 1)};
    if (!replay.value)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    struct rkv_trace trace;
    enum rkv_status status = rkv_trace_read(plan->trace_path, &trace, error);
    if (status == RKV_OK)
        status = rkv_connect_patiently(plan->url, &plan->connection, &replay.client, error);
    if (status == RKV_OK) {
        replay_all(&replay, &trace);
        outcome->trace_hits = replay.hits;
        outcome->trace_blocks = trace.blocks;
        outcome->lru_blocks = plan->lru_blocks ? plan->lru_blocks : replay.keys_held;
        status = rkv_trace_lru_hits(&trace, outcome->lru_blocks, &outcome->lru_hits, error);
    }
    rkv_close(replay.client);
    free(trace.accesses);
    free(trace.starts);
    free(replay.value);
    return status;
}
