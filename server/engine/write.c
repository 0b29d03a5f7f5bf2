/* Put, delete, add and expire. Under the key's lock a write decides, reserves, logs and fills its
 * record. It publishes at once, or with `sync` when the log calls back, in log order. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/store/internal.h"

#define COUNTER_BYTES_MAX 20 /* "-9223372036854775808" */

/* One try, under the lock. */
struct attempt {
    struct rkv_request *request;
    struct rkv_spot spot;
    struct rkv_request *pending; /* the write that `before` comes from, if it is unpublished */
    struct rkv_key_state before, after;
    int64_t sum;
    char digits[COUNTER_BYTES_MAX + 1];
    uint32_t lacking_bytes; /* if not 0, reclaim this and try again */
};

/* Only the shortest spelling counts, as in Redis: no "+1", "01" or "-0". */
static bool parse_counter(const struct rkv_key_state *state, int64_t *counter)
{
    char text[COUNTER_BYTES_MAX + 1], again[sizeof text];
    if (state->value_bytes > COUNTER_BYTES_MAX)
        return false;
    rkv_copy(text, state->body);
    text[state->body.size] = '\0';
    errno = 0;
    *counter = strtoll(text, NULL, 10);
    return errno == 0 &&
           rkv_format(again, sizeof again, "%" PRId64, *counter) == state->body.size &&
           strcmp(again, text) == 0;
}

static uint64_t expiry_for(const struct rkv_request *request)
{
    return request->ttl_ms ? rkv_server_ms() + request->ttl_ms : request->expiry_ms;
}

static enum rkv_status decide_add(struct attempt *attempt)
{
    struct rkv_request *request = attempt->request;
    int64_t counter = 0;
    if (attempt->before.exists && !parse_counter(&attempt->before, &counter)) {
        request->counter = 0;
        return rkv_fail(&request->error, RKV_NOT_A_NUMBER,
                        "the key's value is not a 64-bit integer in decimal");
    }
    if (__builtin_add_overflow(counter, request->counter, &attempt->sum))
        return rkv_fail(&request->error, RKV_NOT_A_NUMBER, "the counter would overflow 64 bits");
    size_t bytes = rkv_format(attempt->digits, sizeof attempt->digits, "%" PRId64, attempt->sum);
    attempt->after = (struct rkv_key_state){
        .exists = true,
        .expiry_ms = attempt->before.exists ? attempt->before.expiry_ms : expiry_for(request),
        .value_bytes = bytes,
        .body = {attempt->digits, bytes},
    };
    return RKV_OK;
}

/* Sets `after` from `before`, or says why not. */
static enum rkv_status decide(struct attempt *attempt)
{
    const struct rkv_request *request = attempt->request;
    const struct rkv_key_state *before = &attempt->before;
    if (!before->exists &&
        (request->kind == RKV_REQUEST_DELETE || request->kind == RKV_REQUEST_EXPIRE))
        return RKV_NOT_FOUND;
    if (((request->flags & RKV_IF_ABSENT) && before->exists) ||
        ((request->flags & RKV_IF_PRESENT) && !before->exists) ||
        ((request->flags & RKV_IF_VERSION) &&
         (!before->exists || before->version != request->version)))
        return RKV_CONDITION_FAILED;

    attempt->after = (struct rkv_key_state){0};
    if (request->kind == RKV_REQUEST_ADD)
        return decide_add(attempt);
    if (request->kind == RKV_REQUEST_EXPIRE) {
        attempt->after = *before;
        attempt->after.expiry_ms = expiry_for(request);
    } else if (request->kind == RKV_REQUEST_PUT) {
        const struct rkv_pin *pin = request->pin;
        attempt->after = (struct rkv_key_state){
            .exists = true,
            .expiry_ms = request->flags & RKV_KEEP_TTL ? before->expiry_ms : expiry_for(request),
            .value_bytes = hold ? hold->value_bytes : request->value.size,
            .body = hold ? rkv_hold_body(hold) : request->value,
        };
        if (!attempt->after.body.data)
            attempt->after.body.data = "";
    }
    return RKV_OK;
}

bool rkv_find_state(struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key,
                    struct rkv_request *loader, struct rkv_spot *spot, struct rkv_request **pending,
                    struct rkv_key_state *state)
{
    bool found = rkv_spot_find(engine, hash, key, spot) && !rkv_spot_drop_if_dead(engine, spot);
    *pending = rkv_pending_write(store, hash, key);
    *state = (struct rkv_key_state){0};
    if (*pending) {
        if (!rkv_is_expired((*pending)->state.expiry_ms))
            *state = (*pending)->state;
    } else if (found) {
        *state = rkv_record_state(&spot->record);
    } else if (spot->chain.flags & RKV_BUCKET_ON_DISK) {
        if (!loader || !rkv_load_is_current(loader))
            return false;
        *state = loader->state;
    }
    return true;
}

