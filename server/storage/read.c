#include "server/storage/read.h"

#include "server/storage/lanes.h"
#include "server/storage/log_writer.h"
#include "server/storage/stream.h"

enum rkv_status rkv_disk_snapshot_of_index(struct rkv_store *store, uint32_t trees,
                                           struct rkv_disk_snapshot *snapshot,
                                           struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    struct rkv_view *view = &snapshot->view;
    snapshot->store = store;
    snapshot->now_ms = view->entries = view->memtable_count = view->run_count = view->append_count =
        0;
    view->flushed = false;
    for (unsigned i = 0; i < store->manifest.trees; i++) {
        snapshot->txns[i].tree = NULL;
        if (status == RKV_OK && trees >> i & 1)
            status = rkv_txn_begin(&store->trees[i], &snapshot->txns[i], error);
    }
    return status;
}

enum rkv_status rkv_disk_snapshot_take(struct rkv_disk *disk, uint32_t trees,
                                       struct rkv_disk_snapshot *snapshot, struct rkv_error *error)
{
    uint64_t now_ms = disk->options.now_ms();
    /* The index first, and under the lock: then all that it holds of any memtable, the view holds
     * too, and every memtable that the view lacks is wholly in it. */
    rkv_lock(rkv_stream_index_mutex(disk->stream));
    enum rkv_status status = rkv_disk_snapshot_of_index(&disk->store, trees, snapshot, error);
    uint64_t visible = rkv_log_writer_visible(disk->log_writer);
    if (status == RKV_OK)
        status = rkv_stream_view(disk->stream, visible, &snapshot->view, error);
    rkv_unlock(rkv_stream_index_mutex(disk->stream));
    rkv_lanes_await(disk->lanes, visible);
    snapshot->now_ms = now_ms;
    return status;
}

void rkv_disk_snapshot_release(struct rkv_disk_snapshot *snapshot)
{
    for (unsigned i = 0; snapshot->store && i < snapshot->store->manifest.trees; i++)
        rkv_txn_end(&snapshot->txns[i]);
    rkv_view_release(&snapshot->view);
}

static struct rkv_txn *txn_for(struct rkv_disk_snapshot *snapshot, struct rkv_bytes key)
{
    return &snapshot->txns[rkv_tree_of(key, snapshot->store->manifest.trees)];
}

static enum rkv_status find(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    struct rkv_key_cursor *cursor = context;
    return rkv_stored_find(txn, cursor, cursor->key, error);
}

enum rkv_status rkv_disk_snapshot_find(struct rkv_disk_snapshot *snapshot, struct rkv_bytes key,
                                       struct rkv_resolved *resolved, struct rkv_error *error)
{
    if (key.size == 0 || key.size > RKV_KEY_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "a key has 1 to %d bytes, not %zu", RKV_KEY_BYTES_MAX,
                        key.size);
    struct rkv_effect effect;
    struct rkv_key_cursor cursor;
    bool recent = rkv_view_find(&snapshot->view, key, &effect);
    enum rkv_status status = RKV_NOT_FOUND;
    if (!snapshot->view.flushed &&
        (!recent || (!effect.put && effect.latest->kind != RKV_CHANGE_DELETE))) {
        struct rkv_txn *txn = txn_for(snapshot, key);
        cursor.key = key;
        status = rkv_txn_run(txn, find, &cursor, error);
        txn->near = (struct rkv_bytes){0};
    }
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    return rkv_resolve(&snapshot->view, key, recent ? &effect : NULL,
                       status == RKV_OK ? &cursor.stored : NULL, resolved)
               ? RKV_OK
               : RKV_NOT_FOUND;
}

static enum rkv_status verify(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    const struct rkv_stored *stored = context;
    if (rkv_value_sum(stored->value) == stored->value_sum)
        return RKV_OK;
    return rkv_file_damaged(error, txn->tree->folder, txn->tree->name.text,
                            (uint64_t)((const char *)stored->value.data - txn->tree->map),
                            "the value there fails its checksum");
}

enum rkv_status rkv_disk_snapshot_verify(struct rkv_disk_snapshot *snapshot,
                                         const struct rkv_resolved *resolved,
                                         struct rkv_error *error)
{
    if (resolved->stored.form == RKV_FORM_DAMAGED)
        return rkv_fail_for_mark(error, resolved->key);
    if (resolved->stored.form != RKV_FORM_INLINE || resolved->effect.put ||
        rkv_txn_run(txn_for(snapshot, resolved->key), verify, (void *)&resolved->stored, error) ==
            RKV_OK)
        return RKV_OK;
    return rkv_fail_for_key(error, resolved->key);
}

struct piece_copy {
    const struct rkv_item_name *name;
    struct rkv_buffer *piece;
};

static enum rkv_status copy_piece(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    const struct piece_copy *copy = context;
    MDB_val name = rkv_name_to_mdb(copy->name), data = {0};
    struct rkv_bytes bytes;
    enum rkv_status status = rkv_txn_move(txn, RKV_DB_APPENDED, MDB_SET, &name, &data, error);
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    if (status != RKV_OK || !rkv_piece_decode(copy->name, rkv_from_mdb(data), &bytes))
        return rkv_txn_damaged(txn, data.mv_data, "a piece that was appended is lost", error);
    rkv_copy(copy->piece->data, bytes);
    copy->piece->size = bytes.size;
    return RKV_OK;
}

static enum rkv_status get_piece(void *context, const struct rkv_item_name *name,
                                 struct rkv_buffer *piece, struct rkv_error *error)
{
    return rkv_txn_run(context, copy_piece, &(struct piece_copy){name, piece}, error);
}

struct rkv_piece_source rkv_disk_snapshot_pieces(struct rkv_disk_snapshot *snapshot,
                                                 struct rkv_bytes key)
{
    return (struct rkv_piece_source){get_piece, txn_for(snapshot, key)};
}
