#include "server/engine/transaction.h"

#include "common/base/text.h"
#include "common/format/wire.h"
#include "server/engine/discard.h"

#define FEW_KEYS 4 /* comparing with each of these is quicker than a table */

/* In a value's buffer. */
#define FIRST_SPARE_BYTES 16
#define SPARE_BYTES_MAX 1024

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

/* ---- Its keys */

static size_t table_size_for(size_t capacity)
{
    size_t size = capacity > FEW_KEYS ? 2 : 0;
    while (size && size < 2 * capacity)
        size *= 2;
    return size;
}

static size_t bytes_for(size_t capacity)
{
    return capacity * sizeof(struct rkv_transaction_key) +
           table_size_for(capacity) * sizeof(uint32_t);
}

static enum rkv_status fail_many_keys(struct rkv_transaction *transaction)
{
    return rkv_fail(&transaction->request.error, RKV_TOO_LARGE,
                    "one request may name at most %d keys", RKV_TRANSACTION_KEYS_MAX);
}

/* Gives it a new array of keys, and an empty table. A failure leaves the old ones. */
static enum rkv_status make_room(struct rkv_transaction *transaction, size_t capacity)
{
    size_t bytes = bytes_for(capacity);
    enum rkv_status status = rkv_transaction_charge(transaction, bytes);
    if (status != RKV_OK)
        return status;
    struct rkv_transaction_key *keys = rkv_transaction_allocate(transaction, bytes);
    if (!keys)
        return rkv_fail_no_memory(&transaction->request.error);
    transaction->keys = keys;
    transaction->key_capacity = capacity;
    transaction->table_size = table_size_for(capacity);
    if (transaction->table_size)
        transaction->table =
            memset(keys + capacity, 0, transaction->table_size * sizeof *transaction->table);
    return RKV_OK;
}

