#include "server/storage/jobs.h"

#include <errno.h>
#include <sys/random.h>

#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/blob.h"
#include "server/storage/checkpointer.h"
#include "server/storage/health.h"
#include "server/storage/read.h"

/* A pool has a thread for each lane. Any of both pools' may hold one of LMDB's 126 readers. */
#define POOL_THREADS_MIN 4
#define POOL_THREADS_MAX 56

struct job_pool {
    RKV_APART struct rkv_disk *disk;
    pthread_mutex_t mutex;
    pthread_cond_t work;
    struct rkv_list jobs, released_blobs;
    bool stopping;
    struct rkv_thread threads[POOL_THREADS_MAX];
};

struct rkv_disk_jobs {
    struct job_pool readers, blob_workers;
    _Atomic uint64_t next_blob_id;
};

static void end_awaited(struct rkv_disk_job *job, enum rkv_status status, const char *cause)
{
    struct rkv_awaited_job *awaited = RKV_CONTAINER(job, struct rkv_awaited_job, job);
    awaited->status = *cause ? rkv_fail(awaited->error, status, "%s", cause) : status;
    RKV_ASSERT(sem_post(&awaited->ended) == 0);
}

enum rkv_status rkv_jobs_run(struct rkv_disk *disk, struct rkv_awaited_job *awaited,
                             struct rkv_error *error)
{
    awaited->job.done = end_awaited;
    awaited->error = error;
    RKV_ASSERT(sem_init(&awaited->ended, 0, 0) == 0);
    rkv_disk_start(disk, &awaited->job);
    while (sem_wait(&awaited->ended) != 0)
        RKV_ASSERT(errno == EINTR);
    RKV_ASSERT(sem_destroy(&awaited->ended) == 0);
    return awaited->status;
}

static enum rkv_status write_blob(struct rkv_disk *disk, struct rkv_disk_job *job,
                                  struct rkv_error *error)
{
    job->blob = NULL;
    for (bool checkpointed = false;; checkpointed = true) {
        enum rkv_status status = rkv_health_check(disk->health, error);
        if (status == RKV_OK)
            status = rkv_blob_write(&disk->directory.blobs, disk->jobs->next_blob_id++, job->pieces,
                                    job->piece_count, &job->blob, error);
        if (status == RKV_OUTCOME_UNKNOWN) {
            rkv_health_fail(disk->health, error);
            return RKV_IO;
        }
        if (status != RKV_FULL || checkpointed)
            return status;
        /* Values that were deleted or overwritten may still be taking the room. If the checkpoint
         * fails, so does the second try. */
        (void)rkv_jobs_run(disk, &(struct rkv_awaited_job){.job.kind = RKV_JOB_CHECKPOINT}, NULL);
    }
}

struct blob_search {
    struct rkv_disk_job job;
    bool in_use;
};

static bool compare_blob(struct rkv_disk_job *job, const struct rkv_disk_item *item)
{
    RKV_CONTAINER(job, struct blob_search, job)->in_use =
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
    struct blob_search search = {.job = {.kind = RKV_JOB_GET,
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
        disk->counts.damaged_reads++;
        rkv_report(RKV_WARNING, "%s", error.text);
    }
    job->done(job, status, status == RKV_OK || status == RKV_NOT_FOUND ? "" : error.text);
}

static void *work(void *argument)
{
    struct job_pool *pool = argument;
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

static void enqueue(struct job_pool *pool, struct rkv_list *queue, struct rkv_list *node)
{
    rkv_lock(&pool->mutex);
    rkv_list_append(queue, node);
    rkv_unlock(&pool->mutex);
    rkv_wake_one(&pool->work);
}

void rkv_disk_start(struct rkv_disk *disk, struct rkv_disk_job *job)
{
    bool reads = job->kind == RKV_JOB_GET || job->kind == RKV_JOB_SCAN;
    struct job_pool *pool = reads ? &disk->jobs->readers : &disk->jobs->blob_workers;
    if (job->kind == RKV_JOB_CHECKPOINT)
        rkv_checkpointer_request(disk->checkpointer, job);
    else
        enqueue(pool, &pool->jobs, &job->node);
}

void rkv_blob_release(struct rkv_disk *disk, struct rkv_blob *blob)
{
    struct job_pool *pool = &disk->jobs->blob_workers;
    if (blob && blob->unclaimed) /* removing its file waits for the disk */
        enqueue(pool, &pool->released_blobs, &blob->node);
    else
        rkv_blob_free(&disk->directory.blobs, blob);
}

static enum rkv_status start_pool(struct job_pool *pool, struct rkv_disk *disk, const char *name,
                                  struct rkv_error *error)
{
    pool->disk = disk;
    rkv_mutex_init(&pool->mutex);
    rkv_condition_init(&pool->work);
    rkv_list_init(&pool->jobs);
    rkv_list_init(&pool->released_blobs);
    uint64_t count = rkv_min(rkv_max(disk->options.lanes, POOL_THREADS_MIN), POOL_THREADS_MAX);
    enum rkv_status status = RKV_OK;
    for (size_t i = 0; i < count && status == RKV_OK; i++)
        status = rkv_thread_start(&pool->threads[i], name, work, pool, error);
    return status;
}

static void stop_pool(struct job_pool *pool)
{
    if (!pool->disk)
        return;
    rkv_lock(&pool->mutex);
    pool->stopping = true;
    rkv_wake_all(&pool->work);
    rkv_unlock(&pool->mutex);
    for (size_t i = 0; i < POOL_THREADS_MAX; i++)
        rkv_thread_join(&pool->threads[i]);
}

enum rkv_status rkv_jobs_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_disk_jobs *jobs = disk->jobs = rkv_part_allocate(sizeof *jobs, error);
    if (!jobs)
        return RKV_NO_RESOURCES;
    uint64_t first_id;
    if (getrandom(&first_id, sizeof first_id, 0) != sizeof first_id)
        return rkv_fail_errno(error, RKV_IO, errno, "get random bytes");
    jobs->next_blob_id = first_id;
    enum rkv_status status = start_pool(&jobs->readers, disk, "rkv-read", error);
    return status == RKV_OK ? start_pool(&jobs->blob_workers, disk, "rkv-blob", error) : status;
}

void rkv_jobs_close(struct rkv_disk_jobs *jobs)
{
    if (!jobs)
        return;
    stop_pool(&jobs->readers);
    stop_pool(&jobs->blob_workers);
    free(jobs);
}
