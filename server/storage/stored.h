/* Keys as the index holds them. Nothing is handed out unverified.
 *
 * A key too long for LMDB is cut into parts. Each part but the last has a link, whose name is the
 * part and one more byte. The next part is among the suffixes, behind a hash of all before it. So
 * walking into each link as it comes gives the keys in order. */
#ifndef RKV_SERVER_DISK_STORED_H
#define RKV_SERVER_DISK_STORED_H

#include "server/storage/tree.h"

#define RKV_NAME_BYTES_MAX 511
#define RKV_KEY_PARTS_MAX ((RKV_KEY_BYTES_MAX + RKV_KEY_PART_BYTES - 1) / RKV_KEY_PART_BYTES)
#define RKV_ENTRY_BYTES_MAX (sizeof(struct rkv_stored_head) + 8 + RKV_INDEXED_BYTES_MAX)

/* What a key holds. `value` may point into LMDB, and then lasts until its transaction changes
 * something or ends. */
struct rkv_stored {
    enum rkv_form form;
    enum rkv_type type;
    uint64_t version, expiry_ms;
    uint32_t head_sum, value_sum;
    struct rkv_bytes value;         /* an inline one */
    struct rkv_reference reference; /* `bytes` is the value's length in every form */
};

/* What LMDB calls a key: `prefix` bytes of namespace or hash, and the rest. */
struct rkv_item_name {
    enum rkv_database database;
    size_t prefix, size;
    uint8_t bytes[RKV_NAME_BYTES_MAX];
};

static inline MDB_val rkv_name_to_mdb(const struct rkv_item_name *name)
{
    return (MDB_val){name->size, (void *)name->bytes};
}

static inline size_t rkv_last_part(struct rkv_bytes key)
{
    return key.size ? (key.size - 1) / RKV_KEY_PART_BYTES : 0;
}

/* Of one part of a key. If the key ends before that part, it is the prefix alone. */
void rkv_name_part(struct rkv_bytes key, size_t part, struct rkv_item_name *name);

/* Of the piece at `offset` of a long value. */
void rkv_name_piece(uint64_t id, uint64_t offset, struct rkv_item_name *name);

/* Of a key's place among the expiries. Returns that item's data. */
struct rkv_bytes rkv_name_expiry(uint64_t expiry_ms, struct rkv_bytes key,
                                 struct rkv_item_name *name);

/* The reverse. False if the item cannot be one. */
bool rkv_parse_expiry(struct rkv_bytes name, struct rkv_bytes data, uint64_t *expiry_ms,
                      uint8_t key[RKV_KEY_BYTES_MAX], size_t *key_bytes);

/* Sets stored->head_sum, and returns the entry's length. */
size_t rkv_stored_encode(struct rkv_stored *stored, struct rkv_bytes name,
                         uint8_t out[RKV_ENTRY_BYTES_MAX]);

/* Verifies all but the value. */
bool rkv_stored_decode(struct rkv_bytes name, struct rkv_bytes data, struct rkv_stored *stored);

/* A piece's data is its checksum and its bytes. The second verifies it, and gives the bytes. */
uint32_t rkv_piece_sum(const struct rkv_item_name *name, struct rkv_bytes bytes);
bool rkv_piece_decode(const struct rkv_item_name *name, struct rkv_bytes data,
                      struct rkv_bytes *bytes);

/* A place among a tree's keys. It must outlive the guard that its calls run under. */
struct rkv_key_cursor {
    struct rkv_stored stored;
    struct rkv_bytes key;
    struct rkv_bytes found; /* the entry's name, in LMDB */
    size_t part;
    struct rkv_item_name name; /* that was last sought */
    uint8_t joined[RKV_KEY_PARTS_MAX * RKV_KEY_PART_BYTES];
};

/* Finds the first entry from cursor->name on, or gives RKV_NOT_FOUND. If that is not the name
 * itself, both neighbours are verified, so that damage to a key cannot pass for its absence.
 * Afterwards LMDB's cursor is on the entry found. */
enum rkv_status rkv_stored_seek_name(struct rkv_txn *txn, struct rkv_key_cursor *cursor,
                                     struct rkv_error *error);

/* These find the key itself, the first from it on, and the next; or give RKV_NOT_FOUND. */
enum rkv_status rkv_stored_find(struct rkv_txn *txn, struct rkv_key_cursor *cursor,
                                struct rkv_bytes key, struct rkv_error *error);
enum rkv_status rkv_stored_seek(struct rkv_txn *txn, struct rkv_key_cursor *cursor,
                                struct rkv_bytes key, struct rkv_error *error);
enum rkv_status rkv_stored_next(struct rkv_txn *txn, struct rkv_key_cursor *cursor,
                                struct rkv_error *error);

#endif
