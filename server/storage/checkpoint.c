#include "server/storage/checkpoint.h"

#include "server/storage/blob.h"
#include "server/storage/stored.h"

#define GARBAGE_PER_TXN 256

enum phase {
    FLUSHING,
    LISTING_BLOBS,
    APPLYING,
    REAPING,
    FINISHED
};

/* It is copied before each transaction, which may have to be done again. */
struct checkpoint_pass {
    const struct rkv_checkpoint *checkpoint;
    struct rkv_txn *txn;
    struct rkv_error *error;
    struct rkv_tree_state state;
    enum phase phase;
    uint64_t offset; /* in the memtable, while listing blobs */
    struct rkv_view_cursor cursor;
    uint64_t reaped;
    uint64_t dirty_bytes;
    uintptr_t last_page[RKV_DB_COUNT];
};

/* LMDB does not say how many pages a transaction holds in memory, so they are estimated: an item
 * that is found in the map is on a page that is about to be copied. */
static void touch(struct checkpoint_pass *pass, enum rkv_database database, const void *item,
                  uint64_t pages)
{
    uint64_t page_bytes = pass->txn->tree->page_bytes;
    uintptr_t page = (uintptr_t)item & ~(uintptr_t)(page_bytes - 1);
    if (page != pass->last_page[database] && rkv_txn_maps(pass->txn, item)) {
        pass->last_page[database] = page;
        pass->dirty_bytes += pages * page_bytes;
    }
}

static enum rkv_status insert(struct checkpoint_pass *pass, enum rkv_database database, MDB_val key,
                              MDB_val value)
{
    MDB_val next = key;
    enum rkv_status status =
        rkv_txn_move(pass->txn, database, MDB_SET_RANGE, &next, NULL, pass->error);
    if (status == RKV_OK)
        touch(pass, database, next.mv_data, 1);
    else if (status != RKV_NOT_FOUND)
        return status;
    pass->dirty_bytes += 2 * (key.mv_size + sizeof(uint64_t)) + value.mv_size;
    return rkv_txn_put(pass->txn, database, &key, &value, 0, pass->error);
}

static enum rkv_status erase(struct checkpoint_pass *pass, enum rkv_database database, MDB_val key)
{
    enum rkv_status status =
        rkv_txn_move(pass->txn, database, MDB_SET_KEY, &key, NULL, pass->error);
    if (status != RKV_OK)
        return status == RKV_NOT_FOUND ? RKV_OK : status;
    touch(pass, database, key.mv_data, 2); /* rebalancing copies a neighbour too */
    pass->dirty_bytes += sizeof(uint64_t);
    return rkv_txn_delete(pass->txn, database, pass->error);
}

static enum rkv_status list_as_garbage(struct checkpoint_pass *pass, uint64_t id)
{
    struct rkv_id_key name = rkv_id_key(id, 0);
    return insert(pass, RKV_DB_GARBAGE, (MDB_val){sizeof id, name.bytes}, (MDB_val){0, ""});
}

static enum rkv_status drop_blob(struct checkpoint_pass *pass, struct rkv_reference blob)
{
    struct rkv_id_key name = rkv_id_key(blob.id, 0);
    pass->state.blob_bytes -= rkv_min(blob.bytes, pass->state.blob_bytes);
    enum rkv_status status = erase(pass, RKV_DB_BLOBS, (MDB_val){sizeof blob.id, name.bytes});
    return status == RKV_OK ? list_as_garbage(pass, blob.id) : status;
}

static enum rkv_status keep_blob(struct checkpoint_pass *pass, struct rkv_reference blob)
{
    struct rkv_id_key name = rkv_id_key(blob.id, 0);
    MDB_val key = {sizeof blob.id, name.bytes};
    pass->state.blob_bytes += blob.bytes;
    enum rkv_status status = erase(pass, RKV_DB_GARBAGE, key);
    if (status != RKV_OK)
        return status;
    return insert(pass, RKV_DB_BLOBS, key, (MDB_val){sizeof blob.bytes, &blob.bytes});
}

static enum rkv_status drop_elsewhere(struct checkpoint_pass *pass, struct rkv_reference reference)
{
    if (reference.bytes > RKV_INLINE_BYTES_MAX)
        return drop_blob(pass, reference);
    enum rkv_status status = RKV_OK;
    /* Freed pages count too: they cannot be reused at once, and a full disk has few others. */
    pass->dirty_bytes += reference.bytes / 8;
    for (uint64_t at = 0; at < reference.bytes && status == RKV_OK; at += RKV_PIECE_BYTES) {
        struct rkv_id_key name = rkv_id_key(reference.id, at);
        status = erase(pass, RKV_DB_PIECES, (MDB_val){sizeof name.bytes, name.bytes});
    }
    return status;
}

