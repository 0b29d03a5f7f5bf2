/* Runs a workload: a thread and a connection for each client, through load, warm-up and timing. */
#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "client/tools/kvbench/batch.h"
#include "client/tools/shared/connect.h"
#include "client/tools/shared/progress.h"
#include "common/base/clock.h"
#include "common/base/util.h"

#define LOAD_BATCH_KEYS 512
#define LOAD_BATCH_BYTES (4 * RKV_MIB)
#define REAP_CAPACITY 64
#define SPIN_NS (100 * RKV_NS_PER_US) /* before a start is due: a sleep could overshoot it */

struct run_phase {
    const char *name;
    uint64_t ops, batch, in_flight, rate, duration_ns;
};

struct worker {
    struct rkv_stream stream;
    struct run_phase phase; /* with this client's share of the operations */
    struct rkv_bench_batch *batches, **idle;
    uint64_t deadline_ns;
    _Atomic uint64_t ops_begun; /* for the progress line */
    pthread_t thread;
};

static bool has_work(const struct worker *worker, uint64_t now_ns)
{
    return worker->stream.tally.ops < worker->phase.ops && !worker->stream.lost &&
           now_ns < worker->deadline_ns;
}

/* When the next batch should start at the fixed rate, however late its forerunners were. */
static uint64_t due_ns(const struct worker *worker)
{
    const struct rkv_stream *stream = &worker->stream;
    uint64_t place =
        stream->tally.ops * stream->plan->clients + stream->number * worker->phase.batch;
    return stream->tally.start_ns + (uint64_t)((double)place * 1e9 / (double)worker->phase.rate);
}

static void wait_until(uint64_t moment_ns)
{
    for (uint64_t now_ns; (now_ns = rkv_now_ns()) < moment_ns;) {
        if (moment_ns - now_ns > SPIN_NS) {
            struct timespec pause = rkv_timespec(moment_ns - now_ns - SPIN_NS);
            (void)nanosleep(&pause, NULL);
        }
    }
}

/* Chooses a batch, and returns when its time has come. */
static void begin(struct worker *worker, struct rkv_bench_batch *batch)
{
    struct rkv_stream *stream = &worker->stream;
    uint64_t due = worker->phase.rate ? due_ns(worker) : 0;
    rkv_batch_choose(stream, batch,
                     rkv_min(worker->phase.batch, worker->phase.ops - stream->tally.ops));
    atomic_store_explicit(&worker->ops_begun, stream->tally.ops, memory_order_relaxed);
    if (due)
        wait_until(due);
    batch->start_ns = due ? due : rkv_now_ns();
}

static void run_blocking(struct worker *worker)
{
    struct rkv_stream *stream = &worker->stream;
    struct rkv_bench_batch *batch = worker->batches;
    for (uint64_t now_ns = rkv_now_ns(); has_work(worker, now_ns);) {
        begin(worker, batch);
        if (batch->steps[0].kind == RKV_STEP_SCAN) {
            rkv_batch_scan(stream, batch);
            now_ns = rkv_now_ns();
        }
        while (batch->count) {
            (void)rkv_run(stream->client, batch->ops, batch->count); /* judged one by one */
            now_ns = rkv_now_ns();
            rkv_batch_judge(stream, batch);
        }
        rkv_histogram_add(&stream->tally.latency, now_ns - batch->start_ns);
    }
}

static void submit(struct worker *worker, struct rkv_bench_batch *batch, size_t *idle_count)
{
    enum rkv_status status = rkv_submit(worker->stream.client, batch->ops, batch->count, batch);
    if (status == RKV_OK)
        return;
    rkv_stream_failure(&worker->stream, status);
    worker->idle[(*idle_count)++] = batch;
}

