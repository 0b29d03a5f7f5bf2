/* A thread that makes the arena's transparent huge pages just before they are needed, so that no
 * worker waits while the kernel finds and clears one. */
#ifndef RKV_SERVER_PAGER_H
#define RKV_SERVER_PAGER_H

#include "common/base/error.h"

struct rkv_pager;

enum rkv_status rkv_pager_start(uint8_t *arena, uint64_t bytes, struct rkv_pager **pager,
                                struct rkv_error *error);

/* From any thread: the arena is now in use up to `end`. Both accept NULL. */
void rkv_pager_note_use(struct rkv_pager *pager, uint64_t end);
void rkv_pager_stop(struct rkv_pager *pager);

#endif
