#include "server/storage/get.h"

#include "server/runtime/report.h"
#include "server/storage/blob.h"

void rkv_job_end(struct rkv_disk *disk, struct rkv_disk_job *job, enum rkv_status status,
                 const struct rkv_error *error)
{
    if (status == RKV_CORRUPT) {
        disk->counts.damaged_reads++;
        rkv_report(RKV_WARNING, "%s", error->text);
        bool reads_value =
            job->kind == RKV_JOB_READ_BLOB || (job->kind == RKV_JOB_GET && !job->head_only);
        if (reads_value && !job->unaided &&
            rkv_disk_tell_of_damage(disk, job->key, job->impatient ? NULL : job, error->text))
            return;
    }
    job->done(job, status, status == RKV_OK || status == RKV_NOT_FOUND ? "" : error->text);
}

/* ---- Gets */

bool rkv_gets_advance(struct rkv_getter *getter, bool wait)
{
    struct rkv_range_read *read = rkv_range_next(&getter->reader, wait);
    if (!read)
        return false;
    size_t slot = (size_t)(read - getter->reader.reads);
    struct rkv_disk_job *job = getter->waiting[slot].job;
    struct rkv_disk_item *item = &getter->waiting[slot].item;
    struct rkv_error error;
    enum rkv_status status = rkv_range_value(read, getter->waiting[slot].sum, &item->value, &error);
    rkv_segment_release(read->segment);
    read->segment = NULL;
    if (status == RKV_OK)
        job->visit(job, item);
    else if (status == RKV_CORRUPT)
        rkv_fail_for_key(&error, job->key);
    rkv_job_end(getter->disk, job, status, &error);
    return true;
}

/* It takes the hold of the segment. */
static enum rkv_status start_read(struct rkv_getter *getter, struct rkv_disk_job *job,
                                  const struct rkv_resolved *found, struct rkv_segment *segment,
                                  struct rkv_error *error)
{
    const struct rkv_extent *extent = &found->stored.reference.extent;
    size_t slot = 0;
    while (getter->reader.reads[slot].segment)
        slot++;
    enum rkv_status status;
    while ((status = rkv_range_start(&getter->reader, &getter->reader.reads[slot], segment,
                                     extent->offset, extent->bytes, error)) == RKV_BUSY)
        rkv_gets_advance(getter, true);
    getter->waiting[slot].job = job;
    getter->waiting[slot].item = rkv_resolved_item(found);
    getter->waiting[slot].sum = found->stored.value_sum;
    if (status != RKV_OK)
        rkv_segment_release(segment);
    return status == RKV_CORRUPT ? rkv_fail_for_key(error, job->key) : status;
}

/* Returns false if it needs a newer snapshot, which it does not on its `last_try`. */
static bool start_get(struct rkv_getter *getter, struct rkv_disk_snapshot *snapshot,
                      struct rkv_disk_job *job, bool last_try)
{
    struct rkv_error error;
    struct rkv_resolved found;
    enum rkv_status status = rkv_disk_snapshot_find(snapshot, job->key, &found, &error);
    if (status == RKV_OK && rkv_disk_snapshot_hides(snapshot, job, &found))
        status = RKV_NOT_FOUND;
    if (status == RKV_OK && !job->head_only)
        status = rkv_disk_snapshot_verify(snapshot, &found, &error);
    bool reads = status == RKV_OK && !job->head_only && found.stored.form == RKV_FORM_EXTENT;
    if (reads || (status == RKV_OK && job->keeps_blob && found.stored.form == RKV_FORM_LONG)) {
        struct rkv_extent extent = found.stored.reference.extent;
        struct rkv_segment *segment = rkv_segment_hold(snapshot->store->segments, extent.segment);
        if (!segment && !last_try)
            return false;
        if (!segment)
            status = rkv_fail_for_segment(&error, extent);
        else if (reads && (status = start_read(getter, job, &found, segment, &error)) == RKV_OK)
            return true;
        else if (!reads && !(job->blob = rkv_blob_keep(segment)))
            status = rkv_fail(&error, RKV_NO_RESOURCES, "no memory to read a long value");
    }
    if (status == RKV_OK) {
        struct rkv_disk_item item = rkv_resolved_item(&found);
        item.value = job->head_only ? item.value : found.stored.value;
        job->visit(job, &item);
    }
    rkv_job_end(getter->disk, job, status, &error);
    return true;
}

