/* kvbench: the load generator. docs/reference/tools.md is its manual. */
#include <inttypes.h>
#include <stdlib.h>

#include "client/tools/kvbench/bench.h"
#include "client/tools/shared/environment.h"
#include "client/tools/shared/options.h"
#include "client/tools/shared/tls.h"
#include "common/base/clock.h"
#include "common/base/streams.h"
#include "common/base/text.h"
#include "common/base/util.h"

#define BUFFER_BYTES_MAX (16 * RKV_GIB)
#define STEP_OVERHEAD_BYTES 512

enum {
    SERVER,
    VALUE_SIZE,
    OPS,
    /* From here to KEEP_GOING, none applies to a trace. */
    WORKLOAD,
    KEYS,
    KEY_SIZE,
    DISTRIBUTION,
    TTL,
    DURATION,
    WARMUP,
    NO_LOAD,
    CLIENTS,
    BATCH,
    IN_FLIGHT,
    RATE,
    REGISTER,
    SEED,
    KEEP_GOING,
    TRACE,
    LRU_BLOCKS,
    TOKEN_CACHE,
    SPIN_US,
    SECRET_FILE,
    TLS,
    TIMEOUT = TLS + RKV_TLS_OPTIONS,
    JSON,
    HISTOGRAM,
    HELP,
    VERSION,
    OPTIONS,
};

static const struct rkv_option options[OPTIONS] = {
    [SERVER] = {"--server", "URL", "default: $RDMAKV_URL, or " RKV_DEFAULT_URL, RKV_OPTION_TEXT,
                .letter = 's'},
    [VALUE_SIZE] = {"--value-size", "SIZE", "default 64; YCSB 1000; cache: a median of 224",
                    RKV_OPTION_SIZE, .max = RKV_VALUE_BYTES_MAX},
    [OPS] = {"--ops", "N", "over all clients; default 100000; 0 only loads",
             .kind = RKV_OPTION_COUNT},
    [WORKLOAD] = {"--workload", "NAME", "see below; default get", .kind = RKV_OPTION_TEXT},
    [KEYS] = {"--keys", "N", "default 100000", RKV_OPTION_COUNT, .min = 1, .max = RKV_KEYS_MAX},
    [KEY_SIZE] = {"--key-size", "SIZE", "default 16; cache 36", RKV_OPTION_SIZE,
                  .min = RKV_KEY_NAME_BYTES, .max = RKV_KEY_BYTES_MAX},
    [DISTRIBUTION] = {"--distribution", "NAME", "uniform (get and put) or zipf (0.99; the others)",
                      .kind = RKV_OPTION_TEXT},
    [TTL] = {"--ttl", "TIME", "of every write; default 0, none; cache 60s",
             .kind = RKV_OPTION_DURATION},
    [DURATION] = {"--duration", "TIME", "stop after this long, such as 10s", RKV_OPTION_DURATION,
                  .min = 1, .max = UINT32_MAX},
    [WARMUP] = {"--warmup", "N", "operations before timing begins; default 0",
                .kind = RKV_OPTION_COUNT},
    [NO_LOAD] = {"--no-load", .help = "use the keys that an earlier run loaded"},
    [CLIENTS] = {"--clients", "N", "threads, each with a connection; default 1", RKV_OPTION_COUNT,
                 .min = 1, .max = 4096},
    [BATCH] = {"--batch", "N", "operations to a call; default 1", RKV_OPTION_COUNT, .min = 1,
               .max = 1 << 20},
    [IN_FLIGHT] = {"--in-flight", "N", "asynchronous calls that a client keeps going; default 1",
                   RKV_OPTION_COUNT, .min = 1, .max = 4096},
    [RATE] = {"--rate", "N", "start N operations a second; latency counts queueing",
              RKV_OPTION_COUNT, .min = 1},
    [REGISTER] = {"--register", .help = "get into registered buffers, and put from them"},
    [SEED] = {"--seed", "N", "of the random choices; default 1", .kind = RKV_OPTION_COUNT},
    [KEEP_GOING] = {"--keep-going", .help = "go on when the server is lost"},
    [TRACE] = {"--trace", "FILE", "replay JSON Lines with \"hash_ids\" in place of a workload",
               .kind = RKV_OPTION_TEXT},
    [LRU_BLOCKS] = {"--lru-blocks", "N", "room of the simulated LRU; default: what the server held",
                    RKV_OPTION_COUNT, .min = 1},
    [TOKEN_CACHE] = {"--token-cache", "KEYS", "places remembered over RDMA; 0 makes every GET cold",
                     RKV_OPTION_COUNT, .max = UINT32_MAX},
    [SPIN_US] = {"--spin-us", "N", "polling before a wait sleeps; default 200", RKV_OPTION_COUNT,
                 .max = UINT32_MAX},
    [SECRET_FILE] = {"--secret-file", "FILE", "holds the secret; default: $RDMAKV_SECRET_FILE",
                     .kind = RKV_OPTION_TEXT},
    RKV_TLS_OPTION_ROWS(TLS),
    [TIMEOUT] = {"--timeout", "TIME", "of each call; default 10s", RKV_OPTION_DURATION, 't', 1,
                 UINT32_MAX},
    [JSON] = {"--json", .help = "print one JSON object"},
    [HISTOGRAM] = {"--histogram", .help = "print the whole latency histogram too"},
    [HELP] = {"--help", .help = "show this help", .letter = 'h'},
    [VERSION] = {"--version", .help = "show the release"},
};

