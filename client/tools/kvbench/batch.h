/* One client's batches: choosing their operations, and judging the results. */
#ifndef RKV_KVBENCH_BATCH_H
#define RKV_KVBENCH_BATCH_H

#include "client/tools/kvbench/bench.h"

/* A client, and where it is in its stream of operations. */
struct rkv_stream {
    const struct rkv_bench_plan *plan;
    struct rkv_client *client;
    uint64_t number; /* among the clients */
    uint64_t random;
    uint64_t inserts_begun, inserts_done, keys_loaded;
    bool loading;
    bool lost; /* more operations would only fail, perhaps slowly */
    struct rkv_tally tally;
};

struct rkv_bench_step {
    enum rkv_step_kind kind;
    uint64_t key;
    struct rkv_buffer value; /* room for the longest */
    char *name;              /* of the plan's key_bytes */
};

struct rkv_bench_batch {
    size_t count;
    struct rkv_op *ops;
    struct rkv_bench_step *steps;
    char *names;
    uint8_t *values;
    uint64_t start_ns;
};

enum rkv_status rkv_batch_create(struct rkv_stream *stream, size_t capacity,
                                 struct rkv_bench_batch *batch, struct rkv_error *error);

/* After the client is closed, or while nothing is in flight. Accepts a zeroed batch. */
void rkv_batch_destroy(struct rkv_bench_batch *batch);

void rkv_batch_choose(struct rkv_stream *stream, struct rkv_bench_batch *batch, size_t count);

/* Leaves in the batch the writes that must follow its reads, if any. */
void rkv_batch_judge(struct rkv_stream *stream, struct rkv_bench_batch *batch);

/* Runs and judges a batch whose one step is RKV_STEP_SCAN. */
void rkv_batch_scan(struct rkv_stream *stream, struct rkv_bench_batch *batch);

void rkv_stream_failure(struct rkv_stream *stream, enum rkv_status status);

#endif