/* Sets the request's `record`, or `lacking_bytes`, unless the key will not be in memory. */
static enum rkv_status reserve(struct attempt *attempt)
{
    struct rkv_request *request = attempt->request;
    struct rkv_engine *engine = request->engine;
    const struct rkv_key_state *after = &attempt->after;
    if (!after->body.data)
        return RKV_OK;
    /* With a disk, a key for which the index has no room can do without memory. */
    if (!store->options.disk && attempt->spot.entry < 0 &&
        !rkv_index_reserve(store->index, &attempt->spot.chain)) {
        if (attempt->spot.chain.count == RKV_CHAIN_ENTRIES_MAX)
            return rkv_fail_full(engine, &request->error);
        attempt->lacking_bytes = RKV_PAGE_BYTES;
        return RKV_OK;
    }
    uint32_t bytes = rkv_record_bytes_for(request->key, after);
    request->record = rkv_heap_allocate(store->heap, request->lane, bytes);
    if (!request->record) {
        attempt->lacking_bytes = bytes;
        return RKV_OK;
    }
    if (request->pin) {
        rkv_hold_share(engine, request->pin);
    } else if (after->value_bytes > RKV_INLINE_BYTES_MAX) {
        /* A new TTL for the same chunks, which must outlive their present record. */
        request->pinned = rkv_hold_pin(engine, request->hash, after->body);
        if (!request->pinned)
            return rkv_fail(&request->error, RKV_NO_RESOURCES, "the server is out of memory");
    }
    return RKV_OK;
}

static void publish(struct rkv_request *request, struct rkv_spot *spot)
{
    struct rkv_engine *engine = request->engine;
    if (request->record && spot->entry < 0 && !rkv_index_reserve(store->index, &spot->chain)) {
        rkv_heap_free(store->heap, request->record, rkv_record_bytes_at(engine, request->record));
        request->record = 0;
    }
    if (request->record)
        rkv_spot_replace(engine, spot, request->record, rkv_first_warmth(spot));
    else
        rkv_spot_remove(engine, spot, request->state.exists);
    if (store->options.disk)
        rkv_bin_of(engine, request->hash)->warm_round = store->warm_round;
}

void rkv_write_settle(struct rkv_request *request, enum rkv_status status, const char *cause)
{
    struct rkv_engine *engine = request->engine;
    rkv_list_remove(&request->node);
    if (status == RKV_OK) {
        struct rkv_spot spot;
        rkv_spot_find(engine, request->hash, request->key, &spot);
        publish(request, &spot);
    } else {
        rkv_fail(&request->error, status, "%s", cause);
        rkv_observers_tell(engine, request->hash);
        if (request->record)
            rkv_heap_free(store->heap, request->record,
                          rkv_record_bytes_at(engine, request->record));
    }
    for (struct rkv_list *node; (node = rkv_list_take(&request->waiters));) {
        struct rkv_request *waiter = RKV_CONTAINER(node, struct rkv_request, node);
        /* A refusal that rested on this write has lost its ground. A get just looks again. */
        if (status != RKV_OK && waiter->stage == RKV_STAGE_ENDED)
            waiter->status =
                rkv_fail(&waiter->error, store->options.authority ? status : RKV_IO, "%s", cause);
        waiter->notify(waiter);
    }
    rkv_request_end(request, status);
}

static struct rkv_ticket_place committed(struct rkv_ticket *ticket, enum rkv_status status,
                                         const char *cause)
{
    struct rkv_request *request = RKV_CONTAINER(ticket, struct rkv_request, ticket);
    struct rkv_partition *partition = rkv_partition_of(request->engine, request->hash);
    rkv_lock(&partition->mutex);
    rkv_write_settle(request, status, cause);
    rkv_unlock(&partition->mutex);
    request->notify(request);
    return (struct rkv_ticket_place){0};
}

struct rkv_change rkv_write_change(const struct rkv_request *request,
                                   const struct rkv_key_state *after, uint64_t old_expiry_ms)
{
    struct rkv_change change = {.kind = RKV_CHANGE_PUT,
                                .key = request->key,
                                .expiry_ms = after->expiry_ms,
                                .old_expiry_ms = old_expiry_ms};
    if (request->kind == RKV_REQUEST_DELETE)
        change.kind = RKV_CHANGE_DELETE;
    else if (request->kind == RKV_REQUEST_EXPIRE)
        change.kind = RKV_CHANGE_EXPIRY;
    else if (request->blob)
        change.blob = request->blob;
    else
        change.value = after->body;
    return change;
}

/* Gives the write its version, and so its place among all the others. */
static enum rkv_status order(struct attempt *attempt)
{
    struct rkv_request *request = attempt->request;
    struct rkv_engine *engine = request->engine;
    struct rkv_key_state *after = &attempt->after;
    if (!store->options.disk) {
        after->version = ++store->last_version;
        return RKV_OK;
    }
    struct rkv_change change = rkv_write_change(request, after, attempt->before.expiry_ms);
    enum rkv_status status = RKV_OK;
    if (change.kind == RKV_CHANGE_PUT && !change.blob)
        status = rkv_budget_admit(engine, request->key.size + after->value_bytes, &request->error);
    request->ticket.committed = committed;
    if (status == RKV_OK)
        status = rkv_disk_append(store->options.disk, &change, &request->ticket, &request->error);
    if (status != RKV_OK)
        return status;
    after->version = request->ticket.version;
    atomic_store_explicit(&store->last_version, after->version, memory_order_relaxed);
    return RKV_OK;
}