enum rkv_status rkv_transaction_begin(struct rkv_transaction *transaction, size_t keys,
                                      uint64_t bytes_max)
{
    size_t start = offsetof(struct rkv_transaction, may_write);
    rkv_zero((uint8_t *)transaction + start, sizeof *transaction - start);
    rkv_list_init(&transaction->helpers);
    transaction->bytes_max = bytes_max;
    transaction->used_space_bytes = transaction->request.key.size;
    return keys > RKV_TRANSACTION_KEYS_MAX ? fail_many_keys(transaction)
                                           : make_room(transaction, keys);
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

static struct rkv_transaction_key *find_among_few(struct rkv_transaction *transaction,
                                                  struct rkv_bytes name)
{
    for (size_t i = 0; i < transaction->key_count; i++)
        if (rkv_bytes_equal(transaction->keys[i].name, name))
            return &transaction->keys[i];
    return NULL;
}

static struct rkv_transaction_key *find_by_hash(struct rkv_transaction *transaction, uint64_t hash,
                                                struct rkv_bytes name)
{
    uint32_t place = *place_of(transaction, hash, name);
    return place ? &transaction->keys[place - 1] : NULL;
}

struct rkv_transaction_key *rkv_transaction_find(struct rkv_transaction *transaction,
                                                 struct rkv_bytes name)
{
    return transaction->table
               ? find_by_hash(transaction, rkv_engine_hash(transaction->request.engine, name), name)
               : find_among_few(transaction, name);
}

static struct rkv_transaction_key *append(struct rkv_transaction *transaction, uint64_t hash,
                                          struct rkv_bytes name)
{
    RKV_ASSERT(transaction->keys && transaction->key_count < transaction->key_capacity);
    struct rkv_transaction_key *key = &transaction->keys[transaction->key_count++];
    rkv_zero(key, sizeof *key);
    key->name = name;
    key->observer.hash = hash;
    key->transaction = transaction;
    if (transaction->table)
        *place_of(transaction, hash, name) = (uint32_t)transaction->key_count;
    rkv_partition_set_add(&transaction->request.engine->cache, &transaction->partitions, hash);
    return key;
}

void rkv_transaction_add(struct rkv_transaction *transaction, struct rkv_bytes name,
                         enum rkv_need need)
{
    uint64_t hash = rkv_engine_hash(transaction->request.engine, name);
    struct rkv_transaction_key *key = transaction->table ? find_by_hash(transaction, hash, name)
                                                         : find_among_few(transaction, name);
    if (!key)
        key = append(transaction, hash, name);
    key->need = need > key->need ? need : key->need;
}

/* Other threads walk the lists that its observer is in. */
static void move_key(struct rkv_transaction *transaction, const struct rkv_transaction_key *from,
                     struct rkv_transaction_key *to)
{
    struct rkv_partition *partition =
        rkv_partition_lock(&transaction->request.engine->cache, from->observer.hash);
    *to = *from;
    to->observer.node.previous->next = to->observer.node.next->previous = &to->observer.node;
    rkv_partition_unlock(partition);
    if (to->get)
        to->get->key = to;
    if (transaction->table)
        *place_of(transaction, to->observer.hash, to->name) =
            (uint32_t)(to - transaction->keys) + 1;
}

static enum rkv_status double_room(struct rkv_transaction *transaction)
{
    struct rkv_transaction_key *old = transaction->keys;
    size_t count = transaction->key_count;
    if (count == RKV_TRANSACTION_KEYS_MAX)
        return fail_many_keys(transaction);
    enum rkv_status status =
        make_room(transaction, rkv_min(rkv_max(2 * count, FEW_KEYS), RKV_TRANSACTION_KEYS_MAX));
    if (status != RKV_OK)
        return status;
    for (size_t i = 0; i < count; i++)
        move_key(transaction, &old[i], &transaction->keys[i]);
    transaction->bytes -= bytes_for(count);
    rkv_transaction_free(transaction, old);
    return RKV_OK;
}

enum rkv_status rkv_transaction_grow(struct rkv_transaction *transaction, struct rkv_bytes name,
                                     struct rkv_transaction_key **key)
{
    struct rkv_engine *engine = transaction->request.engine;
    RKV_ASSERT(transaction->observing);
    enum rkv_status status = rkv_transaction_charge(transaction, name.size);
    if (status == RKV_OK && transaction->key_count == transaction->key_capacity)
        status = double_room(transaction);
    if (status != RKV_OK)
        return status;
    uint8_t *copy = rkv_transaction_allocate(transaction, name.size);
    if (!copy)
        return rkv_fail_no_memory(&transaction->request.error);
    rkv_copy(copy, name);
    uint64_t hash = rkv_engine_hash(engine, name);
    *key = append(transaction, hash, (struct rkv_bytes){copy, name.size});
    (*key)->owns_name = true;
    /* It does not wait for another's claim while it holds its own: its commit will give way. */
    struct rkv_partition *partition = rkv_partition_lock(&engine->cache, hash);
    bool claims = rkv_transaction_claims(transaction) && !rkv_key_is_claimed(engine->bins, hash);
    rkv_observer_attach(engine->bins, &(*key)->observer, hash,
                        claims ? RKV_OBSERVER_CLAIM : RKV_OBSERVER_WATCH);
    rkv_partition_unlock(partition);
    return RKV_OK;
}

/* ---- Their values */

static enum rkv_status grow_buffer(struct rkv_transaction *transaction,
                                   struct rkv_transaction_key *key, uint64_t bytes)
{
    /* A short one often grows again. */
    bytes += key->buffer ? rkv_min(bytes, SPARE_BYTES_MAX) : FIRST_SPARE_BYTES;
    enum rkv_status status = rkv_transaction_charge(transaction, bytes - key->buffer_bytes);
    if (status != RKV_OK)
        return status;
    bool on_heap = key->buffer && !rkv_transaction_contains(transaction, key->buffer);
    uint8_t *buffer =
        on_heap ? realloc(key->buffer, bytes) : rkv_transaction_allocate(transaction, bytes);
    if (!buffer)
        return rkv_fail_no_memory(&transaction->request.error);
    if (key->buffer && !on_heap)
        rkv_copy(buffer, (struct rkv_bytes){key->buffer, key->buffer_bytes});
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
    if (size > kept)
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

void rkv_transaction_pause(struct rkv_transaction *transaction)
{
    RKV_ASSERT(transaction->may_write);
    transaction->phase = RKV_PHASE_PAUSED;
}

void rkv_transaction_resume(struct rkv_transaction *transaction)
{
    transaction->request.notify(&transaction->request);
}

/* ---- Locks and claims */

void rkv_transaction_lock(const struct rkv_transaction *transaction)
{
    const struct rkv_cache *cache = &transaction->request.engine->cache;
    if (transaction->key_count == 1 && !transaction->flushes)
        rkv_partition_lock(cache, transaction->keys->observer.hash);
    else
        rkv_partitions_lock(cache, transaction->flushes ? NULL : &transaction->partitions);
}

void rkv_transaction_unlock(const struct rkv_transaction *transaction)
{
    const struct rkv_cache *cache = &transaction->request.engine->cache;
    if (transaction->key_count == 1 && !transaction->flushes)
        rkv_partition_unlock(rkv_partition_of(cache, transaction->keys->observer.hash));
    else
        rkv_partitions_unlock(cache, transaction->flushes ? NULL : &transaction->partitions);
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

static bool is_from_replica(const struct rkv_transaction *transaction)
{
    return !transaction->may_write && (transaction->request.flags & RKV_FRAME_FROM_REPLICA);
}

enum rkv_status rkv_transaction_check_way(struct rkv_transaction *transaction)
{
    struct rkv_request *request = &transaction->request;
    struct rkv_engine *engine = request->engine;
    enum rkv_status status = RKV_OK;
    if (!transaction->key_count)
        status = rkv_engine_answers_for(engine, (struct rkv_bytes){0}, &request->error);
    for (size_t i = 0; status == RKV_OK && i < transaction->key_count; i++)
        status = rkv_engine_answers_read(engine, transaction->keys[i].name,
                                         is_from_replica(transaction), &request->error);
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
    helper->request.flags = is_from_replica(key->transaction) ? RKV_FRAME_FROM_REPLICA : 0;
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
