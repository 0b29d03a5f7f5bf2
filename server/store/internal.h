/* What the store's files share. Locks nest in this order: warm, reclaim, partition, index, heap,
 * disk. */
#ifndef RKV_SERVER_STORE_INTERNAL_H
#define RKV_SERVER_STORE_INTERNAL_H

#include "common/base/util.h"
#include "server/store/memory/index.h"
#include "server/store/memory/marks.h"
#include "server/store/store.h"

#define RKV_BINS 64

/* Requests in flight for some of a partition's keys. */
struct rkv_bin {
    struct rkv_list writes; /* logged but not published, oldest first */
    struct rkv_list loads;  /* which any write to their key outdates */
    struct rkv_list observers;
    uint32_t warm_round; /* the store's, when a write was last published here */
};

/* One shard of the index, and its lock. */
struct rkv_partition {
    _Alignas(64) pthread_mutex_t mutex;
    uint32_t salt;
    unsigned observers, claims; /* in its bins */
    _Atomic uint64_t keys;      /* changed under the lock */
    uint64_t record_bytes, evictions, expirations, moves, disk_loads;
    bool evicted_since_flush;
    struct rkv_list holds;
    uint16_t *ghosts; /* tags of keys lately evicted */
    size_t ghost_count;
    struct rkv_bin bins[RKV_BINS];
};

struct rkv_hold {
    struct rkv_list node; /* in its partition's holds, once others can find it */
    uint64_t hash;
    unsigned references;
    bool indexed; /* a published record lists the chunks, and they are its to free */
    uint64_t quota_bytes, filled_bytes;
    uint32_t chunks_allocated;
    uint64_t value_bytes; /* from here on, the body of a chunked record */
    struct rkv_chunk chunks[];
};

/* At the start of a chunk's block, so that whoever walks a page can find its key. */
struct rkv_chunk_header {
    uint64_t hash;
    uint32_t shape; /* RKV_RECORD_IS_CHUNK, where a record has its shape */
    uint32_t block_bytes;
};

enum rkv_flush_state {
    RKV_FLUSH_NONE,
    RKV_FLUSH_COMMITTING, /* writes wait, since they could not tell what their keys hold */
    RKV_FLUSH_SWEEPING,
};

enum rkv_warm_state {
    RKV_WARM_NONE,
    RKV_WARM_RUNNING,
    RKV_WARM_DONE,
};

/* Where the janitor has got to in the disk's keys. */
struct rkv_key_cursor {
    size_t bytes;
    uint8_t key[RKV_KEY_BYTES_MAX];
};

struct rkv_warming {
    struct rkv_key_cursor cursor;
    bool loaded_all;
    uint32_t position;
    uint64_t reported_ms;
};

struct rkv_store {
    struct rkv_store_options options;
    struct rkv_arena arena;
    struct rkv_heap *heap;
    struct rkv_index *index;
    struct rkv_partition *partitions;
    unsigned partition_count;
    _Atomic uint64_t *marks;
    _Atomic uint64_t *page_expiry_ms; /* no later than the first of each page's; 0 for none */

    _Atomic enum rkv_flush_state flush_state;
    _Atomic uint64_t flush_version; /* older records count as gone */
    struct rkv_request *flush;
    uint32_t flush_position;

    pthread_mutex_t warm_mutex; /* held for each round */
    struct rkv_warming warming;
    uint64_t coolings;
    _Atomic enum rkv_warm_state warm_state;
    atomic_bool unwarmed; /* some keys may never have been in memory */
    _Atomic uint32_t warm_round;
    _Atomic uint64_t warm_keys, disk_evictions;
    _Atomic uint64_t disk_wanted_bytes; /* the most that a writer over the budget has asked for */
    _Atomic uint64_t budget_version;    /* last_version, before the budget's latest checkpoint */

    _Atomic uint64_t upload_bytes, contended_ms, expiry_ms;

    pthread_mutex_t reclaim_mutex;
    uint64_t hand;
    _Atomic uint32_t expiry_page; /* where the lap goes on; 0 between laps */

    struct rkv_janitor *janitor;

    _Alignas(64) _Atomic uint64_t last_version;
};

/* Whether the server may answer for the key. Under the partition's lock, that holds for all that is
 * read before the unlock, since the arena changes hands only through every lock. */
static inline enum rkv_status rkv_store_answers_for(const struct rkv_store *store,
                                                    struct rkv_bytes key, struct rkv_error *error)
{
    const struct rkv_authority *authority = store->options.authority;
    return authority ? rkv_authority_check(authority, key, error) : RKV_OK;
}

static inline bool rkv_store_owns(const struct rkv_store *store, struct rkv_bytes key)
{
    return !store->options.authority || rkv_authority_owns(store->options.authority, key);
}

/* ---- keys.c: the partition is locked for all of these */

/* A key's place in the index. */
struct rkv_spot {
    struct rkv_partition *partition;
    uint64_t hash;
    struct rkv_chain chain;
    int entry; /* in the chain, or -1 */
    uint64_t location;
    struct rkv_record_view record;
};

