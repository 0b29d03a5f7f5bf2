#include "server/disk/fold.h"

#include "server/disk/blob.h"
#include "server/disk/stored.h"

#define GARBAGE_PER_TXN 256

enum phase {
    FLUSHING,
    CONDEMNING,
    APPLYING,
    REAPING,
    FOLDED
};

/* It is copied before each transaction, which may have to be done again. */
struct folding {
    const struct rkv_fold *fold;
    struct rkv_txn *txn;
    struct rkv_error *error;
    struct rkv_tree_state state;
    enum phase phase;
    uint64_t offset; /* in the table, while condemning */
    struct rkv_view_cursor cursor;
    uint64_t reaped;
    uint64_t dirty_bytes;
    uintptr_t last_page[RKV_DB_COUNT];
};

/* LMDB does not say how many pages a transaction holds in memory, so they are estimated: an item
 * that is found in the map is on a page that is about to be copied. */
static void touch(struct folding *folding, enum rkv_database database, const void *item,
                  uint64_t pages)
{
    uint64_t page_bytes = folding->txn->tree->page_bytes;
    uintptr_t page = (uintptr_t)item & ~(uintptr_t)(page_bytes - 1);
    if (page != folding->last_page[database] && rkv_txn_maps(folding->txn, item)) {
        folding->last_page[database] = page;
        folding->dirty_bytes += pages * page_bytes;
    }
}

static enum rkv_status insert(struct folding *folding, enum rkv_database database, MDB_val key,
                              MDB_val value)
{
    MDB_val next = key;
    enum rkv_status status =
        rkv_txn_move(folding->txn, database, MDB_SET_RANGE, &next, NULL, folding->error);
    if (status == RKV_OK)
        touch(folding, database, next.mv_data, 1);
    else if (status != RKV_NOT_FOUND)
        return status;
    folding->dirty_bytes += 2 * (key.mv_size + sizeof(uint64_t)) + value.mv_size;
    return rkv_txn_put(folding->txn, database, &key, &value, 0, folding->error);
}

static enum rkv_status erase(struct folding *folding, enum rkv_database database, MDB_val key)
{
    enum rkv_status status =
        rkv_txn_move(folding->txn, database, MDB_SET_KEY, &key, NULL, folding->error);
    if (status != RKV_OK)
        return status == RKV_NOT_FOUND ? RKV_OK : status;
    touch(folding, database, key.mv_data, 2); /* rebalancing copies a neighbour too */
    folding->dirty_bytes += sizeof(uint64_t);
    return rkv_txn_delete(folding->txn, database, folding->error);
}

static enum rkv_status condemn_blob(struct folding *folding, uint64_t id)
{
    struct rkv_id_key name = rkv_id_key(id, 0);
    return insert(folding, RKV_DB_GARBAGE, (MDB_val){sizeof id, name.bytes}, (MDB_val){0, ""});
}

static enum rkv_status drop_blob(struct folding *folding, struct rkv_reference blob)
{
    struct rkv_id_key name = rkv_id_key(blob.id, 0);
    folding->state.blob_bytes -= rkv_min(blob.bytes, folding->state.blob_bytes);
    enum rkv_status status = erase(folding, RKV_DB_BLOBS, (MDB_val){sizeof blob.id, name.bytes});
    return status == RKV_OK ? condemn_blob(folding, blob.id) : status;
}

static enum rkv_status keep_blob(struct folding *folding, struct rkv_reference blob)
{
    struct rkv_id_key name = rkv_id_key(blob.id, 0);
    MDB_val key = {sizeof blob.id, name.bytes};
    folding->state.blob_bytes += blob.bytes;
    enum rkv_status status = erase(folding, RKV_DB_GARBAGE, key);
    if (status != RKV_OK)
        return status;
    return insert(folding, RKV_DB_BLOBS, key, (MDB_val){sizeof blob.bytes, &blob.bytes});
}

static enum rkv_status drop_elsewhere(struct folding *folding, struct rkv_reference reference)
{
    if (reference.bytes > RKV_INLINE_BYTES_MAX)
        return drop_blob(folding, reference);
    enum rkv_status status = RKV_OK;
    /* Freed pages count too: they cannot be reused at once, and a full disk has few others. */
    folding->dirty_bytes += reference.bytes / 8;
    for (uint64_t at = 0; at < reference.bytes && status == RKV_OK; at += RKV_PIECE_BYTES) {
        struct rkv_id_key name = rkv_id_key(reference.id, at);
        status = erase(folding, RKV_DB_PIECES, (MDB_val){sizeof name.bytes, name.bytes});
    }
    return status;
}

/* Makes `stored` hold the value of a put. It may come to point to *reference. */
static enum rkv_status store_value(struct folding *folding, const struct rkv_logged *put,
                                   struct rkv_stored *stored, struct rkv_reference *reference)
{
    struct rkv_bytes value = rkv_logged_value(put);
    stored->body = value;
    if (put->flags & RKV_LOGGED_LONG) {
        stored->elsewhere = true;
        return keep_blob(folding, rkv_reference_in(value));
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
        status = insert(folding, RKV_DB_PIECES, (MDB_val){sizeof name.bytes, name.bytes}, piece);
    }
    return status;
}

