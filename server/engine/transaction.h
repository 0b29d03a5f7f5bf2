/* Reading and writing several keys as one step, to other requests and across a crash.
 *
 * A transaction takes a snapshot of its keys under all their locks, lets its owner decide with no
 * lock held, and commits if no key that it read has changed. Otherwise it starts again, and this
 * time claims the keys, so that other writers wait. One-sided readers take no locks: they may see
 * some of its writes before the others.
 *
 * A decision may also take in keys as it meets them. Those are read later than the snapshot, but
 * since it commits only if none has changed since it was read, all were so at that moment. */
#ifndef RKV_SERVER_TRANSACTION_H
#define RKV_SERVER_TRANSACTION_H

#include <stdlib.h>

#include "server/engine/request.h"

#define RKV_TRANSACTION_KEYS_MAX 262144

/* How much of a key the decision needs. */
enum rkv_need {
    RKV_NEED_NOTHING, /* it is only overwritten */
    RKV_NEED_STATE,   /* whether it exists, its expiry and its size */
    RKV_NEED_EXPIRY,  /* the same, and its expiry may be changed */
    RKV_NEED_VALUE,
};

enum rkv_edit {
    RKV_EDIT_NONE,
    RKV_EDIT_EXPIRY,
    RKV_EDIT_APPEND, /* its long value has a tail, and perhaps it has a new expiry */
    RKV_EDIT_ALL,
};

/* All the bytes of `pin`, if there is one, and then `bytes`, which are then called its tail. */
struct rkv_value {
    uint64_t size;
    const uint8_t *bytes; /* which last as long as the transaction */
    struct rkv_pin *pin;  /* of any of its keys, or `upload` */
    enum rkv_type type;
};

static inline uint64_t rkv_value_pinned_bytes(const struct rkv_value *value)
{
    return value->pin ? value->pin->value_bytes : 0;
}

struct rkv_transaction_key {
    struct rkv_bytes name;

    /* What decide() finds, and changes. */
    bool exists;
    uint64_t expiry_ms;
    struct rkv_value value;
    enum rkv_edit edit;
    struct rkv_pin *upload; /* the caller's, made for this key, if it is to be the value */

    /* The engine's own. */
    enum rkv_need need;
    enum rkv_need next_need; /* that a decision had, and could not be shown */
    bool missing;            /* the disk must be asked */
    bool owns_name;          /* it was met by a decision */
    struct rkv_observer observer;
    struct rkv_key_state found;
    struct rkv_pin *pinned;
    uint8_t *buffer;
    uint64_t buffer_bytes;
    struct rkv_helper *get;
    struct rkv_transaction *transaction;
    struct rkv_waiter waiter;
};

struct rkv_transaction {
    struct rkv_request request; /* begun by the caller, with any kind and no key; has the outcome */

    /* Set by the caller, after rkv_transaction_begin(). */
    bool may_write;
    /* Runs once for each try, on the thread that steps. If it may write, a failure, described
     * in request.error, ends it with nothing written, but RKV_NOT_FOUND asks for another try. If
     * not, it has ended already. */
    enum rkv_status (*decide)(struct rkv_transaction *transaction);
    bool contended;    /* its later tries claim their keys; a conflict sets this too */
    bool never_claims; /* not even then */
    /* Its decision may be so long that some key expires or is evicted in every try. From the second
     * on that is no conflict, unless its write of that key builds on the stored value. */
    bool outlasts_keys;

    uint64_t now_ms; /* of the snapshot */
    uint64_t bytes;  /* of the heap that it holds */

    /* The engine's own. */
    enum {
        RKV_PHASE_READING,
        RKV_PHASE_FETCHING, /* keys from the disk */
        RKV_PHASE_PAUSED,   /* in the middle of its decision */
        RKV_PHASE_ADMITTING,
        RKV_PHASE_UPLOADING, /* long values, to the arena and the disk */
        RKV_PHASE_COMMITTING,
    } phase;
    struct rkv_transaction_key *keys;
    uint32_t *table; /* of indices into `keys`, plus one; NULL while there is room for few */
    size_t key_count, key_capacity, table_size;
    struct rkv_partition_set partitions;
    uint64_t bytes_max, flushes_seen, copied_bytes, planned_bytes;
    size_t used_space_bytes;
    bool observing, flushes;
    bool has_late_keys;             /* this try has read some after its snapshot */
    bool logs_tails;                /* its plan has an RKV_CHANGE_APPEND */
    bool tails_refused;             /* they were too much for the log, so it writes whole values */
    struct rkv_helper *long_writes; /* also the memory of its commit's arrays */
    size_t long_write_count, next;
    struct rkv_list helpers; /* that are running */
    atomic_uint awaited;     /* helpers, or pending writes that it has read */
    atomic_bool lost_ground; /* one of those writes has failed */
};

/* For up to `keys` keys, and `bytes_max` of heap. Finish it even after a failure. */
enum rkv_status rkv_transaction_begin(struct rkv_transaction *transaction, size_t keys,
                                      uint64_t bytes_max);

/* Before the first step. The name, whose length the caller has checked, is not copied. */
void rkv_transaction_add(struct rkv_transaction *transaction, struct rkv_bytes name,
                         enum rkv_need need);

/* Most transactions are small, and their request has no key. So the room for that key is the first
 * memory that they use. The first call gives NULL once that is used up, and the second then takes
 * from the heap. Neither counts against the limit. */
