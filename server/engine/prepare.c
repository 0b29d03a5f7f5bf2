#include "server/engine/prepare.h"

#include "common/base/text.h"
#include "server/engine/budget.h"
#include "server/engine/upload.h"

#define COPY_BYTES_PER_STEP (8 * RKV_MIB)

static bool is_written(const struct rkv_transaction *transaction,
                       const struct rkv_transaction_key *key)
{
    return key->edit != RKV_EDIT_NONE && (key->exists || !transaction->flushes);
}

/* Chunks carry their key's hash, so only the key's own, or its upload's, can be kept as they are.
 */
static bool keeps_chunks(const struct rkv_transaction_key *key)
{
    const struct rkv_pin *pin = key->value.pin;
    return pin && (pin == key->pinned || pin == key->upload);
}

static struct rkv_write *write_of(const struct rkv_helper *helper)
{
    return &helper->key->transaction->request.commit.writes[helper->number];
}

static struct rkv_change *change_of(const struct rkv_helper *helper)
{
    const struct rkv_transaction *transaction = helper->key->transaction;
    return (struct rkv_change *)&transaction->request.commit
        .changes[transaction->flushes + helper->number];
}

/* Whether the log takes only what was added to the key's value. */
static bool logs_tail(const struct rkv_transaction_key *key)
{
    const struct rkv_disk *disk = key->transaction->request.engine->options.disk;
    return disk && key->edit == RKV_EDIT_APPEND && !key->transaction->tails_refused &&
           key->value.size - key->found.value_bytes <= rkv_disk_append_bytes_max(disk);
}

static struct rkv_change plan(struct rkv_transaction *transaction, struct rkv_transaction_key *key)
{
    struct rkv_commit *commit = &transaction->request.commit;
    struct rkv_write *write = &commit->writes[commit->write_count++];
    const struct rkv_value *value = &key->value;
    bool only_ttl = key->edit == RKV_EDIT_EXPIRY;
    *write = (struct rkv_write){.hash = key->observer.hash, .key = key->name};
    if (key->exists)
        write->state = (struct rkv_key_state){.exists = true,
                                              .type = value->type,
                                              .expiry_ms = key->expiry_ms,
                                              .value_bytes = value->size};
    if (key->exists && !rkv_is_long(value->size)) {
        write->state.body =
            (struct rkv_bytes){value->size ? (const void *)value->bytes : "", value->size};
    } else if (key->exists) {
        struct rkv_helper *helper = &transaction->long_writes[transaction->long_write_count++];
        rkv_helper_begin(helper, key, only_ttl ? RKV_REQUEST_EXPIRE : RKV_REQUEST_PUT);
        helper->number = commit->write_count - 1;
        if (keeps_chunks(key) && value->size == value->pin->value_bytes) {
            helper->request.pin = rkv_pin_retain(value->pin);
            write->state.body = rkv_pin_body(value->pin);
        } else if (value->pin) {
            helper->source = rkv_pin_retain(value->pin);
            helper->source_bytes = value->pin->value_bytes;
            helper->extends = keeps_chunks(key);
        }
    }
    if (!logs_tail(key))
        return rkv_change_of(write, only_ttl, key->found.expiry_ms, NULL);
    transaction->logs_tails = true;
    return (struct rkv_change){.kind = RKV_CHANGE_APPEND,
                               .key = key->name,
                               .value = {value->bytes, value->size - key->found.value_bytes},
                               .offset = key->found.value_bytes,
                               .expiry_ms = key->expiry_ms,
                               .old_expiry_ms = key->found.expiry_ms};
}

static bool needs_upload(const struct rkv_helper *helper)
{
    return helper->request.kind == RKV_REQUEST_PUT && !write_of(helper)->state.body.data;
}

/* What its upload takes of the arena. */
static uint64_t new_bytes(const struct rkv_helper *helper)
{
    return write_of(helper)->state.value_bytes -
           (helper->extends ? rkv_pin_shared_bytes(helper->source) : 0);
}

