#include "server/storage/tree_edit.h"

#include <endian.h>
#include <stdlib.h>

void rkv_tree_edit_begin(struct rkv_tree_edit *edit, struct rkv_txn *txn, struct rkv_error *error)
{
    edit->txn = txn;
    edit->error = error;
    edit->state = txn->tree->state;
    edit->dirty_bytes = edit->change_count = 0;
    memset(edit->last_page, 0, sizeof edit->last_page);
}

void rkv_tree_edit_close(struct rkv_tree_edit *edit)
{
    free(edit->changes);
}

/* ---- Items */

/* LMDB does not say how many pages a transaction holds in memory, so they are estimated: an item
 * that is found in the map is on a page that is about to be copied. */
static void touch(struct rkv_tree_edit *edit, enum rkv_database database, const void *item,
                  uint64_t pages)
{
    uint64_t page_bytes = edit->txn->tree->page_bytes;
    uintptr_t page = (uintptr_t)item & ~(uintptr_t)(page_bytes - 1);
    if (page != edit->last_page[database] && rkv_txn_maps(edit->txn, item)) {
        edit->last_page[database] = page;
        edit->dirty_bytes += pages * page_bytes;
    }
}

/* Gives the data of exactly this item, or RKV_NOT_FOUND. */
static enum rkv_status find_item(struct rkv_tree_edit *edit, enum rkv_database database,
                                 MDB_val name, uint64_t pages, struct rkv_bytes *data)
{
    MDB_val next = name, value;
    enum rkv_status status =
        rkv_txn_move(edit->txn, database, MDB_SET_RANGE, &next, &value, edit->error);
    if (status != RKV_OK)
        return status;
    touch(edit, database, next.mv_data, pages);
    *data = rkv_from_mdb(value);
    return rkv_bytes_equal(rkv_from_mdb(next), rkv_from_mdb(name)) ? RKV_OK : RKV_NOT_FOUND;
}

static enum rkv_status put_item(struct rkv_tree_edit *edit, enum rkv_database database,
                                MDB_val name, struct rkv_bytes data)
{
    struct rkv_bytes old = {0};
    enum rkv_status status = find_item(edit, database, name, 1, &old);
    if (status != RKV_OK && status != RKV_NOT_FOUND)
        return status;
    edit->dirty_bytes += status == RKV_OK ? rkv_minus(data.size, old.size)
                                          : 2 * (name.mv_size + sizeof(uint64_t)) + data.size;
    MDB_val value = rkv_to_mdb(data);
    return rkv_txn_put(edit->txn, database, &name, &value, 0, edit->error);
}

static enum rkv_status erase_item(struct rkv_tree_edit *edit, enum rkv_database database,
                                  MDB_val name)
{
    struct rkv_bytes old;
    /* Rebalancing copies a neighbour too. */
    enum rkv_status status = find_item(edit, database, name, 2, &old);
    if (status != RKV_OK)
        return status == RKV_NOT_FOUND ? RKV_OK : status;
    edit->dirty_bytes += sizeof(uint64_t);
    return rkv_txn_delete(edit->txn, database, name, edit->error);
}

/* ---- The use of segments */

static enum rkv_status change_usage(struct rkv_tree_edit *edit, uint64_t segment, uint64_t bytes)
{
    if (edit->change_count && edit->changes[edit->change_count - 1].segment == segment) {
        edit->changes[edit->change_count - 1].bytes += bytes;
        return RKV_OK;
    }
    if (edit->change_count == edit->change_capacity) {
        size_t capacity = 2 * edit->change_capacity + 256;
        struct rkv_usage *larger = reallocarray(edit->changes, capacity, sizeof *larger);
        if (!larger)
            return rkv_fail(edit->error, RKV_NO_RESOURCES, "no memory for a checkpoint");
        edit->changes = larger;
        edit->change_capacity = capacity;
    }
    edit->changes[edit->change_count++] = (struct rkv_usage){segment, bytes};
    edit->dirty_bytes += sizeof(struct rkv_usage);
    return RKV_OK;
}

