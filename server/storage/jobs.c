#include "server/storage/jobs.h"

#include <errno.h>
#include <sys/resource.h>

#include "common/base/clock.h"
#include "server/runtime/thread.h"
#include "server/storage/archive.h"
#include "server/storage/blob.h"
#include "server/storage/checkpointer.h"
#include "server/storage/collector.h"
#include "server/storage/get.h"
#include "server/storage/scan.h"

#define WRITES_PER_ROUND_MAX 64
#define READ_ROUND_BYTES RKV_MIB

/* A lookup that takes this long may have waited for a page of the index. If one has, then for a
 * while each thread takes one get at a time, so that such waits overlap. */
#define SLOW_LOOKUP_NS (20 * RKV_NS_PER_US)
#define FAULTING_NS (100 * RKV_NS_PER_MS)

struct pool_thread {
    struct job_pool *pool;
    struct rkv_thread thread;
    struct rkv_getter getter;
    struct rkv_scanner *scanner; /* a reader's */
    struct rkv_packer packer;    /* the other pool's */
    bool attentive;
    long major_faults;
};

/* Waking a thread costs more than a get. So none is woken while another is attentive: it will look
 * at the queue again before it does anything that takes long. */
struct job_pool {
    RKV_APART struct rkv_disk *disk;
    pthread_mutex_t mutex;
    pthread_cond_t work;
    struct rkv_list jobs;
    unsigned attentive, asleep, wakings;
    bool stopping;
    atomic_bool making_room; /* one of its threads awaits a checkpoint */
    _Atomic uint64_t faulting_until_ns;
    unsigned thread_count;
    struct pool_thread *threads;
};

