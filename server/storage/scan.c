#include "server/storage/scan.h"

struct merged_scan {
    struct rkv_scanner *scanner;
    struct rkv_range_reader *reader;
    struct rkv_disk_snapshot *snapshot;
    struct rkv_disk_job *job;
    struct rkv_bytes from;
    bool after_from;
    bool may_resume;     /* from a newer snapshot, if a segment has been dropped */
    uint32_t live_trees; /* a bit for each whose cursor is on a key */
    size_t found, visited;
    bool stopped; /* by the job, or by `status` */
    enum rkv_status status;
    struct rkv_error *error;
    const struct rkv_disk *disk; /* to tell of damage, or NULL */
};

/* ---- Values */

static void await_read(struct merged_scan *scan)
{
    struct rkv_range_read *read = rkv_range_next(scan->reader, true);
    struct rkv_scanned_key *key = read->context;
    struct rkv_stored *stored = &key->resolved.stored;
    key->status = rkv_range_value(read, stored->value_sum, &stored->value, &key->error);
    key->reading = false;
    if (key->status == RKV_CORRUPT)
        rkv_fail_for_key(&key->error, key->resolved.key);
    rkv_segment_release(read->segment);
    read->segment = NULL;
}

/* A damaged value does not end the scan, since the keys after it are as good as any. */
static void visit_oldest(struct merged_scan *scan)
{
    struct rkv_scanned_key *key = &scan->scanner->ahead[scan->visited++ % RKV_IO_DEPTH];
    while (key->reading)
        await_read(scan);
    if (scan->stopped)
        return;
    struct rkv_disk_item item = rkv_resolved_item(&key->resolved);
    if (key->status == RKV_CORRUPT)
        item.damage = key->error.text;
    else if (key->status != RKV_OK)
        scan->status = rkv_fail(scan->error, key->status, "%s", key->error.text);
    else if (scan->job->with_values)
        item.value = key->resolved.stored.value;
    if (item.damage && scan->disk)
        rkv_disk_tell_of_damage(scan->disk, item.key, NULL, item.damage);
    scan->stopped = scan->status != RKV_OK || !scan->job->visit(scan->job, &item);
}

/* RKV_NOT_FOUND if its segment has been dropped. */
static enum rkv_status start_read(struct merged_scan *scan, struct rkv_scanned_key *key)
{
    struct rkv_range_read *read = &scan->reader->reads[key - scan->scanner->ahead];
    struct rkv_extent extent = key->resolved.stored.reference.extent;
    struct rkv_segment *segment = rkv_segment_hold(scan->snapshot->store->segments, extent.segment);
    if (!segment && scan->may_resume)
        return RKV_NOT_FOUND;
    enum rkv_status status = segment ? RKV_OK : rkv_fail_for_segment(&key->error, extent);
    while (segment && (status = rkv_range_start(scan->reader, read, segment, extent.offset,
                                                extent.bytes, &key->error)) == RKV_BUSY)
        await_read(scan);
    read->context = key;
    key->reading = status == RKV_OK;
    if (status != RKV_OK)
        rkv_segment_release(segment);
    return status == RKV_CORRUPT ? rkv_fail_for_key(&key->error, key->resolved.key) : status;
}

/* Returns whether to go on. */
static bool take_key(struct merged_scan *scan, const struct rkv_resolved *resolved)
{
    struct rkv_scanned_key *key = &scan->scanner->ahead[scan->found % RKV_IO_DEPTH];
    rkv_copy(key->key, resolved->key);
    key->resolved = *resolved;
    key->resolved.key.data = key->key;
    key->reading = false;
    key->status = !scan->job->with_values ? RKV_OK
                  : resolved->stored.form == RKV_FORM_EXTENT
                      ? start_read(scan, key)
                      : rkv_disk_snapshot_verify(scan->snapshot, resolved, &key->error);
    if (key->status == RKV_NOT_FOUND) {
        rkv_copy(scan->scanner->resume, resolved->key);
        scan->scanner->resume_bytes = resolved->key.size;
        return false;
    }
    scan->found++;
    /* A short scan should not read much that it will never visit. */
    size_t ahead = rkv_min(4 + scan->visited, RKV_IO_DEPTH);
    while (scan->found - scan->visited >= (scan->reader->running ? ahead : 1))
        visit_oldest(scan);
    return !scan->stopped;
}

/* ---- Keys */

struct tree_move {
    struct rkv_key_cursor *cursor;
    const struct rkv_bytes *from; /* NULL for the next */
};

static enum rkv_status move_cursor(struct rkv_txn *txn, void *context, struct rkv_error *error)
{
    const struct tree_move *move = context;
    return move->from ? rkv_stored_seek(txn, move->cursor, *move->from, error)
                      : rkv_stored_next(txn, move->cursor, error);
}

