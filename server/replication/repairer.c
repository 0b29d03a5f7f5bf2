#include "server/replication/repairer.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/engine/copies.h"
#include "server/replication/primary_conn.h"
#include "server/replication/value_read.h"
#include "server/runtime/report.h"
#include "server/runtime/thread.h"
#include "server/storage/copies.h"
#include "server/storage/record.h"

/* Damage that a scan or the collector meets leaves half of this to reads, which wait. */
#define QUEUED_MAX 2048

#define LEASE_MS 1500 /* for its connections: another server may be silent this long */
#define REPLY_NS (60 * RKV_NS_PER_S)
#define BUSY_MS_MAX 1000
/* A read whose repair has not begun by then fails, and the repair goes on without it. */
#define QUEUED_NS_MAX (2 * RKV_NS_PER_S)

/* A key whose repair has failed is not tried again so soon. So many are remembered, by hash. */
#define RETRY_NS RKV_NS_PER_S
#define FAILURES_KEPT 256

#define TRIES_MAX 3 /* while the key keeps changing */

struct rkv_repairer {
    struct rkv_repl_run run;
    struct rkv_replica_progress *progress;
    struct rkv_repl_worker *worker;
    struct rkv_sleeper sleeper;
    _Atomic uint64_t repairs, failures;

    /* The thread's own. The disk sets `ended` for the other two. */
    struct rkv_primary_conn conn; /* to run.job.source; it stays open while there is work */
    struct rkv_value_read read;
    struct rkv_ticket ticket;
    enum rkv_status committed;
    atomic_bool ended;

    pthread_mutex_t mutex;   /* guards the rest */
    struct rkv_list awaited; /* these go first */
    struct rkv_list noted;
    unsigned count;
    struct failure {
        uint64_t hash, retry_ns;
    } failures_kept[FAILURES_KEPT];
};

/* Lets go of the reads that have waited for too long. Their repairs go last. */
static void release_overdue(struct rkv_repairer *repairer)
{
    for (;;) {
        rkv_lock(&repairer->mutex);
        struct rkv_repair *overdue = NULL;
        uint64_t now_ns = rkv_now_ns();
        RKV_LIST_EACH (node, &repairer->awaited) {
            struct rkv_repair *repair = RKV_CONTAINER(node, struct rkv_repair, node);
            if (!repair->release)
                continue;
            if (now_ns > repair->queued_ns + QUEUED_NS_MAX) {
                overdue = repair;
                rkv_list_remove(node);
                rkv_list_append(&repairer->noted, node);
            }
            break;
        }
        rkv_unlock(&repairer->mutex);
        if (!overdue)
            return;
        overdue->release(overdue);
    }
}

/* ---- Waiting for the disk */

static void signal_end(struct rkv_repairer *repairer)
{
    rkv_lock(&repairer->run.ending);
    repairer->ended = true;
    rkv_repl_wake(&repairer->run);
    rkv_unlock(&repairer->run.ending);
}

static void end_read(struct rkv_value_read *read)
{
    signal_end(RKV_CONTAINER(read, struct rkv_repairer, read));
}

/* The result is in `read`, until the next. */
static enum rkv_status read_own(struct rkv_repairer *repairer, struct rkv_bytes key,
                                uint64_t version, struct rkv_error *error)
{
    struct rkv_value_read *read = &repairer->read;
    free(read->value.iov_base);
    *read = (struct rkv_value_read){
        .disk = repairer->run.options.disk, .key = key, .version = version, .done = end_read};
    repairer->ended = false;
    rkv_value_read_start(read);
    rkv_repl_await_flag(&repairer->run, &repairer->ended);
    *error = read->error;
    return read->status;
}

static struct rkv_ticket_place end_commit(struct rkv_ticket *ticket, enum rkv_status status,
                                          const char *cause)
{
    (void)cause;
    struct rkv_repairer *repairer = RKV_CONTAINER(ticket, struct rkv_repairer, ticket);
    repairer->committed = status;
    signal_end(repairer);
    return (struct rkv_ticket_place){0};
}

/* After a pause, if the status is RKV_BUSY and there have not been too many. */
static bool tries_again(struct rkv_repairer *repairer, enum rkv_status status, unsigned *pauses)
{
    if (status != RKV_BUSY || ++*pauses > BUSY_MS_MAX || repairer->run.cancelled)
        return false;
    rkv_nap();
    return true;
}

/* ---- Asking another server */

