/* Writing down which keys are in use, for the next start. One thread at a time. */
#ifndef RKV_SERVER_HOT_SAVE_H
#define RKV_SERVER_HOT_SAVE_H

#include "server/engine/hot_list.h"
#include "server/engine/parts.h"

/* NULL if there is no memory. */
struct rkv_hot_saver *rkv_hot_saver_open(struct rkv_engine *engine);
void rkv_hot_saver_close(struct rkv_hot_saver *saver);

/* Works for a millisecond if a list is due, and returns whether there is more to do. */
bool rkv_hot_save_some(struct rkv_hot_saver *saver);

/* Writes a whole one, due or not. */
void rkv_hot_save(struct rkv_hot_saver *saver);

/* For any thread: adds the keys in use from *position in the arena to the end of its page, and
 * moves that on. False if the list became full first. */
bool rkv_hot_list_page(struct rkv_engine *engine, uint64_t *position, struct rkv_hot_list *list,
                       size_t bytes_max);

#endif
