#include "server/engine/request.h"

#include <stdlib.h>

#include "common/format/wire.h"
#include "server/engine/janitor.h"
#include "server/runtime/clock.h"

void rkv_request_begin(struct rkv_request *request, struct rkv_engine *engine,
                       enum rkv_request_kind kind, struct rkv_bytes key)
{
    RKV_ASSERT(key.size <= sizeof request->key_space);
    rkv_zero(request, offsetof(struct rkv_request, error));
    request->error.text[0] = '\0';
    request->engine = engine;
    request->kind = kind;
    rkv_copy(request->key_space, key);
    request->key = (struct rkv_bytes){request->key_space, key.size};
    if (key.size)
        request->hash = rkv_engine_hash(engine, key);
}

enum rkv_step rkv_request_end(struct rkv_request *request, enum rkv_status status)
{
    if (status == RKV_BUSY)
        return RKV_STEP_BUSY;
    request->status = status;
    request->stage = RKV_STAGE_ENDED;
    return RKV_STEP_DONE;
}

void rkv_request_forget_load(struct rkv_request *request)
{
    if (request->loading)
        rkv_observer_detach(request->engine->bins, &request->observer);
    request->loading = false;
}

void rkv_request_finish(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    if (request->loading) {
        struct rkv_partition *partition = rkv_partition_lock(&engine->cache, request->hash);
        rkv_request_forget_load(request);
        rkv_partition_unlock(partition);
    }
    rkv_pin_release(request->pin);
    rkv_pin_release(request->kept);
    if (request->blob)
        rkv_blob_release(request->blob);
    free(request->pieces);
    free(request->buffer);
    free(request->loaded_value);
}

enum rkv_status rkv_fail_type(struct rkv_error *error, enum rkv_type found)
{
    return rkv_fail(error, RKV_WRONG_TYPE, "the key holds a %s",
                    found == RKV_TYPE_HASH ? "hash, not a string" : "string, not a hash");
}

uint64_t rkv_ttl_left_ms(uint64_t expiry_ms)
{
    /* It was alive a moment ago, and 0 would mean for ever. */
    uint64_t left_ms = expiry_ms ? expiry_ms - rkv_min(rkv_server_ms(), expiry_ms - 1) : 0;
    /* A Redis client can set a longer one than a native client could write back. */
    return rkv_min(left_ms, RKV_TTL_MS_MAX);
}

/* ---- Waiting for the disk */

static void end_job(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    struct rkv_request *request = RKV_CONTAINER(job, struct rkv_request, job);
    if (request->status == RKV_OK && status != RKV_OK)
        request->status = rkv_fail(&request->error, status, "%s", cause);
    if (job->blob)
        request->blob = job->blob;
    /* Here, where the worker does not pay for it. */
    if (job->kind == RKV_JOB_READ_BLOB && status == RKV_OK && !request->in_parts)
        rkv_pin_seal(request->pin);
    request->notify(request);
}

enum rkv_step rkv_request_start_job(struct rkv_request *request, enum rkv_job_kind kind)
{
    request->status = RKV_OK;
    request->job.kind = kind;
    request->job.impatient = request->warms;
    request->job.done = end_job;
    rkv_disk_start(request->engine->options.disk, &request->job);
    return RKV_STEP_WAITING;
}

enum rkv_step rkv_request_start_blob_job(struct rkv_request *request, enum rkv_job_kind kind)
{
    const struct rkv_pin *pin = request->pin;
    free(request->pieces);
    request->pieces = calloc(pin->chunks_allocated, sizeof *request->pieces);
    if (!request->pieces)
        return rkv_request_end(request, rkv_fail_no_memory(&request->error));
    for (uint32_t i = 0; i < pin->chunks_allocated; i++) {
        struct rkv_bytes chunk = rkv_pin_bytes_at(pin, i * RKV_CHUNK_BYTES);
        request->pieces[i] = (struct iovec){(void *)chunk.data, chunk.size};
    }
    request->job = (struct rkv_disk_job){.key = request->key,
                                         .offset = request->value_start,
                                         .pieces = request->pieces,
                                         .piece_count = pin->chunks_allocated};
    if (kind == RKV_JOB_READ_BLOB)
        request->job.reference = request->reference;
    request->stage = kind == RKV_JOB_WRITE_BLOB ? RKV_STAGE_WRITING_BLOB : RKV_STAGE_READING_BLOB;
    return rkv_request_start_job(request, kind);
}