static enum rkv_status await_reply(struct rkv_primary_conn *conn,
                                   const struct rkv_primary_call *call, struct rkv_error *error)
{
    enum rkv_status status = RKV_OK;
    uint64_t until_ns = rkv_now_ns() + REPLY_NS;
    while (status == RKV_OK && call->awaited) {
        size_t bytes = call->bytes;
        status = rkv_primary_conn_wait(conn, UINT64_MAX, error);
        release_overdue(RKV_CONTAINER(conn, struct rkv_repairer, conn));
        if (call->bytes != bytes)
            until_ns = rkv_now_ns() + REPLY_NS;
        else if (status == RKV_OK && rkv_now_ns() > until_ns)
            status = rkv_fail(error, RKV_TIMEOUT, "it does not reply");
    }
    return status == RKV_OK ? rkv_primary_call_status(call, error) : status;
}

/* About the key and version that were last read. RKV_NOT_FOUND if it has another version, and
 * RKV_UNAVAILABLE for any other failure. */
static enum rkv_status ask(struct rkv_repairer *repairer, const char *address,
                           enum rkv_frame_type type, struct rkv_shard_identity shard,
                           struct rkv_primary_call *call, struct rkv_error *error)
{
    struct rkv_primary_conn *conn = &repairer->conn;
    char *source = repairer->run.job.source;
    if (strcmp(source, address) != 0)
        rkv_primary_conn_close(conn);
    rkv_format(source, sizeof repairer->run.job.source, "%s", address);
    struct rkv_frame request = {
        .header = {.type = (uint8_t)type, .version = repairer->read.head.version},
        .key = repairer->read.key,
        .data = {&shard, sizeof shard}};
    enum rkv_status status = conn->transport ? RKV_OK : rkv_primary_conn_open(conn, error);
    while (status == RKV_OK && !rkv_primary_conn_send(conn, &request, call))
        status = rkv_primary_conn_wait(conn, 1, error);
    if (status == RKV_OK)
        status = await_reply(conn, call, error);
    if (status == RKV_OK)
        return RKV_OK;
    bool was_refused = !call->awaited && call->header.status == status;
    if (!was_refused)
        rkv_primary_conn_close(conn);
    return rkv_fail_within(error, was_refused && status == RKV_NOT_FOUND ? status : RKV_UNAVAILABLE,
                           "%s", address);
}

/* ---- On a primary */

/* Puts a replica's value in place of the one that was read. */
static enum rkv_status take_copy(struct rkv_repairer *repairer, struct rkv_error *error)
{
    struct rkv_value_read *read = &repairer->read;
    struct rkv_sound_copies copies;
    (void)rkv_progress_sound_copies(repairer->progress, &copies);
    enum rkv_status status = rkv_fail(error, RKV_UNAVAILABLE, "no replica is in sync");
    for (unsigned i = 0; i < copies.count && status != RKV_OK; i++) {
        struct rkv_primary_call call = {.bytes_max = RKV_VALUE_BYTES_MAX, .has_digest = true};
        status = ask(repairer, copies.addresses[i], RKV_FRAME_COPY, copies.shard, &call, error);
        free(read->value.iov_base);
        read->value = (struct iovec){call.memory.data, call.bytes};
    }
    return status == RKV_OK ? RKV_OK : RKV_UNAVAILABLE;
}

static enum rkv_status write_blob(struct rkv_repairer *repairer, struct rkv_blob **blob,
                                  struct rkv_error *error)
{
    struct rkv_repl_disk_job write = {.job = {.kind = RKV_JOB_WRITE_BLOB,
                                              .key = repairer->read.key,
                                              .pieces = &repairer->read.value,
                                              .piece_count = 1}};
    enum rkv_status status;
    unsigned pauses = 0;
    do {
        rkv_repl_start_disk_job(&repairer->run, &write);
        status = rkv_repl_end_disk_job(&repairer->run, &write, error);
    } while (tries_again(repairer, status, &pauses));
    *blob = write.job.blob;
    return status;
}

