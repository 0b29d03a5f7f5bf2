/* What a primary's engine does for the shard's other copies. */
#ifndef RKV_SERVER_ENGINE_COPIES_H
#define RKV_SERVER_ENGINE_COPIES_H

#include "server/engine/request.h"

/* For a get that has just begun: if memory has the long value of this version and length, ends the
 * request with it. The request's `version` is then the digest of the value's chunks, and `counter`
 * the seed of their checksums. It looks among the pending writes, and only with `or_published` in
 * the cache too. Unlike a get, it needs no lease and counts as no use of the key. */
bool rkv_request_take_version(struct rkv_request *request, uint64_t version, uint64_t value_bytes,
                              bool or_published);

/* Logs a key's value again under the version that it has, so that a copy which has lost it gets it
 * back. Clients, watchers and the cache see no change. */
struct rkv_rewrite {
    struct rkv_engine *engine;
    struct rkv_bytes key;
    struct rkv_observer observer;
    uint64_t flushes;
    uint32_t revocations;
};

/* Before the key is read from the disk. RKV_BUSY while a write of it is pending. After RKV_OK, the
 * rewrite must be ended, and `key` must last until then. */
enum rkv_status rkv_rewrite_begin(struct rkv_rewrite *rewrite, struct rkv_engine *engine,
                                  struct rkv_bytes key, struct rkv_error *error);

/* Appends `put`, which keeps its version, unless the key may have changed since the beginning: that
 * gives RKV_CONDITION_FAILED. Otherwise it is refused when a client's write would be. */
enum rkv_status rkv_rewrite_append(struct rkv_rewrite *rewrite, const struct rkv_change *put,
                                   struct rkv_ticket *ticket, struct rkv_error *error);

void rkv_rewrite_end(struct rkv_rewrite *rewrite);

#endif
