/* Under all its locks a transaction validates, reserves, logs and fills its records. It publishes
 * them at once, or with `sync` when the log calls back, again under all the locks. */
#include <stdlib.h>

#include "server/store/transaction/phases.h"

static void free_records(struct rkv_transaction *transaction)
{
    for (size_t i = 0; i < transaction->write_count; i++) {
        struct rkv_request *write = &transaction->writes[i].request;
        if (write->record)
            rkv_heap_free(write->engine->heap, write->record,
                          rkv_record_bytes_for(write->key, &write->state));
        write->record = 0;
    }
}

static enum rkv_status allocate_records(struct rkv_transaction *transaction)
{
    struct rkv_engine *engine = transaction->request.engine;
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; status == RKV_OK && i < transaction->write_count; i++) {
        struct rkv_request *write = &transaction->writes[i].request;
        uint32_t bytes = rkv_record_bytes_for(write->key, &write->state);
        while (status == RKV_OK && write->state.body.data &&
               !(write->record = rkv_heap_allocate(store->heap, write->lane, bytes)))
            status = rkv_reclaim(engine, bytes, &transaction->request.error);
    }
    return status;
}

static bool is_still_true(struct rkv_transaction *transaction)
{
    struct rkv_engine *engine = transaction->request.engine;
    struct rkv_spot spot;
    for (size_t i = 0; i < transaction->key_count; i++) {
        const struct rkv_transaction_key *key = &transaction->keys[i];
        if (key->need == RKV_NEED_NOTHING)
            continue;
        if (key->observer.written || rkv_is_expired(key->found.expiry_ms) ||
            transaction->flush_version != store->flush_version)
            return false;
        /* With no disk, eviction deletes. */
        if (key->found.exists && !store->options.disk &&
            !rkv_spot_find(engine, key->observer.hash, key->name, &spot))
            return false;
    }
    return true;
}

/* A key that the index does not have yet. */
struct newcomer {
    const struct rkv_partition *partition;
    uint64_t bucket, hash;
};

static int compare_newcomers(const void *left, const void *right)
{
    const struct newcomer *a = left, *b = right;
    if (a->partition != b->partition)
        return a->partition < b->partition ? -1 : 1;
    return (a->bucket > b->bucket) - (a->bucket < b->bucket);
}

enum room {
    ROOM_RESERVED,
    ROOM_MADE, /* by a split, which changes the chains: count again */
    ROOM_NEEDS_PAGE,
    ROOM_NONE,
};

static enum room reserve_chain(struct rkv_engine *engine, uint64_t hash, unsigned entries,
                               unsigned *promised)
{
    struct rkv_chain chain;
    rkv_index_read(store->index, hash, &chain);
    if (chain.count + entries <= RKV_CHAIN_ENTRIES_MAX)
        return rkv_index_reserve_many(store->index, &chain, entries, promised) ? ROOM_RESERVED
                                                                               : ROOM_NEEDS_PAGE;
    unsigned depth = chain.depth;
    if (depth == store->arena.geometry.depth_max)
        return ROOM_NONE;
    rkv_index_split(store->index, &chain);
    rkv_index_read(store->index, hash, &chain);
    return chain.depth > depth ? ROOM_MADE : ROOM_NEEDS_PAGE;
}

static enum room reserve_index(struct rkv_transaction *transaction, struct newcomer *newcomers)
{
    struct rkv_engine *engine = transaction->request.engine;
    struct rkv_spot spot;
    size_t count = 0;
    for (size_t i = 0; i < transaction->write_count; i++) {
        const struct rkv_request *write = &transaction->writes[i].request;
        if (write->record && !rkv_spot_find(engine, write->hash, write->key, &spot))
            newcomers[count++] =
                (struct newcomer){spot.partition, spot.chain.buckets[0], write->hash};
    }
    qsort(newcomers, count, sizeof *newcomers, compare_newcomers);
    enum room room = ROOM_RESERVED;
    unsigned promised = 0;
    for (size_t first = 0, end = 0; room == ROOM_RESERVED && first < count; first = end) {
        while (end < count && newcomers[end].bucket == newcomers[first].bucket)
            end++;
        if (first && newcomers[first].partition != newcomers[first - 1].partition)
            promised = 0;
        room = reserve_chain(engine, newcomers[first].hash, (unsigned)(end - first), &promised);
    }
    return room;
}

/* With a disk, a key for which the index has no room can do without memory. */
static enum rkv_status reserve(struct rkv_transaction *transaction, bool *needs_page)
{
    struct rkv_request *request = &transaction->request;
    if (request->engine->options.disk || !transaction->write_count)
        return RKV_OK;
    struct newcomer *newcomers = malloc(transaction->write_count * sizeof *newcomers);
    if (!newcomers)
        return rkv_transaction_lacks_memory(transaction);
    enum room room = ROOM_MADE;
    while (room == ROOM_MADE)
        room = reserve_index(transaction, newcomers);
    free(newcomers);
    *needs_page = room == ROOM_NEEDS_PAGE;
    return room == ROOM_RESERVED ? RKV_OK : rkv_fail_full(request->engine, &request->error);
}

static void begin_flush(struct rkv_transaction *transaction)
{
    struct rkv_engine *engine = transaction->request.engine;
    store->flush_version = transaction->request.ticket.version;
    for (unsigned i = 0; i < store->partition_count; i++)
        store->partitions[i].evicted_since_flush = false;
}