enum rkv_step rkv_write_apply(struct rkv_request *request, const struct rkv_key_state *after,
                              struct rkv_spot *spot)
{
    struct rkv_engine *engine = request->engine;
    if (store->options.disk) {
        rkv_load_forget(request);
        rkv_load_outdate(request);
    }
    if (spot->partition->observers)
        rkv_observers_tell(engine, request->hash);
    request->state = *after;
    request->version = after->version;
    if (request->record) {
        rkv_record_write(engine, spot->partition, request->record, request->key, after);
        request->state.body = rkv_record_view(store->arena.base + request->record).body;
    }
    if (!store->options.sync) {
        publish(request, spot);
        return rkv_request_end(request, RKV_OK);
    }
    request->stage = RKV_STAGE_COMMITTING;
    rkv_list_append(&rkv_bin_of(engine, request->hash)->writes, &request->node);
    return RKV_STEP_ORDERED;
}

static enum rkv_step refuse(struct attempt *attempt, enum rkv_status status)
{
    struct rkv_request *request = attempt->request;
    if (request->record)
        rkv_heap_free(request->engine->heap, request->record,
                      rkv_record_bytes_for(request->key, &attempt->after));
    request->record = 0;
    if (status == RKV_BUSY)
        return RKV_STEP_BUSY;
    rkv_load_forget(request);
    request->version = attempt->before.exists ? attempt->before.version : 0;
    rkv_request_end(request, status);
    if (!attempt->pending || status == RKV_UNAVAILABLE || status == RKV_WRONG_SHARD)
        return RKV_STEP_DONE;
    /* The refusal reveals a write that a power cut could still undo. */
    rkv_list_append(&attempt->pending->waiters, &request->node);
    return RKV_STEP_ORDERED;
}

static enum rkv_step try_write(struct attempt *attempt)
{
    struct rkv_request *request = attempt->request;
    struct rkv_engine *engine = request->engine;
    enum rkv_status status = rkv_engine_answers_for(engine, request->key, &request->error);
    if (status != RKV_OK)
        return rkv_request_end(request, status);
    if (store->flush_state == RKV_FLUSH_COMMITTING)
        return rkv_request_end(request, rkv_fail(&request->error, RKV_BUSY, "a flush is starting"));
    if (rkv_key_is_claimed(engine, request->hash))
        return rkv_request_end(request,
                               rkv_fail(&request->error, RKV_BUSY, "a transaction has the key"));
    bool blind = request->kind == RKV_REQUEST_PUT && !request->flags;
    if (!rkv_find_state(engine, request->hash, request->key, request, &attempt->spot,
                        &attempt->pending, &attempt->before) &&
        !blind)
        return rkv_load_start(request);
    status = decide(attempt);
    if (status == RKV_OK)
        status = reserve(attempt);
    if (attempt->lacking_bytes)
        return RKV_STEP_BUSY;
    if (status == RKV_OK)
        status = order(attempt);
    if (status != RKV_OK)
        return refuse(attempt, status);

    request->counter = attempt->sum;
    return rkv_write_apply(request, &attempt->after, &attempt->spot);
}

enum rkv_step rkv_write_blob(struct rkv_request *request)
{
    if (request->stage == RKV_STAGE_WRITING_BLOB) {
        request->blob = request->job.blob;
        request->stage = RKV_STAGE_NEW;
        return RKV_STEP_DONE;
    }
    request->status = rkv_hold_list_pieces(request);
    if (request->status != RKV_OK)
        return RKV_STEP_DONE;
    request->stage = RKV_STAGE_WRITING_BLOB;
    return rkv_request_start_job(request, RKV_JOB_WRITE_BLOB);
}

enum rkv_step rkv_step_write(struct rkv_request *request)
{
    struct rkv_engine *engine = request->engine;
    enum rkv_status status = RKV_OK;
    if (request->stage == RKV_STAGE_LOADING) {
        status = rkv_load_end(request);
    } else if (request->pin && store->options.disk && !request->blob) {
        if (rkv_write_blob(request) == RKV_STEP_WAITING)
            return RKV_STEP_WAITING;
        status = request->status;
    }
    rkv_feed_index(engine);

    struct rkv_partition *partition = rkv_partition_of(engine, request->hash);
    while (status == RKV_OK) {
        struct attempt attempt;
        attempt.request = request;
        attempt.sum = attempt.lacking_bytes = 0;
        rkv_pin_release(request->pinned);
        request->pinned = NULL;
        rkv_lock(&partition->mutex);
        enum rkv_step step = try_write(&attempt);
        rkv_unlock(&partition->mutex);
        if (!attempt.lacking_bytes)
            return step;
        status = rkv_reclaim(engine, attempt.lacking_bytes, &request->error);
    }
    return rkv_request_end(request, status);
}
