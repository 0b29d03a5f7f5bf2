/* A request's life, from begin to finish. */
#include <stdlib.h>

#include "server/store/internal.h"

void rkv_request_begin(struct rkv_request *request, struct rkv_engine *engine,
                       enum rkv_request_kind kind, struct rkv_bytes key)
{
    RKV_ASSERT(key.size <= sizeof request->key_space);
    rkv_zero(request, offsetof(struct rkv_request, error));
    request->error.text[0] = '\0';
    request->engine = store;
    request->kind = kind;
    rkv_copy(request->key_space, key);
    request->key = (struct rkv_bytes){request->key_space, key.size};
    if (key.size)
        request->hash = rkv_key_hash(&store->arena.geometry, key);
    rkv_list_init(&request->node);
    rkv_list_init(&request->waiters);
}

enum rkv_step rkv_request_end(struct rkv_request *request, enum rkv_status status)
{
    if (status == RKV_BUSY)
        return RKV_STEP_BUSY;
    if (status == RKV_OK && request->ticket.unconfirmed)
        status = rkv_fail(&request->error, RKV_OUTCOME_UNKNOWN, "%s", request->ticket.unconfirmed);
    request->status = status;
    request->stage = RKV_STAGE_ENDED;
    return RKV_STEP_DONE;
}

enum rkv_step rkv_request_step(struct rkv_request *request)
{
    if (request->stage == RKV_STAGE_ENDED)
        return RKV_STEP_DONE;
    switch (request->kind) {
    case RKV_REQUEST_GET:
        return rkv_step_get(request);
    case RKV_REQUEST_FLUSH:
        return rkv_step_flush(request);
    case RKV_REQUEST_SCAN:
        return rkv_step_scan(request);
    default:
        return rkv_step_write(request);
    }
}

void rkv_request_finish(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    if (request->loading) {
        struct rkv_partition *partition = rkv_partition_of(engine, request->hash);
        rkv_lock(&partition->mutex);
        rkv_load_forget(request);
        rkv_unlock(&partition->mutex);
    }
    rkv_pin_release(request->pin);
    rkv_pin_release(request->pinned);
    /* A job may have ended with no step since to take in its result. */
    if (request->stage == RKV_STAGE_WRITING_BLOB)
        rkv_blob_release(store->options.disk, request->job.blob);
    if (request->blob)
        rkv_blob_release(store->options.disk, request->blob);
    free(request->pieces);
    free(request->buffer);
    free(request->loaded);
}

static void end_job(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    struct rkv_request *request = RKV_CONTAINER(job, struct rkv_request, job);
    if (request->status == RKV_OK && status != RKV_OK)
        request->status = rkv_fail(&request->error, status, "%s", cause ? cause : "");
    /* Here, where the worker does not pay for it. */
    if (job->kind == RKV_JOB_COPY_BLOB && status == RKV_OK)
        for (uint32_t i = 0; i < request->pin->chunks_allocated; i++)
            rkv_hold_seal_chunk(request->engine, request->pin, i);
    request->notify(request);
}

enum rkv_step rkv_request_start_job(struct rkv_request *request, enum rkv_job_kind kind)
{
    request->status = RKV_OK;
    request->job.kind = kind;
    request->job.done = end_job;
    rkv_disk_start(request->engine->options.disk, &request->job);
    return RKV_STEP_WAITING;
}
