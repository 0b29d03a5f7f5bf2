#include "server/engine/write.h"

#include <stdlib.h>

#include "server/engine/edit.h"
#include "server/engine/find.h"
#include "server/engine/upload.h"
#include "server/runtime/clock.h"

/* One try, under the lock. What the key holds afterwards is in the request's `write`. */
struct write_attempt {
    struct rkv_sighting sighting;
    struct rkv_key_state before;
    struct rkv_change change;
    struct rkv_sum sum;
    uint32_t lacking_bytes; /* if not 0, reclaim this and try again */
};

static uint64_t expiry_for(const struct rkv_request *request)
{
    return request->ttl_ms ? rkv_server_ms() + request->ttl_ms : request->expiry_ms;
}

static enum rkv_status decide_add(struct rkv_request *request, struct write_attempt *attempt)
{
    const struct rkv_key_state *before = &attempt->before;
    if (before->type != RKV_TYPE_STRING)
        return rkv_fail_type(&request->error, before->type);
    struct rkv_bytes value = {before->body.data, before->value_bytes};
    enum rkv_status status = rkv_add_to_value(before->exists ? &value : NULL, &request->counter,
                                              &attempt->sum, &request->error);
    if (status != RKV_OK)
        return status;
    request->write.state = (struct rkv_key_state){
        .exists = true,
        .expiry_ms = before->exists ? before->expiry_ms : expiry_for(request),
        .value_bytes = attempt->sum.bytes,
        .body = {attempt->sum.digits, attempt->sum.bytes},
    };
    return RKV_OK;
}

/* Works out what the key holds afterwards, or says why not. */
static enum rkv_status decide(struct rkv_request *request, struct write_attempt *attempt)
{
    const struct rkv_key_state *before = &attempt->before;
    struct rkv_key_state *after = &request->write.state;
    if (!before->exists &&
        (request->kind == RKV_REQUEST_DELETE || request->kind == RKV_REQUEST_EXPIRE))
        return RKV_NOT_FOUND;
    if (((request->flags & RKV_IF_ABSENT) && before->exists) ||
        ((request->flags & RKV_IF_PRESENT) && !before->exists) ||
        ((request->flags & RKV_IF_VERSION) &&
         (!before->exists || before->version != request->version)))
        return RKV_CONDITION_FAILED;

    if (request->kind == RKV_REQUEST_ADD)
        return decide_add(request, attempt);
    if (request->kind == RKV_REQUEST_PUT) {
        const struct rkv_pin *pin = request->pin;
        *after = (struct rkv_key_state){
            .exists = true,
            .type = request->type,
            .expiry_ms = request->flags & RKV_KEEP_TTL ? before->expiry_ms : expiry_for(request),
            .value_bytes = pin ? pin->value_bytes : request->value.size,
            .body = pin                   ? rkv_pin_body(pin)
                    : request->value.data ? request->value
                                          : (struct rkv_bytes){"", 0},
        };
    } else if (request->kind == RKV_REQUEST_EXPIRE) {
        *after = *before;
        after->expiry_ms = expiry_for(request);
        /* A new TTL for the same chunks, which must outlive their present record. */
        if (rkv_is_long(after->value_bytes) && after->body.data &&
            !(request->kept =
                  rkv_pin_take(request->engine->cache.pins, request->hash, after->body)))
            return rkv_fail_no_memory(&request->error);
    } else {
        if (request->evicts &&
            rkv_key_is_pinned(&request->engine->cache.pinned, request->hash, request->key))
            return RKV_CONDITION_FAILED;
        *after = (struct rkv_key_state){0};
    }
    return RKV_OK;
}

