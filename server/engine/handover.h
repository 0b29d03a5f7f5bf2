/* For a member of an etcd cluster: what the cache does when slots change hands, and how copies of
 * other servers' changes come in. The cache holds keys of the member's own slots alone. It starts
 * cooled. */
#ifndef RKV_SERVER_HANDOVER_H
#define RKV_SERVER_HANDOVER_H

#include "server/engine/parts.h"

/* Commits changes of slots that this server does not serve, all or nothing. Sets *end to the log's
 * position after them. */
enum rkv_status rkv_engine_apply(struct rkv_engine *engine, const struct rkv_change *changes,
                                 size_t count, uint64_t *end, struct rkv_error *error);

/* Starts no further round of warming. It does not wait. */
void rkv_engine_stop_warming(struct rkv_engine *engine);

/* Waits: ends warming, drops the keys of foreign slots, and sends every miss to the disk. Flushes
 * must be refused meanwhile. The slots that the disk has by now may then be taken. */
void rkv_engine_cool(struct rkv_engine *engine);

/* Warms it from the first key, if it was cooled or its warming was stopped. It does not wait, so
 * call it again until it has begun. */
void rkv_engine_warm(struct rkv_engine *engine);

/* Waits: drops the keys of these slots, which no reader may still hold a lease for. */
void rkv_engine_drop_slots(struct rkv_engine *engine, const bool slots[RKV_SLOTS]);

#endif
