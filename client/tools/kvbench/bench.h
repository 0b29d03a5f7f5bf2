/* What kvbench's parts share: the plan of a run, and its outcome. */
#ifndef RKV_KVBENCH_BENCH_H
#define RKV_KVBENCH_BENCH_H

#include "client/tools/kvbench/histogram.h"
#include "client/tools/kvbench/trace.h"
#include "client/tools/kvbench/workload.h"
#include "common/base/error.h"

struct rkv_bench_plan {
    const char *url;
    struct rkv_options connection;
    const struct rkv_workload *workload;
    const char *trace_path; /* replayed in place of the workload, unless NULL */
    struct rkv_popularity popularity;
    uint8_t steps[100];
    uint32_t sizes[RKV_SIZE_CLASSES];
    uint64_t key_bytes, value_bytes, ttl_ms, seed;
    uint64_t ops, warmup_ops; /* over all clients */
    uint64_t duration_ns;     /* 0 for no limit */
    uint64_t rate;            /* operations a second, or 0 for as fast as they end */
    uint64_t clients, batch, in_flight;
    uint64_t lru_blocks; /* 0 for as many as the server held */
    bool load, registered, keep_going;
};

struct rkv_tally {
    uint64_t ops, bytes, reads, hits, writes, conflicts;
    uint64_t errors, mismatches; /* a mismatch is an error too */
    struct rkv_error first_error;
    uint64_t start_ns, end_ns;
    struct rkv_client_stats library; /* what its counts grew by */
    struct rkv_histogram latency;
};

struct rkv_outcome {
    struct rkv_tally tally;
    double load_seconds;
    uint64_t trace_blocks, lru_blocks;
    struct rkv_trace_hits trace_hits, lru_hits;
};

/* run.c and trace.c. They fail only if they cannot start; later errors are in the tally. */
enum rkv_status rkv_bench_run(const struct rkv_bench_plan *plan, struct rkv_outcome *outcome,
                              struct rkv_error *error);
enum rkv_status rkv_bench_replay(const struct rkv_bench_plan *plan, struct rkv_outcome *outcome,
                                 struct rkv_error *error);

/* tally.c */
void rkv_tally_begin(struct rkv_tally *tally, struct rkv_client *client);
void rkv_tally_end(struct rkv_tally *tally, struct rkv_client *client);
void rkv_tally_merge(struct rkv_tally *into, const struct rkv_tally *from);
void rkv_tally_failure(struct rkv_tally *tally, enum rkv_status status);

/* Counts a value that was read, and checks it. */
void rkv_tally_value(struct rkv_tally *tally, struct rkv_bytes value, uint64_t key,
                     size_t expected_bytes);

/* report.c */
enum rkv_status rkv_bench_report(const struct rkv_bench_plan *plan,
                                 const struct rkv_outcome *outcome, bool as_json,
                                 bool with_histogram, struct rkv_error *error);

#endif