static bool reap(struct worker *worker, uint32_t wait_ms, size_t *idle_count)
{
    struct rkv_stream *stream = &worker->stream;
    struct rkv_completion ended[REAP_CAPACITY];
    size_t count;
    enum rkv_status status = rkv_reap(stream->client, wait_ms, ended, REAP_CAPACITY, &count);
    if (status != RKV_OK) {
        rkv_stream_failure(stream, status);
        return false;
    }
    uint64_t now_ns = rkv_now_ns();
    /* Judge all first: the values that were read last only until the next call. */
    for (size_t i = 0; i < count; i++)
        rkv_batch_judge(stream, ended[i].tag);
    for (size_t i = 0; i < count; i++) {
        struct rkv_bench_batch *batch = ended[i].tag;
        if (batch->count) {
            submit(worker, batch, idle_count);
        } else {
            rkv_histogram_add(&stream->tally.latency, now_ns - batch->start_ns);
            worker->idle[(*idle_count)++] = batch;
        }
    }
    return true;
}

static void run_asynchronous(struct worker *worker)
{
    size_t idle_count = worker->phase.in_flight;
    for (size_t i = 0; i < idle_count; i++)
        worker->idle[i] = &worker->batches[i];
    for (;;) {
        uint64_t now_ns = rkv_now_ns();
        bool can_begin = idle_count && has_work(worker, now_ns);
        bool all_idle = idle_count == worker->phase.in_flight;
        uint64_t due = worker->phase.rate ? due_ns(worker) : 0;
        if (can_begin && (due <= now_ns || all_idle)) {
            struct rkv_bench_batch *batch = worker->idle[--idle_count];
            begin(worker, batch);
            submit(worker, batch, &idle_count);
            continue;
        }
        uint64_t wait_ms = can_begin ? rkv_min((due - now_ns) / RKV_NS_PER_MS / 2, 1000) : 1000;
        if (all_idle || !reap(worker, (uint32_t)wait_ms, &idle_count))
            return;
    }
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    (void)prctl(PR_SET_TIMERSLACK, 1UL); /* without it a fixed rate is only less even */
    rkv_tally_begin(&worker->stream.tally, worker->stream.client);
    worker->deadline_ns = worker->phase.duration_ns
                              ? worker->stream.tally.start_ns + worker->phase.duration_ns
                              : UINT64_MAX;
    if (worker->phase.in_flight > 1)
        run_asynchronous(worker);
    else
        run_blocking(worker);
    rkv_tally_end(&worker->stream.tally, worker->stream.client);
    return NULL;
}

static void await_worker(struct worker *workers, size_t count, size_t awaited)
{
    for (;;) {
        struct timespec until = rkv_timespec(rkv_clock_ns(CLOCK_REALTIME) + 200 * RKV_NS_PER_MS);
        int code = pthread_timedjoin_np(workers[awaited].thread, NULL, &until);
        RKV_ASSERT(code == 0 || code == ETIMEDOUT);
        if (!code)
            return;
        uint64_t ops = 0;
        for (size_t i = 0; i < count; i++)
            ops += atomic_load_explicit(&workers[i].ops_begun, memory_order_relaxed);
        rkv_progress("%s: %" PRIu64 " operations", workers->phase.name, ops);
    }
}

/* Adds what the clients did to `tally`. */
static enum rkv_status run_phase(struct worker *workers, struct run_phase phase,
                                 struct rkv_tally *tally, struct rkv_error *error)
{
    size_t clients = workers->stream.plan->clients, started = 0;
    int code = 0;
    while (started < clients && !code) {
        struct worker *worker = &workers[started];
        worker->phase = phase;
        worker->phase.ops = phase.ops / clients + (started < phase.ops % clients);
        code = pthread_create(&worker->thread, NULL, work, worker);
        started += !code;
    }
    for (size_t i = 0; i < started; i++) {
        await_worker(workers, started, i);
        rkv_tally_merge(tally, &workers[i].stream.tally);
    }
    rkv_progress_clear();
    return code ? rkv_fail_errno(error, RKV_NO_RESOURCES, code, "start a client's thread") : RKV_OK;
}