static enum rkv_status store_usage(struct rkv_tree_edit *edit, struct rkv_usage change)
{
    uint64_t number = htobe64(change.segment);
    MDB_val name = {sizeof number, &number};
    struct rkv_usage usage = {change.segment, 0};
    struct rkv_bytes data;
    enum rkv_status status = find_item(edit, RKV_DB_USAGE, name, 1, &data);
    if (status == RKV_OK)
        memcpy(&usage.bytes, data.data, rkv_min(data.size, sizeof usage.bytes));
    else if (status != RKV_NOT_FOUND)
        return status;
    edit->state.usage_digest -= rkv_usage_sum(usage);
    usage.bytes += change.bytes;
    edit->state.usage_digest += rkv_usage_sum(usage);
    if (usage.bytes > INT64_MAX)
        return rkv_txn_damaged(edit->txn, NULL, "its list of segments lacks some values",
                               edit->error);
    return usage.bytes ? put_item(edit, RKV_DB_USAGE, name,
                                  (struct rkv_bytes){&usage.bytes, sizeof usage.bytes})
                       : erase_item(edit, RKV_DB_USAGE, name);
}

static int by_segment(const void *left, const void *right)
{
    uint64_t a = ((const struct rkv_usage *)left)->segment;
    uint64_t b = ((const struct rkv_usage *)right)->segment;
    return (a > b) - (a < b);
}

enum rkv_status rkv_tree_edit_end(struct rkv_tree_edit *edit)
{
    if (edit->change_count)
        qsort(edit->changes, edit->change_count, sizeof *edit->changes, by_segment);
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; i < edit->change_count && status == RKV_OK;) {
        struct rkv_usage change = {edit->changes[i].segment, 0};
        for (; i < edit->change_count && edit->changes[i].segment == change.segment; i++)
            change.bytes += edit->changes[i].bytes;
        status = change.bytes ? store_usage(edit, change) : RKV_OK;
    }
    return status;
}

/* Counts a key in, or with a `sign` of -1 out. */
static enum rkv_status count_key(struct rkv_tree_edit *edit, struct rkv_bytes key,
                                 const struct rkv_stored *stored, int sign)
{
    const struct rkv_reference *reference = &stored->reference;
    struct rkv_tree_state *state = &edit->state;
    uint64_t one = (uint64_t)sign;
    state->keys += one;
    state->entries += one;
    state->digest += one * stored->head_sum;
    state->charge += one * rkv_disk_charge(key.size, reference->bytes, stored->expiry_ms);
    state->long_bytes += stored->form == RKV_FORM_LONG ? one * reference->bytes : 0;
    return !reference->extent.bytes
               ? RKV_OK
               : change_usage(edit, reference->extent.segment,
                              one * rkv_extent_cost(key.size, reference->extent.bytes));
}

/* ---- Keys */

static enum rkv_status move_expiry(struct rkv_tree_edit *edit, struct rkv_bytes key,
                                   uint64_t from_ms, uint64_t to_ms)
{
    struct rkv_item_name name;
    enum rkv_status status = RKV_OK;
    if (from_ms && from_ms != to_ms) {
        rkv_name_expiry(from_ms, key, &name);
        status = erase_item(edit, RKV_DB_EXPIRIES, rkv_name_to_mdb(&name));
    }
    if (to_ms && from_ms != to_ms && status == RKV_OK) {
        struct rkv_bytes rest = rkv_name_expiry(to_ms, key, &name);
        status = put_item(edit, RKV_DB_EXPIRIES, rkv_name_to_mdb(&name), rest);
    }
    return status;
}

static enum rkv_status drop_pieces(struct rkv_tree_edit *edit,
                                   const struct rkv_reference *reference)
{
    enum rkv_status status = RKV_OK;
    for (uint64_t at = reference->extent.bytes; at < reference->bytes && status == RKV_OK;
         at += RKV_PIECE_BYTES) {
        struct rkv_item_name name;
        rkv_name_piece(reference->id, at, &name);
        status = erase_item(edit, RKV_DB_APPENDED, rkv_name_to_mdb(&name));
    }
    return status;
}

