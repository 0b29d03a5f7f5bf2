/* Reading a transaction's keys at one moment. As a write does, it sees the writes that are still
 * waiting for the log. A key that is only on disk is fetched by a get, whose load then stays
 * current until the key is next written. */
#include <stdlib.h>

#include "server/store/transaction/phases.h"

static bool is_long(const struct rkv_key_state *state)
{
    return state->value_bytes > RKV_INLINE_BYTES_MAX;
}

/* Returns whether all that is needed of the key is at hand. */
static bool find(struct rkv_transaction *transaction, struct rkv_transaction_key *key)
{
    struct rkv_engine *engine = transaction->request.engine;
    struct rkv_request *pending;
    struct rkv_spot spot;
    if (key->need == RKV_NEED_NOTHING)
        return true;
    bool known = rkv_find_state(engine, key->observer.hash, key->name,
                                key->get ? &key->get->request : NULL, &spot, &pending, &key->found);
    if (spot.entry >= 0)
        rkv_mark_change(store->marks, spot.location, RKV_USED);
    return known && (key->need < RKV_NEED_VALUE || !key->found.exists || key->found.body.data);
}

/* Shows the key to decide(), in a form that outlasts the lock. */
static enum rkv_status keep(struct rkv_transaction *transaction, struct rkv_transaction_key *key)
{
    const struct rkv_key_state *found = &key->found;
    key->exists = found->exists;
    key->expiry_ms = found->expiry_ms;
    key->value = (struct rkv_value){.size = found->value_bytes};
    key->edit = RKV_EDIT_NONE;
    if (key->need < RKV_NEED_RETIME || !found->body.data)
        return RKV_OK;
    if (!is_long(found)) {
        key->value.bytes = found->body.data;
        return rkv_transaction_edit(transaction, key, found->value_bytes) ? RKV_OK : RKV_TOO_LARGE;
    }
    key->pinned = rkv_hold_pin(transaction->request.engine, key->observer.hash, found->body);
    key->value.pin = key->pinned;
    return key->pinned ? RKV_OK : rkv_transaction_lacks_memory(transaction);
}

enum rkv_step rkv_transaction_end_unwritten(struct rkv_transaction *transaction)
{
    struct rkv_request *request = &transaction->request, *newest = NULL;
    for (size_t i = 0; i < transaction->key_count; i++) {
        const struct rkv_transaction_key *key = &transaction->keys[i];
        struct rkv_request *write =
            rkv_pending_write(request->engine, key->observer.hash, key->name);
        if (write && (!newest || write->state.version > newest->state.version))
            newest = write;
    }
    rkv_transaction_stop_observing(transaction);
    rkv_request_end(request, RKV_OK);
    if (!newest)
        return RKV_STEP_DONE;
    rkv_list_append(&newest->waiters, &request->node);
    return RKV_STEP_ORDERED;
}

/* Under the locks. RKV_NOT_FOUND if keys are missing. */
static enum rkv_status take(struct rkv_transaction *transaction)
{
    rkv_transaction_stop_observing(transaction);
    enum rkv_status status = rkv_transaction_check_way(transaction);
    if (status != RKV_OK)
        return status;
    if (transaction->may_write || transaction->contended)
        rkv_transaction_observe(transaction);
    transaction->now_ms = rkv_server_ms();
    transaction->flush_version = transaction->request.engine->flush_version;
    for (size_t i = 0; i < transaction->key_count; i++) {
        struct rkv_transaction_key *key = &transaction->keys[i];
        key->missing = !find(transaction, key);
        if (key->missing)
            status = RKV_NOT_FOUND;
        transaction->contended |= key->missing && key->get;
    }
    /* A flush takes effect without the locks, and so may have come between two of the keys. */
    if (transaction->flush_version != transaction->request.engine->flush_version)
        return RKV_NOT_FOUND;
    for (size_t i = 0; status == RKV_OK && i < transaction->key_count; i++)
        status = keep(transaction, &transaction->keys[i]);
    return status;
}

