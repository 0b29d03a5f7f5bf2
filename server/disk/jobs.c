/* Two pools of threads, so that long values never hold up gets. */
#include "server/disk/blob.h"
#include "server/disk/state.h"
#include "server/report.h"

static enum rkv_status write_blob(struct rkv_disk *disk, struct rkv_disk_job *job,
                                  struct rkv_error *error)
{
    job->blob = NULL;
    for (bool folded = false;; folded = true) {
        if (disk->failed)
            return rkv_fail(error, RKV_IO, "writes are refused since the disk failed: %s",
                            disk->failure.text);
        enum rkv_status status = rkv_blob_write(&disk->directory.blobs, disk->next_blob_id++,
                                                job->pieces, job->piece_count, &job->blob, error);
        if (status == RKV_OUTCOME_UNKNOWN) {
            rkv_disk_fail(disk, error);
            return RKV_IO;
        }
        if (status != RKV_FULL || folded)
            return status;
        /* Values that were deleted or overwritten may still be taking the room. */
        rkv_checkpoint_await(disk);
    }
}

struct search {
    struct rkv_disk_job job;
    bool in_use;
};

static bool compare_blob(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    RKV_CONTAINER(job, struct search, job)->in_use =
        item->value_bytes > RKV_INLINE_BYTES_MAX && item->blob_id == job->blob_id;
    return false;
}

static enum rkv_status copy_blob(struct rkv_disk *disk, const struct rkv_disk_job *job,
                                 char *buffer, struct rkv_error *error)
{
    enum rkv_status status =
        rkv_blob_read(&disk->directory.blobs, job->blob_id, job->pieces, job->piece_count, error);
    if (status != RKV_NOT_FOUND)
        return status;
    /* A checkpoint has removed the file, or else it is lost. */
    struct search search = {.job = {.kind = RKV_JOB_GET,
                                    .key = job->key,
                                    .head_only = true,
                                    .blob_id = job->blob_id,
                                    .visit = compare_blob}};
    status = rkv_read_job(disk, &search.job, buffer, error);
    return search.in_use ? RKV_CORRUPT : status == RKV_OK ? RKV_NOT_FOUND : status;
}

static void run_job(struct rkv_disk *disk, struct rkv_disk_job *job, char *buffer)
{
    struct rkv_error error;
    error.text[0] = '\0';
    enum rkv_status status;
    if (job->kind == RKV_JOB_WRITE_BLOB)
        status = write_blob(disk, job, &error);
    else if (job->kind == RKV_JOB_COPY_BLOB)
        status = copy_blob(disk, job, buffer, &error);
    else
        status = rkv_read_job(disk, job, buffer, &error);
    if (status == RKV_CORRUPT) {
        disk->damaged_reads++;
        rkv_report(RKV_WARNING, "%s", error.text);
    }
    job->done(job, status, status == RKV_OK || status == RKV_NOT_FOUND ? "" : error.text);
}

static void *work(void *argument)
{
    struct rkv_pool *pool = argument;
    char buffer[RKV_INLINE_BYTES_MAX];
    rkv_lock(&pool->mutex);
    for (;;) {
        struct rkv_list *blob = rkv_list_take(&pool->released_blobs);
        struct rkv_list *job = blob ? NULL : rkv_list_take(&pool->jobs);
        if (!blob && !job) {
            if (pool->stopping)
                break;
            rkv_wait(&pool->work, &pool->mutex);
            continue;
        }
        rkv_unlock(&pool->mutex);
        if (blob)
            rkv_blob_free(&pool->disk->directory.blobs, RKV_CONTAINER(blob, struct rkv_blob, node));
        else
            run_job(pool->disk, RKV_CONTAINER(job, struct rkv_disk_job, node), buffer);
        rkv_lock(&pool->mutex);
    }
    rkv_unlock(&pool->mutex);
    return NULL;
}

static void enqueue(struct rkv_pool *pool, struct rkv_list *queue, struct rkv_list *node)
{
    rkv_lock(&pool->mutex);
    rkv_list_append(queue, node);
    rkv_unlock(&pool->mutex);
    rkv_wake_one(&pool->work);
}

void rkv_disk_start(struct rkv_disk *disk, struct rkv_disk_job *job)
{
    if (job->kind == RKV_JOB_CHECKPOINT) {
        rkv_lock(&disk->mutex);
        rkv_list_append(&disk->checkpoint_jobs, &job->node);
        rkv_checkpoint_request(disk);
        rkv_unlock(&disk->mutex);
        return;
    }
    bool reads = job->kind == RKV_JOB_GET || job->kind == RKV_JOB_SCAN;
    struct rkv_pool *pool = reads ? &disk->readers : &disk->blob_workers;
    enqueue(pool, &pool->jobs, &job->node);
}

void rkv_blob_release(struct rkv_disk *disk, struct rkv_blob *blob)
{
    /* Removing its file would wait for the disk. */
    if (blob)
        enqueue(&disk->blob_workers, &disk->blob_workers.released_blobs, &blob->node);
}

void rkv_pool_init(struct rkv_pool *pool, struct rkv_disk *disk)
{
    pool->disk = disk;
    rkv_mutex_init(&pool->mutex);
    rkv_condition_init(&pool->work);
    rkv_list_init(&pool->jobs);
    rkv_list_init(&pool->released_blobs);
}

enum rkv_status rkv_pool_start(struct rkv_pool *pool, const char *name, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; i < RKV_POOL_THREADS && status == RKV_OK; i++)
        status = rkv_thread_start(&pool->threads[i], name, work, pool, error);
    return status;
}

void rkv_pool_stop(struct rkv_pool *pool)
{
    rkv_lock(&pool->mutex);
    pool->stopping = true;
    rkv_wake_all(&pool->work);
    rkv_unlock(&pool->mutex);
    for (size_t i = 0; i < RKV_POOL_THREADS; i++)
        rkv_thread_join(&pool->threads[i]);
}