static enum rkv_status load(const struct rkv_bench_plan *plan, struct worker *workers,
                            struct rkv_outcome *outcome, struct rkv_error *error)
{
    uint64_t batch = rkv_min(LOAD_BATCH_KEYS, 1 + LOAD_BATCH_BYTES / (plan->value_bytes + 1));
    struct run_phase phase = {"loading", plan->popularity.keys, batch, .in_flight = 1};
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; i < plan->clients && status == RKV_OK; i++) {
        workers[i].stream.loading = true;
        status = rkv_batch_create(&workers[i].stream, batch, workers[i].batches, error);
    }
    struct rkv_tally *tally = &outcome->tally;
    if (status == RKV_OK)
        status = run_phase(workers, phase, tally, error);
    for (size_t i = 0; i < plan->clients; i++) {
        workers[i].stream.loading = false;
        rkv_batch_destroy(workers[i].batches);
    }
    if (status == RKV_OK && tally->errors)
        status = rkv_fail(error, RKV_IO, "loading the keys: %s", tally->first_error.text);
    outcome->load_seconds = (double)(tally->end_ns - tally->start_ns) / 1e9;
    memset(tally, 0, sizeof *tally);
    return status;
}

static enum rkv_status measure(const struct rkv_bench_plan *plan, struct worker *workers,
                               struct rkv_tally *tally, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; i < plan->clients; i++)
        for (size_t j = 0; j < plan->in_flight && status == RKV_OK; j++)
            status =
                rkv_batch_create(&workers[i].stream, plan->batch, &workers[i].batches[j], error);
    struct run_phase phase = {"warming up", plan->warmup_ops, plan->batch,
                              .in_flight = plan->in_flight};
    if (status == RKV_OK && phase.ops)
        status = run_phase(workers, phase, tally, error);
    if (status != RKV_OK)
        return status;

    /* Of the warm-up, only the errors count. */
    *tally = (struct rkv_tally){.errors = tally->errors,
                                .mismatches = tally->mismatches,
                                .first_error = tally->first_error};
    phase.name = "running";
    phase.ops = plan->ops;
    phase.rate = plan->rate;
    phase.duration_ns = plan->duration_ns;
    return run_phase(workers, phase, tally, error);
}

static enum rkv_status connect_worker(const struct rkv_bench_plan *plan, struct worker *worker,
                                      size_t number, struct rkv_error *error)
{
    worker->stream.plan = plan;
    worker->stream.number = number;
    worker->stream.random = rkv_scramble(rkv_scramble(plan->seed) + number);
    worker->batches = calloc(plan->in_flight, sizeof *worker->batches);
    worker->idle = calloc(plan->in_flight, sizeof(struct rkv_bench_batch *));
    if (!worker->batches || !worker->idle)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    return rkv_connect_patiently(plan->url, &plan->connection, &worker->stream.client, error);
}

enum rkv_status rkv_bench_run(const struct rkv_bench_plan *plan, struct rkv_outcome *outcome,
                              struct rkv_error *error)
{
    struct worker *workers = calloc(plan->clients, sizeof *workers);
    if (!workers)
        return rkv_fail(error, RKV_NO_RESOURCES, "out of memory");
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; i < plan->clients && status == RKV_OK; i++)
        status = connect_worker(plan, &workers[i], i, error);
    if (status == RKV_OK && plan->load)
        status = load(plan, workers, outcome, error);
    if (status == RKV_OK)
        status = measure(plan, workers, &outcome->tally, error);

    for (size_t i = 0; i < plan->clients; i++) {
        rkv_close(workers[i].stream.client);
        for (size_t j = 0; workers[i].batches && j < plan->in_flight; j++)
            rkv_batch_destroy(&workers[i].batches[j]);
        free(workers[i].batches);
        free(workers[i].idle);
    }
    free(workers);
    return status;
}