/* Nothing of it can be evicted until it commits, so it would wait for ever for room. */
static enum rkv_status check_size(struct rkv_transaction *transaction)
{
    const struct rkv_cache *cache = &transaction->request.engine->cache;
    const struct rkv_commit *commit = &transaction->request.commit;
    uint64_t bytes = 0, uploads = 0, sources = 0;
    for (const struct rkv_write *write = commit->writes;
         write < commit->writes + commit->write_count; write++)
        bytes += write->state.body.data ? rkv_record_bytes_for(write->key, &write->state) : 0;
    for (size_t i = 0; i < transaction->long_write_count; i++) {
        const struct rkv_helper *helper = &transaction->long_writes[i];
        uploads += needs_upload(helper);
        bytes += needs_upload(helper) ? new_bytes(helper) : 0;
        sources += helper->source_bytes;
    }
    bool alone = uploads == 1 && commit->write_count <= 2;
    if ((alone || bytes <= rkv_heap_capacity_bytes(cache->heap) / 2) &&
        (!uploads || bytes + sources <= rkv_cache_chunked_bytes_max(cache)))
        return RKV_OK;
    return rkv_fail(&transaction->request.error, RKV_TOO_LARGE,
                    "writing %s at once is too much for an arena of %s; write less at a time, or "
                    "start kvserver with more --memory",
                    rkv_size_text(bytes).text,
                    rkv_size_text(cache->arena.geometry.arena_bytes).text);
}

enum rkv_status rkv_writes_plan(struct rkv_transaction *transaction)
{
    struct rkv_commit *commit = rkv_request_begin_commit(&transaction->request);
    struct rkv_transaction_key *keys = transaction->keys, *end = keys + transaction->key_count;
    size_t count = 0, long_count = 0;
    transaction->logs_tails = false;
    for (const struct rkv_transaction_key *key = keys; key < end; key++) {
        count += is_written(transaction, key);
        long_count += is_written(transaction, key) && key->exists && rkv_is_long(key->value.size);
    }
    if (!count && !transaction->flushes)
        return RKV_OK;
    size_t bytes = long_count * sizeof(struct rkv_helper) + count * sizeof(struct rkv_write) +
                   (count + 1) * sizeof(struct rkv_change);
    enum rkv_status status = rkv_transaction_charge(transaction, bytes);
    if (status != RKV_OK)
        return status;
    transaction->planned_bytes = bytes;
    transaction->long_writes = rkv_transaction_allocate(transaction, bytes);
    if (!transaction->long_writes)
        return rkv_fail_no_memory(&transaction->request.error);
    transaction->long_write_count = commit->write_count = 0;
    commit->partitions = &transaction->partitions;
    commit->writes = (void *)(transaction->long_writes + long_count);
    struct rkv_change *changes = (void *)(commit->writes + count);
    commit->changes = changes;
    if (transaction->flushes)
        changes[commit->change_count++] = (struct rkv_change){.kind = RKV_CHANGE_FLUSH};
    for (struct rkv_transaction_key *key = keys; key < end; key++)
        if (is_written(transaction, key))
            changes[commit->change_count++] = plan(transaction, key);
    return check_size(transaction);
}

void rkv_writes_release(struct rkv_transaction *transaction)
{
    for (size_t i = 0; i < transaction->long_write_count; i++) {
        rkv_pin_release(transaction->long_writes[i].source);
        rkv_request_finish(&transaction->long_writes[i].request);
    }
    rkv_transaction_free(transaction, transaction->long_writes);
    transaction->bytes -= transaction->planned_bytes;
    transaction->long_writes = NULL;
    transaction->long_write_count = transaction->planned_bytes = 0;
}

static enum rkv_status begin_extension(struct rkv_helper *helper)
{
    struct rkv_request *request = &helper->request;
    struct rkv_engine *engine = request->engine;
    uint64_t value_bytes = write_of(helper)->state.value_bytes;
    enum rkv_status status =
        change_of(helper)->kind == RKV_CHANGE_APPEND
            ? RKV_OK
            : rkv_budget_admit_upload(engine, request->key, value_bytes, &request->error);
    if (status != RKV_OK)
        return status;
    status = rkv_reclaim_check(engine->reclaimer, new_bytes(helper), &request->error);
    if (status == RKV_OK)
        status = rkv_pin_extend(helper->source, value_bytes, &request->pin, &request->error);
    if (status == RKV_BUSY)
        rkv_reclaim_note_contention(engine->reclaimer);
    return status;
}