static inline void *rkv_transaction_borrow(struct rkv_transaction *transaction, size_t bytes)
{
    uint8_t *space = transaction->request.key_space;
    size_t start = transaction->used_space_bytes;
    start += -((uintptr_t)space + start) % _Alignof(max_align_t);
    if (start + bytes >= sizeof transaction->request.key_space)
        return NULL;
    transaction->used_space_bytes = start + bytes;
    return space + start;
}

static inline void *rkv_transaction_allocate(struct rkv_transaction *transaction, size_t bytes)
{
    void *memory = rkv_transaction_borrow(transaction, bytes);
    return memory ? memory : malloc(bytes);
}

static inline bool rkv_transaction_contains(const struct rkv_transaction *transaction,
                                            const void *memory)
{
    return (uintptr_t)memory - (uintptr_t)transaction->request.key_space <
           sizeof transaction->request.key_space;
}

static inline void rkv_transaction_free(const struct rkv_transaction *transaction, void *memory)
{
    if (memory && !rkv_transaction_contains(transaction, memory))
        free(memory);
}

/* ---- For decide() */

/* NULL for one that was not added. */
struct rkv_transaction_key *rkv_transaction_find(struct rkv_transaction *transaction,
                                                 struct rkv_bytes name);

/* Makes the key's value writable, cut or filled with zeros to `size`. Only if it may write. NULL,
 * with request.error set, if that would take too much memory. */
uint8_t *rkv_transaction_edit(struct rkv_transaction *transaction, struct rkv_transaction_key *key,
                              uint64_t size);

/* The same for only the tail of a value that has a pin, and is to grow to `size` bytes in
 * all. Returns the start of the tail. */
uint8_t *rkv_transaction_edit_tail(struct rkv_transaction *transaction,
                                   struct rkv_transaction_key *key, uint64_t size);

/* Deletes every key of the server, before any edits that follow. */
void rkv_transaction_flush(struct rkv_transaction *transaction);

/* Within decide(), which then returns RKV_OK. Its decision goes on elsewhere, while the step says
 * RKV_STEP_WAITING. The second, from any thread, has decide() run again for the same try. */
void rkv_transaction_pause(struct rkv_transaction *transaction);
void rkv_transaction_resume(struct rkv_transaction *transaction);

static inline bool rkv_transaction_is_paused(const struct rkv_transaction *transaction)
{
    return transaction->phase == RKV_PHASE_PAUSED;
}

/* ---- For the files of its phases */

/* Adds a key that it lacks, with a copy of the name, while it is observing. Others may move. */
enum rkv_status rkv_transaction_grow(struct rkv_transaction *transaction, struct rkv_bytes name,
                                     struct rkv_transaction_key **key);

#define RKV_HELPERS_RUNNING_MAX 32

/* A request that a transaction makes for one of its keys. */
struct rkv_helper {
    struct rkv_list node;
    struct rkv_transaction_key *key;
    size_t number;          /* of its write */
    struct rkv_pin *source; /* of a long value that is being copied or extended */
    uint64_t source_bytes;  /* after these comes its key's tail */
    bool extends;           /* it shares the source's full chunks */
    uint64_t loaded_bytes;
    struct rkv_request request;
};

/* Each phase either stops the step, and says how, or has set the phase that comes next. */
struct rkv_phase_end {
    bool goes_on;
    enum rkv_step step;
};

static inline struct rkv_phase_end rkv_stop_at(enum rkv_step step)
{
    return (struct rkv_phase_end){.step = step};
}

static inline struct rkv_phase_end rkv_go_on(void)
{
    return (struct rkv_phase_end){.goes_on = true};
}

static inline bool rkv_transaction_claims(const struct rkv_transaction *transaction)
{
    return transaction->contended && !transaction->never_claims;
}

/* Of all its keys, in order; of every key, if it flushes. */
void rkv_transaction_lock(const struct rkv_transaction *transaction);
void rkv_transaction_unlock(const struct rkv_transaction *transaction);

/* Ends it with `status`; or with RKV_BUSY, gives up its claims until the next step. */
struct rkv_phase_end rkv_transaction_stop(struct rkv_transaction *transaction,
                                          enum rkv_status status);

/* Counts heap against its limit. */
enum rkv_status rkv_transaction_charge(struct rkv_transaction *transaction, uint64_t bytes);

void rkv_helper_begin(struct rkv_helper *helper, struct rkv_transaction_key *key,
                      enum rkv_request_kind kind);

/* Steps the running helpers until all have ended. The first failure becomes request.status. */
enum rkv_step rkv_helpers_run(struct rkv_transaction *transaction,
                              enum rkv_step (*step)(struct rkv_helper *helper));

/* It is locked for the rest. */
void rkv_transaction_stop_observing(struct rkv_transaction *transaction);

/* RKV_BUSY if another transaction has claimed one of its keys, or a flush is starting. */
enum rkv_status rkv_transaction_check_way(struct rkv_transaction *transaction);

/* Holds later writes of the keys that it has only read behind this position of the log. */
void rkv_transaction_fence_reads(struct rkv_transaction *transaction, uint64_t position);

/* Ends one that has nothing to write, once all that it saw is published. */
enum rkv_step rkv_transaction_end_unwritten(struct rkv_transaction *transaction);

#endif
