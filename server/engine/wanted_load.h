/* Bringing wanted keys into memory, at a pace that leaves the disk to the writes. */
#ifndef RKV_SERVER_WANTED_LOAD_H
#define RKV_SERVER_WANTED_LOAD_H

#include "server/engine/parts.h"

/* NULL if there is no memory. */
struct rkv_wanted_loader *rkv_wanted_loader_open(struct rkv_engine *engine);
void rkv_wanted_loader_close(struct rkv_wanted_loader *loader);

/* For the janitor. Loads some if it is time to, and returns whether it should go on at once. */
bool rkv_wanted_load_some(struct rkv_wanted_loader *loader);

#endif