/* ---- Waiting for commits */

void rkv_request_lose_ground(struct rkv_request *request, enum rkv_status status, const char *cause)
{
    request->status = rkv_fail(&request->error,
                               request->engine->options.authority ? status : RKV_IO, "%s", cause);
}

static void wake(struct rkv_waiter *waiter, enum rkv_status status, const char *cause)
{
    struct rkv_request *request = RKV_CONTAINER(waiter, struct rkv_request, waiter);
    if (status != RKV_OK && request->stage == RKV_STAGE_ENDED)
        rkv_request_lose_ground(request, status, cause);
    request->notify(request);
}

void rkv_request_await(struct rkv_request *request, const struct rkv_write *pending)
{
    request->waiter.wake = wake;
    rkv_commit_await(pending, &request->waiter);
}

/* Returns whether it must still wait, for a flush's sweep. */
static bool end_commit(struct rkv_request *request, enum rkv_status status, const char *cause)
{
    bool flushed = request->commit.flushes && status == RKV_OK;
    if (status == RKV_OK && request->commit.ticket.unconfirmed) {
        status = RKV_OUTCOME_UNKNOWN;
        cause = request->commit.ticket.unconfirmed;
    }
    rkv_request_end(request,
                    status == RKV_OK ? status : rkv_fail(&request->error, status, "%s", cause));
    request->waiter.wake = wake;
    return flushed && rkv_sweep_await(request->engine->sweeper, &request->waiter);
}

static void commit_done(struct rkv_commit *commit, enum rkv_status status, const char *cause)
{
    struct rkv_request *request = RKV_CONTAINER(commit, struct rkv_request, commit);
    if (!end_commit(request, status, cause))
        request->notify(request);
}

struct rkv_commit *rkv_request_begin_commit(struct rkv_request *request)
{
    rkv_commit_begin(&request->commit, request->engine, RKV_ORIGIN_REQUEST, request->lane);
    request->commit.done = commit_done;
    request->commit.evicts = request->evicts;
    request->commit.flushed_databases = request->flushed_databases;
    return &request->commit;
}

enum rkv_step rkv_request_committed(struct rkv_request *request)
{
    request->stage = RKV_STAGE_COMMITTING;
    return request->engine->options.sync || end_commit(request, RKV_OK, "") ? RKV_STEP_ORDERED
                                                                            : RKV_STEP_DONE;
}

/* ---- The janitor's */

static void wake_janitor(struct rkv_request *request)
{
    struct rkv_janitor *janitor = request->engine->janitor;
    RKV_CONTAINER(request, struct rkv_janitor_request, request)->ready = true;
    rkv_janitor_wake(janitor);
}

void rkv_requests_run(struct rkv_janitor_request *requests, size_t count,
                      enum rkv_step (*step)(struct rkv_request *))
{
    for (struct rkv_janitor_request *one = requests; one < requests + count; one++) {
        one->request.notify = wake_janitor;
        one->request.lane = one->request.engine->options.lanes - 1;
        one->step = RKV_STEP_BUSY;
        one->ready = false;
    }
    for (size_t unfinished = count; unfinished;) {
        struct rkv_engine *engine = requests->request.engine;
        unfinished = 0;
        for (struct rkv_janitor_request *one = requests; one < requests + count; one++) {
            if (one->step == RKV_STEP_BUSY && rkv_janitor_is_stopping(engine->janitor))
                one->step = rkv_request_end(&one->request, RKV_CANCELLED);
            else if (one->step == RKV_STEP_BUSY || atomic_exchange(&one->ready, false))
                one->step =
                    one->request.stage == RKV_STAGE_ENDED ? RKV_STEP_DONE : step(&one->request);
            unfinished += one->step != RKV_STEP_DONE;
        }
        if (!rkv_disk_poll(engine->options.disk, engine->options.lanes - 1) && unfinished)
            rkv_janitor_nap(engine->janitor);
    }
}
