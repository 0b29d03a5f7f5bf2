/* Which slot a key belongs to: Redis Cluster's rule, so that both protocols agree. */
#ifndef RKV_COMMON_SLOT_H
#define RKV_COMMON_SLOT_H

#include "rdmakv.h"

#ifndef RKV_SLOTS /* the cluster's simulator has fewer */
#define RKV_SLOTS 16384
#endif

/* CRC16 of the key, or of its hash tag: what lies between its first '{' and the next '}', unless
 * that is nothing. */
unsigned rkv_slot_of(struct rkv_bytes key);

#endif
