#include "server/engine/copies.h"

#include "common/format/checksum.h"
#include "common/format/namespace.h"
#include "server/engine/namespaces.h"

/* The partition is locked. */
static struct rkv_key_state find_version(struct rkv_request *request, uint64_t version,
                                         bool or_published)
{
    struct rkv_engine *engine = request->engine;
    const struct rkv_write *pending =
        rkv_pending_find_version(engine->bins, request->hash, version);
    if (pending && rkv_bytes_equal(pending->key, request->key))
        return pending->state;
    struct rkv_cursor cursor;
    if (or_published && rkv_cursor_find(&engine->cache, request->hash, request->key, &cursor) &&
        cursor.record.version == version)
        return rkv_record_state(&cursor.record);
    return (struct rkv_key_state){0};
}

bool rkv_request_take_version(struct rkv_request *request, uint64_t version, uint64_t value_bytes,
                              bool or_published)
{
    struct rkv_cache *cache = &request->engine->cache;
    struct rkv_partition *partition = rkv_partition_lock(cache, request->hash);
    struct rkv_key_state state = find_version(request, version, or_published);
    if (state.body.data && state.value_bytes == value_bytes && rkv_is_long(value_bytes))
        request->pin = rkv_pin_take(cache->pins, request->hash, state.body);
    rkv_partition_unlock(partition);
    if (!request->pin)
        return false;
    request->value_bytes = value_bytes;
    request->counter = (int64_t)cache->arena.geometry.seal_seed;
    for (uint32_t i = 0; i < rkv_chunk_count(value_bytes); i++)
        request->version = rkv_digest_add(request->version, request->pin->chunks[i].checksum);
    rkv_request_end(request, RKV_OK);
    return true;
}

/* ---- Rewriting */

enum rkv_status rkv_rewrite_begin(struct rkv_rewrite *rewrite, struct rkv_engine *engine,
                                  struct rkv_bytes key, struct rkv_error *error)
{
    uint64_t hash = rkv_engine_hash(engine, key);
    rewrite->engine = engine;
    rewrite->key = key;
    rewrite->revocations = engine->options.authority->revocations;
    struct rkv_partition *partition = rkv_partition_lock(&engine->cache, hash);
    enum rkv_status status = rkv_engine_answers_for(engine, key, error);
    if (status == RKV_OK &&
        (rkv_pending_write(engine, hash, key) || rkv_flush_is_pending(engine->sweeper)))
        status = rkv_fail(error, RKV_BUSY, "the key is being written");
    if (status == RKV_OK) {
        rewrite->flushes = rkv_flush_count(engine->sweeper);
        rkv_observer_attach(engine->bins, &rewrite->observer, hash, RKV_OBSERVER_LOAD);
    }
    rkv_partition_unlock(partition);
    return status;
}

enum rkv_status rkv_rewrite_append(struct rkv_rewrite *rewrite, const struct rkv_change *put,
                                   struct rkv_ticket *ticket, struct rkv_error *error)
{
    struct rkv_engine *engine = rewrite->engine;
    /* The mark gives the log a new version. With no key, it would be screened as a flush is. */
    const struct rkv_change changes[] = {*put, {.kind = RKV_CHANGE_MARK, .key = rewrite->key}};
    struct rkv_partition *partition = rkv_partition_lock(&engine->cache, rewrite->observer.hash);
    bool changed = rewrite->observer.written || rkv_flush_is_pending(engine->sweeper) ||
                   rewrite->flushes != rkv_flush_count(engine->sweeper) ||
                   rewrite->revocations != engine->options.authority->revocations;
    enum rkv_status status =
        changed
            ? rkv_fail(error, RKV_CONDITION_FAILED, "the key has changed meanwhile")
            : rkv_disk_append_all(engine->options.disk, changes, RKV_COUNT(changes), ticket, error);
    rkv_partition_unlock(partition);
    if (status == RKV_OK && rkv_is_catalog_key(put->key))
        rkv_namespaces_recover(engine, put->value);
    return status;
}

void rkv_rewrite_end(struct rkv_rewrite *rewrite)
{
    struct rkv_engine *engine = rewrite->engine;
    struct rkv_partition *partition = rkv_partition_lock(&engine->cache, rewrite->observer.hash);
    rkv_observer_detach(engine->bins, &rewrite->observer);
    rkv_partition_unlock(partition);
}