struct rkv_progress rkv_phase_read(struct rkv_transaction *transaction)
{
    enum rkv_step step = RKV_STEP_DONE;
    transaction->flushes = false;
    rkv_transaction_lock(transaction);
    enum rkv_status status = take(transaction);
    if (status == RKV_OK && !transaction->may_write)
        step = rkv_transaction_end_unwritten(transaction);
    rkv_transaction_unlock(transaction);
    transaction->next = 0;
    if (status == RKV_NOT_FOUND) {
        transaction->phase = RKV_PHASE_FETCHING;
        return rkv_go_on();
    }
    if (status != RKV_OK)
        return rkv_transaction_stop(transaction, status);

    status = transaction->decide(transaction);
    if (status == RKV_OK && transaction->may_write)
        status = rkv_writes_plan(transaction);
    rkv_snapshot_release(transaction);
    if (!transaction->may_write)
        return rkv_stop_at(step);
    transaction->phase = RKV_PHASE_ADMITTING;
    return status == RKV_OK ? rkv_go_on() : rkv_transaction_stop(transaction, status);
}

static void drop_get(struct rkv_transaction *transaction, struct rkv_transaction_key *key)
{
    if (!key->get)
        return;
    transaction->bytes -= sizeof *key->get + key->get->loaded_bytes;
    rkv_request_finish(&key->get->request);
    free(key->get);
    key->get = NULL;
}

void rkv_snapshot_release(struct rkv_transaction *transaction)
{
    for (size_t i = 0; i < transaction->key_count; i++) {
        struct rkv_transaction_key *key = &transaction->keys[i];
        drop_get(transaction, key);
        rkv_pin_release(key->pinned);
        key->pinned = NULL;
    }
}

static enum rkv_status start_get(struct rkv_transaction *transaction,
                                 struct rkv_transaction_key *key)
{
    drop_get(transaction, key);
    enum rkv_status status = rkv_transaction_charge(transaction, sizeof *key->get);
    if (status != RKV_OK)
        return status;
    key->get = malloc(sizeof *key->get);
    if (!key->get)
        return rkv_transaction_lacks_memory(transaction);
    rkv_helper_begin(key->get, transaction, key, RKV_REQUEST_GET);
    key->get->request.wants_value = key->need == RKV_NEED_VALUE;
    rkv_list_append(&transaction->helpers, &key->get->node);
    return RKV_OK;
}

static enum rkv_step step_get(struct rkv_helper *helper)
{
    struct rkv_request *request = &helper->request;
    enum rkv_step step = rkv_request_step(request);
    if (step != RKV_STEP_DONE)
        return step;
    /* Only its load is of use. There may be thousands. */
    free(request->buffer);
    request->buffer = NULL;
    helper->loaded_bytes = request->loaded ? request->state.body.size : 0;
    helper->transaction->bytes += helper->loaded_bytes;
    return step;
}

struct rkv_progress rkv_phase_fetch(struct rkv_transaction *transaction)
{
    for (;;) {
        enum rkv_step step = rkv_helpers_run(transaction, step_get);
        if (step == RKV_STEP_WAITING)
            return rkv_stop_at(step);
        enum rkv_status status = step == RKV_STEP_BUSY ? RKV_BUSY : transaction->request.status;
        unsigned started = 0;
        while (status == RKV_OK && started < RKV_HELPERS_RUNNING_MAX &&
               transaction->next < transaction->key_count) {
            struct rkv_transaction_key *key = &transaction->keys[transaction->next++];
            started += key->missing;
            if (key->missing)
                status = start_get(transaction, key);
        }
        if (status != RKV_OK)
            return rkv_transaction_stop(transaction, status);
        if (!started)
            break;
    }
    transaction->phase = RKV_PHASE_READING;
    return rkv_go_on();
}
