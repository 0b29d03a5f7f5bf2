/* One of the index's LMDB environments: its databases, its map and its transactions. */
#ifndef RKV_SERVER_DISK_TREE_H
#define RKV_SERVER_DISK_TREE_H

#include <lmdb.h>
#include <stdatomic.h>

#include "server/storage/directory.h"
#include "server/storage/pages.h"

/* Numbers within keys are big-endian, so that they sort. */
enum rkv_database {
    RKV_DB_STATE,    /* "state": struct rkv_tree_state */
    RKV_DB_KEYS,     /* namespace, a key's first part: an entry; see stored.h */
    RKV_DB_SUFFIXES, /* hash of the parts before, a later part: an entry */
    RKV_DB_APPENDED, /* id of a long value, offset: checksum, and a piece that was appended to it */
    RKV_DB_EXPIRIES, /* expiry, namespace, a key's first part: the rest of the key */
    RKV_DB_USAGE,    /* segment: how many of its bytes this tree refers to */
    RKV_DB_COUNT,
};

extern const char *const rkv_database_names[RKV_DB_COUNT];

struct rkv_tree_name {
    char text[16];
};

struct rkv_tree_name rkv_tree_name(unsigned number);

struct rkv_tree {
    const struct rkv_folder *folder;
    struct rkv_tree_name name;
    MDB_env *env;
    MDB_dbi databases[RKV_DB_COUNT];
    int fd; /* LMDB's own */
    uint64_t page_bytes;

    /* For the one thread that writes. */
    struct rkv_tree_state state; /* as last committed */
    uint64_t own_sum;            /* likewise, its rkv_pages_own_sum(); 0 if that is not known */
    struct rkv_pages pages;      /* as its transaction found them, and what it has verified there */
    struct rkv_btree btrees[RKV_DB_COUNT];
    struct rkv_checked_path paths[RKV_DB_COUNT];
    uint8_t *seen_pages;

    /* The map moves as it grows, which must wait until no transaction is open. */
    const char *map;
    uint64_t map_bytes;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    unsigned transactions, long_transactions;
    _Atomic bool crowded; /* a long transaction is in the way, and must end */
    bool growing;
};

struct rkv_txn {
    struct rkv_tree *tree; /* NULL when it is not open */
    MDB_txn *handle;
    MDB_cursor *cursors[RKV_DB_COUNT];
    bool is_long, map_full;
    uint64_t steps;   /* to a next item */
    uintptr_t window; /* the part of the map that was last read ahead */
    /* Where it has got to, for finding a damaged page. */
    enum rkv_database database;
    struct rkv_bytes near;
};

struct rkv_tree_usage {
    uint64_t used_bytes; /* pages in use */
    uint64_t end_bytes;  /* those and the free ones among them */
    uint64_t keys, charge, long_bytes;
    uint64_t next_expiry_ms; /* UINT64_MAX for none */
};

static inline MDB_val rkv_to_mdb(struct rkv_bytes bytes)
{
    return (MDB_val){bytes.size, (void *)bytes.data};
}

static inline struct rkv_bytes rkv_from_mdb(MDB_val value)
{
    return (struct rkv_bytes){value.mv_data, value.mv_size};
}

/* Makes it if the manifest has no seal for it. Close it even after a failure. */
enum rkv_status rkv_tree_open(struct rkv_tree *tree, const struct rkv_folder *folder,
                              const struct rkv_manifest *manifest, unsigned number,
                              uint64_t map_bytes_min, struct rkv_error *error);

/* Accepts a tree that is all zeros. */
void rkv_tree_close(struct rkv_tree *tree);

/* For the thread that writes, outside a transaction. */
enum rkv_status rkv_tree_grow(struct rkv_tree *tree, uint64_t map_bytes, struct rkv_error *error);
enum rkv_status rkv_tree_measure(struct rkv_tree *tree, struct rkv_tree_usage *usage,
                                 struct rkv_error *error);

/* Waits until no long transaction keeps pages from being reused. */
void rkv_tree_evict_long(struct rkv_tree *tree);

/* Begins a read-only transaction, which may move between threads. */
enum rkv_status rkv_txn_begin(struct rkv_tree *tree, struct rkv_txn *txn, struct rkv_error *error);

/* Its holder promises to watch tree->crowded. Gets go on while the map waits for it. */
void rkv_txn_make_long(struct rkv_txn *txn);

/* Harmless if it is not open. */
void rkv_txn_end(struct rkv_txn *txn);

typedef enum rkv_status rkv_txn_step(struct rkv_txn *txn, void *context, struct rkv_error *error);

/* All use of a transaction goes through here, under a guard (see guard.h). */
enum rkv_status rkv_txn_run(struct rkv_txn *txn, rkv_txn_step *step, void *context,
                            struct rkv_error *error);

/* Runs `step` in a read-only transaction of its own. */
enum rkv_status rkv_tree_read(struct rkv_tree *tree, rkv_txn_step *step, void *context,
                              struct rkv_error *error);

/* Verifies the pages that LMDB is to change, runs `step`, stores *state, and commits durably. If
 * the map was too small it is grown, and RKV_BUSY says to do it again. RKV_FULL and RKV_BUSY change
 * nothing. */
enum rkv_status rkv_tree_write(struct rkv_tree *tree, rkv_txn_step *step, void *context,
                               struct rkv_tree_state *state, struct rkv_error *error);

/* Moves the transaction's cursor in `database`. Gives RKV_NOT_FOUND with no description. */
enum rkv_status rkv_txn_move(struct rkv_txn *txn, enum rkv_database database, MDB_cursor_op move,
                             MDB_val *key, MDB_val *value, struct rkv_error *error);
enum rkv_status rkv_txn_put(struct rkv_txn *txn, enum rkv_database database, MDB_val *key,
                            MDB_val *value, unsigned flags, struct rkv_error *error);

/* Deletes the item that the cursor is on, whose key this is. */
enum rkv_status rkv_txn_delete(struct rkv_txn *txn, enum rkv_database database, MDB_val key,
                               struct rkv_error *error);

/* Deletes all but the state, as the first change of its transaction. */
enum rkv_status rkv_txn_empty(struct rkv_txn *txn, struct rkv_error *error);

/* Whether `address` is in the file, and not in a page that this transaction has changed. */
bool rkv_txn_maps(const struct rkv_txn *txn, const void *address);

/* Gives RKV_CORRUPT. Without an `address` in the file, looks near the last move for a bad page. */
enum rkv_status rkv_txn_damaged(struct rkv_txn *txn, const void *address, const char *what,
                                struct rkv_error *error);

#endif
