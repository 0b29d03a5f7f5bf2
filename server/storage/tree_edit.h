/* Changing keys within one transaction of a tree. It keeps all that follows from them in step:
 * links, expiries, appended pieces, the use of segments, and the tree's state. */
#ifndef RKV_SERVER_DISK_TREE_EDIT_H
#define RKV_SERVER_DISK_TREE_EDIT_H

#include "server/storage/stored.h"

/* It starts as all zeros, and must outlive the guard that its calls run under. */
struct rkv_tree_edit {
    struct rkv_txn *txn;
    struct rkv_error *error;
    struct rkv_tree_state state;
    uint64_t dirty_bytes; /* about how many bytes of pages it has changed */

    struct rkv_key_cursor cursor;
    uintptr_t last_page[RKV_DB_COUNT];
    struct rkv_usage *changes; /* of `bytes`, modulo 2^64 */
    size_t change_count, change_capacity;
};

void rkv_tree_edit_begin(struct rkv_tree_edit *edit, struct rkv_txn *txn, struct rkv_error *error);

/* Before the commit. */
enum rkv_status rkv_tree_edit_end(struct rkv_tree_edit *edit);
void rkv_tree_edit_close(struct rkv_tree_edit *edit);

/* RKV_OK or RKV_NOT_FOUND. One of the next two may follow, with `old` as it was found or NULL. */
enum rkv_status rkv_tree_edit_find(struct rkv_tree_edit *edit, struct rkv_bytes key,
                                   struct rkv_stored *old);
enum rkv_status rkv_tree_edit_store(struct rkv_tree_edit *edit, struct rkv_bytes key,
                                    const struct rkv_stored *old, struct rkv_stored fresh);
enum rkv_status rkv_tree_edit_remove(struct rkv_tree_edit *edit, struct rkv_bytes key,
                                     const struct rkv_stored *old);

/* Adds to the pieces of a long value, and to reference->bytes. Its key must be stored anew. */
enum rkv_status rkv_tree_edit_append(struct rkv_tree_edit *edit, struct rkv_reference *reference,
                                     struct rkv_bytes added);

/* Removes the key that expires first, if that is by `horizon_ms`; or else gives RKV_NOT_FOUND. */
enum rkv_status rkv_tree_edit_reap(struct rkv_tree_edit *edit, uint64_t horizon_ms);

/* Removes every key, as the transaction's first change. */
enum rkv_status rkv_tree_edit_flush(struct rkv_tree_edit *edit);

#endif