static enum rkv_status commit(struct rkv_request *request, struct write_attempt *attempt)
{
    struct rkv_write *write = &request->write;
    write->hash = request->hash;
    write->key = request->key;
    write->record = 0;
    write->upload = request->pin;
    attempt->change = rkv_change_of(write, request->kind == RKV_REQUEST_EXPIRE,
                                    attempt->before.expiry_ms, request->blob);
    struct rkv_commit *made = rkv_request_begin_commit(request);
    made->changes = &attempt->change;
    made->writes = write;
    made->change_count = made->write_count = 1;
    made->cursor = &attempt->sighting.cursor;
    if (attempt->sighting.pending)
        rkv_commit_depend_on(made, attempt->sighting.pending);
    enum rkv_status status = rkv_commit(made, &request->error);
    attempt->lacking_bytes = made->lacking_bytes;
    if (status != RKV_OK)
        rkv_commit_cancel(made);
    return status;
}

static inline enum rkv_status check_way(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    if (rkv_flush_is_pending(engine->sweeper))
        return rkv_fail(&request->error, RKV_BUSY, "a flush is starting");
    if (request->key.size && rkv_key_is_claimed(engine->bins, request->hash))
        return rkv_fail(&request->error, RKV_BUSY, "a transaction has the key");
    return RKV_OK;
}

static enum rkv_step try_write(struct rkv_request *request, struct write_attempt *attempt)
{
    enum rkv_status status = rkv_engine_answers_for(request->engine, request->key, &request->error);
    if (status == RKV_OK)
        status = check_way(request);
    if (status != RKV_OK)
        return rkv_request_end(request, status);
    bool blind = request->kind == RKV_REQUEST_PUT && !request->flags;
    rkv_find(request->engine, request->hash, request->key, request, &attempt->sighting);
    if (!rkv_sighting_latest(&attempt->sighting, &attempt->before) && !blind)
        return rkv_load_start(request);
    status = decide(request, attempt);
    if (status == RKV_OK)
        status = commit(request, attempt);
    if (status == RKV_BUSY)
        return RKV_STEP_BUSY;
    rkv_request_forget_load(request);
    if (status == RKV_OK) {
        request->counter = attempt->sum.number;
        request->version = request->write.state.version;
        return rkv_request_committed(request);
    }
    request->version = attempt->before.exists ? attempt->before.version : 0;
    rkv_request_end(request, status);
    if (!attempt->sighting.pending || status == RKV_UNAVAILABLE || status == RKV_WRONG_SHARD)
        return RKV_STEP_DONE;
    /* The refusal reveals a write that a power cut could still undo. */
    rkv_request_await(request, attempt->sighting.pending);
    return RKV_STEP_ORDERED;
}

enum rkv_step rkv_step_write(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    enum rkv_status status = RKV_OK;
    if (request->stage == RKV_STAGE_LOADING) {
        status = rkv_load_end(request);
    } else if (request->pin) {
        enum rkv_step step = rkv_upload_write_blob(request);
        if (step != RKV_STEP_DONE)
            return step;
        status = request->status;
    }
    while (status == RKV_OK) {
        struct write_attempt attempt;
        attempt.sum.number = attempt.lacking_bytes = 0;
        if (request->kept)
            rkv_pin_release(request->kept);
        request->kept = NULL;
        struct rkv_partition *partition = rkv_partition_lock(&engine->cache, request->hash);
        enum rkv_step step = try_write(request, &attempt);
        rkv_partition_unlock(partition);
        if (!attempt.lacking_bytes)
            return step;
        status = rkv_reclaim(engine->reclaimer, request->lane, request->key, attempt.lacking_bytes,
                             &request->error);
    }
    return rkv_request_end(request, status);
}

enum rkv_step rkv_step_flush(struct rkv_request *request)
{
    static const struct rkv_change flush = {.kind = RKV_CHANGE_FLUSH};
    struct rkv_cache *cache = &request->engine->cache;
    struct rkv_commit *made = rkv_request_begin_commit(request);
    made->changes = &flush;
    made->change_count = 1;
    rkv_partitions_lock(cache, NULL);
    enum rkv_status status = check_way(request);
    if (status == RKV_OK)
        status = rkv_commit(made, &request->error);
    enum rkv_step step =
        status == RKV_OK ? rkv_request_committed(request) : rkv_request_end(request, status);
    rkv_partitions_unlock(cache, NULL);
    return step;
}