struct rkv_disk_jobs {
    struct job_pool readers, blob_workers;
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

/* ---- The queue. Its mutex is held. */

/* NULL if there is none. */
static struct rkv_disk_job *first_job(const struct job_pool *pool)
{
    return rkv_list_empty(&pool->jobs) ? NULL
                                       : RKV_CONTAINER(pool->jobs.next, struct rkv_disk_job, node);
}

/* Returns whether the caller must signal `work`, once it has dropped the mutex. */
static bool choose_thread(struct job_pool *pool)
{
    if (pool->attentive || !pool->asleep || !first_job(pool))
        return false;
    pool->asleep--;
    pool->wakings++;
    pool->attentive++;
    return true;
}

static void set_attentive(struct pool_thread *thread, bool attentive)
{
    thread->pool->attentive += (unsigned)attentive - (unsigned)thread->attentive;
    thread->attentive = attentive;
}

/* Drops the mutex, and sees that someone comes for the jobs that are left. */
static void leave_queue(struct pool_thread *thread, bool attentive)
{
    struct job_pool *pool = thread->pool;
    set_attentive(thread, attentive && !first_job(pool));
    bool wakes = choose_thread(pool);
    rkv_unlock(&pool->mutex);
    if (wakes)
        rkv_wake_one(&pool->work);
}

/* Returns false once the pool is stopping, and has none. */
static bool await_job(struct pool_thread *thread)
{
    struct job_pool *pool = thread->pool;
    while (!first_job(pool) && !pool->stopping) {
        set_attentive(thread, false);
        pool->asleep++;
        while (!pool->wakings && !pool->stopping)
            rkv_wait(&pool->work, &pool->mutex);
        thread->attentive = pool->wakings;
        pool->asleep -= !pool->wakings;
        pool->wakings -= thread->attentive;
    }
    return first_job(pool);
}

/* Takes jobs of the first one's kind: it, and more while their pieces stay within `bytes_max`. */
static size_t take_alike(struct job_pool *pool, struct rkv_disk_job **jobs, size_t count_max,
                         uint64_t bytes_max)
{
    size_t count = 0;
    uint64_t bytes = 0;
    for (struct rkv_disk_job *job; count < count_max && (job = first_job(pool));) {
        bytes += rkv_pieces_bytes(job->pieces, job->piece_count);
        if (count && (job->kind != jobs[0]->kind || bytes > bytes_max))
            break;
        rkv_list_remove(&job->node);
        jobs[count++] = job;
    }
    return count;
}

void rkv_disk_start(struct rkv_disk *disk, struct rkv_disk_job *job)
{
    if (job->kind == RKV_JOB_CHECKPOINT) {
        rkv_checkpointer_request(disk->checkpointer, job);
        return;
    }
    uint64_t bytes =
        job->kind == RKV_JOB_WRITE_BLOB ? rkv_pieces_bytes(job->pieces, job->piece_count) : 0;
    if (job->kind == RKV_JOB_WRITE_BLOB &&
        (bytes <= RKV_INLINE_BYTES_MAX || bytes > RKV_VALUE_BYTES_MAX ||
         job->key.size - 1 >= RKV_KEY_BYTES_MAX)) {
        job->done(job, RKV_INVALID, "a long value or its key has an impossible length");
        return;
    }
    bool reads = job->kind == RKV_JOB_GET || job->kind == RKV_JOB_SCAN;
    struct job_pool *pool = reads ? &disk->jobs->readers : &disk->jobs->blob_workers;
    rkv_lock(&pool->mutex);
    rkv_list_append(&pool->jobs, &job->node);
    bool wakes = choose_thread(pool);
    rkv_unlock(&pool->mutex);
    if (wakes)
        rkv_wake_one(&pool->work);
}

/* ---- Gets and scans */

static void start_gets(struct pool_thread *thread, struct rkv_disk_job **jobs, size_t count,
                       uint64_t began_ns)
{
    rkv_gets_start(&thread->getter, jobs, count);
    uint64_t ended_ns = rkv_now_ns();
    struct rusage usage;
    if (ended_ns - began_ns < count * SLOW_LOOKUP_NS || getrusage(RUSAGE_THREAD, &usage) != 0)
        return;
    if (usage.ru_majflt != thread->major_faults)
        thread->pool->faulting_until_ns = ended_ns + FAULTING_NS;
    thread->major_faults = usage.ru_majflt;
}

static void *run_reader(void *argument)
{
    struct pool_thread *thread = argument;
    struct job_pool *pool = thread->pool;
    struct rkv_range_reader *reader = &thread->getter.reader;
    for (bool moved = false;;) {
        uint64_t now_ns = rkv_now_ns();
        bool overlaps = rkv_io_has_ring(reader->io) && now_ns >= pool->faulting_until_ns;
        struct rkv_disk_job *jobs[RKV_IO_DEPTH], *first;
        rkv_lock(&pool->mutex);
        bool idle = !reader->running && !first_job(pool);
        if (!reader->running && !await_job(thread))
            break;
        bool scans = (first = first_job(pool)) && first->kind == RKV_JOB_SCAN;
        size_t room = scans      ? !reader->running
                      : overlaps ? RKV_IO_DEPTH - reader->running
                                 : reader->running < RKV_IO_DEPTH;
        size_t count = take_alike(pool, jobs, room, 0);
        bool waits = !count && !moved;
        leave_queue(thread, overlaps && !scans && !waits);

        if (scans && count) {
            struct rkv_error error;
            rkv_job_end(pool->disk, jobs[0],
                        rkv_scan_job(thread->scanner, reader, pool->disk, jobs[0], &error), &error);
        } else if (count) {
            start_gets(thread, jobs, count, idle ? rkv_now_ns() : now_ns);
        }
        for (moved = false; rkv_gets_advance(&thread->getter, waits && !moved);)
            moved = true;
    }
    rkv_unlock(&pool->mutex);
    return NULL;
}

/* ---- Long values */

static void write_blobs(struct pool_thread *thread, struct rkv_disk_job *const *jobs, size_t count)
{
    struct rkv_disk *disk = thread->pool->disk;
    struct rkv_error error;
    enum rkv_status status = rkv_blobs_write(disk->blobs, &thread->packer, jobs, count, &error);
    /* A checkpoint may wait for a replica, whose reads of long values need one of these threads. */
    if (status == RKV_FULL && atomic_exchange(&thread->pool->making_room, true))
        status = rkv_fail(&error, RKV_BUSY, "the disk is behind: it is nearly full");
    if (status == RKV_FULL) {
        /* Values that were deleted or overwritten may still be taking the room. If the checkpoint
         * fails, so does the second try. */
        rkv_collector_hurry(disk->collector);
        (void)rkv_jobs_run(disk, &(struct rkv_awaited_job){.job.kind = RKV_JOB_CHECKPOINT}, NULL);
        bool hopeful = rkv_collector_is_hopeful(disk->collector);
        rkv_segment_set_sweep(disk->store.segments, true);
        status = rkv_blobs_write(disk->blobs, &thread->packer, jobs, count, &error);
        if (status == RKV_FULL && hopeful)
            status = rkv_fail(&error, RKV_BUSY, "the disk is behind: it is nearly full");
        disk->counts.full_refusals += status == RKV_FULL ? count : 0;
        thread->pool->making_room = false;
    }
    for (size_t i = 0; i < count; i++)
        rkv_job_end(disk, jobs[i], status, &error);
}

static void read_log(struct rkv_disk *disk, struct rkv_disk_job *job)
{
    struct rkv_error error;
    struct rkv_log_read *read = RKV_CONTAINER(job, struct rkv_log_read, job);
    rkv_job_end(disk, job, rkv_archive_read(disk->archive, read, &error), &error);
}

static void *run_blob_worker(void *argument)
{
    struct pool_thread *thread = argument;
    struct job_pool *pool = thread->pool;
    for (;;) {
        struct rkv_disk_job *jobs[WRITES_PER_ROUND_MAX];
        uint64_t round_bytes = rkv_blobs_round_bytes(pool->disk->blobs);
        rkv_lock(&pool->mutex);
        if (!await_job(thread))
            break;
        enum rkv_job_kind kind = first_job(pool)->kind;
        bool writes = kind == RKV_JOB_WRITE_BLOB, reads_log = kind == RKV_JOB_READ_LOG;
        size_t count =
            writes ? take_alike(pool, jobs, WRITES_PER_ROUND_MAX, round_bytes)
                   : take_alike(pool, jobs, reads_log ? 1 : RKV_BLOB_READS_MAX, READ_ROUND_BYTES);
        leave_queue(thread, false);
        if (writes)
            write_blobs(thread, jobs, count);
        else if (!reads_log)
            rkv_blob_reads_run(&thread->getter, jobs, count);
        else if (count)
            read_log(pool->disk, jobs[0]);
    }
    rkv_unlock(&pool->mutex);
    return NULL;
}

/* ---- The pools */

static enum rkv_status start_pool(struct job_pool *pool, struct rkv_disk *disk, bool reads,
                                  struct rkv_error *error)
{
    unsigned count = rkv_pool_threads(disk->options.lanes);
    bool try_io_uring = disk->options.try_io_uring;
    if (!(pool->threads = rkv_part_allocate(count * sizeof *pool->threads, error)))
        return RKV_NO_RESOURCES;
    pool->disk = disk;
    rkv_mutex_init(&pool->mutex);
    rkv_condition_init(&pool->work);
    rkv_list_init(&pool->jobs);
    enum rkv_status status = RKV_OK;
    while (pool->thread_count < count && status == RKV_OK) {
        struct pool_thread *thread = &pool->threads[pool->thread_count++];
        thread->pool = pool;
        thread->getter.disk = disk;
        status = rkv_range_reader_open(&thread->getter.reader, try_io_uring, error);
        if (status == RKV_OK && !reads)
            status =
                rkv_packer_open(&thread->packer, try_io_uring, disk->store.manifest.salt, error);
        else if (status == RKV_OK && !(thread->scanner = malloc(sizeof *thread->scanner)))
            status = rkv_fail(error, RKV_NO_RESOURCES, "no memory to read the disk");
        if (status == RKV_OK)
            status = rkv_thread_start(&thread->thread, reads ? "rkv-read" : "rkv-blob",
                                      reads ? run_reader : run_blob_worker, thread, error);
    }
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
    for (struct pool_thread *thread = pool->threads; thread < pool->threads + pool->thread_count;
         thread++) {
        rkv_thread_join(&thread->thread);
        rkv_range_reader_close(&thread->getter.reader);
        rkv_packer_close(&thread->packer);
        free(thread->scanner);
    }
    free(pool->threads);
}

enum rkv_status rkv_jobs_open(struct rkv_disk *disk, struct rkv_error *error)
{
    struct rkv_disk_jobs *jobs = disk->jobs = rkv_part_allocate(sizeof *jobs, error);
    if (!jobs)
        return RKV_NO_RESOURCES;
    enum rkv_status status = start_pool(&jobs->readers, disk, true, error);
    return status == RKV_OK ? start_pool(&jobs->blob_workers, disk, false, error) : status;
}

void rkv_jobs_close(struct rkv_disk_jobs *jobs)
{
    if (!jobs)
        return;
    stop_pool(&jobs->readers);
    stop_pool(&jobs->blob_workers);
    free(jobs);
}