enum rkv_status rkv_tree_edit_append(struct rkv_tree_edit *edit, struct rkv_reference *reference,
                                     struct rkv_bytes added)
{
    enum rkv_status status = RKV_OK;
    for (size_t done = 0; done < added.size && status == RKV_OK;) {
        uint64_t kept = (reference->bytes - reference->extent.bytes) % RKV_PIECE_BYTES;
        size_t step = rkv_min(added.size - done, RKV_PIECE_BYTES - kept);
        struct {
            uint32_t sum;
            uint8_t bytes[RKV_PIECE_BYTES];
        } piece;
        struct rkv_item_name name;
        struct rkv_bytes old = {0};
        rkv_name_piece(reference->id, reference->bytes - kept, &name);
        if (kept)
            status = find_item(edit, RKV_DB_APPENDED, rkv_name_to_mdb(&name), 1, &old);
        if (status != RKV_OK && status != RKV_NOT_FOUND)
            return status;
        bool sound =
            !kept || (status == RKV_OK && rkv_piece_decode(&name, old, &old) && old.size == kept);
        if (sound)
            rkv_copy(piece.bytes, old);
        else
            memset(piece.bytes, 0, kept);
        memcpy(piece.bytes + kept, (const char *)added.data + done, step);
        /* A damaged piece must stay so, and must not stop all writes. */
        piece.sum = rkv_piece_sum(&name, (struct rkv_bytes){piece.bytes, kept + step}) + !sound;
        status = put_item(edit, RKV_DB_APPENDED, rkv_name_to_mdb(&name),
                          (struct rkv_bytes){&piece, sizeof piece.sum + kept + step});
        reference->bytes += step;
        done += step;
    }
    return status;
}

/* Seeks the cursor's name. Gives RKV_OK if an entry begins with its first `size` bytes. */
static enum rkv_status seek_start(struct rkv_tree_edit *edit, size_t size)
{
    struct rkv_key_cursor *cursor = &edit->cursor;
    enum rkv_status status = rkv_stored_seek_name(edit->txn, cursor, edit->error);
    if (status != RKV_OK)
        return status;
    touch(edit, cursor->name.database, cursor->found.data, 1);
    return cursor->found.size >= size && memcmp(cursor->found.data, cursor->name.bytes, size) == 0
               ? RKV_OK
               : RKV_NOT_FOUND;
}

enum rkv_status rkv_tree_edit_find(struct rkv_tree_edit *edit, struct rkv_bytes key,
                                   struct rkv_stored *old)
{
    struct rkv_key_cursor *cursor = &edit->cursor;
    cursor->found.data = NULL;
    enum rkv_status status = rkv_stored_find(edit->txn, cursor, key, edit->error);
    touch(edit, cursor->name.database, cursor->found.data, 1);
    *old = cursor->stored;
    return status;
}

/* Under the cursor's name. If it `replaces`, LMDB's cursor is on an entry of the same size. */
static enum rkv_status put_entry(struct rkv_tree_edit *edit, struct rkv_stored *stored,
                                 bool replaces)
{
    const struct rkv_item_name *name = &edit->cursor.name;
    uint8_t encoded[RKV_ENTRY_BYTES_MAX];
    MDB_val key = rkv_name_to_mdb(name);
    MDB_val data = {rkv_stored_encode(stored, rkv_from_mdb(key), encoded), encoded};
    edit->dirty_bytes += replaces ? 0 : 2 * (key.mv_size + data.mv_size);
    return rkv_txn_put(edit->txn, name->database, &key, &data, replaces ? MDB_CURRENT : 0,
                       edit->error);
}

/* From the last part up, as far as they are missing. */
static enum rkv_status add_links(struct rkv_tree_edit *edit, struct rkv_bytes key)
{
    for (size_t part = rkv_last_part(key); part-- > 0;) {
        struct rkv_stored link = {.form = RKV_FORM_LINK};
        rkv_name_part(key, part, &edit->cursor.name);
        enum rkv_status status = seek_start(edit, edit->cursor.name.size);
        if (status != RKV_NOT_FOUND || (status = put_entry(edit, &link, false)) != RKV_OK)
            return status;
        edit->state.entries++;
        edit->state.digest += link.head_sum;
    }
    return RKV_OK;
}