/* Logs the value in `read`, and waits until that is committed. */
static enum rkv_status log_again(struct rkv_repairer *repairer, struct rkv_rewrite *rewrite,
                                 struct rkv_error *error)
{
    const struct rkv_value_read *read = &repairer->read;
    struct rkv_change put = {.kind = RKV_CHANGE_PUT,
                             .key = read->key,
                             .type = read->head.type,
                             .expiry_ms = read->head.expiry_ms,
                             .keeps_version = true,
                             .version = read->head.version};
    enum rkv_status status = RKV_OK;
    if (read->value.iov_len > RKV_INLINE_BYTES_MAX)
        status = write_blob(repairer, &put.blob, error);
    else
        put.value = (struct rkv_bytes){read->value.iov_base, read->value.iov_len};
    repairer->ticket =
        (struct rkv_ticket){.lane = rewrite->engine->options.lanes - 1, .committed = end_commit};
    repairer->ended = false;
    unsigned pauses = 0;
    if (status == RKV_OK)
        do
            status = rkv_rewrite_append(rewrite, &put, &repairer->ticket, error);
        while (tries_again(repairer, status, &pauses));
    rkv_blob_release(put.blob);
    if (status != RKV_OK)
        return status;
    rkv_disk_signal(read->disk);
    rkv_repl_await_flag(&repairer->run, &repairer->ended);
    return repairer->committed == RKV_OK
               ? RKV_OK
               : rkv_fail(error, RKV_UNAVAILABLE, "the shard has changed, or the disk has failed");
}

static void count_repair(struct rkv_repairer *repairer)
{
    const struct rkv_value_read *read = &repairer->read;
    repairer->repairs++;
    rkv_report(RKV_WARNING, "repaired the value of %s, at version %" PRIu64 ", from %s",
               rkv_key_text(read->key).text, read->head.version, repairer->run.job.source);
}

static enum rkv_status try_on_primary(struct rkv_repairer *repairer, struct rkv_repair *repair)
{
    struct rkv_error *error = &repair->error;
    struct rkv_rewrite rewrite;
    enum rkv_status status;
    unsigned pauses = 0;
    do
        status = rkv_rewrite_begin(&rewrite, repairer->run.options.engine, repair->key, error);
    while (tries_again(repairer, status, &pauses));
    if (status != RKV_OK)
        return status;
    status = read_own(repairer, repair->key, repair->version, error);
    repair->long_id = repairer->read.head.reference.id;
    bool is_damaged = status == RKV_CORRUPT && repairer->read.has_head;
    if (is_damaged)
        status = take_copy(repairer, error);
    else if (status == RKV_OK && !repair->version)
        status = RKV_UNCHANGED;
    if (status == RKV_OK)
        status = log_again(repairer, &rewrite, error);
    /* A replica lacks the version if a write has replaced it there first. */
    if (status == RKV_UNAVAILABLE && rewrite.observer.written)
        status = RKV_CONDITION_FAILED;
    rkv_rewrite_end(&rewrite);
    if (status == RKV_OK && is_damaged)
        count_repair(repairer);
    return status;
}

/* ---- On a replica */

static struct rkv_shard_identity shard_of(const struct rkv_repl_source *source)
{
    return (struct rkv_shard_identity){source->follow.cluster, source->follow.group};
}

static enum rkv_status try_on_replica(struct rkv_repairer *repairer, struct rkv_repair *repair,
                                      const struct rkv_repl_source *primary)
{
    struct rkv_error *error = &repair->error;
    enum rkv_status status = read_own(repairer, repair->key, 0, error);
    if (status != RKV_CORRUPT || !repairer->read.has_head)
        return status == RKV_OK ? RKV_UNCHANGED : status;
    struct rkv_primary_call call = {0};
    status = ask(repairer, primary->address, RKV_FRAME_REPAIR, shard_of(primary), &call, error);
    free(call.memory.data);
    if (status != RKV_OK)
        return status;
    /* The primary has committed it, and so has any replica that is in sync. */
    status = read_own(repairer, repair->key, repairer->read.head.version, error);
    if (status == RKV_OK)
        count_repair(repairer);
    return status == RKV_CORRUPT
               ? rkv_fail(error, status, "it comes with the primary's log, which this server lags")
               : status;
}

/* ---- The queue */

static struct failure *failure_of(struct rkv_repairer *repairer, uint64_t hash)
{
    return &repairer->failures_kept[hash % FAILURES_KEPT];
}

static bool has_just_failed(struct rkv_repairer *repairer, struct rkv_bytes key)
{
    uint64_t hash = rkv_checksum(key.data, key.size, 0);
    rkv_lock(&repairer->mutex);
    struct failure failure = *failure_of(repairer, hash);
    rkv_unlock(&repairer->mutex);
    return failure.hash == hash && rkv_now_ns() < failure.retry_ns;
}

