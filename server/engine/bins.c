/* Noticing writes of a key, and claims: observers that keep other writers away. */
#include "server/store/transaction/phases.h"

static void attach(struct rkv_engine *engine, struct rkv_observer *observer, bool claims)
{
    struct rkv_partition *partition = rkv_partition_of(engine, observer->hash);
    atomic_store_explicit(&observer->written, false, memory_order_relaxed);
    observer->claims = claims;
    rkv_list_append(&rkv_bin_of(engine, observer->hash)->observers, &observer->node);
    partition->observers++;
    partition->claims += claims;
}

static void unclaim(struct rkv_engine *engine, struct rkv_observer *observer)
{
    rkv_partition_of(engine, observer->hash)->claims -= observer->claims;
    observer->claims = false;
}

static void detach(struct rkv_engine *engine, struct rkv_observer *observer)
{
    unclaim(engine, observer);
    rkv_list_remove(&observer->node);
    rkv_partition_of(engine, observer->hash)->observers--;
}

void rkv_observer_start(struct rkv_engine *engine, struct rkv_observer *observer,
                        struct rkv_bytes key)
{
    observer->hash = rkv_engine_hash(engine, key);
    struct rkv_partition *partition = rkv_partition_of(engine, observer->hash);
    rkv_lock(&partition->mutex);
    attach(engine, observer, false);
    rkv_unlock(&partition->mutex);
}

void rkv_observer_stop(struct rkv_engine *engine, struct rkv_observer *observer)
{
    struct rkv_partition *partition = rkv_partition_of(engine, observer->hash);
    rkv_lock(&partition->mutex);
    detach(engine, observer);
    rkv_unlock(&partition->mutex);
}

void rkv_observers_tell(struct rkv_engine *engine, uint64_t hash)
{
    RKV_LIST_EACH (node, &rkv_bin_of(engine, hash)->observers) {
        struct rkv_observer *observer = RKV_CONTAINER(node, struct rkv_observer, node);
        if (observer->hash == hash)
            observer->written = true;
    }
}

bool rkv_key_is_claimed(const struct rkv_engine *engine, uint64_t hash)
{
    if (!rkv_partition_of(engine, hash)->claims)
        return false;
    RKV_LIST_EACH (node, &rkv_bin_of(engine, hash)->observers) {
        const struct rkv_observer *observer = RKV_CONTAINER(node, struct rkv_observer, node);
        if (observer->claims && observer->hash == hash)
            return true;
    }
    return false;
}

/* It claims all its keys or none, so two transactions never wait for each other. */
void rkv_transaction_observe(struct rkv_transaction *transaction)
{
    for (size_t i = 0; i < transaction->key_count; i++)
        attach(transaction->request.engine, &transaction->keys[i].observer, transaction->contended);
    transaction->observing = true;
}

void rkv_transaction_stop_observing(struct rkv_transaction *transaction)
{
    for (size_t i = 0; transaction->observing && i < transaction->key_count; i++)
        detach(transaction->request.engine, &transaction->keys[i].observer);
    transaction->observing = false;
}

void rkv_transaction_unclaim(struct rkv_transaction *transaction)
{
    for (size_t i = 0; i < transaction->key_count; i++)
        unclaim(transaction->request.engine, &transaction->keys[i].observer);
}

enum rkv_status rkv_transaction_check_way(struct rkv_transaction *transaction)
{
    struct rkv_request *request = &transaction->request;
    enum rkv_status status = RKV_OK;
    if (!transaction->key_count)
        status = rkv_engine_answers_for(request->engine, (struct rkv_bytes){0}, &request->error);
    for (size_t i = 0; status == RKV_OK && i < transaction->key_count; i++)
        status = rkv_engine_answers_for(request->engine, transaction->keys[i].name, &request->error);
    if (status != RKV_OK)
        return status;
    if (request->engine->flush_state == RKV_FLUSH_COMMITTING)
        return rkv_fail(&request->error, RKV_BUSY, "a flush is starting");
    if (!transaction->may_write && !transaction->contended)
        return RKV_OK;
    for (size_t i = 0; i < transaction->key_count; i++) {
        const struct rkv_observer *own = &transaction->keys[i].observer;
        if (!own->claims && rkv_key_is_claimed(request->engine, own->hash))
            return rkv_fail(&request->error, RKV_BUSY, "another transaction has one of the keys");
    }
    return RKV_OK;
}
