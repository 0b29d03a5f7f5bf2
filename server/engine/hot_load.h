/* The first part of warming: bringing back the keys that the last run had in use, as used ones.
 * Each is read as any get reads it, so a list that is out of date only wastes the reads. */
#ifndef RKV_SERVER_HOT_LOAD_H
#define RKV_SERVER_HOT_LOAD_H

#include "server/engine/request.h"

/* Puts the list's pins back at once. NULL if there is no list that can be used. */
struct rkv_hot_loader *rkv_hot_loader_open(struct rkv_engine *engine);
void rkv_hot_loader_close(struct rkv_hot_loader *loader);

/* For the janitor. Runs some gets by `step`, of values that fit in `room_bytes` together, and
 * returns whether any keys are left. */
bool rkv_hot_load_some(struct rkv_hot_loader *loader, uint64_t room_bytes,
                       enum rkv_step (*step)(struct rkv_request *));

#endif