/* Makes `stored` hold the value of a put. It may come to point to *reference. */
static enum rkv_status store_value(struct checkpoint_pass *pass, const struct rkv_logged *put,
                                   struct rkv_stored *stored, struct rkv_reference *reference)
{
    struct rkv_bytes value = rkv_logged_value(put);
    stored->body = value;
    if (put->flags & RKV_LOGGED_LONG) {
        stored->elsewhere = true;
        return keep_blob(pass, rkv_reference_in(value));
    }
    stored->value_sum = rkv_value_sum(value);
    if (value.size <= RKV_STORED_VALUE_BYTES_MAX)
        return RKV_OK;
    *reference = (struct rkv_reference){put->version, value.size};
    stored->elsewhere = true;
    stored->body = (struct rkv_bytes){reference, sizeof *reference};
    enum rkv_status status = RKV_OK;
    for (uint64_t at = 0; at < value.size && status == RKV_OK; at += RKV_PIECE_BYTES) {
        struct rkv_id_key name = rkv_id_key(reference->id, at);
        MDB_val piece = {rkv_min(RKV_PIECE_BYTES, value.size - at), (char *)value.data + at};
        status = insert(pass, RKV_DB_PIECES, (MDB_val){sizeof name.bytes, name.bytes}, piece);
    }
    return status;
}

static enum rkv_status move_expiry(struct checkpoint_pass *pass, struct rkv_bytes key,
                                   uint64_t from_ms, uint64_t to_ms)
{
    struct rkv_expiry_key name;
    enum rkv_status status = RKV_OK;
    if (from_ms && from_ms != to_ms) {
        rkv_expiry_key(from_ms, key, &name);
        status = erase(pass, RKV_DB_EXPIRIES, (MDB_val){name.size, name.bytes});
    }
    if (to_ms && from_ms != to_ms && status == RKV_OK) {
        rkv_expiry_key(to_ms, key, &name);
        status = insert(pass, RKV_DB_EXPIRIES, (MDB_val){name.size, name.bytes}, (MDB_val){0, ""});
    }
    return status;
}

/* RKV_OK with the cursor on the key, or RKV_NOT_FOUND. */
static enum rkv_status find(struct checkpoint_pass *pass, struct rkv_bytes key,
                            struct rkv_stored *old)
{
    enum rkv_status status = rkv_stored_seek(pass->txn, key, old, pass->error);
    if (status != RKV_OK)
        return status;
    touch(pass, RKV_DB_KEYS, old->key.data, 1);
    return rkv_bytes_equal(old->key, key) ? RKV_OK : RKV_NOT_FOUND;
}

static enum rkv_status remove_key(struct checkpoint_pass *pass, struct rkv_bytes key,
                                  const struct rkv_stored *old)
{
    if (rkv_txn_maps(pass->txn, old->key.data))
        pass->dirty_bytes += pass->txn->tree->page_bytes;
    pass->dirty_bytes += sizeof(uint64_t);
    pass->state.keys--;
    pass->state.digest -= rkv_checksum(key.data, key.size, 0);
    enum rkv_status status = move_expiry(pass, key, old->expiry_ms, 0);
    if (status == RKV_OK && old->elsewhere)
        status = drop_elsewhere(pass, rkv_reference_in(old->body));
    return status == RKV_OK ? rkv_txn_delete(pass->txn, RKV_DB_KEYS, pass->error) : status;
}

static enum rkv_status apply(struct checkpoint_pass *pass, const struct rkv_effect *entry)
{
    const struct rkv_logged *latest = entry->latest;
    struct rkv_stored fresh = {
        .key = rkv_logged_key(latest), .version = latest->version, .expiry_ms = latest->expiry_ms};
    struct rkv_stored old;
    enum rkv_status status = find(pass, fresh.key, &old);
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    bool existed = status == RKV_OK;
    if (latest->kind == RKV_CHANGE_DELETE || (!entry->put && !existed) ||
        (fresh.expiry_ms && fresh.expiry_ms <= pass->checkpoint->horizon_ms))
        return existed ? remove_key(pass, fresh.key, &old) : RKV_OK;

