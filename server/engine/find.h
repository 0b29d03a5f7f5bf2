/* What a key holds, for every request that takes its lock: from the cache, from a write that is
 * pending, or from a load, which fetches the state of a key that may be only on disk.
 *
 * A load starts only while the key has no pending write, and any write that is logged afterwards
 * outdates it. So a load that is still current has the key's published state. */
#ifndef RKV_SERVER_FIND_H
#define RKV_SERVER_FIND_H

#include "server/engine/request.h"

struct rkv_sighting {
    struct rkv_cursor cursor;
    struct rkv_write *pending; /* the key's newest, or NULL */
    bool known;                /* false if the disk must be asked for `published` */
    struct rkv_key_state published;
};

/* The partition is locked for these three. `loader` is a request that may have loaded it, or NULL.
 */
void rkv_find(struct rkv_engine *engine, uint64_t hash, struct rkv_bytes key,
              struct rkv_request *loader, struct rkv_sighting *sighting);

/* What the key will hold once its pending writes are published. False if the disk must be asked. */
bool rkv_sighting_latest(const struct rkv_sighting *sighting, struct rkv_key_state *state);

enum rkv_step rkv_load_start(struct rkv_request *request);

/* After notify(): returns the load's failure, if it had one. */
enum rkv_status rkv_load_end(struct rkv_request *request);

#endif
