/* A replica sees its primary's writes, but not the reads. So where not all keys fit in memory, the
 * primary goes round its arena and names the keys that are in use, a few at a time. The replica
 * counts those as used, and brings in any that it lacks. Both calls are for any thread. */
#ifndef RKV_SERVER_HOT_SHARE_H
#define RKV_SERVER_HOT_SHARE_H

#include "server/engine/hot_list.h"
#include "server/engine/parts.h"

#define RKV_HOT_SHARE_BYTES_MAX (32 * RKV_KIB)

/* Lists the next of them in `list`, which starts empty, and moves *position on from 0. The list
 * stays empty while the arena has room to spare. */
void rkv_hot_share_list(struct rkv_engine *engine, uint64_t *position, size_t bytes_max,
                        struct rkv_hot_list *list);

/* Takes such a list. It is only advice, so what cannot be read is passed over. */
void rkv_hot_share_take(struct rkv_engine *engine, struct rkv_bytes bytes);

#endif
