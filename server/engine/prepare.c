/* Turning a transaction's edits into writes, and doing what is slow about them before any lock is
 * taken: a long value goes into chunks, and with a disk into a blob. */
#include <stdlib.h>

#include "common/base/text.h"
#include "server/store/transaction/phases.h"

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
    return hold && (hold == key->pinned || hold == key->upload);
}

static void plan(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                 struct rkv_helper *write)
{
    struct rkv_engine *engine = transaction->request.engine;
    struct rkv_request *request = &write->request;
    const struct rkv_value *value = &key->value;
    enum rkv_request_kind kind = !key->exists                   ? RKV_REQUEST_DELETE
                                 : key->edit == RKV_EDIT_EXPIRY ? RKV_REQUEST_EXPIRE
                                                                : RKV_REQUEST_PUT;
    rkv_helper_begin(write, transaction, key, kind);
    if (!key->exists)
        return;
    request->state = (struct rkv_key_state){
        .exists = true, .expiry_ms = key->expiry_ms, .value_bytes = value->size};
    if (value->size <= RKV_INLINE_BYTES_MAX) {
        request->state.body =
            (struct rkv_bytes){value->size ? (const void *)value->bytes : "", value->size};
    } else if (keeps_chunks(key)) {
        request->pin = rkv_pin_retain(value->pin);
        request->state.body = rkv_hold_body(value->pin);
    } else if (value->pin) {
        write->source = rkv_pin_retain(value->pin);
    }
}

static bool needs_upload(const struct rkv_request *request)
{
    return request->kind == RKV_REQUEST_PUT && !request->state.body.data;
}

/* Nothing of it can be evicted until it commits, so it would wait for ever for room. */
static enum rkv_status check_size(struct rkv_transaction *transaction)
{
    const struct rkv_engine *engine = transaction->request.engine;
    uint64_t bytes = 0, uploads = 0, sources = 0;
    for (size_t i = 0; i < transaction->write_count; i++) {
        const struct rkv_helper *write = &transaction->writes[i];
        const struct rkv_request *request = &write->request;
        uploads += needs_upload(request);
        sources += write->source ? request->state.value_bytes : 0;
        if (needs_upload(request))
            bytes += request->state.value_bytes;
        else if (request->state.body.data)
            bytes += rkv_record_bytes_for(request->key, &request->state);
    }
    bool alone = uploads == 1 && transaction->write_count <= 2;
    if ((alone || bytes <= rkv_heap_capacity_bytes(store->heap) / 2) &&
        (!uploads || bytes + sources <= rkv_engine_value_bytes_max(engine)))
        return RKV_OK;
    return rkv_fail(&transaction->request.error, RKV_TOO_LARGE,
                    "writing %s at once is too much for an arena of %s; write less at a time, or "
                    "start kvserver with more --memory",
                    rkv_size_text(bytes).text,
                    rkv_size_text(store->arena.geometry.arena_bytes).text);
}

enum rkv_status rkv_writes_plan(struct rkv_transaction *transaction)
{
    size_t count = 0;
    for (size_t i = 0; i < transaction->key_count; i++)
        count += is_written(transaction, &transaction->keys[i]);
    if (!count)
        return RKV_OK;
    enum rkv_status status = rkv_transaction_charge(transaction, count * sizeof(struct rkv_helper));
    if (status != RKV_OK)
        return status;
    transaction->writes = malloc(count * sizeof(struct rkv_helper));
    if (!transaction->writes)
        return rkv_transaction_lacks_memory(transaction);
    transaction->write_count = 0;
    for (size_t i = 0; i < transaction->key_count; i++)
        if (is_written(transaction, &transaction->keys[i]))
            plan(transaction, &transaction->keys[i],
                 &transaction->writes[transaction->write_count++]);
    return check_size(transaction);
}

void rkv_writes_release(struct rkv_transaction *transaction)
{
    for (size_t i = 0; i < transaction->write_count; i++) {
        rkv_pin_release(transaction->writes[i].source);
        rkv_request_finish(&transaction->writes[i].request);
    }
    free(transaction->writes);
    transaction->bytes -= transaction->write_count * sizeof(struct rkv_helper);
    transaction->writes = NULL;
    transaction->write_count = 0;
}

/* All its uploads or none, so that two transactions never wait for each other's quota. */
struct rkv_progress rkv_phase_admit(struct rkv_transaction *transaction)
{
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; status == RKV_OK && i < transaction->write_count; i++) {
        struct rkv_request *request = &transaction->writes[i].request;
        if (needs_upload(request))
            status = rkv_upload_begin(request, request->state.value_bytes);
        if (status != RKV_OK)
            transaction->request.error = request->error;
    }
    if (status == RKV_OK) {
        transaction->phase = RKV_PHASE_UPLOADING;
        return rkv_go_on();
    }
    for (size_t i = 0; i < transaction->write_count; i++) {
        struct rkv_request *request = &transaction->writes[i].request;
        if (needs_upload(request)) {
            rkv_pin_release(request->pin);
            request->pin = NULL;
        }
    }
    return rkv_transaction_stop(transaction, status);
}

static enum rkv_step step_upload(struct rkv_helper *write)
{
    struct rkv_request *request = &write->request;
    struct rkv_transaction *transaction = write->transaction;
    while (needs_upload(request)) {
        uint64_t at = request->pin->filled_bytes, left = request->state.value_bytes - at;
        if (!left) {
            request->state.body = rkv_hold_body(request->pin);
            break;
        }
        if (transaction->copied_bytes >= COPY_BYTES_PER_STEP)
            return rkv_request_end(
                request, rkv_fail(&request->error, RKV_BUSY, "a long value is being copied"));
        struct rkv_bytes piece =
            write->source
                ? rkv_pin_bytes_at(write->source, at)
                : (struct rkv_bytes){write->key->value.bytes + at, rkv_min(left, RKV_CHUNK_BYTES)};
        transaction->copied_bytes += piece.size;
        enum rkv_status status = rkv_upload_add(request, &piece);
        if (status != RKV_OK)
            return rkv_request_end(request, status);
    }
    return request->engine->options.disk ? rkv_write_blob(request) : RKV_STEP_DONE;
}

struct rkv_progress rkv_phase_upload(struct rkv_transaction *transaction)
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
        while (started < RKV_HELPERS_RUNNING_MAX && transaction->next < transaction->write_count) {
            struct rkv_helper *write = &transaction->writes[transaction->next++];
            if (write->request.kind == RKV_REQUEST_PUT && write->request.pin) {
                rkv_list_append(&transaction->helpers, &write->node);
                started++;
            }
        }
        if (!started)
            break;
    }
    transaction->phase = RKV_PHASE_COMMITTING;
    return rkv_go_on();
}
