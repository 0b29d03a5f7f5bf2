/* A transaction's life, its keys, and the requests that it makes for them. */
#include <stdlib.h>

#include "common/base/text.h"
#include "server/store/transaction/phases.h"

/* Then it lets the worker do other things, among them what it may be waiting for. */
#define SNAPSHOTS_PER_STEP_MAX 4

enum rkv_status rkv_transaction_lacks_memory(struct rkv_transaction *transaction)
{
    return rkv_fail(&transaction->request.error, RKV_NO_RESOURCES, "the server is out of memory");
}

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
    RKV_ASSERT(transaction->request.engine->partition_count <= RKV_PARTITIONS_MAX);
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
        return rkv_transaction_lacks_memory(transaction);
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
        transaction->keys[transaction->key_count++] =
            (struct rkv_transaction_key){.name = name, .observer.hash = hash};
        *place = (uint32_t)transaction->key_count;
        size_t partition = (size_t)(rkv_partition_of(engine, hash) - store->partitions);
        transaction->partitions[partition / 64] |= (uint64_t)1 << partition % 64;
    }
    struct rkv_transaction_key *key = &transaction->keys[*place - 1];
    key->need = need > key->need ? need : key->need;
}

struct rkv_transaction_key *rkv_transaction_find(struct rkv_transaction *transaction,
                                                 struct rkv_bytes name)
{
    uint32_t place = *place_of(transaction, rkv_engine_hash(transaction->request.engine, name), name);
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
        return rkv_transaction_lacks_memory(transaction);
    key->buffer = buffer;
    key->buffer_bytes = bytes;
    return RKV_OK;
}

uint8_t *rkv_transaction_edit(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                              uint64_t size)
{
    struct rkv_value old = key->value;
    bool in_place = old.bytes && old.bytes == key->buffer;
    if (size >= key->buffer_bytes && grow_buffer(transaction, key, size + 1) != RKV_OK)
        return NULL;
    uint64_t kept = rkv_min(old.size, size);
    RKV_ASSERT(!kept || old.pin || old.bytes);
    for (uint64_t at = 0; !in_place && at < kept;) {
        struct rkv_bytes run = old.pin
                                   ? rkv_pin_bytes_at(old.pin, at)
                                   : (struct rkv_bytes){old.bytes, kept};
        run.size = rkv_min(run.size, kept - at);
        rkv_copy(key->buffer + at, run);
        at += run.size;
    }
    memset(key->buffer + kept, 0, size - kept);
    key->value = (struct rkv_value){.size = size, .bytes = key->buffer};
    return key->buffer;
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

static void each_mutex(const struct rkv_transaction *transaction, void (*act)(pthread_mutex_t *))
{
    struct rkv_engine *engine = transaction->request.engine;
    for (unsigned i = 0; transaction->flushes && i < store->partition_count; i++)
        act(&store->partitions[i].mutex);
    for (unsigned word = 0; !transaction->flushes && word < RKV_PARTITIONS_MAX / 64; word++)
        for (uint64_t bits = transaction->partitions[word]; bits; bits &= bits - 1)
            act(&store->partitions[64 * word + (unsigned)__builtin_ctzll(bits)].mutex);
}

void rkv_transaction_lock(const struct rkv_transaction *transaction)
{
    each_mutex(transaction, rkv_lock);
}

void rkv_transaction_unlock(const struct rkv_transaction *transaction)
{
    each_mutex(transaction, rkv_unlock);
}

struct rkv_progress rkv_transaction_stop(struct rkv_transaction *transaction,
                                         enum rkv_status status)
{
    /* What it waits for may be held by a writer that waits for its keys. */
    if (transaction->observing) {
        rkv_transaction_lock(transaction);
        rkv_transaction_unclaim(transaction);
        rkv_transaction_unlock(transaction);
    }
    return rkv_stop_at(rkv_request_end(&transaction->request, status));
}

static void helper_ready(struct rkv_request *request)
{
    struct rkv_transaction *transaction =
        RKV_CONTAINER(request, struct rkv_helper, request)->transaction;
    if (--transaction->awaited == 0)
        transaction->request.notify(&transaction->request);
}

void rkv_helper_begin(struct rkv_helper *helper, struct rkv_transaction *transaction,
                      struct rkv_transaction_key *key, enum rkv_request_kind kind)
{
    rkv_list_init(&helper->node);
    helper->transaction = transaction;
    helper->key = key;
    helper->source = NULL;
    helper->loaded_bytes = 0;
    rkv_request_begin(&helper->request, transaction->request.engine, kind, key->name);
    helper->request.lane = transaction->request.lane;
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

enum rkv_step rkv_transaction_step(struct rkv_transaction *transaction)
{
    static struct rkv_progress (*const phases[])(struct rkv_transaction *) = {
        [RKV_PHASE_READING] = rkv_phase_read,      [RKV_PHASE_FETCHING] = rkv_phase_fetch,
        [RKV_PHASE_ADMITTING] = rkv_phase_admit,   [RKV_PHASE_UPLOADING] = rkv_phase_upload,
        [RKV_PHASE_COMMITTING] = rkv_phase_commit,
    };
    if (transaction->request.stage == RKV_STAGE_ENDED)
        return RKV_STEP_DONE;
    struct rkv_progress progress = rkv_go_on();
    for (int snapshots = 0; progress.goes_on;) {
        if (transaction->phase == RKV_PHASE_READING && ++snapshots > SNAPSHOTS_PER_STEP_MAX)
            progress =
                rkv_transaction_stop(transaction, rkv_fail(&transaction->request.error, RKV_BUSY,
                                                           "the keys keep changing"));
        else
            progress = phases[transaction->phase](transaction);
    }
    return progress.step;
}

void rkv_transaction_finish(struct rkv_transaction *transaction)
{
    if (transaction->observing) {
        rkv_transaction_lock(transaction);
        rkv_transaction_stop_observing(transaction);
        rkv_transaction_unlock(transaction);
    }
    rkv_writes_release(transaction);
    rkv_snapshot_release(transaction);
    for (size_t i = 0; i < transaction->key_count; i++)
        free(transaction->keys[i].buffer);
    free(transaction->keys);
    rkv_request_finish(&transaction->request);
}
