#include "server/engine/handover.h"

#include "server/engine/commit.h"
#include "server/engine/namespaces.h"

bool rkv_engine_dismiss_readers(struct rkv_engine *engine)
{
    return !engine->options.authority || rkv_authority_dismiss_readers(engine->options.authority);
}

/* A one-sided reader would notice neither of these. */
static bool changes_all_keys(const struct rkv_change *change)
{
    return change->kind == RKV_CHANGE_FLUSH || rkv_is_catalog_key(change->key);
}

/* Keys that come from another shard may be older than this server's last flush, and would count as
 * gone. False until nothing is left of that flush. None is pending, since a move refuses
 * flushes, and begins with a scan, which waits for all earlier commits. */
static bool forget_flush(struct rkv_engine *engine)
{
    if (rkv_sweep_is_running(engine->sweeper))
        return false;
    for (unsigned i = 0; i < engine->cache.partition_count; i++) {
        struct rkv_partition *partition = rkv_partition_lock(&engine->cache, i);
        rkv_loads_outdate(engine->bins, i);
        partition->flush_version = 0;
        rkv_partition_unlock(partition);
    }
    return true;
}

static enum rkv_status make_way(struct rkv_engine *engine, const struct rkv_change *changes,
                                size_t count, struct rkv_error *error)
{
    if (rkv_engine_has_former_readers(engine))
        return rkv_fail(error, RKV_BUSY, "clients of its time as a primary may still be reading");
    for (const struct rkv_change *change = changes; change < changes + count; change++) {
        if (changes_all_keys(change) && !rkv_engine_dismiss_readers(engine))
            return rkv_fail(error, RKV_BUSY, "clients are still reading from this replica");
        uint64_t flushed = engine->cache.partitions->flush_version;
        if (flushed && change->key.size && change->keeps_version && change->version <= flushed &&
            !forget_flush(engine))
            return rkv_fail(error, RKV_BUSY, "a flush is being swept");
    }
    return RKV_OK;
}

enum rkv_status rkv_engine_apply(struct rkv_engine *engine, const struct rkv_change *changes,
                                 size_t count, uint64_t *end, struct rkv_error *error)
{
    struct rkv_commit commit;
    rkv_commit_begin(&commit, engine, RKV_ORIGIN_COPY, engine->options.lanes - 1);
    commit.changes = changes;
    commit.change_count = count;
    enum rkv_status status = make_way(engine, changes, count, error);
    if (status == RKV_OK)
        status = rkv_commit(&commit, error);
    if (status != RKV_OK)
        return status;
    *end = commit.ticket.end;
    rkv_namespaces_follow(engine, changes, count);
    return RKV_OK;
}
