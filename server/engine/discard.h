/* Emptying a member's cache when it can no longer follow the log key by key: after a flush that was
 * copied or abandoned, which includes the start of a snapshot, and after its clock was set back.
 * The janitor drops every record and marks every bucket, and warming then begins again. */
#ifndef RKV_SERVER_DISCARD_H
#define RKV_SERVER_DISCARD_H

#include "server/engine/parts.h"

/* NULL if there is no memory. */
struct rkv_discarder *rkv_discarder_open(struct rkv_engine *engine);
void rkv_discarder_close(struct rkv_discarder *discarder);

/* ---- From any thread */

void rkv_discard_start(struct rkv_discarder *discarder);

/* While this is true the cache may be wrong, and the server must serve no one. */
bool rkv_engine_is_discarding(const struct rkv_engine *engine);

/* As rkv_engine_answers_for(), for a read. With `from_replica`, its client takes an answer from a
 * replica that is in sync. */
static inline enum rkv_status rkv_engine_answers_read(const struct rkv_engine *engine,
                                                      struct rkv_bytes key, bool from_replica,
                                                      struct rkv_error *error)
{
    const struct rkv_authority *authority = engine->options.authority;
    if (from_replica && authority && rkv_authority_allows_replica_read(authority, key) &&
        !rkv_engine_is_discarding(engine))
        return RKV_OK;
    return rkv_engine_answers_for(engine, key, error);
}

/* ---- For the janitor, while that is true and no flush is being swept */

enum rkv_discard_step {
    RKV_DISCARD_GOES_ON,
    RKV_DISCARD_WAITS, /* for the log, or for readers */
    RKV_DISCARD_ENDS,  /* start warming, and then call rkv_discard_end() */
};

enum rkv_discard_step rkv_discard_some(struct rkv_discarder *discarder);
void rkv_discard_end(struct rkv_discarder *discarder);

#endif
