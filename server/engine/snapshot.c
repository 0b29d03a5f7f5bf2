#include "server/engine/snapshot.h"

#include <semaphore.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "server/engine/find.h"
#include "server/engine/read.h"
#include "server/runtime/clock.h"

#define LOAD_NAPS_MAX 100 /* while the arena has no room for a long value */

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
    enum rkv_observer_kind kind =
        rkv_transaction_claims(transaction) ? RKV_OBSERVER_CLAIM : RKV_OBSERVER_WATCH;
    transaction->observing = transaction->may_write || transaction->contended;
    transaction->has_late_keys = false;
    transaction->now_ms = rkv_server_ms();
    transaction->flushes_seen = rkv_flush_count(engine->sweeper);
    for (size_t i = 0; i < transaction->key_count; i++) {
        struct rkv_transaction_key *key = &transaction->keys[i];
        key->need = key->next_need > key->need ? key->next_need : key->need;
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
        if (key->pinned)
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

/* ---- Keys that a decision meets */

/* Whether what decide() sees of the key would be the same with that need. */
static bool is_shown(const struct rkv_transaction_key *key, enum rkv_need need)
{
    if (need <= key->need)
        return true;
    return key->need != RKV_NEED_NOTHING &&
           (!key->found.exists || (key->need == RKV_NEED_EXPIRY && key->found.body.data));
}

/* Reads the key again, for a greater need. Unless that succeeds, decide() sees it as before. */
static enum rkv_status show(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                            enum rkv_need need)
{
    struct rkv_engine *engine = transaction->request.engine;
    struct rkv_key_state earlier = key->found;
    enum rkv_need earlier_need = key->need;
    uint64_t expiry_ms = key->expiry_ms;
    bool has_new_expiry = key->edit == RKV_EDIT_EXPIRY;
    key->need = need;
    struct rkv_partition *partition = rkv_partition_lock(&engine->cache, key->observer.hash);
    bool may_read = !key->observer.written && !rkv_flush_is_pending(engine->sweeper) &&
                    rkv_engine_answers_for(engine, key->name, NULL) == RKV_OK;
    key->missing = may_read && !find(engine, key);
    /* Expiry and eviction are no writes, so they show only here. */
    bool is_same = earlier_need == RKV_NEED_NOTHING || key->found.exists == earlier.exists;
    enum rkv_status status =
        may_read && !key->missing && is_same ? keep(transaction, key) : RKV_NOT_FOUND;
    rkv_partition_unlock(partition);
    transaction->has_late_keys = true;
    if (has_new_expiry) {
        key->expiry_ms = expiry_ms;
        key->edit = RKV_EDIT_EXPIRY;
    }
    if (status != RKV_OK) {
        key->found = earlier;
        key->need = earlier_need;
        key->next_need = need;
    }
    return status;
}

enum rkv_status rkv_transaction_join(struct rkv_transaction *transaction, struct rkv_bytes name,
                                     enum rkv_need need)
{
    struct rkv_transaction_key *key = rkv_transaction_find(transaction, name);
    enum rkv_status status = key ? RKV_OK : rkv_transaction_grow(transaction, name, &key);
    /* What it has overwritten, it need not read. */
    if (status != RKV_OK || key->edit == RKV_EDIT_ALL || transaction->flushes)
        return status;
    return is_shown(key, need) ? RKV_OK : show(transaction, key, need);
}

/* A get for which a thread sleeps. */
struct awaited_get {
    struct rkv_helper helper;
    sem_t ready;
};

static void wake_loader(struct rkv_request *request)
{
    RKV_ASSERT(sem_post(&RKV_CONTAINER(request, struct awaited_get, helper.request)->ready) == 0);
}

/* RKV_NOT_FOUND if there is no room for it just now. */
static enum rkv_status run_get(struct awaited_get *get)
{
    struct rkv_request *request = &get->helper.request;
    enum rkv_step step;
    for (int naps = 0; (step = rkv_step_get(request)) != RKV_STEP_DONE;) {
        if (step == RKV_STEP_WAITING)
            while (sem_wait(&get->ready) != 0)
                continue;
        else if (++naps <= LOAD_NAPS_MAX)
            rkv_nap();
        else
            return RKV_NOT_FOUND;
    }
    return request->status > RKV_UNCHANGED ? request->status : RKV_OK;
}

enum rkv_status rkv_transaction_load(struct rkv_transaction *transaction, struct rkv_bytes name,
                                     enum rkv_need need)
{
    struct rkv_transaction_key *key = rkv_transaction_find(transaction, name);
    struct awaited_get get;
    struct rkv_request *request = &get.helper.request;
    if (!key->missing)
        return RKV_NOT_FOUND;
    drop_get(transaction, key);
    RKV_ASSERT(sem_init(&get.ready, 0, 0) == 0);
    rkv_helper_begin(&get.helper, key, RKV_REQUEST_GET);
    request->wants_value = need == RKV_NEED_VALUE;
    request->lane = request->engine->options.lanes - 1;
    request->notify = wake_loader;
    enum rkv_status status = run_get(&get);
    key->get = &get.helper;
    if (status == RKV_OK)
        status = show(transaction, key, need);
    else
        transaction->request.error = request->error;
    key->get = NULL;
    rkv_request_finish(request);
    RKV_ASSERT(sem_destroy(&get.ready) == 0);
    return status;
}
