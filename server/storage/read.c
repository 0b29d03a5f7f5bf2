#include "server/storage/read.h"

#include "server/storage/guard.h"
#include "server/storage/lanes.h"
#include "server/storage/log_writer.h"
#include "server/storage/stored.h"
#include "server/storage/stream.h"

struct disk_read {
    struct rkv_disk *disk;
    struct rkv_disk_job *job;
    char *buffer;
    struct rkv_view view;
    struct rkv_txn txn;
    uint64_t now_ms;
    bool more;
};

static enum rkv_status take_snapshot(struct disk_read *reading, struct rkv_error *error)
{
    struct rkv_disk *disk = reading->disk;
    /* LMDB first, and under the lock: then all that it holds of any memtable, the view holds too,
     * and every memtable that the view lacks is wholly in it. */
    rkv_lock(rkv_stream_index_mutex(disk->stream));
    enum rkv_status status = rkv_txn_begin(&disk->tree, &reading->txn, error);
    uint64_t visible = rkv_log_writer_visible(disk->log_writer);
    if (status == RKV_OK)
        status = rkv_stream_view(disk->stream, visible, &reading->view, error);
    rkv_unlock(rkv_stream_index_mutex(disk->stream));
    rkv_lanes_await(disk->lanes, visible);
    return status;
}

/* Visits one key, given what the memtables say of it and what LMDB does; either may be NULL.
 * RKV_NOT_FOUND if between them it does not exist. */
static enum rkv_status visit(struct disk_read *reading, const struct rkv_effect *entry,
                             const struct rkv_stored *stored, struct rkv_error *error)
{
    struct rkv_disk_job *job = reading->job;
    const struct rkv_logged *put = entry ? entry->put : NULL;
    if ((entry && entry->latest->kind == RKV_CHANGE_DELETE) || (!put && !stored))
        return RKV_NOT_FOUND;
    struct rkv_disk_item item = {
        .key = entry ? rkv_logged_key(entry->latest) : stored->key,
        .version = entry ? entry->latest->version : stored->version,
        .expiry_ms = entry ? entry->latest->expiry_ms : stored->expiry_ms,
    };
    if ((item.expiry_ms && item.expiry_ms <= reading->now_ms && !job->with_expired) ||
        (job->kind == RKV_JOB_SCAN && job->after_key && rkv_bytes_equal(item.key, job->key)))
        return RKV_NOT_FOUND;

    struct rkv_bytes body = put ? rkv_logged_value(put) : stored->body;
    bool elsewhere = put ? put->flags & RKV_LOGGED_LONG : stored->elsewhere;
    item.value_bytes = elsewhere ? rkv_reference_in(body).bytes : body.size;
    bool gets_value = job->kind == RKV_JOB_GET && !job->head_only;
    enum rkv_status status = RKV_OK;
    if (item.value_bytes > RKV_INLINE_BYTES_MAX) {
        item.blob_id = rkv_reference_in(body).id;
    } else if (gets_value || job->with_values) {
        item.value = body;
        if (!put)
            status = rkv_stored_value(&reading->txn, stored, reading->buffer, &item.value, error);
    }
    if (status != RKV_OK)
        return status;
    void *guard = rkv_guard_suspend();
    reading->more = job->visit(job, &item);
    rkv_guard_resume(guard);
    return RKV_OK;
}

static enum rkv_status get(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    struct disk_read *reading = context;
    struct rkv_bytes key = reading->job->key;
    struct rkv_effect entry;
    struct rkv_stored stored;
    bool in_memtables = rkv_view_find(&reading->view, key, &entry);
    bool in_tree = false;
    if (!reading->view.flushed &&
        (!in_memtables || (!entry.put && entry.latest->kind == RKV_CHANGE_EXPIRY))) {
        enum rkv_status status = rkv_stored_seek(txn, key, &stored, error);
        if (status != RKV_OK && status != RKV_NOT_FOUND)
            return status;
        in_tree = status == RKV_OK && rkv_bytes_equal(stored.key, key);
    }
    return visit(reading, in_memtables ? &entry : NULL, in_tree ? &stored : NULL, error);
}

static enum rkv_status scan(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    struct disk_read *reading = context;
    struct rkv_view_cursor cursor;
    struct rkv_effect entry;
    struct rkv_stored stored;
    rkv_view_seek(&reading->view, reading->job->key, &cursor);
    bool in_memtables = rkv_view_next(&cursor, &entry);
    enum rkv_status tree = reading->view.flushed
                               ? RKV_NOT_FOUND
                               : rkv_stored_seek(txn, reading->job->key, &stored, error);
    while (tree == RKV_OK || (tree == RKV_NOT_FOUND && in_memtables)) {
        int order = !in_memtables    ? 1
                    : tree != RKV_OK ? -1
                                     : rkv_bytes_compare(rkv_logged_key(entry.latest), stored.key);
        enum rkv_status status =
            visit(reading, order <= 0 ? &entry : NULL, order >= 0 ? &stored : NULL, error);
        if (status != RKV_NOT_FOUND && (status != RKV_OK || !reading->more))
            return status;
        if (order <= 0)
            in_memtables = rkv_view_next(&cursor, &entry);
        if (order >= 0)
            tree = rkv_stored_next(txn, &stored, error);
    }
    return tree == RKV_NOT_FOUND ? RKV_OK : tree;
}

enum rkv_status rkv_read_job(struct rkv_disk *disk, struct rkv_disk_job *job, char *buffer,
                             struct rkv_error *error)
{
    bool is_get = job->kind == RKV_JOB_GET;
    /* A scan may start just past a longest key, which LMDB's limit of 511 bytes leaves room for. */
    if (job->key.size > RKV_KEY_BYTES_MAX + (is_get ? 0U : 1U) || (is_get && !job->key.size))
        return rkv_fail(error, RKV_INVALID, "a key has 1 to %d bytes, not %zu", RKV_KEY_BYTES_MAX,
                        job->key.size);
    struct disk_read reading = {
        .disk = disk, .job = job, .buffer = buffer, .now_ms = disk->options.now_ms()};
    enum rkv_status status = take_snapshot(&reading, error);
    if (status == RKV_OK)
        status = rkv_txn_run(&reading.txn, is_get ? get : scan, &reading, error);
    rkv_txn_end(&reading.txn);
    rkv_view_release(&reading.view);
    return status;
}
