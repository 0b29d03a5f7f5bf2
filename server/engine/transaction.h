/* Reading and writing several keys as one step, to other requests and across a crash.
 *
 * A transaction takes a snapshot of its keys under all their locks, lets its owner decide with no
 * lock held, and commits if no key that it read has changed. Otherwise it starts again, and this
 * time claims the keys, so that other writers wait. One-sided readers take no locks: they may see
 * some of its writes before the others. */
#ifndef RKV_SERVER_TRANSACTION_H
#define RKV_SERVER_TRANSACTION_H

#include <stdatomic.h>

#include "server/engine/engine.h"

#define RKV_TRANSACTION_KEYS_MAX 262144
#define RKV_PARTITIONS_MAX 256

/* Notices every write of one key, even if a later one undoes it. Expiry, eviction and flushes are
 * not writes of a key. */
struct rkv_observer {
    struct rkv_list node;
    uint64_t hash;
    atomic_bool written;
    bool claims; /* the store's own */
};

void rkv_observer_start(struct rkv_engine *engine, struct rkv_observer *observer,
                        struct rkv_bytes key);
void rkv_observer_stop(struct rkv_engine *engine, struct rkv_observer *observer);

/* How much of a key the decision needs. */
enum rkv_need {
    RKV_NEED_NOTHING, /* it is only overwritten */
    RKV_NEED_STATE,   /* whether it exists, its expiry and its size */
    RKV_NEED_RETIME,  /* the same, and its expiry may be changed */
    RKV_NEED_VALUE,
};

enum rkv_edit {
    RKV_EDIT_NONE,
    RKV_EDIT_EXPIRY,
    RKV_EDIT_ALL,
};

struct rkv_value {
    uint64_t size;
    const uint8_t *bytes;  /* which last as long as the transaction */
    struct rkv_pin *pin; /* in place of `bytes`: of any of its keys, or `upload` */
};

struct rkv_transaction_key {
    struct rkv_bytes name;

    /* What decide() finds, and changes. */
    bool exists;
    uint64_t expiry_ms;
    struct rkv_value value;
    enum rkv_edit edit;
    struct rkv_pin *upload; /* the caller's, made for this key, if it is to be the value */

    /* The store's own. */
    enum rkv_need need;
    bool missing; /* the disk must be asked */
    struct rkv_observer observer;
    struct rkv_key_state found;
    struct rkv_pin *pinned;
    uint8_t *buffer;
    uint64_t buffer_bytes;
    struct rkv_helper *get;
};

struct rkv_transaction {
    struct rkv_request request; /* begun by the caller, with any kind and no key; has the outcome */

    /* Set by the caller, after rkv_transaction_begin(). */
    bool may_write;
    /* Runs once for each try, on the thread that steps. If it may write, a failure, described
     * in request.error, ends it with nothing written. If not, it has ended already. */
    enum rkv_status (*decide)(struct rkv_transaction *transaction);

    uint64_t now_ms; /* of the snapshot */
    uint64_t bytes;  /* of the heap that it holds */

    /* The store's own. */
    enum {
        RKV_PHASE_READING,
        RKV_PHASE_FETCHING, /* keys from the disk */
        RKV_PHASE_ADMITTING,
        RKV_PHASE_UPLOADING, /* long values, to the arena and the disk */
        RKV_PHASE_COMMITTING,
    } phase;
    struct rkv_transaction_key *keys;
    uint32_t *table; /* of indices into `keys`, plus one */
    size_t key_count, key_capacity, table_size;
    uint64_t partitions[RKV_PARTITIONS_MAX / 64];
    uint64_t bytes_max, flush_version, copied_bytes;
    bool observing, contended, flushes;
    struct rkv_helper *writes;
    size_t write_count, next;
    struct rkv_list helpers; /* that are running */
    atomic_uint awaited;
};

/* For up to `keys` keys, and `bytes_max` of heap. Finish it even after a failure. */
enum rkv_status rkv_transaction_begin(struct rkv_transaction *transaction, size_t keys,
                                      uint64_t bytes_max);

/* Before the first step. The name, whose length the caller has checked, is not copied. */
void rkv_transaction_add(struct rkv_transaction *transaction, struct rkv_bytes name,
                         enum rkv_need need);

/* As rkv_request_step() and rkv_request_finish(). */
enum rkv_step rkv_transaction_step(struct rkv_transaction *transaction);
void rkv_transaction_finish(struct rkv_transaction *transaction);

/* ---- For decide() */

/* NULL for one that was not added. */
struct rkv_transaction_key *rkv_transaction_find(struct rkv_transaction *transaction,
                                                 struct rkv_bytes name);

/* Makes the key's value writable, cut or filled with zeros to `size`. Only if it may write. NULL,
 * with request.error set, if that would take too much memory. */
uint8_t *rkv_transaction_edit(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                              uint64_t size);

/* Deletes every key of the store, before any edits that follow. */
void rkv_transaction_flush(struct rkv_transaction *transaction);

#endif