static inline struct rkv_partition *rkv_partition_of(const struct rkv_store *store, uint64_t hash)
{
    return &store->partitions[hash & (store->partition_count - 1)];
}

static inline struct rkv_bin *rkv_bin_of(const struct rkv_store *store, uint64_t hash)
{
    return &rkv_partition_of(store, hash)->bins[(hash >> 40) % RKV_BINS];
}

/* Reads the chain, and points at no entry. */
void rkv_spot_open(struct rkv_store *store, uint64_t hash, struct rkv_spot *spot);
void rkv_spot_select(struct rkv_store *store, struct rkv_spot *spot, int entry);

/* Finds the key's record, expired or flushed as it may be. */
bool rkv_spot_find(struct rkv_store *store, uint64_t hash, struct rkv_bytes key,
                   struct rkv_spot *spot);

/* Finds the record that is, or lists, the block at `location`. */
bool rkv_spot_find_block(struct rkv_store *store, uint64_t hash, uint64_t location,
                         struct rkv_spot *spot);

bool rkv_is_expired(uint64_t expiry_ms);

/* The newest logged write of the key that is not yet published, or NULL. */
struct rkv_request *rkv_pending_write(const struct rkv_store *store, uint64_t hash,
                                      struct rkv_bytes key);

/* Removes the spot's record if it is flushed, or expired with no write pending. */
bool rkv_spot_drop_if_dead(struct rkv_store *store, struct rkv_spot *spot);

/* Retires the spot's record, if any, and puts the one at `location` in its place. The old one's
 * chunks are freed too, unless they are held. The index must have room. */
void rkv_spot_replace(struct rkv_store *store, struct rkv_spot *spot, uint64_t location,
                      enum rkv_warmth warmth);

/* The same for a copy of the spot's record, which takes over its chunks and its warmth. */
void rkv_spot_move(struct rkv_store *store, struct rkv_spot *spot, uint64_t location);

/* Retires and removes the spot's record, if any. With `on_disk`, the same write of the bucket tells
 * readers to ask. */
void rkv_spot_remove(struct rkv_store *store, struct rkv_spot *spot, bool on_disk);

/* Runs `visit` on every chain of the segment at `position` of a walk, under its lock, which the
 * caller does not hold. Returns the next position. */
uint32_t rkv_walk_segment(struct rkv_store *store, uint32_t position,
                          void (*visit)(struct rkv_store *, struct rkv_spot *, void *),
                          void *context);

/* ---- record.c */

uint32_t rkv_record_bytes_for(struct rkv_bytes key, const struct rkv_key_state *state);
uint32_t rkv_record_bytes_at(const struct rkv_store *store, uint64_t location);
struct rkv_key_state rkv_record_state(const struct rkv_record_view *record);

/* Fills and seals a block that nothing points to. The partition is locked. */
void rkv_record_write(struct rkv_store *store, struct rkv_partition *partition, uint64_t location,
                      struct rkv_bytes key, const struct rkv_key_state *state);

/* What a marked block is. */
struct rkv_block {
    uint64_t hash, version, expiry_ms;
    uint32_t bytes;
    bool is_chunk;
};

/* False if the block is no longer marked. No lock is held; the answer may be stale by the time that
 * the caller takes the partition's. */
bool rkv_block_identify(struct rkv_store *store, uint64_t location, struct rkv_block *block);

/* ---- hold.c */

uint32_t rkv_chunk_block_bytes(uint64_t value_bytes, uint32_t number);

/* A hold with no chunks yet, within the quota for uploads. */
enum rkv_status rkv_hold_create(struct rkv_request *request, uint64_t value_bytes);
enum rkv_status rkv_hold_allocate_chunk(struct rkv_request *request);
void rkv_hold_seal_chunk(struct rkv_store *store, struct rkv_hold *hold, uint32_t number);
struct rkv_bytes rkv_hold_body(const struct rkv_hold *hold);

/* Sets up the request's job to move its hold's bytes to or from the disk. */
enum rkv_status rkv_hold_list_pieces(struct rkv_request *request);

/* The partition is locked for these three. `body` is a chunked record's. */
struct rkv_hold *rkv_hold_find(struct rkv_partition *partition, struct rkv_bytes body);
struct rkv_hold *rkv_hold_pin(struct rkv_store *store, uint64_t hash, struct rkv_bytes body);
void rkv_hold_share(struct rkv_store *store, struct rkv_hold *hold);

/* A chunked record has entered or left the index. The partition is locked. */
void rkv_chunks_enter(struct rkv_store *store, const struct rkv_spot *spot);
void rkv_chunks_leave(struct rkv_store *store, const struct rkv_spot *spot);

/* ---- requests/ */

enum rkv_step rkv_request_end(struct rkv_request *request, enum rkv_status status);

/* Starts the request's job; the request is notified when it has ended, with its status set. */
enum rkv_step rkv_request_start_job(struct rkv_request *request, enum rkv_job_kind kind);

/* After notify(): takes in the load's result, and returns its failure if it had one. */
enum rkv_status rkv_load_end(struct rkv_request *request);