static enum rkv_status move_expiry(struct folding *folding, struct rkv_bytes key, uint64_t from_ms,
                                   uint64_t to_ms)
{
    struct rkv_expiry_key name;
    enum rkv_status status = RKV_OK;
    if (from_ms && from_ms != to_ms) {
        rkv_expiry_key(from_ms, key, &name);
        status = erase(folding, RKV_DB_EXPIRIES, (MDB_val){name.size, name.bytes});
    }
    if (to_ms && from_ms != to_ms && status == RKV_OK) {
        rkv_expiry_key(to_ms, key, &name);
        status =
            insert(folding, RKV_DB_EXPIRIES, (MDB_val){name.size, name.bytes}, (MDB_val){0, ""});
    }
    return status;
}

/* RKV_OK with the cursor on the key, or RKV_NOT_FOUND. */
static enum rkv_status find(struct folding *folding, struct rkv_bytes key, struct rkv_stored *old)
{
    enum rkv_status status = rkv_stored_seek(folding->txn, key, old, folding->error);
    if (status != RKV_OK)
        return status;
    touch(folding, RKV_DB_KEYS, old->key.data, 1);
    return rkv_bytes_equal(old->key, key) ? RKV_OK : RKV_NOT_FOUND;
}

static enum rkv_status remove_key(struct folding *folding, struct rkv_bytes key,
                                  const struct rkv_stored *old)
{
    if (rkv_txn_maps(folding->txn, old->key.data))
        folding->dirty_bytes += folding->txn->tree->page_bytes;
    folding->dirty_bytes += sizeof(uint64_t);
    folding->state.keys--;
    folding->state.digest -= rkv_checksum(key.data, key.size, 0);
    enum rkv_status status = move_expiry(folding, key, old->expiry_ms, 0);
    if (status == RKV_OK && old->elsewhere)
        status = drop_elsewhere(folding, rkv_reference_in(old->body));
    return status == RKV_OK ? rkv_txn_delete(folding->txn, RKV_DB_KEYS, folding->error) : status;
}

static enum rkv_status apply(struct folding *folding, const struct rkv_effect *entry)
{
    const struct rkv_logged *latest = entry->latest;
    struct rkv_stored fresh = {
        .key = rkv_logged_key(latest), .version = latest->version, .expiry_ms = latest->expiry_ms};
    struct rkv_stored old;
    enum rkv_status status = find(folding, fresh.key, &old);
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    bool existed = status == RKV_OK;
    if (latest->kind == RKV_CHANGE_DELETE || (!entry->put && !existed) ||
        (fresh.expiry_ms && fresh.expiry_ms <= folding->fold->horizon_ms))
        return existed ? remove_key(folding, fresh.key, &old) : RKV_OK;

    struct rkv_reference reference;
    status = move_expiry(folding, fresh.key, existed ? old.expiry_ms : 0, fresh.expiry_ms);
    if (!entry->put) {
        fresh.body = old.body;
        fresh.value_sum = old.value_sum;
        fresh.elsewhere = old.elsewhere;
    } else {
        /* The old value goes first: in a replay it may be the same as the new one. */
        if (status == RKV_OK && existed && old.elsewhere)
            status = drop_elsewhere(folding, rkv_reference_in(old.body));
        if (status == RKV_OK)
            status = store_value(folding, entry->put, &fresh, &reference);
    }
    if (status != RKV_OK)
        return status;
    if (!existed) {
        folding->state.keys++;
        folding->state.digest += rkv_checksum(fresh.key.data, fresh.key.size, 0);
    }
    char encoded[RKV_PIECE_BYTES];
    rkv_stored_encode(&fresh, encoded);
    MDB_val key = rkv_to_mdb(fresh.key);
    MDB_val data = {sizeof(struct rkv_stored_head) + fresh.body.size, encoded};
    if (!existed || old.body.size != fresh.body.size || data.mv_size > RKV_KIB)
        folding->dirty_bytes += 2 * (key.mv_size + data.mv_size);
    bool in_place = existed && old.body.size == fresh.body.size;
    return rkv_txn_put(folding->txn, RKV_DB_KEYS, &key, &data, in_place ? MDB_CURRENT : 0,
                       folding->error);
}

/* Each of the next four does a little of its phase, and gives RKV_NOT_FOUND when none is left. */