void rkv_gets_start(struct rkv_getter *getter, struct rkv_disk_job **jobs, size_t count)
{
    struct rkv_disk *disk = getter->disk;
    for (unsigned tries = 1; count; tries++) {
        uint32_t trees = 0;
        for (size_t i = 0; i < count; i++)
            trees |= rkv_tree_bit(&disk->store, jobs[i]->key);
        struct rkv_error error;
        struct rkv_disk_snapshot snapshot;
        enum rkv_status status = rkv_disk_snapshot_take(disk, trees, &snapshot, &error);
        size_t left = 0;
        for (size_t i = 0; i < count; i++)
            if (status != RKV_OK)
                rkv_job_end(disk, jobs[i], status, &error);
            else if (!start_get(getter, &snapshot, jobs[i], tries == RKV_SNAPSHOTS_MAX))
                jobs[left++] = jobs[i];
        rkv_disk_snapshot_release(&snapshot);
        count = left;
    }
}

/* ---- Long values */

struct blob_read {
    struct rkv_block_read blocks;
    struct rkv_disk *disk;
    struct rkv_disk_job *job;
};

static void end_blob_read(struct rkv_block_read *blocks)
{
    struct blob_read *read = RKV_CONTAINER(blocks, struct blob_read, blocks);
    rkv_segment_release(blocks->segment);
    if (blocks->status == RKV_CORRUPT)
        rkv_fail_for_key(&blocks->error, read->job->key);
    rkv_job_end(read->disk, read->job, blocks->status, &blocks->error);
}

/* If the key still has this value, reads what was appended to it, and sees where the rest is now.
 */
static enum rkv_status consult_key(struct blob_read *read, uint64_t appended_bytes)
{
    struct rkv_block_read *blocks = &read->blocks;
    const struct rkv_disk_job *job = read->job;
    uint64_t offset = blocks->offset + blocks->bytes;
    struct rkv_disk_snapshot snapshot;
    struct rkv_resolved found;
    enum rkv_status status = rkv_disk_snapshot_take(
        read->disk, rkv_tree_bit(&read->disk->store, job->key), &snapshot, &blocks->error);
    if (status == RKV_OK)
        status = rkv_disk_snapshot_find(&snapshot, job->key, &found, &blocks->error);
    if (status == RKV_OK &&
        (found.stored.form != RKV_FORM_LONG || found.stored.reference.id != job->reference.id ||
         found.stored.reference.extent.bytes != job->reference.extent.bytes ||
         found.value_bytes < offset + appended_bytes))
        status = RKV_NOT_FOUND;
    if (status == RKV_OK && appended_bytes) {
        struct rkv_piece_source pieces = rkv_disk_snapshot_pieces(&snapshot, job->key);
        struct rkv_scatter to = blocks->to;
        rkv_scatter_put(&to, (struct rkv_bytes){NULL, blocks->bytes});
        status = rkv_appended_read(&snapshot.view, &found, &pieces, offset, appended_bytes, to,
                                   &blocks->error);
    }
    if (status == RKV_OK && !blocks->segment)
        blocks->reference = found.stored.reference;
    rkv_disk_snapshot_release(&snapshot);
    return status;
}

static enum rkv_status prepare_blob_read(struct blob_read *read)
{
    struct rkv_block_read *blocks = &read->blocks;
    const struct rkv_disk_job *job = read->job;
    uint64_t bytes = rkv_pieces_bytes(job->pieces, job->piece_count);
    *blocks = (struct rkv_block_read){
        .reference = job->reference,
        .offset = job->offset,
        .bytes = rkv_min(bytes, rkv_minus(job->reference.extent.bytes, job->offset)),
        .to = {job->pieces, 0},
        .done = end_blob_read,
    };
    uint64_t appended_bytes = bytes - blocks->bytes;
    for (unsigned tries = 0; tries < RKV_SNAPSHOTS_MAX; tries++, appended_bytes = 0) {
        if (!blocks->segment)
            blocks->segment =
                rkv_segment_hold(read->disk->store.segments, blocks->reference.extent.segment);
        if (blocks->segment && !appended_bytes)
            return RKV_OK;
        enum rkv_status status = consult_key(read, appended_bytes);
        if (status != RKV_OK)
            return status;
    }
    return rkv_fail_for_segment(&blocks->error, blocks->reference.extent);
}

void rkv_blob_reads_run(struct rkv_getter *getter, struct rkv_disk_job *const *jobs, size_t count)
{
    struct blob_read reads[RKV_BLOB_READS_MAX];
    struct rkv_block_read *ready[RKV_BLOB_READS_MAX];
    size_t ready_count = 0;
    for (size_t i = 0; i < count; i++) {
        reads[i].disk = getter->disk;
        reads[i].job = jobs[i];
        enum rkv_status status = prepare_blob_read(&reads[i]);
        reads[i].blocks.status = status;
        if (status == RKV_OK)
            ready[ready_count++] = &reads[i].blocks;
        else
            end_blob_read(&reads[i].blocks);
    }
    rkv_blocks_read(&getter->reader, ready, ready_count);
}