static const struct rkv_option_set option_set = {options, OPTIONS, .allowed = UINT64_MAX};

static void print_help(void)
{
    (void)puts(
        "Usage: kvbench [OPTION...]\n\n"
        "Loads keys named bench:..., runs a workload, and checks every value that it reads.\n");
    rkv_options_print(option_set, stdout);
    (void)puts("\nWorkloads:");
    rkv_workloads_print(stdout);
    (void)puts(
        "\nLatency is that of a whole batch. A TIME needs its unit: 250ms, 30s, 5m, 2h or 7d.\n"
        "Exit status: 0 no errors, 1 some operations failed or read a wrong value, 2 no run.");
}

static uint64_t number_or(const struct rkv_option_value *value, uint64_t fallback)
{
    return value->given ? value->number : fallback;
}

static struct rkv_options connection_options(const struct rkv_option_value *values)
{
    struct rkv_options connection = RKV_OPTIONS_INIT;
    connection.secret_file = values[SECRET_FILE].word.text;
    rkv_tls_options_take(&values[TLS], &connection);
    connection.timeout_ms = (uint32_t)values[TIMEOUT].number;
    connection.token_cache_keys = (uint32_t)values[TOKEN_CACHE].number;
    connection.spin_us = (uint32_t)values[SPIN_US].number;
    if (!number_or(&values[TOKEN_CACHE], 1))
        connection.flags |= RKV_NO_TOKEN_CACHE;
    if (!number_or(&values[SPIN_US], 1))
        connection.flags |= RKV_NO_SPIN;
    connection.flags |= RKV_SEND_ON_REAP;
    return connection;
}

static enum rkv_status check_plan(const struct rkv_option_value *values,
                                  const struct rkv_bench_plan *plan, struct rkv_error *error)
{
    for (size_t i = WORKLOAD; plan->trace_path && i <= KEEP_GOING; i++)
        if (values[i].given)
            return rkv_fail(error, RKV_INVALID, "%s does not apply to --trace", options[i].name);
    if (!plan->trace_path && plan->lru_blocks)
        return rkv_fail(error, RKV_INVALID, "--lru-blocks needs --trace");
    if (plan->workload->percent[RKV_STEP_SCAN] && plan->batch * plan->in_flight > 1)
        return rkv_fail(error, RKV_INVALID,
                        "scans run one at a time: use --clients, not --batch or --in-flight");
    uint64_t steps = plan->clients * plan->in_flight * plan->batch;
    uint64_t longest = plan->sizes[RKV_SIZE_CLASSES - 1];
    if (steps > BUFFER_BYTES_MAX / (longest + plan->key_bytes + STEP_OVERHEAD_BYTES))
        return rkv_fail(error, RKV_INVALID,
                        "%" PRIu64 " operations at once, with values of up to %s, need more than "
                        "%s: lower --clients, --in-flight or --batch",
                        steps, rkv_size_text(longest).text, rkv_size_text(BUFFER_BYTES_MAX).text);
    return RKV_OK;
}

