/* What is in flight for each key: writes that await the log, and those who watch for writes. Keys
 * share bins by their hashes. Unless it says otherwise, a call needs the key's partition locked. */
#ifndef RKV_SERVER_BINS_H
#define RKV_SERVER_BINS_H

#include "common/base/list.h"
#include "server/cache/cache.h"

struct rkv_bins;

/* What a commit does to one key in the cache. It is pending from when it is logged until it is
 * published. */
struct rkv_write {
    struct rkv_list node;
    struct rkv_commit *commit;
    uint64_t hash;
    struct rkv_bytes key;
    struct rkv_key_state state; /* after it */
    uint64_t record;            /* the location of the one that it will publish, or 0 */
    struct rkv_pin *upload;     /* of a long value that is new; its maker holds it to the end */
};

enum rkv_observer_kind {
    RKV_OBSERVER_WATCH,
    RKV_OBSERVER_CLAIM, /* also keeps other writers away */
    RKV_OBSERVER_LOAD,  /* of the key from the disk; rkv_loads_outdate() tells it too */
};

/* Notices every write of one key, even if a later one undoes it. Expiry, eviction and flushes are
 * not writes of a key. */
struct rkv_observer {
    struct rkv_list node;
    uint64_t hash;
    atomic_bool written;
    enum rkv_observer_kind kind;
};

/* NULL if there is no memory. */
struct rkv_bins *rkv_bins_open(unsigned partitions);
void rkv_bins_close(struct rkv_bins *bins);

void rkv_pending_add(struct rkv_bins *bins, struct rkv_write *write);
void rkv_pending_remove(struct rkv_bins *bins, struct rkv_write *write);

/* The key's newest, or NULL. */
struct rkv_write *rkv_pending_find(const struct rkv_bins *bins, uint64_t hash,
                                   struct rkv_bytes key);

/* The one with this version, of any key that has the hash; or NULL. */
struct rkv_write *rkv_pending_find_version(const struct rkv_bins *bins, uint64_t hash,
                                           uint64_t version);

/* False only if the key has none. It needs no lock. */
bool rkv_pending_is_possible(const struct rkv_bins *bins, uint64_t hash);

/* A transaction has read the key, and has yet to be seen to end: no later write of the key may be
 * published before the log is up to `position`. The second gives that position, or 0. The third
 * says that it is. */
void rkv_fence_raise(struct rkv_bins *bins, uint64_t hash, uint64_t position);
uint64_t rkv_fence_of(const struct rkv_bins *bins, uint64_t hash);
void rkv_fence_clear(struct rkv_bins *bins, uint64_t hash, uint64_t position);

void rkv_observer_attach(struct rkv_bins *bins, struct rkv_observer *observer, uint64_t hash,
                         enum rkv_observer_kind kind);
void rkv_observer_detach(struct rkv_bins *bins, struct rkv_observer *observer);
void rkv_observers_tell(struct rkv_bins *bins, uint64_t hash);
bool rkv_key_is_claimed(const struct rkv_bins *bins, uint64_t hash);

/* For all of a partition's keys. */
void rkv_loads_outdate(struct rkv_bins *bins, unsigned partition);

/* The cache has taken note of a change of the key that the disk hides until the log has committed
 * up to `position`: a copied one, or one that was abandoned. The second gives a position that is no
 * lower than the key's latest, or 0. */
void rkv_bins_note_unseen(struct rkv_bins *bins, uint64_t hash, uint64_t position);
uint64_t rkv_bins_unseen_end(const struct rkv_bins *bins, uint64_t hash);

/* For a scan of the disk, which cannot observe keys that it has yet to meet: begin a round, which
 * needs no lock, and then ask whether a key may have been published since. */
uint32_t rkv_bins_begin_round(struct rkv_bins *bins);
void rkv_bins_note_published(struct rkv_bins *bins, uint64_t hash);
bool rkv_bins_published_in(const struct rkv_bins *bins, uint64_t hash, uint32_t round);

#endif