/* All its uploads or none, so that two transactions never wait for each other's quota. */
struct rkv_phase_end rkv_phase_admit(struct rkv_transaction *transaction)
{
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; status == RKV_OK && i < transaction->long_write_count; i++) {
        struct rkv_helper *helper = &transaction->long_writes[i];
        if (needs_upload(helper))
            status = helper->extends
                         ? begin_extension(helper)
                         : rkv_upload_begin(&helper->request, write_of(helper)->state.value_bytes);
        if (status != RKV_OK)
            transaction->request.error = helper->request.error;
    }
    if (status == RKV_OK) {
        transaction->phase = RKV_PHASE_UPLOADING;
        return rkv_go_on();
    }
    for (size_t i = 0; i < transaction->long_write_count; i++) {
        struct rkv_helper *helper = &transaction->long_writes[i];
        if (needs_upload(helper)) {
            rkv_pin_release(helper->request.pin);
            helper->request.pin = NULL;
        }
    }
    return rkv_transaction_stop(transaction, status);
}

static enum rkv_step step_upload(struct rkv_helper *helper)
{
    struct rkv_request *request = &helper->request;
    struct rkv_transaction *transaction = helper->key->transaction;
    struct rkv_write *write = write_of(helper);
    while (needs_upload(helper)) {
        uint64_t at = request->pin->filled_bytes, left = write->state.value_bytes - at;
        if (!left) {
            write->state.body = rkv_pin_body(request->pin);
            rkv_pin_release(helper->source);
            helper->source = NULL;
            break;
        }
        if (transaction->copied_bytes >= COPY_BYTES_PER_STEP)
            return rkv_request_end(
                request, rkv_fail(&request->error, RKV_BUSY, "a long value is being copied"));
        struct rkv_bytes piece =
            at < helper->source_bytes
                ? rkv_pin_bytes_at(helper->source, at)
                : (struct rkv_bytes){helper->key->value.bytes + (at - helper->source_bytes),
                                     rkv_min(left, RKV_CHUNK_BYTES)};
        transaction->copied_bytes += piece.size;
        enum rkv_status status = rkv_upload_add(request, &piece);
        if (status != RKV_OK)
            return rkv_request_end(request, status);
    }
    write->upload = request->pin;
    if (change_of(helper)->kind == RKV_CHANGE_APPEND)
        return rkv_request_end(request, RKV_OK);
    enum rkv_step step = rkv_upload_write_blob(request);
    if (step == RKV_STEP_DONE)
        *change_of(helper) = rkv_change_of(write, false, 0, request->blob);
    return step;
}

struct rkv_phase_end rkv_phase_upload(struct rkv_transaction *transaction)
{
    transaction->copied_bytes = 0;
    for (;;) {
        enum rkv_step step = rkv_helpers_run(transaction, step_upload);
        /* While it only pauses between copies it keeps its claims. */
        if (step == RKV_STEP_WAITING ||
            (step == RKV_STEP_BUSY && transaction->copied_bytes >= COPY_BYTES_PER_STEP))
            return rkv_stop_at(step);
        enum rkv_status status = step == RKV_STEP_BUSY ? RKV_BUSY : transaction->request.status;
        if (status != RKV_OK)
            return rkv_transaction_stop(transaction, status);
        unsigned started = 0;
        while (started < RKV_HELPERS_RUNNING_MAX &&
               transaction->next < transaction->long_write_count) {
            struct rkv_helper *helper = &transaction->long_writes[transaction->next++];
            if (helper->request.kind == RKV_REQUEST_PUT) {
                rkv_list_append(&transaction->helpers, &helper->node);
                started++;
            }
        }
        if (!started)
            break;
    }
    transaction->phase = RKV_PHASE_COMMITTING;
    return rkv_go_on();
}
