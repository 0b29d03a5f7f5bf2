#include "server/engine/transaction.h"

#include <stdlib.h>

#include "common/base/text.h"

enum rkv_status rkv_transaction_charge(struct rkv_transaction *transaction, uint64_t bytes)
{
    if (transaction->bytes + bytes > transaction->bytes_max)
        return rkv_fail(&transaction->request.error, RKV_TOO_LARGE,
                        "the keys and values need more than the %s that one request may take now; "
                        "use fewer at a time",
                        rkv_size_text(transaction->bytes_max).text);
    transaction->bytes += bytes;
    return RKV_OK;
}

enum rkv_status rkv_transaction_begin(struct rkv_transaction *transaction, size_t keys,
                                      uint64_t bytes_max)
{
    size_t start = offsetof(struct rkv_transaction, may_write);
    memset((uint8_t *)transaction + start, 0, sizeof *transaction - start);
    rkv_request_begin_commit(&transaction->request);
    rkv_list_init(&transaction->helpers);
    transaction->bytes_max = bytes_max;
    if (keys > RKV_TRANSACTION_KEYS_MAX)
        return rkv_fail(&transaction->request.error, RKV_TOO_LARGE,
                        "one request may name at most %d keys", RKV_TRANSACTION_KEYS_MAX);
    size_t table_size = 2;
    while (table_size < 2 * keys)
        table_size *= 2;
    size_t key_bytes = keys * sizeof *transaction->keys;
    size_t bytes = key_bytes + table_size * sizeof *transaction->table;
    enum rkv_status status = rkv_transaction_charge(transaction, bytes);
    if (status != RKV_OK)
        return status;
    void *memory = malloc(bytes);
    if (!memory)
        return rkv_fail_no_memory(&transaction->request.error);
    transaction->keys = memory;
    transaction->key_capacity = keys;
    transaction->table = (void *)((uint8_t *)memory + key_bytes);
    transaction->table_size = table_size;
    memset(transaction->table, 0, bytes - key_bytes);
    return RKV_OK;
}

static uint32_t *place_of(const struct rkv_transaction *transaction, uint64_t hash,
                          struct rkv_bytes name)
{
    for (uint64_t at = hash;; at++) {
        uint32_t *place = &transaction->table[at & (transaction->table_size - 1)];
        if (!*place || rkv_bytes_equal(transaction->keys[*place - 1].name, name))
            return place;
    }
}

void rkv_transaction_add(struct rkv_transaction *transaction, struct rkv_bytes name,
                         enum rkv_need need)
{
    const struct rkv_engine *engine = transaction->request.engine;
    uint64_t hash = rkv_engine_hash(engine, name);
    uint32_t *place = place_of(transaction, hash, name);
    if (!*place) {
        RKV_ASSERT(transaction->key_count < transaction->key_capacity);
        transaction->keys[transaction->key_count++] = (struct rkv_transaction_key){
            .name = name, .observer.hash = hash, .transaction = transaction};
        *place = (uint32_t)transaction->key_count;
        rkv_partition_set_add(&engine->cache, &transaction->partitions, hash);
    }
    struct rkv_transaction_key *key = &transaction->keys[*place - 1];
    key->need = need > key->need ? need : key->need;
}

struct rkv_transaction_key *rkv_transaction_find(struct rkv_transaction *transaction,
                                                 struct rkv_bytes name)
{
    uint32_t place =
        *place_of(transaction, rkv_engine_hash(transaction->request.engine, name), name);
    return place ? &transaction->keys[place - 1] : NULL;
}

static enum rkv_status grow_buffer(struct rkv_transaction *transaction,
                                   struct rkv_transaction_key *key, uint64_t bytes)
{
    enum rkv_status status = rkv_transaction_charge(transaction, bytes - key->buffer_bytes);
    if (status != RKV_OK)
        return status;
    uint8_t *buffer = realloc(key->buffer, bytes);
    if (!buffer)
        return rkv_fail_no_memory(&transaction->request.error);
    key->buffer = buffer;
    key->buffer_bytes = bytes;
    return RKV_OK;
}

/* Lays out bytes `start` to `size` of the key's value in its buffer, and returns that. `start` is 0
 * or the end of its pin. */
