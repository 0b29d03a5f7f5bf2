#include "server/engine/snapshot.h"

#include <stdlib.h>

#include "server/engine/find.h"
#include "server/engine/read.h"
#include "server/runtime/clock.h"

/* Returns whether all that is needed of the key is at hand. */
static bool find(struct rkv_engine *engine, struct rkv_transaction_key *key)
{
    struct rkv_sighting sighting;
    if (key->need == RKV_NEED_NOTHING)
        return true;
    rkv_find(engine, key->observer.hash, key->name, key->get ? &key->get->request : NULL,
             &sighting);
    if (sighting.cursor.entry >= 0)
        rkv_mark_change(engine->cache.marks, sighting.cursor.location, RKV_USED);
    return rkv_sighting_latest(&sighting, &key->found) &&
           (key->need < RKV_NEED_VALUE || !key->found.exists || key->found.body.data);
}

/* Shows the key to decide(), in a form that outlasts the lock. */
static enum rkv_status keep(struct rkv_transaction *transaction, struct rkv_transaction_key *key)
{
    const struct rkv_key_state *found = &key->found;
    key->exists = found->exists;
    key->expiry_ms = found->expiry_ms;
    key->value = (struct rkv_value){.size = found->value_bytes, .type = found->type};
    key->edit = RKV_EDIT_NONE;
    if (key->need < RKV_NEED_EXPIRY || !found->body.data)
        return RKV_OK;
    if (!rkv_is_long(found->value_bytes)) {
        key->value.bytes = found->body.data;
        return rkv_transaction_edit(transaction, key, found->value_bytes) ? RKV_OK : RKV_TOO_LARGE;
    }
    key->pinned =
        rkv_pin_take(transaction->request.engine->cache.pins, key->observer.hash, found->body);
    key->value.pin = key->pinned;
    return key->pinned ? RKV_OK : rkv_fail_no_memory(&transaction->request.error);
}

enum rkv_status rkv_snapshot_take(struct rkv_transaction *transaction)
{
    struct rkv_engine *engine = transaction->request.engine;
    rkv_transaction_stop_observing(transaction);
    enum rkv_status status = rkv_transaction_check_way(transaction);
    if (status != RKV_OK)
        return status;
    /* It claims all its keys or none, so two transactions never wait for each other. */
    enum rkv_observer_kind kind = transaction->contended ? RKV_OBSERVER_CLAIM : RKV_OBSERVER_WATCH;
    transaction->observing = transaction->may_write || transaction->contended;
    transaction->now_ms = rkv_server_ms();
    transaction->flushes_seen = rkv_flush_count(engine->sweeper);
    for (size_t i = 0; i < transaction->key_count; i++) {
        struct rkv_transaction_key *key = &transaction->keys[i];
        if (transaction->observing)
            rkv_observer_attach(engine->bins, &key->observer, key->observer.hash, kind);
        key->missing = !find(engine, key);
        if (key->missing)
            status = RKV_NOT_FOUND;
        transaction->contended |= key->missing && key->get;
    }
    for (size_t i = 0; status == RKV_OK && i < transaction->key_count; i++)
        status = keep(transaction, &transaction->keys[i]);
    return status;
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
        return rkv_fail_no_memory(&transaction->request.error);
    rkv_helper_begin(key->get, key, RKV_REQUEST_GET);
    key->get->request.wants_value = key->need == RKV_NEED_VALUE;
    rkv_list_append(&transaction->helpers, &key->get->node);
    return RKV_OK;
}

static enum rkv_step step_get(struct rkv_helper *helper)
{
    struct rkv_request *request = &helper->request;
    enum rkv_step step = rkv_step_get(request);
    if (step != RKV_STEP_DONE)
        return step;
    /* Only its load is of use. There may be thousands. */
    free(request->buffer);
    request->buffer = NULL;
    helper->loaded_bytes = request->loaded_value ? request->loaded.body.size : 0;
    helper->key->transaction->bytes += helper->loaded_bytes;
    return step;
}

struct rkv_phase_end rkv_phase_fetch(struct rkv_transaction *transaction)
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