    struct rkv_reference reference;
    status = move_expiry(pass, fresh.key, existed ? old.expiry_ms : 0, fresh.expiry_ms);
    if (!entry->put) {
        fresh.body = old.body;
        fresh.value_sum = old.value_sum;
        fresh.elsewhere = old.elsewhere;
    } else {
        /* The old value goes first: in a replay it may be the same as the new one. */
        if (status == RKV_OK && existed && old.elsewhere)
            status = drop_elsewhere(pass, rkv_reference_in(old.body));
        if (status == RKV_OK)
            status = store_value(pass, entry->put, &fresh, &reference);
    }
    if (status != RKV_OK)
        return status;
    if (!existed) {
        pass->state.keys++;
        pass->state.digest += rkv_checksum(fresh.key.data, fresh.key.size, 0);
    }
    char encoded[RKV_PIECE_BYTES];
    rkv_stored_encode(&fresh, encoded);
    MDB_val key = rkv_to_mdb(fresh.key);
    MDB_val data = {sizeof(struct rkv_stored_head) + fresh.body.size, encoded};
    if (!existed || old.body.size != fresh.body.size || data.mv_size > RKV_KIB)
        pass->dirty_bytes += 2 * (key.mv_size + data.mv_size);
    bool in_place = existed && old.body.size == fresh.body.size;
    return rkv_txn_put(pass->txn, RKV_DB_KEYS, &key, &data, in_place ? MDB_CURRENT : 0,
                       pass->error);
}

/* Each of the next four does a little of its phase, and gives RKV_NOT_FOUND when none is left. */

static enum rkv_status flush_some(struct checkpoint_pass *pass)
{
    if (!pass->checkpoint->view->flushed)
        return RKV_NOT_FOUND;
    MDB_val key;
    enum rkv_status status =
        rkv_txn_move(pass->txn, RKV_DB_BLOBS, MDB_FIRST, &key, NULL, pass->error);
    if (status == RKV_OK) {
        uint64_t id = rkv_leading_number(key);
        touch(pass, RKV_DB_BLOBS, key.mv_data, 2);
        status = rkv_txn_delete(pass->txn, RKV_DB_BLOBS, pass->error);
        return status == RKV_OK ? list_as_garbage(pass, id) : status;
    }
    static const enum rkv_database emptied[] = {RKV_DB_KEYS, RKV_DB_PIECES, RKV_DB_EXPIRIES};
    for (size_t i = 0; i < RKV_COUNT(emptied) && status == RKV_NOT_FOUND; i++) {
        enum rkv_status result = rkv_txn_empty(pass->txn, emptied[i], pass->error);
        if (result != RKV_OK)
            status = result;
    }
    pass->state.keys = pass->state.digest = pass->state.blob_bytes = 0;
    return status;
}

/* The view hides puts that were overwritten or flushed. So every blob of the memtable is listed as
 * garbage, and applying takes back those that survive. */
static enum rkv_status list_some_blobs(struct checkpoint_pass *pass)
{
    const struct rkv_memtable *memtable = pass->checkpoint->memtable;
    if (!memtable->tally.blob_bytes || pass->offset == memtable->tally.bytes)
        return RKV_NOT_FOUND;
    const struct rkv_logged *record = rkv_memtable_record(memtable, pass->offset);
    pass->offset += rkv_logged_bytes(record);
    if (!(record->flags & RKV_LOGGED_LONG))
        return RKV_OK;
    return list_as_garbage(pass, rkv_reference_in(rkv_logged_value(record)).id);
}

static enum rkv_status apply_some(struct checkpoint_pass *pass)
{
    const struct rkv_checkpoint *checkpoint = pass->checkpoint;
    struct rkv_effect entry;
    if (!rkv_view_next(&pass->cursor, &entry))
        return RKV_NOT_FOUND;
    unsigned progress =
        (unsigned)(pass->cursor.passed * RKV_PROGRESS_WHOLE / checkpoint->view->entries);
    if (progress > atomic_load_explicit(checkpoint->progress, memory_order_relaxed))
        atomic_store_explicit(checkpoint->progress, progress, memory_order_relaxed);
    return apply(pass, &entry);
}

static enum rkv_status reap_some(struct checkpoint_pass *pass)
{
    if (pass->reaped == pass->checkpoint->reap_max)
        return RKV_NOT_FOUND;
    MDB_val first;
    enum rkv_status status =
        rkv_txn_move(pass->txn, RKV_DB_EXPIRIES, MDB_FIRST, &first, NULL, pass->error);
    if (status != RKV_OK)
        return status;
    uint64_t expiry_ms = rkv_leading_number(first);
    if (expiry_ms > pass->checkpoint->horizon_ms)
        return RKV_NOT_FOUND;
    pass->reaped++;