static uint8_t *gather(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                       uint64_t start, uint64_t size)
{
    struct rkv_value old = key->value;
    bool in_buffer = old.bytes && old.bytes == key->buffer;
    if (size - start >= key->buffer_bytes &&
        grow_buffer(transaction, key, size - start + 1) != RKV_OK)
        return NULL;
    uint64_t kept = rkv_min(old.size, size), pinned = rkv_min(rkv_value_pinned_bytes(&old), kept);
    RKV_ASSERT(kept == pinned || old.bytes);
    if (kept > pinned && (!in_buffer || pinned > start))
        memmove(key->buffer + (pinned - start), in_buffer ? key->buffer : old.bytes, kept - pinned);
    for (uint64_t at = start; at < pinned;) {
        struct rkv_bytes run = rkv_pin_bytes_at(old.pin, at);
        run.size = rkv_min(run.size, pinned - at);
        rkv_copy(key->buffer + at, run);
        at += run.size;
    }
    memset(key->buffer + (kept - start), 0, size - kept);
    key->value = (struct rkv_value){
        .size = size, .bytes = key->buffer, .pin = start ? old.pin : NULL, .type = old.type};
    return key->buffer;
}

uint8_t *rkv_transaction_edit(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                              uint64_t size)
{
    return gather(transaction, key, 0, size);
}

uint8_t *rkv_transaction_edit_tail(struct rkv_transaction *transaction,
                                   struct rkv_transaction_key *key, uint64_t size)
{
    RKV_ASSERT(key->value.pin && size >= key->value.size);
    return gather(transaction, key, key->value.pin->value_bytes, size);
}

void rkv_transaction_flush(struct rkv_transaction *transaction)
{
    transaction->flushes = true;
    for (size_t i = 0; i < transaction->key_count; i++) {
        struct rkv_transaction_key *key = &transaction->keys[i];
        key->exists = false;
        key->expiry_ms = 0;
        key->value = (struct rkv_value){0};
        key->edit = RKV_EDIT_NONE;
    }
}

/* ---- Locks and claims */

void rkv_transaction_lock(const struct rkv_transaction *transaction)
{
    rkv_partitions_lock(&transaction->request.engine->cache,
                        transaction->flushes ? NULL : &transaction->partitions);
}

void rkv_transaction_unlock(const struct rkv_transaction *transaction)
{
    rkv_partitions_unlock(&transaction->request.engine->cache,
                          transaction->flushes ? NULL : &transaction->partitions);
}

void rkv_transaction_stop_observing(struct rkv_transaction *transaction)
{
    for (size_t i = 0; transaction->observing && i < transaction->key_count; i++)
        rkv_observer_detach(transaction->request.engine->bins, &transaction->keys[i].observer);
    transaction->observing = false;
}

struct rkv_phase_end rkv_transaction_stop(struct rkv_transaction *transaction,
                                          enum rkv_status status)
{
    /* What it waits for may be held by a writer that waits for its keys. */
    if (transaction->observing) {
        rkv_transaction_lock(transaction);
        for (size_t i = 0; i < transaction->key_count; i++)
            transaction->keys[i].observer.kind = RKV_OBSERVER_WATCH;
        rkv_transaction_unlock(transaction);
    }
    return rkv_stop_at(rkv_request_end(&transaction->request, status));
}

enum rkv_status rkv_transaction_check_way(struct rkv_transaction *transaction)
{
    struct rkv_request *request = &transaction->request;
    struct rkv_engine *engine = request->engine;
    enum rkv_status status = RKV_OK;
    if (!transaction->key_count)
        status = rkv_engine_answers_for(engine, (struct rkv_bytes){0}, &request->error);
    for (size_t i = 0; status == RKV_OK && i < transaction->key_count; i++)
        status = rkv_engine_answers_for(engine, transaction->keys[i].name, &request->error);
    if (status != RKV_OK)
        return status;
    if (rkv_flush_is_pending(engine->sweeper))
        return rkv_fail(&request->error, RKV_BUSY, "a flush is starting");
    if (!transaction->may_write && !transaction->contended)
        return RKV_OK;
    for (size_t i = 0; i < transaction->key_count; i++) {
        const struct rkv_observer *own = &transaction->keys[i].observer;
        if (own->kind != RKV_OBSERVER_CLAIM && rkv_key_is_claimed(engine->bins, own->hash))
            return rkv_fail(&request->error, RKV_BUSY, "another transaction has one of the keys");
    }
    return RKV_OK;
}

