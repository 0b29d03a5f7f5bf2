/* Making room in the arena: by expiry, by eviction where that is allowed, and by emptying sparse
 * pages. No lock is held for these calls.
 *
 * In a cache that evicts, each worker keeps a reserve of free memory between its requests. So
 * making room uses as many cores as writing does, and no reply waits for it. A writer that still
 * finds none does a share that depends on the size of its value, and not on that of the arena. */
#ifndef RKV_SERVER_RECLAIM_H
#define RKV_SERVER_RECLAIM_H

#include "server/cache/evict.h"

struct rkv_reclaimer;

/* With no `evictor`, a full arena refuses writes. NULL if there is no memory. */
struct rkv_reclaimer *rkv_reclaimer_open(struct rkv_cache *cache, struct rkv_evictor *evictor);
void rkv_reclaimer_close(struct rkv_reclaimer *reclaimer);

/* Tries to make a block available, or with RKV_PAGE_BYTES gives the index a page. RKV_OK means try
 * again, RKV_BUSY try again soon, and RKV_FULL that nothing can be done. `key` is what it is for.
 */
enum rkv_status rkv_reclaim(struct rkv_reclaimer *reclaimer, unsigned lane, struct rkv_bytes key,
                            uint32_t bytes, struct rkv_error *error);

/* Sets *location to a new block, for which it makes room as rkv_reclaim() does. */
enum rkv_status rkv_reclaim_allocate(struct rkv_reclaimer *reclaimer, unsigned lane,
                                     struct rkv_bytes key, uint32_t bytes, uint64_t *location,
                                     struct rkv_error *error);

/* RKV_FULL if a value of this size clearly cannot be stored. */
enum rkv_status rkv_reclaim_check(struct rkv_reclaimer *reclaimer, uint64_t bytes,
                                  struct rkv_error *error);
enum rkv_status rkv_fail_full(const struct rkv_reclaimer *reclaimer, struct rkv_error *error);

/* For the lane's own thread, after each round of requests. Returns whether it has more to do. */
bool rkv_reclaim_poll(struct rkv_reclaimer *reclaimer, unsigned lane);

/* Frees a few expired records, and returns whether any were due. */
bool rkv_reclaim_expired(struct rkv_reclaimer *reclaimer);

/* While memory is about to be freed, writers wait for it, and no live key is evicted. */
void rkv_reclaim_expect(struct rkv_reclaimer *reclaimer, bool freeing);

/* Says, and asks, whether someone has lately waited for memory that pins were holding. */
void rkv_reclaim_note_contention(struct rkv_reclaimer *reclaimer);
bool rkv_reclaim_is_contended(const struct rkv_reclaimer *reclaimer);

#endif