static enum rkv_status move_tree(struct merged_scan *scan, unsigned tree,
                                 const struct rkv_bytes *from, struct rkv_error *error)
{
    struct tree_move move = {&scan->scanner->cursors[tree], from};
    enum rkv_status status = rkv_txn_run(&scan->snapshot->txns[tree], move_cursor, &move, error);
    scan->live_trees = (scan->live_trees & ~(1U << tree)) | (status == RKV_OK ? 1U << tree : 0);
    return status == RKV_NOT_FOUND ? RKV_OK : status;
}

/* NULL when all have ended. */
static const struct rkv_key_cursor *least_tree(const struct merged_scan *scan)
{
    const struct rkv_key_cursor *least = NULL;
    for (uint32_t left = scan->live_trees; left; left &= left - 1) {
        const struct rkv_key_cursor *cursor = &scan->scanner->cursors[__builtin_ctz(left)];
        if (!least || rkv_bytes_compare(cursor->key, least->key) < 0)
            least = cursor;
    }
    return least;
}

static enum rkv_status merge(struct merged_scan *scan, struct rkv_error *error)
{
    const struct rkv_view *view = &scan->snapshot->view;
    const struct rkv_disk_job *job = scan->job;
    enum rkv_status status = RKV_OK;
    for (unsigned i = 0;
         i < scan->snapshot->store->manifest.trees && !view->flushed && status == RKV_OK; i++)
        status = move_tree(scan, i, &scan->from, error);
    struct rkv_view_cursor cursor;
    struct rkv_effect effect;
    rkv_view_seek(view, scan->from, &cursor);
    for (bool recent = rkv_view_next(&cursor, &effect); status == RKV_OK;) {
        const struct rkv_key_cursor *least = least_tree(scan);
        if (!least && !recent)
            break;
        int order = !recent  ? 1
                    : !least ? -1
                             : rkv_bytes_compare(rkv_logged_key(effect.latest), least->key);
        struct rkv_bytes key = order <= 0 ? rkv_logged_key(effect.latest) : least->key;
        /* Here and not in visit(), since any number of keys beyond may be deleted or expired. */
        if (job->before.size && rkv_bytes_compare(key, job->before) >= 0)
            break;
        struct rkv_resolved resolved;
        if (rkv_resolve(view, key, order <= 0 ? &effect : NULL, order >= 0 ? &least->stored : NULL,
                        &resolved) &&
            !rkv_disk_snapshot_hides(scan->snapshot, job, &resolved) &&
            !(scan->after_from && rkv_bytes_equal(key, scan->from)) && !take_key(scan, &resolved))
            break;
        if (order <= 0)
            recent = rkv_view_next(&cursor, &effect);
        if (order >= 0)
            status = move_tree(scan, (unsigned)(least - scan->scanner->cursors), NULL, error);
    }
    return status;
}

static enum rkv_status run(struct merged_scan *scan)
{
    struct rkv_error error;
    scan->scanner->resume_bytes = 0;
    enum rkv_status status = merge(scan, &error);
    while (scan->visited < scan->found)
        visit_oldest(scan);
    if (scan->stopped)
        return scan->status;
    return status == RKV_OK ? RKV_OK : rkv_fail(scan->error, status, "%s", error.text);
}

enum rkv_status rkv_scan_snapshot(struct rkv_scanner *scanner, struct rkv_range_reader *reader,
                                  struct rkv_disk_snapshot *snapshot, struct rkv_disk_job *job,
                                  struct rkv_error *error)
{
    return run(&(struct merged_scan){scanner, reader, snapshot, job, job->key, job->after_key,
                                     .error = error});
}

enum rkv_status rkv_scan_job(struct rkv_scanner *scanner, struct rkv_range_reader *reader,
                             struct rkv_disk *disk, struct rkv_disk_job *job,
                             struct rkv_error *error)
{
    if (job->key.size > RKV_KEY_BYTES_MAX)
        return rkv_fail(error, RKV_INVALID, "a key has 1 to %d bytes, not %zu", RKV_KEY_BYTES_MAX,
                        job->key.size);
    uint8_t from[RKV_KEY_BYTES_MAX];
    struct rkv_disk_snapshot snapshot;
    struct merged_scan scan = {scanner,  reader,         &snapshot,     job,
                               job->key, job->after_key, .error = error};
    scan.disk = job->unaided ? NULL : disk;
    for (unsigned tries = 1;; tries++) {
        scan.may_resume = tries < RKV_SNAPSHOTS_MAX;
        scan.live_trees = 0;
        enum rkv_status status = rkv_disk_snapshot_take(disk, RKV_ALL_TREES, &snapshot, error);
        if (status == RKV_OK)
            status = run(&scan);
        rkv_disk_snapshot_release(&snapshot);
        if (status != RKV_OK || scan.stopped || !scanner->resume_bytes)
            return status;
        /* Only a key that it cannot get past counts against it. */
        if (!rkv_bytes_equal(scan.from, (struct rkv_bytes){scanner->resume, scanner->resume_bytes}))
            tries = 0;
        memcpy(from, scanner->resume, scanner->resume_bytes);
        scan.from = (struct rkv_bytes){from, scanner->resume_bytes};
        scan.after_from = false;
    }
}