/* ---- Waiting */

static void one_has_ended(struct rkv_transaction *transaction)
{
    if (--transaction->awaited == 0)
        transaction->request.notify(&transaction->request);
}

static void write_has_ended(struct rkv_waiter *waiter, enum rkv_status status, const char *cause)
{
    struct rkv_transaction *transaction =
        RKV_CONTAINER(waiter, struct rkv_transaction_key, waiter)->transaction;
    if (status != RKV_OK && !atomic_exchange(&transaction->lost_ground, true))
        rkv_request_lose_ground(&transaction->request, status, cause);
    one_has_ended(transaction);
}

void rkv_transaction_fence_reads(struct rkv_transaction *transaction, uint64_t position)
{
    for (size_t i = 0; position && i < transaction->key_count; i++)
        if (transaction->keys[i].edit == RKV_EDIT_NONE)
            rkv_fence_raise(transaction->request.engine->bins, transaction->keys[i].observer.hash,
                            position);
}

enum rkv_step rkv_transaction_end_unwritten(struct rkv_transaction *transaction)
{
    struct rkv_request *request = &transaction->request;
    rkv_transaction_stop_observing(transaction);
    rkv_request_end(request, RKV_OK);
    /* None can be published before the locks are dropped. */
    unsigned awaited = 0;
    uint64_t end = 0;
    for (struct rkv_transaction_key *key = transaction->keys;
         key < transaction->keys + transaction->key_count; key++) {
        const struct rkv_write *pending =
            rkv_pending_write(request->engine, key->observer.hash, key->name);
        key->waiter.wake = write_has_ended;
        if (!pending)
            continue;
        rkv_commit_await(pending, &key->waiter);
        end = rkv_max(end, pending->commit->ticket.end);
        awaited++;
    }
    rkv_transaction_fence_reads(transaction, end);
    transaction->awaited = awaited;
    return awaited ? RKV_STEP_ORDERED : RKV_STEP_DONE;
}

static void helper_ready(struct rkv_request *request)
{
    one_has_ended(RKV_CONTAINER(request, struct rkv_helper, request)->key->transaction);
}

void rkv_helper_begin(struct rkv_helper *helper, struct rkv_transaction_key *key,
                      enum rkv_request_kind kind)
{
    const struct rkv_request *own = &key->transaction->request;
    rkv_list_init(&helper->node);
    helper->key = key;
    helper->source = NULL;
    helper->extends = false;
    helper->source_bytes = helper->loaded_bytes = 0;
    rkv_request_begin(&helper->request, own->engine, kind, key->name);
    helper->request.lane = own->lane;
    helper->request.notify = helper_ready;
}

enum rkv_step rkv_helpers_run(struct rkv_transaction *transaction,
                              enum rkv_step (*step)(struct rkv_helper *helper))
{
    struct rkv_request *own = &transaction->request;
    bool waited, busy;
    do {
        waited = busy = false;
        transaction->awaited = 1; /* this loop's, so that none notifies before it is over */
        RKV_LIST_EACH (node, &transaction->helpers) {
            struct rkv_helper *helper = RKV_CONTAINER(node, struct rkv_helper, node);
            transaction->awaited++;
            enum rkv_step result = step(helper);
            waited |= result == RKV_STEP_WAITING;
            if (result == RKV_STEP_WAITING)
                continue;
            transaction->awaited--;
            busy |= result == RKV_STEP_BUSY;
            if (result == RKV_STEP_DONE)
                rkv_list_remove(node);
            bool failed = result == RKV_STEP_DONE && helper->request.status > RKV_UNCHANGED;
            if (own->status == RKV_OK && (failed || result == RKV_STEP_BUSY))
                own->error = helper->request.error;
            if (own->status == RKV_OK && failed)
                own->status = helper->request.status;
        }
        if (--transaction->awaited)
            return RKV_STEP_WAITING;
    } while (waited);
    return busy && own->status == RKV_OK ? RKV_STEP_BUSY : RKV_STEP_DONE;
}