static void note_failure(struct rkv_repairer *repairer, const struct rkv_repair *repair)
{
    uint64_t hash = rkv_checksum(repair->key.data, repair->key.size, 0);
    rkv_lock(&repairer->mutex);
    *failure_of(repairer, hash) = (struct failure){hash, rkv_now_ns() + RETRY_NS};
    rkv_unlock(&repairer->mutex);
    repairer->failures++;
    rkv_report(RKV_WARNING, "the value of %s was not repaired: %s", rkv_key_text(repair->key).text,
               repair->error.text);
}

static enum rkv_status carry_out(struct rkv_repairer *repairer, struct rkv_repair *repair)
{
    if (repairer->sleeper.stopping)
        return rkv_fail(&repair->error, RKV_UNAVAILABLE, "the server is stopping");
    struct rkv_repl_source primary;
    if (!repair->version && rkv_repl_worker_primary(repairer->worker, &primary))
        return try_on_replica(repairer, repair, &primary);
    enum rkv_status status = RKV_CONDITION_FAILED;
    for (unsigned tries = 0; status == RKV_CONDITION_FAILED && tries < TRIES_MAX; tries++)
        status = try_on_primary(repairer, repair);
    return status;
}

/* NULL if there is none. */
static struct rkv_repair *take_next(struct rkv_repairer *repairer)
{
    rkv_lock(&repairer->mutex);
    struct rkv_list *node = rkv_list_take(&repairer->awaited);
    node = node ? node : rkv_list_take(&repairer->noted);
    repairer->count -= node != NULL;
    rkv_unlock(&repairer->mutex);
    return node ? RKV_CONTAINER(node, struct rkv_repair, node) : NULL;
}

static bool has_failed(const struct rkv_repair *repair)
{
    return repair->status != RKV_OK && repair->status != RKV_UNCHANGED &&
           repair->status != RKV_NOT_FOUND;
}

static void see_to(struct rkv_repairer *repairer, struct rkv_repair *repair)
{
    bool is_own = !repair->version;
    if (is_own && has_just_failed(repairer, repair->key)) {
        repair->status = RKV_CORRUPT;
    } else {
        repair->status = carry_out(repairer, repair);
        if (is_own && has_failed(repair) && !repairer->sleeper.stopping)
            note_failure(repairer, repair);
    }
    free(repairer->read.value.iov_base);
    repairer->read.value.iov_base = NULL;
    repair->done(repair);
}

static void *work(void *argument)
{
    struct rkv_repairer *repairer = argument;
    for (bool goes_on = true; goes_on;) {
        goes_on = rkv_sleeper_sleep(&repairer->sleeper, RKV_UNTIL_WOKEN);
        for (struct rkv_repair *repair; (repair = take_next(repairer));) {
            see_to(repairer, repair);
            release_overdue(repairer);
        }
        rkv_primary_conn_close(&repairer->conn);
    }
    return NULL;
}

static bool enqueue(struct rkv_repairer *repairer, struct rkv_repair *repair, bool is_awaited)
{
    rkv_lock(&repairer->mutex);
    bool fits = repairer->count < QUEUED_MAX / (is_awaited ? 1 : 2) && !repairer->run.cancelled;
    if (fits) {
        repair->queued_ns = rkv_now_ns();
        rkv_list_append(is_awaited ? &repairer->awaited : &repairer->noted, &repair->node);
        repairer->count++;
        rkv_sleeper_wake(&repairer->sleeper);
    }
    rkv_unlock(&repairer->mutex);
    return fits;
}

/* ---- Damage that this server's disk has met */

struct damage {
    struct rkv_repair repair;
    struct rkv_disk *disk;
    struct rkv_disk_job *job; /* that waits, or NULL */
    struct rkv_error cause;
    uint8_t key[];
};

static void fail_job(struct rkv_repair *repair)
{
    struct damage *damage = RKV_CONTAINER(repair, struct damage, repair);
    damage->job->done(damage->job, RKV_CORRUPT, damage->cause.text);
    damage->job = NULL;
}

static void resume_job(struct rkv_repair *repair)
{
    struct damage *damage = RKV_CONTAINER(repair, struct damage, repair);
    struct rkv_disk_job *job = damage->job;
    if (job && has_failed(repair)) {
        fail_job(repair);
    } else if (job && job->kind == RKV_JOB_READ_BLOB &&
               (repair->status != RKV_UNCHANGED || repair->long_id != job->reference.id)) {
        job->done(job, RKV_NOT_FOUND, ""); /* so that its maker looks the key up again */
    } else if (job) {
        job->unaided = true;
        rkv_disk_start(damage->disk, job);
    }
    free(damage);
}