static struct rkv_ticket_place committed(struct rkv_ticket *ticket, enum rkv_status status,
                                         const char *cause)
{
    struct rkv_transaction *transaction =
        RKV_CONTAINER(ticket, struct rkv_transaction, request.ticket);
    struct rkv_request *request = &transaction->request;
    rkv_transaction_lock(transaction);
    if (transaction->flushes && status == RKV_OK)
        begin_flush(transaction);
    for (size_t i = 0; i < transaction->write_count; i++)
        rkv_write_settle(&transaction->writes[i].request, status, cause);
    rkv_transaction_unlock(transaction);
    if (transaction->flushes && status == RKV_OK) {
        rkv_flush_start_sweep(request);
        return (struct rkv_ticket_place){0};
    }
    if (transaction->flushes)
        request->engine->flush_state = RKV_FLUSH_NONE;
    if (status != RKV_OK)
        rkv_fail(&request->error, status, "%s", cause);
    rkv_request_end(request, status);
    request->notify(request);
    return (struct rkv_ticket_place){0};
}

static enum rkv_status append(struct rkv_transaction *transaction, size_t count)
{
    struct rkv_request *request = &transaction->request;
    struct rkv_change *changes = malloc(count * sizeof *changes);
    if (!changes)
        return rkv_transaction_lacks_memory(transaction);
    changes[0] = (struct rkv_change){.kind = RKV_CHANGE_FLUSH};
    uint64_t bytes = 0;
    for (size_t i = 0; i < transaction->write_count; i++) {
        const struct rkv_helper *write = &transaction->writes[i];
        struct rkv_change change =
            rkv_write_change(&write->request, &write->request.state, write->key->found.expiry_ms);
        if (change.kind == RKV_CHANGE_PUT && !change.blob)
            bytes += change.key.size + change.value.size;
        changes[transaction->flushes + i] = change;
    }
    enum rkv_status status = bytes && !transaction->flushes
                                 ? rkv_budget_admit(request->engine, bytes, &request->error)
                                 : RKV_OK;
    request->ticket.committed = committed;
    if (status == RKV_OK)
        status = rkv_disk_append_all(request->engine->options.disk, changes, count, &request->ticket,
                                     &request->error);
    free(changes);
    return status;
}

/* Sets the ticket's version to that of the first change. */
static enum rkv_status order(struct rkv_transaction *transaction)
{
    struct rkv_request *request = &transaction->request;
    struct rkv_engine *engine = request->engine;
    size_t count = transaction->flushes + transaction->write_count;
    enum rkv_flush_state none = RKV_FLUSH_NONE;
    if (transaction->flushes &&
        !atomic_compare_exchange_strong(&store->flush_state, &none, RKV_FLUSH_COMMITTING))
        return rkv_fail(&request->error, RKV_BUSY, "a flush is running");
    if (!store->options.disk) {
        request->ticket.version = atomic_fetch_add(&store->last_version, count) + 1;
        return RKV_OK;
    }
    enum rkv_status status = append(transaction, count);
    if (status == RKV_OK)
        atomic_store_explicit(&store->last_version, request->ticket.version + count - 1,
                              memory_order_relaxed);
    else if (transaction->flushes)
        store->flush_state = RKV_FLUSH_NONE;
    return status;
}

static enum rkv_step apply(struct rkv_transaction *transaction)
{
    struct rkv_request *request = &transaction->request;
    struct rkv_engine *engine = request->engine;
    rkv_transaction_stop_observing(transaction);
    if (transaction->flushes && !store->options.sync)
        begin_flush(transaction);
    for (size_t i = 0; i < transaction->write_count; i++) {
        struct rkv_request *write = &transaction->writes[i].request;
        struct rkv_key_state after = write->state;
        struct rkv_spot spot;
        after.version = request->ticket.version + transaction->flushes + i;
        if (write->pin)
            rkv_hold_share(engine, write->pin);
        rkv_spot_find(engine, write->hash, write->key, &spot);
        rkv_write_apply(write, &after, &spot);
    }
    if (transaction->flushes)
        return RKV_STEP_WAITING;
    return store->options.sync ? RKV_STEP_ORDERED : rkv_request_end(request, RKV_OK);
}

/* Under the locks. RKV_NOT_FOUND, as from a retime that the disk finds too late, is a conflict. */
static enum rkv_status try_commit(struct rkv_transaction *transaction, enum rkv_step *step,
                                  bool *needs_page)
{
    enum rkv_status status = rkv_transaction_check_way(transaction);
    if (status == RKV_OK && !is_still_true(transaction))
        status = RKV_NOT_FOUND;
    if (status == RKV_OK && !transaction->write_count && !transaction->flushes) {
        *step = rkv_transaction_end_unwritten(transaction);
        return RKV_OK;
    }
    if (status == RKV_OK)
        status = reserve(transaction, needs_page);
    if (status == RKV_OK)
        status = order(transaction);
    if (status == RKV_OK)
        *step = apply(transaction);
    return status;
}

struct rkv_progress rkv_phase_commit(struct rkv_transaction *transaction)
{
    struct rkv_request *request = &transaction->request;
    struct rkv_engine *engine = request->engine;
    enum rkv_step step = RKV_STEP_DONE;
    rkv_feed_index(engine);
    enum rkv_status status = allocate_records(transaction);
    for (bool again = true; status == RKV_OK && again;) {
        again = false;
        rkv_transaction_lock(transaction);
        status = try_commit(transaction, &step, &again);
        rkv_transaction_unlock(transaction);
        if (again)
            status = rkv_reclaim(engine, RKV_PAGE_BYTES, &request->error);
    }
    if (status == RKV_OK) {
        if (transaction->flushes && !store->options.sync)
            rkv_flush_start_sweep(request);
        return rkv_stop_at(step);
    }
    free_records(transaction);
    if (status != RKV_NOT_FOUND)
        return rkv_transaction_stop(transaction, status);
    rkv_writes_release(transaction);
    transaction->contended = true;
    transaction->phase = RKV_PHASE_READING;
    return rkv_go_on();
}