static enum rkv_status make_plan(const struct rkv_option_value *values, struct rkv_bench_plan *plan,
                                 struct rkv_error *error)
{
    const char *name = values[WORKLOAD].given ? values[WORKLOAD].word.text : "get";
    const struct rkv_workload *workload = rkv_workload_find(name);
    if (!workload) {
        rkv_fail(error, RKV_INVALID, "unknown workload '%.60s'", name);
        return RKV_INVALID;
    }
    bool unbounded = values[DURATION].given || values[TRACE].given;
    *plan = (struct rkv_bench_plan){
        .url = rkv_option_url(&values[SERVER]),
        .connection = connection_options(values),
        .workload = workload,
        .trace_path = values[TRACE].word.text,
        .key_bytes = number_or(&values[KEY_SIZE], workload->key_bytes),
        .value_bytes = number_or(&values[VALUE_SIZE], workload->value_bytes),
        .ttl_ms = number_or(&values[TTL], workload->ttl_ms),
        .seed = number_or(&values[SEED], 1),
        .ops = number_or(&values[OPS], unbounded ? UINT64_MAX : 100000),
        .warmup_ops = values[WARMUP].number,
        .duration_ns = values[DURATION].number * RKV_NS_PER_MS,
        .rate = values[RATE].number,
        .clients = number_or(&values[CLIENTS], 1),
        .batch = number_or(&values[BATCH], 1),
        .in_flight = number_or(&values[IN_FLIGHT], 1),
        .lru_blocks = values[LRU_BLOCKS].number,
        .load = !values[NO_LOAD].given,
        .registered = values[REGISTER].given,
        .keep_going = values[KEEP_GOING].given,
    };
    struct rkv_word distribution = values[DISTRIBUTION].word;
    bool zipf = values[DISTRIBUTION].given ? rkv_word_is(distribution, "zipf") : workload->zipf;
    if (values[DISTRIBUTION].given && !zipf && !rkv_word_is(distribution, "uniform"))
        return rkv_fail(error, RKV_INVALID, "--distribution takes uniform or zipf, not '%.60s'",
                        distribution.text);
    rkv_popularity_init(&plan->popularity, number_or(&values[KEYS], 100000), zipf);
    rkv_workload_steps(workload, plan->steps);
    rkv_workload_sizes(workload, plan->value_bytes, plan->sizes);
    return check_plan(values, plan, error);
}

static int complain(const char *message, const char *ending, int exit_status)
{
    (void)fputs("kvbench: ", stderr);
    rkv_prose_print(stderr, message);
    (void)fprintf(stderr, "%s\n", ending);
    return exit_status;
}

static int run(struct rkv_word *words, size_t count)
{
    static struct rkv_bench_plan plan;
    static struct rkv_outcome outcome;
    struct rkv_option_value values[OPTIONS] = {0};
    struct rkv_error error;
    enum rkv_status status = rkv_options_parse(option_set, words, &count, values, &error);
    if (status == RKV_OK && count)
        status = rkv_fail(&error, RKV_INVALID, "'%.60s' is not an option", words[0].text);
    if (status == RKV_OK)
        status = make_plan(values, &plan, &error);
    if (status != RKV_OK)
        return complain(error.text, "; see `kvbench --help`", 2);
    if (values[HELP].given || values[VERSION].given) {
        if (values[HELP].given)
            print_help();
        else
            (void)printf("kvbench %s\n", rkv_version());
        return rkv_stdout_close(&error) == RKV_OK ? 0 : complain(error.text, "", 2);
    }

    status = rkv_environment_check(values[SERVER].given, values[SECRET_FILE].given, &error);
    if (status == RKV_OK)
        status = (plan.trace_path ? rkv_bench_replay : rkv_bench_run)(&plan, &outcome, &error);
    if (status == RKV_OK)
        status =
            rkv_bench_report(&plan, &outcome, values[JSON].given, values[HISTOGRAM].given, &error);
    if (status != RKV_OK)
        return complain(error.text, "", 2);
    return outcome.tally.errors ? complain(outcome.tally.first_error.text, "", 1) : 0;
}

int main(int argc, char **argv)
{
    struct rkv_error error;
    if (rkv_streams_reserve(&error) != RKV_OK)
        return complain(error.text, "", 2);
    size_t count = argc > 1 ? (size_t)argc - 1 : 0;
    struct rkv_word *words = rkv_words_from_arguments(argv + 1, count);
    int exit_status = words ? run(words, count) : complain("out of memory", "", 2);
    free(words);
    return exit_status;
}