bool rkv_repairer_note_damage(struct rkv_repairer *repairer, struct rkv_bytes key,
                              struct rkv_disk_job *job, const char *cause)
{
    struct rkv_sound_copies copies;
    struct rkv_repl_source primary;
    /* A replica's job does not wait, since storing the primary's log may have to wait for it. */
    if (rkv_repl_worker_primary(repairer->worker, &primary))
        job = NULL;
    else if (!rkv_progress_sound_copies(repairer->progress, &copies) || !copies.count)
        return false;
    if (has_just_failed(repairer, key))
        return false;
    struct damage *damage = malloc(sizeof *damage + key.size);
    if (!damage)
        return false;
    *damage = (struct damage){
        .repair = {.key = {damage->key, key.size}, .done = resume_job, .release = fail_job},
        .disk = repairer->run.options.disk,
        .job = job};
    rkv_copy(damage->key, key);
    rkv_fail(&damage->cause, RKV_CORRUPT, "%s", cause);
    if (enqueue(repairer, &damage->repair, job != NULL))
        return job != NULL;
    repairer->failures++;
    free(damage);
    return false;
}

/* ---- Other servers' requests */

static bool is_same(struct rkv_shard_identity one, struct rkv_shard_identity other)
{
    return one.cluster == other.cluster && one.group == other.group;
}

enum rkv_status rkv_repairer_rewrite(struct rkv_repairer *repairer, struct rkv_shard_identity shard,
                                     struct rkv_repair *repair, struct rkv_error *error)
{
    struct rkv_sound_copies copies;
    if (!rkv_progress_sound_copies(repairer->progress, &copies) || !is_same(copies.shard, shard))
        return rkv_fail(error, RKV_BUSY, "this server is not that shard's primary just now");
    return enqueue(repairer, repair, true) ? RKV_OK
                                           : rkv_fail(error, RKV_BUSY, "too many repairs wait");
}

enum rkv_status rkv_repairer_check_replica(struct rkv_repairer *repairer,
                                           struct rkv_shard_identity shard, struct rkv_error *error)
{
    struct rkv_repl_source primary;
    if (rkv_repl_worker_primary(repairer->worker, &primary) && is_same(shard_of(&primary), shard))
        return RKV_OK;
    return rkv_fail(error, RKV_BUSY, "this server is no replica of that shard just now");
}

/* ---- Its life */

enum rkv_status rkv_repairer_open(const struct rkv_repl_worker_options *options,
                                  struct rkv_replica_progress *progress,
                                  struct rkv_repl_worker *worker, struct rkv_repairer **repairer,
                                  struct rkv_error *error)
{
    struct rkv_repairer *made = calloc(1, sizeof *made);
    if (!made)
        return rkv_fail(error, RKV_NO_RESOURCES, "no memory for replication");
    made->progress = progress;
    made->worker = worker;
    made->conn.run = &made->run;
    made->run.job.lease_ms = LEASE_MS;
    rkv_sleeper_init(&made->sleeper);
    rkv_mutex_init(&made->mutex);
    rkv_list_init(&made->awaited);
    rkv_list_init(&made->noted);
    enum rkv_status status = rkv_repl_run_open(&made->run, options, error);
    if (status == RKV_OK)
        status = rkv_thread_start(&made->sleeper.thread, "rkv-repair", work, made, error);
    if (status == RKV_OK)
        *repairer = made;
    else
        rkv_repairer_close(made);
    return status;
}

void rkv_repairer_stop(struct rkv_repairer *repairer)
{
    if (!repairer)
        return;
    rkv_lock(&repairer->mutex);
    repairer->run.cancelled = true;
    rkv_unlock(&repairer->mutex);
    rkv_sleeper_stop(&repairer->sleeper);
}

void rkv_repairer_close(struct rkv_repairer *repairer)
{
    rkv_repairer_stop(repairer);
    if (repairer)
        rkv_repl_run_close(&repairer->run);
    free(repairer);
}

size_t rkv_repairer_stats(struct rkv_repairer *repairer, char *out, size_t capacity)
{
    return rkv_format(out, capacity,
                      "replication_repairs %" PRIu64 "\nreplication_failed_repairs %" PRIu64 "\n",
                      atomic_load(&repairer->repairs), atomic_load(&repairer->failures));
}