/* The partition is locked for these five. */
enum rkv_step rkv_load_start(struct rkv_request *request);
void rkv_load_forget(struct rkv_request *request);
void rkv_load_outdate(struct rkv_request *write);
/* Whether `state` is what the disk holds for the key now. If not, any load is forgotten. */
bool rkv_load_is_current(struct rkv_request *request);
/* Puts a key that the spot lacks into the index, if there is room without reclaiming any. */
bool rkv_promote(struct rkv_store *store, struct rkv_spot *spot, unsigned lane,
                 struct rkv_bytes key, const struct rkv_key_state *state, enum rkv_warmth warmth);

/* Sets `state`, counting the writes that are still waiting, and `pending` to the one that it comes
 * from. False if the disk must be asked, and `loader` (or NULL) has no current answer. The
 * partition is locked. */
bool rkv_find_state(struct rkv_store *store, uint64_t hash, struct rkv_bytes key,
                    struct rkv_request *loader, struct rkv_spot *spot, struct rkv_request **pending,
                    struct rkv_key_state *state);

/* A write's steps, which a transaction takes for each of its own. The first puts a long value on
 * disk, and is done when request->status says how that went. The rest need the partition locked. */
enum rkv_step rkv_write_blob(struct rkv_request *request);
struct rkv_change rkv_write_change(const struct rkv_request *request,
                                   const struct rkv_key_state *after, uint64_t old_expiry_ms);
/* `after` has its version. Fills the record, and publishes it or, with `sync`, leaves it pending.
 */
enum rkv_step rkv_write_apply(struct rkv_request *request, const struct rkv_key_state *after,
                              struct rkv_spot *spot);
/* Ends a pending write as the log says, and tells those who wait for it. */
void rkv_write_settle(struct rkv_request *request, enum rkv_status status, const char *cause);

/* The partition is locked for these two. */
void rkv_observers_tell(struct rkv_store *store, uint64_t hash);
bool rkv_key_is_claimed(const struct rkv_store *store, uint64_t hash);

/* For a flush whose version is in force. The janitor ends the request. */
void rkv_flush_start_sweep(struct rkv_request *request);

enum rkv_step rkv_step_get(struct rkv_request *request);
enum rkv_step rkv_step_write(struct rkv_request *request);
enum rkv_step rkv_step_flush(struct rkv_request *request);
enum rkv_step rkv_step_scan(struct rkv_request *request);

/* Sweeps a few segments for a committed flush. Returns whether one is still in progress. */
bool rkv_flush_sweep(struct rkv_store *store);

/* ---- reclaim/: no lock is held */

/* Tries to make a block, or with RKV_PAGE_BYTES a page, available. RKV_OK means try again, RKV_BUSY
 * that what stands in the way is in flight, and RKV_FULL that nothing can be done. */
enum rkv_status rkv_reclaim(struct rkv_store *store, uint32_t bytes, struct rkv_error *error);
enum rkv_status rkv_fail_full(const struct rkv_store *store, struct rkv_error *error);

/* Gives the index a page if it has lacked one. Failing that, it makes do with longer chains. */
void rkv_feed_index(struct rkv_store *store);

bool rkv_expiry_is_due(const struct rkv_store *store);

static inline bool rkv_store_evicts(const struct rkv_store *store)
{
    return store->options.disk || store->options.evict;
}

/* Under the reclaim mutex. Each returns whether it got anywhere. */
bool rkv_evict_some(struct rkv_store *store, uint32_t bytes);
bool rkv_compact_page(struct rkv_store *store, uint32_t free_bytes_min);
bool rkv_expire_page(struct rkv_store *store);

/* For a record that is about to be written at the spot, whose partition is locked. */
enum rkv_warmth rkv_first_warmth(const struct rkv_spot *spot);

void rkv_note_expiry(struct rkv_store *store, uint64_t location, uint64_t expiry_ms);

/* ---- janitor/ */

void rkv_janitor_wake(struct rkv_store *store);
void rkv_janitor_free(struct rkv_store *store);

/* A request of the janitor's own. */
struct rkv_janitor_call {
    struct rkv_request request;
    atomic_bool ready;
    enum rkv_step step;
};

/* Runs the requests side by side to their ends. The caller finishes them. */
void rkv_janitor_run(struct rkv_store *store, struct rkv_janitor_call *chores, size_t count);

/* A disk job of the janitor's own. */
struct rkv_errand {
    struct rkv_store *store;
    struct rkv_disk_job job;
};

enum rkv_status rkv_janitor_run_job(struct rkv_errand *errand, struct rkv_error *error);

/* Each does a little, and returns whether there is more to do at once. */
bool rkv_warm_some(struct rkv_store *store);
bool rkv_budget_keep(struct rkv_store *store, struct rkv_key_cursor *cursor);

/* Whether the disk budget lets `bytes` more be written. */
enum rkv_status rkv_budget_admit(struct rkv_store *store, uint64_t bytes, struct rkv_error *error);

/* The same for a long value, which counts those that are still arriving. */
enum rkv_status rkv_budget_admit_upload(struct rkv_store *store, uint64_t bytes,
                                        struct rkv_error *error);

#endif