    /* The index has no checksums, so only the key's own record can say that it has expired. */
    char bytes[RKV_KEY_BYTES_MAX];
    struct rkv_bytes key = {bytes, first.mv_size - sizeof expiry_ms};
    bool plausible = first.mv_size > sizeof expiry_ms && key.size <= sizeof bytes;
    if (plausible)
        memcpy(bytes, (const char *)first.mv_data + sizeof expiry_ms, key.size);
    touch(pass, RKV_DB_EXPIRIES, first.mv_data, 2);
    status = rkv_txn_delete(pass->txn, RKV_DB_EXPIRIES, pass->error);
    if (status != RKV_OK || !plausible)
        return status;
    struct rkv_stored old;
    status = find(pass, key, &old);
    if (status == RKV_OK && expiry_ms && old.expiry_ms == expiry_ms)
        status = remove_key(pass, key, &old);
    pass->txn->near = (struct rkv_bytes){NULL, 0};
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

static enum rkv_status fill_transaction(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    static enum rkv_status (*const phases[])(struct checkpoint_pass *) = {
        flush_some, list_some_blobs, apply_some, reap_some};
    struct checkpoint_pass *pass = context;
    pass->txn = txn;
    pass->error = error;
    pass->dirty_bytes = 0;
    while (pass->phase != FINISHED && pass->dirty_bytes < pass->checkpoint->txn_bytes) {
        enum rkv_status status = phases[pass->phase](pass);
        if (status == RKV_NOT_FOUND)
            pass->phase++;
        else if (status != RKV_OK)
            return status;
    }
    if (pass->phase == FINISHED) {
        const struct rkv_memtable *memtable = pass->checkpoint->memtable;
        pass->state.checkpointed = memtable->start + memtable->tally.bytes;
        if (memtable->tally.bytes)
            pass->state.version = memtable->version;
    }
    return RKV_OK;
}

enum rkv_status rkv_checkpoint_apply(struct rkv_tree *tree, struct rkv_checkpoint *checkpoint,
                                     struct rkv_error *error)
{
    struct checkpoint_pass done = {.checkpoint = checkpoint, .state = tree->state};
    rkv_view_seek(checkpoint->view, (struct rkv_bytes){NULL, 0}, &done.cursor);
    while (done.phase != FINISHED) {
        struct checkpoint_pass attempt = done;
        enum rkv_status status =
            rkv_tree_write(tree, fill_transaction, &attempt, &attempt.state, error);
        if (status == RKV_OK)
            done = attempt;
        else if (status != RKV_BUSY)
            return status;
    }
    checkpoint->reaped = done.reaped;
    return RKV_OK;
}

struct collection {
    const struct rkv_folder *blobs;
    bool finished;
};

static enum rkv_status collect(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    struct collection *collection = context;
    enum rkv_status status = RKV_OK;
    for (unsigned i = 0; i < GARBAGE_PER_TXN && status == RKV_OK; i++) {
        MDB_val key;
        status = rkv_txn_move(txn, RKV_DB_GARBAGE, MDB_FIRST, &key, NULL, error);
        if (status != RKV_OK)
            break;
        /* A damaged id could be that of a blob in use. */
        uint64_t id = rkv_leading_number(key);
        status = rkv_blob_is_kept(txn, id, error);
        if (status == RKV_NOT_FOUND)
            status = rkv_blob_remove(collection->blobs, id, error);
        if (status == RKV_OK)
            status = rkv_txn_delete(txn, RKV_DB_GARBAGE, error);
    }
    collection->finished = status == RKV_NOT_FOUND;
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    int code = rkv_folder_sync(collection->blobs);
    return code ? rkv_file_fail(error, code, "sync", collection->blobs, "") : RKV_OK;
}

enum rkv_status rkv_checkpoint_collect(struct rkv_tree *tree, const struct rkv_folder *blobs,
                                       struct rkv_error *error)
{
    struct collection collection = {.blobs = blobs};
    enum rkv_status status;
    do {
        struct rkv_tree_state state = tree->state;
        status = rkv_tree_write(tree, collect, &collection, &state, error);
    } while (status == RKV_BUSY || (status == RKV_OK && !collection.finished));
    return status;
}