/* From the last part up, as far as they lead to nothing. */
static enum rkv_status drop_links(struct rkv_tree_edit *edit, struct rkv_bytes key)
{
    struct rkv_item_name *name = &edit->cursor.name;
    for (size_t part = rkv_last_part(key); part > 0; part--) {
        rkv_name_part((struct rkv_bytes){key.data, part * RKV_KEY_PART_BYTES}, part, name);
        enum rkv_status status = seek_start(edit, name->prefix);
        if (status != RKV_NOT_FOUND)
            return status;
        rkv_name_part(key, part - 1, name);
        if ((status = seek_start(edit, name->size)) == RKV_NOT_FOUND)
            return rkv_txn_damaged(edit->txn, NULL, "the start of a long key is lost", edit->error);
        if (status == RKV_OK)
            status = rkv_txn_delete(edit->txn, name->database, rkv_name_to_mdb(name), edit->error);
        if (status != RKV_OK)
            return status;
        edit->state.entries--;
        edit->state.digest -= edit->cursor.stored.head_sum;
    }
    return RKV_OK;
}

enum rkv_status rkv_tree_edit_store(struct rkv_tree_edit *edit, struct rkv_bytes key,
                                    const struct rkv_stored *old, struct rkv_stored fresh)
{
    bool same_size = old && old->form == fresh.form && old->value.size == fresh.value.size &&
                     !old->expiry_ms == !fresh.expiry_ms;
    enum rkv_status status = put_entry(edit, &fresh, same_size);
    if (status == RKV_OK)
        status = old ? count_key(edit, key, old, -1) : add_links(edit, key);
    if (status == RKV_OK)
        status = count_key(edit, key, &fresh, 1);
    /* A replay may put the same value again, as it was before its appends. */
    if (status == RKV_OK && old && old->form == RKV_FORM_LONG &&
        (fresh.form != RKV_FORM_LONG || fresh.reference.id != old->reference.id ||
         fresh.reference.bytes < old->reference.bytes))
        status = drop_pieces(edit, &old->reference);
    return status == RKV_OK ? move_expiry(edit, key, old ? old->expiry_ms : 0, fresh.expiry_ms)
                            : status;
}

enum rkv_status rkv_tree_edit_remove(struct rkv_tree_edit *edit, struct rkv_bytes key,
                                     const struct rkv_stored *old)
{
    const struct rkv_item_name *name = &edit->cursor.name;
    /* Rebalancing copies a neighbour too. */
    if (rkv_txn_maps(edit->txn, edit->cursor.found.data))
        edit->dirty_bytes += edit->txn->tree->page_bytes;
    edit->dirty_bytes += sizeof(uint64_t);
    enum rkv_status status =
        rkv_txn_delete(edit->txn, name->database, rkv_name_to_mdb(name), edit->error);
    if (status == RKV_OK)
        status = count_key(edit, key, old, -1);
    if (status == RKV_OK && old->form == RKV_FORM_LONG)
        status = drop_pieces(edit, &old->reference);
    if (status == RKV_OK)
        status = drop_links(edit, key);
    return status == RKV_OK ? move_expiry(edit, key, old->expiry_ms, 0) : status;
}

enum rkv_status rkv_tree_edit_reap(struct rkv_tree_edit *edit, uint64_t horizon_ms)
{
    MDB_val name, data;
    enum rkv_status status =
        rkv_txn_move(edit->txn, RKV_DB_EXPIRIES, MDB_FIRST, &name, &data, edit->error);
    if (status != RKV_OK)
        return status;
    uint64_t expiry_ms;
    struct rkv_bytes key = {edit->cursor.joined, 0};
    bool plausible = rkv_parse_expiry(rkv_from_mdb(name), rkv_from_mdb(data), &expiry_ms,
                                      edit->cursor.joined, &key.size);
    if (expiry_ms > horizon_ms)
        return RKV_NOT_FOUND;
    touch(edit, RKV_DB_EXPIRIES, name.mv_data, 2);
    status = rkv_txn_delete(edit->txn, RKV_DB_EXPIRIES, name, edit->error);
    if (status != RKV_OK || !plausible)
        return status;
    /* Only the key's own entry has a checksum, and can say that it has expired. */
    struct rkv_stored old;
    status = rkv_tree_edit_find(edit, key, &old);
    if (status == RKV_OK && expiry_ms && old.expiry_ms == expiry_ms)
        status = rkv_tree_edit_remove(edit, key, &old);
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

enum rkv_status rkv_tree_edit_flush(struct rkv_tree_edit *edit)
{
    edit->state =
        (struct rkv_tree_state){.salt = edit->state.salt, .sequence = edit->state.sequence};
    return rkv_txn_empty(edit->txn, edit->error);
}
