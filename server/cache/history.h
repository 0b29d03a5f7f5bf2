/* For how many laps of the hands a record stays: the more laps it was used in, the longer.
 *
 * A block of a chain is used whenever a later one is, so it has at least as many uses, and the tail
 * goes before the head. A key that returns soon after its eviction has its uses back.
 *
 * How much longer used keys stay depends on the workload. It rises while those that were evicted
 * return more often than the unused ones, and falls while they return less often.
 *
 * Each namespace has its own level, and its own memory of evicted keys, so a flood in one does not
 * make another forget.
 *
 * Only the hands and returning keys write here, so a hit costs nothing more. It is all a guide: a
 * record that is overwritten or moved leaves its count behind, for whatever lies there next. */
#ifndef RKV_SERVER_HISTORY_H
#define RKV_SERVER_HISTORY_H

#include "server/cache/cache.h"

#define RKV_USES_MAX 3

/* From the middle of a lap, so many take any record that is not used meanwhile. */
#define RKV_LAPS_MAX 9

/* NULL if there is no memory. */
struct rkv_history *rkv_history_open(struct rkv_cache *cache);
void rkv_history_close(struct rkv_history *history);
void rkv_history_carry(struct rkv_history *history, struct rkv_image *image);

/* ---- With no lock */

/* A hand passes a block that is warmer than cold. Returns whether it has stayed too long already.
 */
bool rkv_history_pass(struct rkv_history *history, unsigned namespace_number, uint64_t location,
                      enum rkv_warmth warmth);

/* Before each step of a hand. */
void rkv_history_adapt(struct rkv_history *history, unsigned namespace_number);

/* ---- Of the cursor's record, whose partition is locked */

void rkv_history_note_eviction(struct rkv_history *history, const struct rkv_cursor *cursor);

/* Its key has just come into memory. If it left lately, it counts as used. */
void rkv_history_note_arrival(struct rkv_history *history, const struct rkv_cursor *cursor);

unsigned rkv_history_uses(const struct rkv_history *history, const struct rkv_cursor *cursor);

/* Makes it used, after so many earlier uses. */
void rkv_history_restore(struct rkv_history *history, const struct rkv_cursor *cursor,
                         unsigned uses);

#endif