static enum rkv_status flush_some(struct folding *folding)
{
    if (!folding->fold->view->flushed)
        return RKV_NOT_FOUND;
    MDB_val key;
    enum rkv_status status =
        rkv_txn_move(folding->txn, RKV_DB_BLOBS, MDB_FIRST, &key, NULL, folding->error);
    if (status == RKV_OK) {
        uint64_t id = rkv_leading_number(key);
        touch(folding, RKV_DB_BLOBS, key.mv_data, 2);
        status = rkv_txn_delete(folding->txn, RKV_DB_BLOBS, folding->error);
        return status == RKV_OK ? condemn_blob(folding, id) : status;
    }
    static const enum rkv_database emptied[] = {RKV_DB_KEYS, RKV_DB_PIECES, RKV_DB_EXPIRIES};
    for (size_t i = 0; i < RKV_COUNT(emptied) && status == RKV_NOT_FOUND; i++) {
        enum rkv_status result = rkv_txn_empty(folding->txn, emptied[i], folding->error);
        if (result != RKV_OK)
            status = result;
    }
    folding->state.keys = folding->state.digest = folding->state.blob_bytes = 0;
    return status;
}

/* The view hides puts that were overwritten or flushed. So every blob of the table is listed as
 * garbage, and applying takes back those that survive. */
static enum rkv_status condemn_some(struct folding *folding)
{
    const struct rkv_table *table = folding->fold->table;
    if (!table->blob_bytes || folding->offset == table->used)
        return RKV_NOT_FOUND;
    const struct rkv_logged *record = rkv_table_record(table, folding->offset);
    folding->offset += rkv_logged_bytes(record);
    if (!(record->flags & RKV_LOGGED_LONG))
        return RKV_OK;
    return condemn_blob(folding, rkv_reference_in(rkv_logged_value(record)).id);
}

static enum rkv_status apply_some(struct folding *folding)
{
    const struct rkv_fold *fold = folding->fold;
    struct rkv_effect entry;
    if (!rkv_view_next(&folding->cursor, &entry))
        return RKV_NOT_FOUND;
    unsigned progress =
        (unsigned)(folding->cursor.passed * RKV_PROGRESS_WHOLE / fold->view->entries);
    if (progress > atomic_load_explicit(fold->progress, memory_order_relaxed))
        atomic_store_explicit(fold->progress, progress, memory_order_relaxed);
    return apply(folding, &entry);
}

static enum rkv_status reap_some(struct folding *folding)
{
    if (folding->reaped == folding->fold->reap_max)
        return RKV_NOT_FOUND;
    MDB_val first;
    enum rkv_status status =
        rkv_txn_move(folding->txn, RKV_DB_EXPIRIES, MDB_FIRST, &first, NULL, folding->error);
    if (status != RKV_OK)
        return status;
    uint64_t expiry_ms = rkv_leading_number(first);
    if (expiry_ms > folding->fold->horizon_ms)
        return RKV_NOT_FOUND;
    folding->reaped++;

    /* The index has no checksums, so only the key's own record can condemn it. */
    char bytes[RKV_KEY_BYTES_MAX];
    struct rkv_bytes key = {bytes, first.mv_size - sizeof expiry_ms};
    bool plausible = first.mv_size > sizeof expiry_ms && key.size <= sizeof bytes;
    if (plausible)
        memcpy(bytes, (const char *)first.mv_data + sizeof expiry_ms, key.size);
    touch(folding, RKV_DB_EXPIRIES, first.mv_data, 2);
    status = rkv_txn_delete(folding->txn, RKV_DB_EXPIRIES, folding->error);
    if (status != RKV_OK || !plausible)
        return status;
    struct rkv_stored old;
    status = find(folding, key, &old);
    if (status == RKV_OK && expiry_ms && old.expiry_ms == expiry_ms)
        status = remove_key(folding, key, &old);
    folding->txn->near = (struct rkv_bytes){NULL, 0};
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

static enum rkv_status fill_transaction(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    static enum rkv_status (*const phases[])(struct folding *) = {flush_some, condemn_some,
                                                                  apply_some, reap_some};
    struct folding *folding = context;
    folding->txn = txn;
    folding->error = error;
    folding->dirty_bytes = 0;
    while (folding->phase != FOLDED && folding->dirty_bytes < folding->fold->txn_bytes) {
        enum rkv_status status = phases[folding->phase](folding);
        if (status == RKV_NOT_FOUND)
            folding->phase++;
        else if (status != RKV_OK)
            return status;
    }
    if (folding->phase == FOLDED) {
        const struct rkv_table *table = folding->fold->table;
        folding->state.folded = table->start + table->used;
        if (table->used)
            folding->state.version = table->version;
    }
    return RKV_OK;
}

enum rkv_status rkv_fold(struct rkv_tree *tree, struct rkv_fold *fold, struct rkv_error *error)
{
    struct folding done = {.fold = fold, .state = tree->state};
    rkv_view_seek(fold->view, (struct rkv_bytes){NULL, 0}, &done.cursor);
    while (done.phase != FOLDED) {
        struct folding attempt = done;
        enum rkv_status status =
            rkv_tree_write(tree, fill_transaction, &attempt, &attempt.state, error);
        if (status == RKV_OK)
            done = attempt;
        else if (status != RKV_BUSY)
            return status;
    }
    fold->reaped = done.reaped;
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

enum rkv_status rkv_fold_garbage(struct rkv_tree *tree, const struct rkv_folder *blobs,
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
